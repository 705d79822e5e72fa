//! `outboxd teardown` removes what the relay made, nothing else, and no unsent event unless forced.

use std::process::Command;

use outboxd_tests::{Config, Fixture, Output, Process, eventually, outboxd_binary};
use serde_json::json;

use crate::marking::MARK;

/// The database's slots, publications and schema `outboxd`.
fn objects(f: &Fixture) -> Vec<String> {
    f.db.column(
        "SELECT 'slot ' || slot_name FROM pg_replication_slots WHERE database = current_database() AND NOT temporary
         UNION ALL SELECT 'publication ' || pubname FROM pg_publication
         UNION ALL SELECT 'schema' FROM pg_namespace WHERE nspname = 'outboxd' ORDER BY 1",
    )
}

fn on_a_terminal(f: &Fixture, config: &Config, answers: &str) -> Output {
    let teardown = format!("'{}' teardown -c '{}'", outboxd_binary().display(), config.file().display());
    let mut command = Command::new("sh");
    command.args(["-c", r#"printf %s "$1" | script -qec "$2" /dev/null"#, "sh", answers, &teardown]);
    Process::spawn("teardown", &command, &f.dir).wait()
}

#[test]
fn it_shows_and_then_removes_all_that_the_relay_made() {
    let f = Fixture::new();
    let config = f.config().set("delivery", "exactly-once");
    let mut relay = config.start();
    f.write(10);
    f.delivered();
    let topic: String = f.db.value("SELECT concat_ws('.', 'outboxd', name, id) FROM outboxd.pipeline");
    config.run(&["teardown", "--yes", "--force"]).exited(1).says("a relay is running");
    relay.stop();

    let before = objects(&f);
    let plan = config.run(&["teardown"]).exited(2).says("--yes");
    plan.says(&format!("will remove replication slot {}_replay", f.name)).says(&topic);
    on_a_terminal(&f, &config, "n\n").exited(1).says("cancelled");
    assert_eq!((before.len(), objects(&f)), (4, before.clone()));

    assert_eq!(config.json(&["teardown", "--yes"])["removed"].as_array().unwrap().len(), 6);
    assert_eq!(objects(&f), [""; 0]);
    eventually("the topic to go", || !f.kafka.topics().contains(&topic));
    assert_eq!((f.db.count("outbox"), f.records(10).len()), (10, 10));
    assert_eq!(config.json(&["teardown", "--yes"])["removed"], json!([]));
}

#[test]
fn it_refuses_to_lose_unsent_or_parked_events_unless_forced() {
    let f = Fixture::new();
    let config = f.config();
    config.start().stop();
    f.insert_for("not a topic", "key", "{}");
    config.run(&["teardown", "--yes"]).exited(1).says("events are unsent");

    let mut relay = config.start();
    f.wait_until_confirmed();
    relay.stop();
    config.run(&["teardown", "--yes"]).exited(1).says("events are parked (1)").says("--force");
    assert_eq!(objects(&f).len(), 4);
    config.run(&["teardown", "--yes", "--force"]).success();
    assert_eq!(objects(&f), [""; 0]);
}

#[test]
fn unsent_events_are_no_obstacle_while_their_rows_are_pending() {
    let f = Fixture::new();
    let config = f.config().outbox(MARK).outbox(r#"pending = "outbox.published_at IS NULL""#);
    config.start().stop();
    f.db.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type)
         SELECT 'order', n, 'orders' FROM generate_series(1, 30000) n;
         UPDATE outbox SET published_at = now() WHERE aggregate_id = '1'",
    );
    let refuses = |config: &Config| config.run(&["teardown", "--yes"]).exited(1).says("events are unsent");
    refuses(&config).says("their rows are deleted or not pending");
    f.db.execute("UPDATE outbox SET published_at = NULL WHERE aggregate_id = '1'");
    refuses(&config.clone().outbox(r#"pending = "false""#));
    refuses(&config.clone().outbox(r#"after_publish = "keep""#));

    // The last event, past the first batch of look-ups, loses its row for a while.
    f.db.execute(
        "CREATE TABLE last AS SELECT id FROM outbox WHERE aggregate_id = '30000';
         UPDATE outbox SET id = gen_random_uuid() WHERE aggregate_id = '30000'",
    );
    refuses(&config).says("their rows are deleted or not pending");
    f.db.execute("UPDATE outbox SET id = (TABLE last) WHERE aggregate_id = '30000'");

    config.run(&["teardown"]).exited(2).says("will keep the rows of unsent events (30000)");
    assert_eq!(config.json(&["teardown", "--yes"])["left_in_tables"], 30000);
    assert_eq!((objects(&f).len(), f.db.count("outbox WHERE published_at IS NULL")), (0, 30000));
}

#[test]
fn a_dead_kafka_does_not_keep_the_slot_alive() {
    let f = Fixture::new();
    let kafka = f.kafka.proxy();
    let config = f.config().set("delivery", "exactly-once").set("kafka.brokers", kafka.address());
    config.start().stop();
    kafka.refuse();
    config
        .run(&["teardown", "--yes"])
        .exited(1)
        .says(&format!("could not remove Kafka topic outboxd.{}", f.name));
    assert_eq!(objects(&f), [""; 0]);
}

#[test]
fn an_adopted_publication_stays_and_an_adopted_slot_goes_only_when_told() {
    let f = Fixture::new();
    let slot = format!("{}_theirs", f.name);
    f.db.execute("CREATE PUBLICATION theirs FOR TABLE outbox");
    let config = f.config().set("postgres.slot", slot.as_str()).set("postgres.publication", "theirs");
    let adopt = || {
        if objects(&f).len() == 1 {
            f.db.execute(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
        }
        config.start().stop();
    };

    adopt();
    config.run(&["teardown", "--yes"]).success().says("kept publication theirs").says("It holds WAL");
    assert_eq!(objects(&f), ["publication theirs", &format!("slot {slot}")]);
    adopt();
    on_a_terminal(&f, &config, "y\ny\n").success().says("was adopted, not made by the relay");
    assert_eq!(objects(&f), ["publication theirs"]);
    adopt();
    config.run(&["teardown", "--yes", "--drop-slot"]).success();
    assert_eq!(objects(&f), ["publication theirs"]);
}

#[test]
fn the_schema_stays_for_another_pipeline_and_for_other_peoples_objects() {
    let f = Fixture::new();
    let other = f.config().set("name", format!("{}_other", f.name));
    let mut relay = other.start();
    f.config().start().stop();
    f.config().run(&["teardown", "--yes"]).success().says("other pipelines use it");
    f.write(10);
    f.delivered().exactly_once();
    relay.stop();

    f.db.execute("CREATE TABLE outboxd.notes AS SELECT 1");
    other.run(&["teardown", "--yes"]).success().says("kept schema outboxd");
    assert_eq!((objects(&f), f.db.count("outboxd.notes")), (vec!["schema".to_owned()], 1));
}

#[test]
fn the_slots_go_although_the_rest_belongs_to_another_role_and_the_sql_for_that_works() {
    let f = Fixture::new();
    f.config().start().stop();
    let role = format!("{}_relay", f.name);
    f.db.execute(&format!(
        "CREATE ROLE {role} LOGIN REPLICATION; GRANT USAGE ON SCHEMA outboxd TO {role};
         GRANT ALL ON ALL TABLES IN SCHEMA outboxd, public TO {role}"
    ));
    let config = f.config().set("postgres.url", f.db.url_as(&role));
    let output = config.run(&["teardown", "--yes", "--force"]).exited(1).says("must be owner of publication");
    assert_eq!(objects(&f), [format!("publication {}", f.name), "schema".to_owned()]);
    for (_, sql) in output.stdout.lines().filter_map(|line| line.split_once("This SQL removes it: ")) {
        f.db.execute(sql);
    }
    assert_eq!(objects(&f), [""; 0]);
}

#[test]
fn a_teardown_that_is_killed_after_the_slots_have_gone_is_finished_by_the_next() {
    let f = Fixture::new();
    f.config().start().stop();
    // Removing a comment that is not there locks the publication, and writes nothing.
    let blocker = f.db.session();
    blocker.execute(&format!("BEGIN; COMMENT ON PUBLICATION {} IS NULL", f.name));
    let mut teardown = f.config().spawn(&["teardown", "--yes"]);
    let waiter = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    f.db.wait_until(&format!("EXISTS (SELECT FROM {waiter} AND query LIKE 'DROP PUBLICATION%')"));
    teardown.kill();
    f.db.execute(&format!("SELECT pg_terminate_backend(pid) FROM {waiter}"));
    drop(blocker);
    assert_eq!(objects(&f), [format!("publication {}", f.name), "schema".to_owned()]);
    f.config().run(&["teardown", "--yes"]).success();
    assert_eq!(objects(&f), [""; 0]);
}

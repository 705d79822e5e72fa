//! `run` exits 3, then `recover`, then `run`, and nothing is missing.

use outboxd_tests::{Config, Fixture, Kafka, Postgres, Process, Signal};
use serde_json::Value;

pub(crate) const MARKING: &str = r#"pending = "published_at IS NULL"
    after_publish = { set = "published_at = now()" }"#;

/// Sends some events and stops, so that there is a stored position.
#[track_caller]
pub(crate) fn deliver_and_stop(f: &Fixture, config: &Config) {
    let mut relay = config.start();
    f.write(20);
    f.delivered();
    relay.stop();
    f.wait_until_slot_is_free();
}

/// Expects a gap for `reason`, closes it, and checks that old and new events arrive. Returns the report.
#[track_caller]
pub(crate) fn recover(f: &Fixture, config: &Config, reason: &str) -> Value {
    config.run(&["run"]).exited(3).says(reason).says("outboxd recover");
    let report = config.json(&["recover", "--yes"]);
    assert!(report["reason"].as_str().unwrap().contains(reason), "{report}");
    f.delivered();
    let mut relay = config.start();
    f.write(10);
    f.delivered();
    relay.stop();
    report
}

pub(crate) fn drop_slots(f: &Fixture) {
    f.db.execute(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()",
    );
}

fn take_out_of_publication(f: &Fixture) {
    f.db.execute(&format!("ALTER PUBLICATION {} DROP TABLE outbox", f.name));
}

fn with_messages(f: &Fixture) -> Config {
    f.config().with(&format!("[[outbox]]\nmessages = 'note'\ntopic = '{}_notes'", f.name))
}

fn emit(f: &Fixture, content: &str) {
    f.db.execute(&format!("SELECT pg_logical_emit_message(true, 'note', '{content}')"));
}

fn notes(f: &Fixture, count: usize) -> Vec<String> {
    let records = f.kafka.wait_for(&format!("{}_notes", f.name), count);
    let mut notes: Vec<_> = records.iter().map(|record| record.value_text().to_owned()).collect();
    notes.sort();
    notes
}

#[test]
fn a_dropped_slot_is_a_gap_in_both_modes_and_marked_rows_are_not_repeated() {
    for delivery in ["at-least-once", "exactly-once"] {
        let f = Fixture::new();
        let config = f.config().set("delivery", delivery).outbox(MARKING);
        deliver_and_stop(&f, &config);
        f.write(30);
        drop_slots(&f);
        f.write(30);

        config.run(&["recover"]).exited(2).says("does not exist").says("about 60 rows").says("--yes");
        assert_eq!(config.json(&["recover", "--dry-run"])["rows"], 60);
        let report = recover(&f, &config, "does not exist");
        assert_eq!((&report["from_tables"], &report["slot_created"]), (&60.into(), &true.into()));
        assert!(report["unknown"][0].as_str().unwrap().contains("deleted"), "{report}");
        f.delivered().exactly_once();
        assert_eq!(f.db.count("outbox WHERE published_at IS NULL"), 0);
    }
}

#[test]
fn a_recreated_slot_is_a_gap() {
    let f = Fixture::new();
    deliver_and_stop(&f, &f.config());
    f.write(30);
    drop_slots(&f);
    f.db.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", f.name));
    f.write(30);
    recover(&f, &f.config(), "it was recreated, advanced or read by another program");
}

#[test]
fn a_slot_advanced_behind_a_running_relays_back_is_a_gap() {
    let f = Fixture::new();
    let mut relay = f.config().start();
    relay.freeze();
    let slot = format!("FROM pg_replication_slots WHERE slot_name = '{}'", f.name);
    f.db.execute(&format!("SELECT pg_terminate_backend(active_pid) {slot}"));
    f.wait_until_slot_is_free();
    f.write(30);
    f.db.execute(&format!("SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) {slot}"));
    relay.thaw();
    relay.wait().exited(3);
    recover(&f, &f.config(), "past the stored position");
}

#[test]
fn the_replay_window_gives_back_deleted_rows_and_messages_of_a_dropped_slot() {
    let f = Fixture::new();
    let config = with_messages(&f);
    deliver_and_stop(&f, &config);
    f.write(30);
    emit(&f, "hello");
    f.db.execute(&format!("DELETE FROM outbox; SELECT pg_drop_replication_slot('{}')", f.name));
    let report = recover(&f, &config, "does not exist");
    assert_eq!((&report["from_log"], &report["unknown"]), (&31.into(), &serde_json::json!([])));
    assert_eq!(notes(&f, 1), ["hello"]);
    f.delivered().exactly_once();
}

#[test]
fn an_invalidated_slot_is_diagnosed_and_replaced() {
    let postgres = Postgres::builder().setting("max_slot_wal_keep_size", "32MB").start();
    let f = Fixture::on(postgres, Kafka::shared());
    deliver_and_stop(&f, &f.config());
    for is_running in [false, true] {
        let mut relay = is_running.then(|| f.config().start());
        relay.iter_mut().for_each(Process::freeze);
        for _ in 0..5 {
            f.write(10);
            f.db.execute("SELECT pg_switch_wal()");
        }
        f.db.execute("CHECKPOINT");
        if let Some(mut relay) = relay {
            relay.thaw();
            relay.wait().exited(3);
        }
        recover(&f, &f.config(), "Postgres has invalidated replication slot");
    }
}

#[test]
fn without_a_gap_it_changes_nothing() {
    let f = Fixture::new();
    f.config().run(&["recover", "--yes"]).exited(2).says("is not set up");
    let mut relay = f.config().start();
    f.write(10);
    f.delivered();
    f.config().run(&["recover"]).success().says("There is no gap");
    relay.stop();
    f.wait_until_slot_is_free();
    f.write(10);
    let state = || (f.db.rows("TABLE outboxd.pipeline"), f.confirmed());
    let before = state();
    assert_eq!(f.config().json(&["recover", "--yes"])["gap"], false);
    assert_eq!(state(), before);
    let _relay = f.config().start();
    f.delivered().exactly_once();
}

#[test]
fn old_rows_stay_unsent_but_one_from_a_long_transaction_does_not() {
    let f = Fixture::with_own_postgres();
    // Says nothing about marks, so recovery must not go by it.
    let config = f.config().outbox("pending = false\nafter_publish = { set = 'published_at = now()' }");
    f.insert("history", "{}");
    let mut relay = config.start();
    let long = f.begin_insert("late", "{}");
    for count in 1..=3 {
        f.insert("live", "{}");
        f.db.wait_until(&format!("(SELECT count(published_at) FROM outbox) = {count}"));
    }
    relay.stop();
    long.execute("COMMIT");
    f.wait_until_slot_is_free();
    drop_slots(&f);
    config.run(&["recover", "--yes"]).success().says("Cannot be known").says("Everything is published");
    f.db.execute("DELETE FROM outbox WHERE aggregate_id = 'history'");
    f.check().assert_clean();
}

#[test]
fn a_condition_narrows_what_is_published() {
    let f = Fixture::new();
    deliver_and_stop(&f, &f.config());
    let since: String = f.db.value("SELECT now()");
    f.write(10);
    drop_slots(&f);
    f.config().run(&["recover", "--yes", "--where", "nonsense"]).exited(2).says("nonsense");
    f.config().run(&["recover", "--yes", "--where", &format!("created_at > '{since}'")]).success();
    f.check().exactly_once();
}

#[test]
fn deleted_rows_and_messages_in_the_slot_are_merged_in_order_with_the_rows_it_missed() {
    let f = Fixture::new();
    let config = with_messages(&f);
    config.start().stop();
    f.load().keys(3).write(100);
    emit(&f, "before");
    f.db.execute("DELETE FROM outbox WHERE (payload ->> 'rank')::int % 3 = 0");
    take_out_of_publication(&f);
    f.load().keys(3).write(100);
    emit(&f, "during");
    f.db.execute(&format!("ALTER PUBLICATION {} ADD TABLE outbox", f.name));
    f.load().keys(3).write(100);
    f.db.execute("DELETE FROM outbox WHERE (payload ->> 'rank')::int > 250");

    let report = recover(&f, &config, "was taken out of publication");
    assert_eq!((&report["from_log"], &report["from_tables"]), (&85.into(), &217.into()));
    f.delivered().exactly_once();
    assert_eq!(notes(&f, 2), ["before", "during"]);
}

#[test]
fn parked_and_dropped_events_are_not_published_again() {
    let f = Fixture::new();
    let mut relay = f.config().start();
    f.write(10);
    let dropped = f.insert_for("no such topic!", "dropped", "{}");
    f.insert_for("no such topic!", "parked", "{}");
    f.insert("parked", "{}");
    f.db.wait_until("(SELECT count(*) FROM outboxd.parked) = 3");
    f.db.execute(&format!("UPDATE outboxd.parked SET request = 'drop' WHERE event_id = '{dropped}'"));
    f.db.wait_until("EXISTS (TABLE outboxd.dropped)");
    relay.stop();
    f.wait_until_slot_is_free();
    drop_slots(&f);
    // Makes every row look new.
    f.db.execute("UPDATE outbox SET headers = NULL");

    assert_eq!(f.config().json(&["recover", "--yes"])["left_out"], 3);
    assert_eq!((f.db.count("outboxd.parked"), f.check().missing), (2, 3));
}

#[test]
fn an_interrupted_recovery_starts_over_and_an_unfinished_backfill_goes_first() {
    let f = Fixture::with_own_postgres();
    let config = f.config().outbox("pending = true");
    f.write(100);
    // A trigger keeps the relay from storing any progress through the backfill.
    f.config().outbox("pending = false").set("name", "first").start().stop();
    f.db.execute(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''not now''; END';
         CREATE TRIGGER refuse BEFORE DELETE ON outboxd.backfill EXECUTE FUNCTION refuse()",
    );
    let mut relay = config.spawn(&["run"]);
    relay.wait_for_log("not now");
    relay.kill();
    f.wait_until_slot_is_free();
    f.db.execute("DROP TRIGGER refuse ON outboxd.backfill; DELETE FROM outbox");
    assert!(f.db.holds(&format!("SELECT backfill_done = 0 FROM outboxd.pipeline WHERE name = '{}'", f.name)));
    f.write(30);
    drop_slots(&f);

    // First while the slot is created, then while the rows are read.
    for (obstacle, waiter) in [
        ("SELECT pg_current_xact_id()", "CREATE_REPLICATION_SLOT%"),
        ("LOCK outboxd.backfill IN SHARE MODE", "INSERT INTO outboxd.backfill%"),
    ] {
        let blocker = f.db.session();
        blocker.execute(&format!("BEGIN; {obstacle}"));
        let mut recovery = config.spawn(&["recover", "--yes"]);
        f.db.wait_until(&format!(
            "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '{waiter}')"
        ));
        recovery.kill();
        drop(blocker);
        f.write(10);
    }
    recover(&f, &config, "does not exist");
    assert_eq!(config.json(&["recover", "--yes"])["gap"], false);
}

#[test]
fn a_backfill_that_lost_its_rows_is_made_again() {
    let f = Fixture::new();
    f.write(50);
    let config = f.config().outbox("pending = false");
    config.start().stop();
    f.db.execute("UPDATE outboxd.pipeline SET backfill_total = 50");
    recover(&f, &config, "missing from outboxd.backfill");
}

#[test]
fn a_publication_created_after_the_slot_is_diagnosed() {
    let f = Fixture::new();
    f.db.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", f.name));
    f.write(20);
    let config = f.config().set("postgres.slot", f.name.as_str());
    config.run(&["run"]).exited(2).says("One created now could not serve");
    f.db.execute(&format!("CREATE PUBLICATION {} FOR TABLE outbox", f.name));
    f.write(20);
    recover(&f, &config, "created after the slot");
}

#[test]
fn deleted_events_that_no_longer_fit_the_mapping_are_not_thrown_away() {
    let f = Fixture::new();
    deliver_and_stop(&f, &f.config());
    f.write(20);
    f.db.execute("ALTER TABLE outbox ADD tenant text DEFAULT 'a'; DELETE FROM outbox");
    let config = f.config().outbox("headers = { tenant = '{tenant}' }");
    config.run(&["run"]).exited(3).says("do not fit the mapping");
    config.run(&["recover", "--yes"]).exited(2).says("Recover with a mapping that fits them");
    recover(&f, &f.config(), "do not fit the mapping");
}

#[test]
fn messages_from_after_the_publication_was_dropped_are_published_or_declared_lost() {
    let f = Fixture::new();
    let config = with_messages(&f);
    deliver_and_stop(&f, &config);
    emit(&f, "before");
    f.db.execute(&format!("DROP PUBLICATION {}", f.name));
    f.write(10);
    emit(&f, "later");
    let report = recover(&f, &config, "has been dropped");
    assert!(report["unknown"][1].as_str().unwrap().starts_with("Messages"), "{report}");
    let readable = if f.postgres.major_version() >= 18 { 2 } else { 1 };
    assert_eq!(notes(&f, readable), ["before", "later"][..readable]);
}

#[test]
fn stopped_while_kafka_is_down_it_leaves_the_staged_events_to_run() {
    let f = Fixture::new();
    deliver_and_stop(&f, &f.config());
    f.write(30);
    drop_slots(&f);
    let unreachable = f.kafka.proxy();
    unreachable.refuse();
    let mut recovery = f.config().set("kafka.brokers", unreachable.address()).spawn(&["recover", "--yes"]);
    recovery.wait_for_log("reconnecting");
    recovery.signal(Signal::TERM);
    recovery.wait().exited(1).says("The gap is closed");
    f.db.execute("DELETE FROM outbox");
    f.config().run(&["recover"]).success().says("still to be published");
    let _relay = f.config().start();
    f.delivered();
}

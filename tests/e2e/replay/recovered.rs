//! What `recover` says before and after, and what `replay` and `verify` make of the events that it staged.

use super::*;
use crate::recover::{deliver_and_stop, drop_slots};

fn too_large() -> String {
    format!("\"{}\"", "x".repeat(3000))
}

/// A stopped pipeline whose topic refuses what is `too_large`.
fn with_a_small_topic() -> Fixture {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[("max.message.bytes", "2000")]);
    f.config().start().stop();
    f.wait_until_slot_is_free();
    f
}

fn drop_only_the_relays_slot(f: &Fixture) {
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}')", f.name));
}

#[test]
fn an_event_that_a_recovery_parked_or_that_was_then_dropped_is_neither_missing_nor_sent() {
    let f = with_a_small_topic();
    let (config, dropped) = (f.config(), f.insert("a", &too_large()));
    insert_numbers(&f, "a", [1]);
    f.insert("b", &too_large());
    drop_only_the_relays_slot(&f);
    let recovery = config.run(&["recover", "--yes"]).success();

    let _relay = config.start();
    config.run(&["parked", "drop", &dropped, "--reason", "test", "--yes"]).success();
    f.records(1);
    f.db.wait_until("(SELECT count(*) FROM outboxd.parked) = 1");
    f.kafka.alter_topic(&f.events(), &[("max.message.bytes", "100000")]);
    let report = config.json(&["verify", "--repair", "--yes"]);
    assert_eq!(["missing", "parked", "dropped"].map(|count| report[count].as_u64()), [0, 1, 1].map(Some));
    let from = format!("--from-lsn={}", report["from"].as_str().unwrap());
    // Other ids must not hide that these are the same events.
    for (config, source) in
        [(&config, &from[..]), (&config.clone().set("outbox.id", "new-{id}"), "--from-table")]
    {
        assert_eq!(replay(config, &[source]).success().json()["events"], 1, "{source}");
    }
    assert_eq!(numbers(&f.kafka.read(&f.events())), [1, 1, 1]);
    assert!(!recovery.says("3 of the events were parked").stdout.contains("Everything is published"));
}

#[test]
fn events_that_are_staged_and_not_yet_judged_are_in_flight_and_not_overtaken() {
    let f = with_a_small_topic();
    insert_numbers(&f, "a", 1..=2);
    drop_only_the_relays_slot(&f);
    let (config, unreachable) = (f.config(), f.kafka.proxy());
    unreachable.refuse();
    let mut recovery =
        config.clone().set("kafka.brokers", unreachable.address()).spawn(&["recover", "--yes"]);
    recovery.wait_for_log("reconnecting");
    recovery.kill();

    let report = config.json(&["verify", "--repair", "--yes"]);
    assert_eq!((&report["in_flight"], &report["repaired"]), (&2.into(), &0.into()));
    replay(&config, &["--from-lsn", report["from"].as_str().unwrap()]).exited(1).says("does not overtake");
    assert_eq!(f.kafka.written(&f.events()), 0);
}

#[test]
fn verify_compares_and_repairs_the_recovered_events_until_the_window_moves_on() {
    let f = Fixture::new();
    let config = f.config().outbox("after_publish = 'delete'");
    config.start().stop();
    f.wait_until_slot_is_free();
    drop_slots(&f);
    insert_numbers(&f, "a", 1..=3);
    config.run(&["recover", "--yes"]).success();
    config.run(&["verify"]).success().says("Compared 3 events");

    rewrite_topic(&f, &[], |records| _ = records.pop());
    config.run(&["verify"]).exited(1).says("1  missing");
    config.run(&["verify", "--repair", "--yes"]).success();
    let mut relay = config.start();
    insert_numbers(&f, "a", [4]);
    assert_eq!(numbers(&f.records(4)), [1, 2, 3, 4]);
    let report = config.json(&["verify"]);
    assert_eq!((&report["matched"], &report["recovered"]), (&4.into(), &3.into()));
    f.wait_until_confirmed();
    relay.stop();

    f.wait_until_slot_is_free();
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}_replay')", f.name));
    let _relay = config.start();
    f.db.wait_until("NOT EXISTS (TABLE outboxd.backfill)");
    config.run(&["verify"]).exited(1).says("were not compared").says("Nothing was compared");
}

#[test]
fn before_it_asks_recover_counts_the_likely_repeats_and_gives_a_condition_that_leaves_them_out() {
    for marking in ["", "after_publish = { set = 'published_at = now()' }"] {
        let f = Fixture::new();
        let config = f.config().outbox(marking);
        deliver_and_stop(&f, &config);
        // One more checkpoint shows that the relay has passed the last one, and with it those events.
        let mut relay = config.start();
        f.wait_until_read();
        relay.stop();
        f.wait_until_slot_is_free();
        f.db.execute(
            "CREATE TABLE copy (LIKE outbox INCLUDING ALL); INSERT INTO copy TABLE outbox;
             DROP TABLE outbox; ALTER TABLE copy RENAME TO outbox",
        );
        insert_numbers(&f, "a", 1..=5);

        let question = config.run(&["recover"]).exited(2).says("25 rows").says("20 are likely repeats");
        let estimate = config.json(&["recover", "--dry-run"]);
        let condition = estimate["narrow_with"].as_str().unwrap();
        question.says("--where").says(condition);
        config.run(&["recover", "--yes", "--where", condition]).success();
        f.delivered().exactly_once();
    }
}

#[test]
fn where_the_log_serves_alone_recover_asks_about_the_events_of_the_log() {
    let f = Fixture::new();
    deliver_and_stop(&f, &f.config());
    insert_numbers(&f, "a", 1..=7);
    f.db.execute("DELETE FROM outbox");
    drop_only_the_relays_slot(&f);
    assert_eq!(f.config().json(&["recover", "--dry-run"])["rows"], 7);
    f.config().run(&["recover"]).exited(2).says("about 7 events");
    assert_eq!(f.config().json(&["recover", "--yes"])["from_log"], 7);
}

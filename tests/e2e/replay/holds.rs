//! Rewinds, and replays into compacted topics.

use outboxd_tests::{Fixture, Signal};

use super::*;

/// Each key's last value is that of its last row.
#[track_caller]
pub(crate) fn assert_nothing_stale(f: &Fixture) {
    f.wait_until_confirmed();
    f.db.wait_until("NOT EXISTS (SELECT FROM outboxd.parked) AND NOT EXISTS (SELECT FROM outboxd.hold)");
    let newest =
        f.db.rows("SELECT DISTINCT ON (1) aggregate_id, payload FROM outbox ORDER BY 1, created_at DESC");
    let newest = newest.iter().map(|row| (row[0].as_str(), row[1].as_str())).collect();
    assert_eq!(last_values(&f.kafka.read(&f.events())), newest);
}

#[test]
fn a_deleted_topic_is_rebuilt_in_order_under_live_load() {
    for (delivery, source) in
        [("at-least-once", "--since=1h"), ("exactly-once", "--since=1h"), ("at-least-once", "--from-table")]
    {
        let f = Fixture::new();
        let config = f.config().set("delivery", delivery);
        let mut relay = config.start();
        let writers = f.load().writers(2).rate(300).start();
        f.records(500);

        let prepared = replay(&config, &[source, "--topic", &f.events(), "--rewind", "--prepare"]).success();
        relay.freeze();
        rewrite_topic(&f, &[], Vec::clear);
        relay.thaw();
        writers.wait_for_more(100);
        resume(&f, &prepared).success();
        writers.wait_for_more(100);
        writers.stop();

        f.delivered().exactly_once();
        let report = config.json(&["verify"]);
        assert_eq!((&report["faults"], &report["late"]), (&0.into(), &0.into()), "{report}");
    }
}

#[test]
fn held_events_follow_a_rebuilt_topics_new_number_of_partitions() {
    let f = Fixture::new();
    let config = f.config();
    let mut relay = config.start();
    f.write(50);
    f.delivered();
    let prepared =
        replay(&config, &["--since=1h", "--topic", &f.events(), "--rewind", "--prepare"]).success();
    f.write(50);
    f.wait_until_confirmed();
    relay.freeze();
    f.kafka.delete_topic(&f.events());
    f.kafka.create_topic(&f.events(), 12, &[]);
    relay.thaw();
    resume(&f, &prepared).success();
    f.write(50);

    f.delivered().exactly_once();
    let report = config.json(&["verify"]);
    assert_eq!((&report["faults"], &report["matched"]), (&0.into(), &150.into()), "{report}");
}

#[test]
fn a_rewind_after_the_topic_was_recreated_ends_in_order_and_verifies() {
    let f = Fixture::new();
    let config = f.config();
    let mut relay = config.start();
    let writers = f.load().rate(300).start();
    f.records(300);
    // Deleting it under a running relay makes the broker forget the producer, and order is not promised then.
    relay.stop();
    f.kafka.delete_topic(&f.events());
    let _relay = config.start();
    f.records(100);
    replay(&config, &["--since", "1h", "--rewind"]).success();
    writers.wait_for_more(100);
    writers.stop();

    assert_nothing_stale(&f);
    let mut records = f.kafka.read(&f.events());
    let mut rewound = std::collections::HashSet::new();
    records.retain(|record| {
        record.header(MARK).is_some() && rewound.insert(record.partition)
            || rewound.contains(&record.partition)
    });
    let mut checker = f.checker();
    records.iter().for_each(|record| checker.record(record));
    checker.report().assert_clean();
    assert_eq!(config.json(&["verify"])["faults"], 0);
}

#[test]
fn a_plain_replay_holds_a_compacted_topic_by_itself_and_may_not_stop_short() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 3, COMPACTED);
    let config = f.config();
    let _relay = config.start();
    let writers = f.load().keys(5).rate(200).start();
    let id = f.records(200)[0].id().to_owned();
    for short in [["--id", &id], ["--until", "0"]] {
        replay(&config, &[&["--since", "1h"], &short[..]].concat()).exited(1).says("is compacted");
    }
    assert_eq!(replayed(&f.kafka.read(&f.events())).len(), 0);

    let mut replay = config.spawn(&["replay", "--yes", "--since", "1h", "--rate", "200"]);
    f.db.wait_until("EXISTS (SELECT FROM outboxd.parked WHERE cause = 'held')");
    writers.stop();
    replay.wait().success();
    assert_nothing_stale(&f);
}

#[test]
fn a_killed_rewind_keeps_its_hold_until_it_is_completed_or_given_up() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, COMPACTED);
    let config = f.config();
    let _relay = config.start();
    insert_numbers(&f, "a", 1..=100);
    let after_100 = checkpoint(&f);
    let interrupt = |signal| {
        let sent = f.kafka.read(&f.events()).len();
        let mut slow =
            config.spawn(&["replay", "--yes", "--json", "--since", "1h", "--rewind", "--rate", "2"]);
        f.records(sent + 1);
        config.run(&["replay", "--release", "--yes"]).exited(1).says("another replay");
        slow.signal(signal);
        slow.wait()
    };

    interrupt(Signal::KILL);
    insert_numbers(&f, "a", [101]);
    f.db.wait_until("EXISTS (SELECT FROM outboxd.parked WHERE cause = 'held')");
    for partial in [&["--from-lsn", &after_100][..], &["--since", "1h", "--key", "b"]] {
        replay(&config, &[partial, &["--rewind"]].concat())
            .exited(1)
            .says("this command completes: outboxd replay");
    }
    replay(&config, &["--since", "1h", "--to-lsn", &after_100]).exited(1).says("is compacted");
    assert_eq!(f.db.count("outboxd.hold WHERE reason LIKE '%--rewind'"), 1);
    let interrupted = interrupt(Signal::TERM).exited(1);
    assert_eq!(interrupted.json()["holding"], true);
    resume(&f, &interrupted).success();
    assert_nothing_stale(&f);
    assert!(numbers(&f.kafka.read(&f.events())).ends_with(&(1..=101).collect::<Vec<_>>()));

    replay(&config, &["--since", "1h", "--rewind", "--prepare"]).success();
    insert_numbers(&f, "a", [102]);
    config.run(&["replay", "--release", "--yes"]).success().says("every topic");
    assert_nothing_stale(&f);
}

#[test]
fn a_rewind_needs_no_running_relay_except_in_exactly_once_mode() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, COMPACTED);
    let config = f.config();
    let mut relay = config.start();
    insert_numbers(&f, "a", 1..=2);
    f.records(2);
    relay.stop();
    f.wait_until_slot_is_free();
    insert_numbers(&f, "a", [3]);

    let rewind = ["--since", "1h", "--rewind"];
    replay(&config.clone().set("delivery", "exactly-once"), &rewind).exited(1).says("start `outboxd run`");
    assert_eq!(f.db.count("outboxd.hold"), 0);
    replay(&config, &rewind).success();
    let _relay = config.start();
    assert_eq!(numbers(&f.records(5)), [1, 2, 1, 2, 3]);
}

#[test]
fn rows_never_replace_the_newer_value_of_a_row_that_is_gone() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, COMPACTED);
    let config = f.config();
    let _relay = config.start();
    insert_numbers(&f, "a", 1..=3);
    f.records(3);
    f.db.execute("DELETE FROM outbox WHERE payload = '1'");
    replay(&config, &["--from-table"]).success();
    f.db.execute("DELETE FROM outbox WHERE payload = '3'");
    replay(&config, &["--from-table"]).exited(1).says("stale values");
    assert_eq!(numbers(&f.kafka.read(&f.events())), [1, 2, 3, 2, 3]);
    assert_eq!(f.db.count("outboxd.hold"), 0);
}

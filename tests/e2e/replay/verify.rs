//! `verify`, and its repairs.

use std::time::Duration;

use outboxd_tests::{Fixture, Record, block_on};
use rdkafka::admin::AdminOptions;
use rdkafka::{Offset, TopicPartitionList};
use serde_json::Value;

use super::*;

/// Asserts the exit code and every count that is not zero, and returns the report.
#[track_caller]
fn verify(config: &Config, options: &[&str], code: i32, counts: &[(&str, u64)]) -> Value {
    let mut verify = config.spawn(&[&["verify", "--json", "--yes"], options].concat());
    let report = verify.wait_within(Duration::from_secs(500)).exited(code).json();
    let numbers =
        report.as_object().unwrap().iter().filter_map(|(name, count)| Some((name.as_str(), count.as_u64()?)));
    let found: BTreeMap<_, _> =
        numbers.filter(|(name, count)| *count > 0 && !["events", "faults"].contains(name)).collect();
    assert_eq!(found, counts.iter().copied().collect(), "{options:?}: {report}");
    report
}

/// Has the relay deliver what `write` commits, and stops it.
fn deliver(f: &Fixture, write: impl FnOnce()) {
    let mut relay = f.config().start();
    write();
    f.wait_until_confirmed();
    relay.stop();
}

pub(crate) fn finds_one_of_each_fault_and_repairs_only_the_missing(f: &Fixture, events: u64) {
    deliver(f, || f.load().rows(events / 100).write(events));
    let mut ids = Vec::new();
    rewrite_topic(f, &[], |records| {
        let third = records.len() / 3;
        ids = [third, 2 * third, 7].map(|index| records[index].id().to_owned()).into();
        records[2 * third].value = Some(b"{}".into());
        records.push(records[7].clone());
        records.remove(third);
    });

    let (config, faults) =
        (f.config(), [("matched", events - 2), ("missing", 1), ("different", 1), ("repeated", 1)]);
    for source in [&[][..], &["--from-table"]] {
        let report = verify(&config, source, 1, &faults);
        let named: Vec<_> =
            report["examples"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap()).collect();
        assert_eq!(named, ids);
        assert_eq!(report["examples"][1]["detail"], "value");
    }
    verify(&config, &["--repair"], 1, &[&faults[..], &[("repaired", 1)]].concat());
    let records = f.kafka.read(&f.events());
    assert_eq!(records.len() as u64, events + 1);
    assert_eq!(replayed(&records).iter().map(Record::id).collect::<Vec<_>>(), [&ids[0]]);
}

#[test]
fn finds_one_missing_one_altered_and_one_repeated_event_where_the_counts_agree() {
    finds_one_of_each_fault_and_repairs_only_the_missing(&Fixture::new(), 3000);
}

#[test]
fn names_what_differs_and_what_is_out_of_order() {
    let f = Fixture::new();
    deliver(&f, || {
        insert_numbers(&f, "a", 1..=6);
        f.insert_for(&f.topic("other"), "a", "7");
    });
    rewrite_topic(&f, &[], |records| {
        records[0].key = Some(b"b".into());
        records[1].partition = (records[1].partition + 1) % 3;
        records[2].topic = f.topic("other");
        records.swap(3, 4);
    });
    let report = verify(&f.config(), &[], 1, &[("matched", 4), ("different", 3), ("out_of_order", 1)]);
    let details: Vec<_> =
        report["examples"].as_array().unwrap().iter().map(|it| it["detail"].as_str()).collect();
    assert_eq!(details, [Some("key"), Some("partition"), Some("topic"), None]);
    f.config().run(&["verify"]).exited(1).says("1  out of order").says("Faults: 4.");
    verify(&f.config(), &["--topic", &f.topic("other")], 0, &[("matched", 1), ("unknown", 1)]);
}

#[test]
fn repeats_are_faults_only_in_exactly_once_mode_and_a_repair_leaves_none() {
    let f = Fixture::new();
    deliver(&f, || insert_numbers(&f, "a", 1..=3));
    rewrite_topic(&f, &[], |records| records[0] = records[1].clone());
    let config = f.config();
    config.run(&["verify", "--repair"]).exited(2).says("--yes");
    verify(&config, &["--repair"], 0, &[("matched", 2), ("missing", 1), ("repeated", 1), ("repaired", 1)]);
    let counts = [("matched", 3), ("repeated", 1), ("late", 1), ("replayed", 1)];
    verify(&config, &[], 0, &counts);
    verify(&config.set("delivery", "exactly-once"), &[], 1, &counts);
}

#[test]
fn tells_lost_from_in_flight_parked_and_expired() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[("max.message.bytes", "2000")]);
    deliver(&f, || {
        insert_numbers(&f, "a", 1..=6);
        f.insert("b", &format!("\"{}\"", "x".repeat(3000)));
        insert_numbers(&f, "b", [7]);
    });
    rewrite_topic(&f, &[], |records| _ = records.remove(4));
    let mut before = TopicPartitionList::new();
    before.add_partition_offset(&f.events(), 0, Offset::Offset(2)).unwrap();
    block_on(f.kafka.admin().delete_records(&before, &AdminOptions::new())).unwrap();
    f.insert_for(&f.topic("unborn"), "a", "8");

    for source in [&[][..], &["--from-table"]] {
        verify(
            &f.config(),
            source,
            1,
            &[("matched", 3), ("missing", 1), ("expired", 2), ("parked", 2), ("in_flight", 1)],
        );
    }
    assert_eq!(f.topics(), [f.events()], "verify has created a topic");
}

#[test]
fn is_clean_under_live_load() {
    let f = Fixture::new();
    let config = f.config().set("delivery", "exactly-once");
    let _relay = config.start();
    let writers = f.load().messy().start();
    for source in [&["verify"][..], &["verify", "--from-table"]].repeat(2) {
        writers.wait_for_more(100);
        let report = config.json(source);
        assert!(report["faults"] == 0 && report["events"].as_u64() >= Some(100), "{report}");
    }
}

#[test]
fn repairs_a_compacted_topic_only_where_the_last_value_is_lost() {
    for source in [&[][..], &["--from-table"]] {
        let f = Fixture::new();
        f.kafka.create_topic(&f.events(), 1, COMPACTED);
        deliver(&f, || ["a", "b"].iter().for_each(|key| insert_numbers(&f, key, 1..=3)));
        rewrite_topic(&f, COMPACTED, |records| *records = vec![records[2].clone(), records[4].clone()]);
        let _relay = f.config().start();
        let counts = [("matched", 2), ("compacted", 3), ("missing", 1), ("repaired", 1)];
        verify(&f.config(), &[source, &["--repair"]].concat(), 0, &counts);
        let records = f.kafka.read(&f.events());
        assert_eq!((records.len(), last_values(&records)), (3, [("a", "3"), ("b", "3")].into()));
        assert_eq!(f.db.count("outboxd.hold"), 0);
    }
}

#[test]
fn before_a_switch_it_compares_the_mapping_with_the_old_relays_records_and_changes_nothing() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[]);
    insert_numbers(&f, "a", 1..=3);
    let sent = f.db.rows("UPDATE outbox SET published_at = now() RETURNING id, payload");
    insert_numbers(&f, "a", [4]);
    let record = |row: &Vec<String>| Record {
        topic: f.events(),
        key: Some(b"a".into()),
        value: Some(row[1].clone().into()),
        // Not every relay sends an id.
        headers: (row[1] != "2")
            .then(|| ("id".to_owned(), Some(row[0].clone().into())))
            .into_iter()
            .collect(),
        ..Record::default()
    };
    f.kafka.produce(&sent.iter().map(record).collect::<Vec<_>>());

    let config = f.config().outbox(
        r#"pending = "published_at IS NULL"
           after_publish = { set = "published_at = now()" }"#,
    );
    verify(&config, &["--from-table"], 0, &[("matched", 3), ("in_flight", 1)]);
    verify(&config, &["--from-table", "--where", "payload = '1'"], 0, &[("matched", 1), ("unknown", 2)]);
    let other_key = config.clone().set("outbox.key", "{aggregate_type}");
    verify(
        &other_key,
        &["--from-table"],
        1,
        &[("different", 2), ("missing", 1), ("unknown", 1), ("in_flight", 1)],
    );
    config.run(&["verify"]).exited(2).says("--from-table");
    assert!(f.db.holds("to_regnamespace('outboxd') IS NULL"));
    assert_eq!(f.db.count("pg_replication_slots WHERE database = current_database()"), 0);
}

#[test]
fn after_a_gap_the_log_proves_nothing_and_the_table_shows_what_was_missed() {
    let f = Fixture::new();
    deliver(&f, || insert_numbers(&f, "a", [1]));
    f.wait_until_slot_is_free();
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}')", f.name));
    insert_numbers(&f, "a", [2]);
    f.config().run(&["verify"]).exited(3).says("outboxd recover");
    verify(&f.config(), &["--from-table"], 1, &[("matched", 1), ("missing", 1)]);
}

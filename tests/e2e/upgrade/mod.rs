//! What a released version has stored opens whole.

use outboxd_tests::{Config, Fixture, Record};

use crate::marking::MARK;

/// The note that version 1 committed to Kafka with its last transaction.
const NOTE: &str = r#"{"backfill":0,"last_event":{"commit_lsn":"$commit_lsn","committed_at":$committed_at,"ordinal":0,"xid":$commit_xid},"parked":4,"released":[],"system_id":"$system_id","term":7062180596189282862,"timeline":1}"#;

/// The values for the words in the stored state. The last three come from the Begin message of the last
/// transaction in the slot.
const VALUES: &str = "SELECT json_each_text(to_json(v)) FROM (
    SELECT current_database() AS name, system_identifier AS system_id, confirmed_flush_lsn AS lsn, p.xmin AS xid,
        p.oid AS publication_oid, p.xmin AS publication_xmin, o.prrelid AS outbox_oid, o.oid AS outbox_membership,
        s.prrelid AS second_oid, s.oid AS second_membership, last.xid AS commit_xid,
        '0/0'::pg_lsn + ('x' || encode(substring(data FROM 2 FOR 8), 'hex'))::bit(64)::bigint AS commit_lsn,
        ('x' || encode(substring(data FROM 10 FOR 8), 'hex'))::bit(64)::bigint + 946684800000000 AS committed_at
    FROM pg_control_system(), pg_replication_slots, pg_publication p, pg_publication_rel o, pg_publication_rel s, (
        SELECT xid, data FROM pg_logical_slot_peek_binary_changes(current_database(), NULL, NULL,
            'proto_version', '1', 'publication_names', current_database())
        WHERE get_byte(data, 0) = ascii('B') ORDER BY lsn DESC LIMIT 1) last
    WHERE slot_name = current_database() AND o.prrelid = 'outbox'::regclass AND s.prrelid = 'second'::regclass) v";

fn insert(f: &Fixture, number: u32, key: &str, topic: &str) {
    f.db.execute(&format!(
        "INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload)
         VALUES ('00000000-0000-0000-0000-{number:012}', 'test', '{key}', '{topic}', '{number}')"
    ));
}

/// A pipeline whose relay was killed. Event 1 is sent and owes its mark, 2 is refused, 3 is queued behind it,
/// 4 is dropped, and 6 is held for a rewind. Kafka has committed 7 and 8, which the checkpoint does not show.
/// The two rows of table `second` wait in the backfill.
fn left_by_version_1() -> (Fixture, Config) {
    let f = Fixture::with_own_postgres();
    for (number, key, topic) in
        [(1, "owed", "events"), (2, "a", "new"), (3, "a", "events"), (4, "b", "new"), (6, "c", "held")]
    {
        insert(&f, number, key, topic);
    }
    f.db.execute(&format!(
        "CREATE TABLE second (id int PRIMARY KEY, payload text, sent_at timestamptz);
         INSERT INTO second VALUES (1, 'backfill'), (2, 'backfill');
         CREATE PUBLICATION {} FOR TABLE outbox, second WITH (publish = 'insert', publish_via_partition_root = true);
         CREATE SCHEMA outboxd; {}",
        f.name,
        include_str!("../../../sql/migrations/0001_state.sql"),
    ));
    f.db.execute("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')");
    f.db.execute(
        "SELECT pg_copy_logical_replication_slot(current_database(), current_database() || '_replay')",
    );
    insert(&f, 7, "d", "events");
    insert(&f, 8, "d", "events");

    let values = f.db.rows(&format!("SELECT (pair).key, (pair).value FROM ({VALUES}) pairs(pair)"));
    let fill = |text: &str| {
        values.iter().fold(text.to_owned(), |text, pair| text.replace(&format!("${}", pair[0]), &pair[1]))
    };
    f.db.execute(&fill(include_str!("state_1.sql")));
    let topic = format!("outboxd.{}.35673e8731e5971f", f.name);
    f.kafka.create_topic(&topic, 1, &[("cleanup.policy", "compact")]);
    f.kafka.produce(&[Record {
        topic,
        key: Some("position".into()),
        value: Some(fill(NOTE).into()),
        ..Record::default()
    }]);
    f.kafka.create_topics(&["events", "new", "held"].map(|name| f.topic(name)), 1, &[]);

    let second = format!(
        "[[outbox]]\ntable = 'second'\ntopic = '{}'\npending = 'sent_at IS NULL'\nafter_publish = {{ set = 'sent_at = now()' }}",
        f.events()
    );
    let config = f.config().set("delivery", "exactly-once").set("outbox.topic", f.topic("{event_type}"));
    (f, config.outbox(MARK).with(&second))
}

#[track_caller]
fn assert_values(f: &Fixture, topic: &str, expected: &[&str]) {
    f.wait_until_confirmed();
    let records = f.kafka.wait_for(&f.topic(topic), expected.len());
    assert_eq!(records.iter().map(Record::value_text).collect::<Vec<_>>(), expected);
}

#[test]
fn state_of_version_1_is_read_as_it_is_and_upgraded_whole() {
    let (f, config) = left_by_version_1();
    assert_eq!(config.json(&["status"])["parked"], 3);
    config.run(&["check"]).success();
    config.run(&["parked", "list", "--dropped"]).success().says("test data");
    assert!(f.db.holds("SELECT max(version) = 1 FROM outboxd.migration"));

    insert(&f, 9, "d", "events");
    insert(&f, 10, "c", "held");
    let relay = config.start();
    assert_eq!(relay.logged("upgraded schema outboxd"), 1);
    assert_values(&f, "events", &["backfill", "backfill", "9"]);
    assert_values(&f, "held", &[]);
    let pending = "SELECT array_agg(payload::int ORDER BY id) FROM outbox WHERE published_at IS NULL";
    f.db.wait_until(&format!("({pending}) = '{{2,3,4,6,10}}' AND (SELECT count(sent_at) FROM second) = 2"));

    config.run(&["replay", "--release", "--yes"]).success();
    assert_values(&f, "held", &["\"held\"", "10"]);
    config.run(&["parked", "retry"]).success();
    assert_values(&f, "new", &["\"refused\""]);
    assert_values(&f, "events", &["backfill", "backfill", "9", "\"queued\""]);
    f.db.wait_until(&format!("({pending}) = '{{4}}'"));
    config
        .run(&["parked", "show", "--dropped", "00000000-0000-0000-0000-000000000004"])
        .success()
        .says("dropped");
}

//! What consumers see: partitions, payload bytes, trace context and CloudEvents.

use std::{collections::BTreeMap, fs, process::Command};

use outboxd_tests::{Fixture, Process, block_on, repository};
use rdkafka::producer::{FutureProducer, FutureRecord};

const KEYS: usize = 1000;

fn placement(f: &Fixture, topic: &str) -> BTreeMap<String, i32> {
    let records = f.kafka.wait_for(topic, KEYS);
    records.iter().map(|record| (record.key_text().into(), record.partition)).collect()
}

#[test]
fn keys_land_where_the_old_producer_put_them() {
    let f = Fixture::empty();
    f.db.execute(&format!(
        "CREATE TABLE keys AS SELECT n AS id, left(md5(n::text), n % 9) || 'é' || n AS key FROM generate_series(1, {KEYS}) n"
    ));
    let keys = f.db.column("SELECT key FROM keys");
    // librdkafka has its own implementation of each.
    let partitioners =
        [("murmur2", "murmur2_random"), ("crc32", "consistent_random"), ("fnv1a", "fnv1a_random")];
    let mut config = f.config().unset("outbox");
    for (ours, theirs) in partitioners {
        let (old, new) = (f.topic(theirs), f.topic(ours));
        [&old, &new].into_iter().for_each(|topic| f.kafka.create_topic(topic, 10, &[]));
        let producer: FutureProducer = f.kafka.client_config().set("partitioner", theirs).create().unwrap();
        let sent =
            keys.iter().map(|key| producer.send_result(FutureRecord::to(&old).key(key).payload("")).unwrap());
        for delivery in sent.collect::<Vec<_>>() {
            block_on(delivery).unwrap().unwrap();
        }
        f.db.execute(&format!("CREATE TABLE {ours} AS TABLE keys"));
        config = config.with(&format!(
            "outbox = [{{ table = '{ours}', topic = '{new}', key = '{{key}}', value = '', partitioner = '{ours}', pending = true }}]"
        ));
    }
    let _relay = config.start();
    for (ours, theirs) in partitioners {
        assert!(
            placement(&f, &f.topic(ours)) == placement(&f, &f.topic(theirs)),
            "{ours} places keys elsewhere"
        );
    }
}

#[test]
fn the_default_partitioner_is_the_java_clients() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 10, &[]);
    let _relay = f.config().start();
    let expected = [("354afe16-939a-4ea8-8e17-8bb0840b6886", 4), ("f562ac3b-2224-4e25-a0ab-56094e10c239", 5)];
    for (key, _) in expected {
        f.insert(key, "{}");
    }
    assert_eq!(
        f.records(2).iter().map(|record| (record.key_text(), record.partition)).collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn payload_bytes_are_untouched_from_the_table_and_from_the_wal() {
    const DOCUMENT: &str =
        r#"{"a": [],  "n": null, "big": 123456789012345678901234567890, "f": 1.50, "s": "é😀\n", "a": {}}"#;
    let f = Fixture::empty();
    // Settings that would change how values print.
    f.db.execute(&format!(
        "ALTER DATABASE {0} SET bytea_output = escape; ALTER DATABASE {0} SET client_encoding = LATIN1",
        f.name
    ));
    let every_byte: Vec<u8> = (0..=255).collect();
    let normalized: String = f.db.value(&format!("SELECT '{DOCUMENT}'::jsonb"));
    let cases = [
        ("json", DOCUMENT.into(), DOCUMENT.as_bytes()),
        ("jsonb", DOCUMENT.into(), normalized.as_bytes()),
        ("text", DOCUMENT.into(), DOCUMENT.as_bytes()),
        ("bytea", format!(r"\x{}", hex::encode(&every_byte)), &every_byte),
    ];
    let mut config = f.config().unset("outbox");
    for (kind, literal, _) in &cases {
        f.db.execute(&format!("CREATE TABLE of_{kind} AS SELECT 1 AS id, '{literal}'::{kind} AS payload"));
        config = config.with(&format!(
            "outbox = [{{ table = 'of_{kind}', topic = '{}', pending = true }}]",
            f.topic(kind)
        ));
    }
    let _relay = config.start();
    for (kind, literal, bytes) in &cases {
        f.db.execute(&format!("INSERT INTO of_{kind} VALUES (2, '{literal}')"));
        for record in f.kafka.wait_for(&f.topic(kind), 2) {
            assert_eq!(record.value.as_deref(), Some(*bytes), "{kind}");
        }
    }
}

#[test]
fn the_trace_context_arrives_with_a_minimal_configuration() {
    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let f = Fixture::new();
    let _relay = f.config().start();
    f.db.execute(&format!(
        r#"INSERT INTO outbox (aggregate_type, aggregate_id, event_type, headers)
           VALUES ('order', 'k', '{}', '{{"traceparent": "{PARENT}", "tracestate": "a=1,b=2"}}')"#,
        f.events()
    ));
    let record = f.records(1).remove(0);
    assert_eq!((record.header("traceparent"), record.header("tracestate")), (Some(PARENT), Some("a=1,b=2")));
    assert_eq!(record.value, None);
}

#[test]
fn the_manuals_cloudevents_configuration_is_read_by_the_java_sdk() {
    let manual = fs::read_to_string(repository().join("docs/mapping.md")).unwrap();
    let example = manual.split("## CloudEvents").nth(1).and_then(|rest| rest.split("```").nth(1)).unwrap();
    let f = Fixture::new();
    let _relay = f.config().unset("outbox").with(example.trim_start_matches("toml")).start();
    let id: String = f.db.value(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, created_at)
         VALUES ('{}', '42', 'com.shop.paid', '[7]', '2024-03-01 12:00:00.5+02') RETURNING id",
        f.events()
    ));
    f.records(1);
    let mut consumer = Command::new(repository().join("scripts/server"));
    consumer.args(["cloudevent", &f.kafka.brokers(), &f.events()]);
    Process::spawn("cloudevent", &consumer, &f.dir)
        .wait_within(outboxd_tests::PATIENCE * 5)
        .success()
        .says(&format!("id='{id}', source=/shop/{}, type='com.shop.paid'", f.events()))
        .says("datacontenttype='application/json', subject='42', time=2024-03-01T10:00:00.500Z")
        .says(&format!("value={:?}", b"[7]"));
}

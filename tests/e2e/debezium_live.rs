//! Beside the real Debezium: taking over its slot, and matching its bytes.

use std::collections::HashMap;

use outboxd_tests::{Connect, Fixture, Isolation, Kafka, Postgres, Record};
use serde_json::{Value, json};

use crate::init::{run_written, written};

fn init_from(f: &Fixture, connector: &Value) {
    f.dir.write("connector.json", connector.to_string());
    let args = ["init", "--from-debezium", "connector.json", "--force", "--postgres", &f.db.url()];
    f.outboxd(&args).success();
}

fn with(mut connector: Value, settings: &Value) -> Value {
    for (key, value) in settings.as_object().unwrap() {
        connector[key.replace("router.", "transforms.outbox.")] = value.clone();
    }
    connector
}

#[test]
fn a_slot_is_taken_over_under_load_and_handed_back() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 12, &[]);
    let connect = Connect::start(&f.kafka);
    // A stock worker's converter, which puts a schema into every key and so decides its partition.
    let config =
        with(f.debezium_config(), &json!({ "key.converter": "org.apache.kafka.connect.json.JsonConverter" }));
    let connector = connect.add("outbox", &config);
    connector.wait_until_streaming(&f);
    let writers = f.load().messy().start();
    f.records(500);
    init_from(&f, &config);
    connector.stop();
    f.wait_until_slot_is_free();
    writers.wait_for_more(100);

    let mut relay = f.spawn(&["run"]);
    relay.wait_for_log("streaming");
    writers.wait_for_more(500);
    f.wait_until_confirmed();
    relay.stop();
    f.wait_until_slot_is_free();
    f.outboxd(&["teardown", "--yes"]).success();
    assert_eq!(
        f.db.column("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"),
        [f.name.as_str()]
    );
    writers.wait_for_more(100);

    // Under a new name it has no stored offset, and so reads on from the slot.
    connect.add("outbox-again", &config).wait_until_streaming(&f);
    writers.stop();
    f.delivered();
    let records = f.records(1);
    let by_outboxd = records.iter().filter(|record| record.header("outboxd-position").is_some()).count();
    assert!(by_outboxd >= 600 && records.len() - by_outboxd >= 500, "{by_outboxd} of {}", records.len());
    let mut partitions = HashMap::new();
    for record in &records {
        assert_eq!(*partitions.entry(&record.key).or_insert(record.partition), record.partition);
    }
    assert!(partitions.len() as u64 <= f.db.value("SELECT count(DISTINCT aggregate_id) FROM outbox"));
}

const TABLE: &str = r#"
    CREATE TYPE mood AS ENUM ('ok', 'bad');
    CREATE DOMAIN code AS varchar(8);
    CREATE TABLE outbox (
        id bigserial PRIMARY KEY, event_type text NOT NULL, aggregate_id varchar(40) NOT NULL DEFAULT 'it''s',
        payload json NOT NULL, body text DEFAULT md5('x'), bin bytea, small smallint NOT NULL DEFAULT 7, serial serial,
        mood mood, code code, fixed char(4), real real, double float8, money numeric(30, 4), free numeric,
        ts0 timestamp(0), tz timestamptz(3), day date, ints int[], flags bool[], texts text[], ip inet, flag bool,
        tz0 timestamptz(0), tiny numeric(20, 9))"#;
const ROWS: &str = r#"
    INSERT INTO outbox VALUES
        (1, 'a', 'k', '{"a": [1, "é😀"]}', E'\t\x1f</>', '\x00ff', -3, 5, 'ok', 'c', 'ab', 0.1, 12345678.9,
         -12345678901234567890.1234, 0.00100, '1901-02-03 04:05:06', '2024-03-01 00:00:00.5+02', '1066-10-14',
         '{1,NULL}', '{t,f}', ARRAY['a"b\c', NULL, '', E'x\ny'], '10.0.0.1', true,
         '2024-03-01 00:00:00+00', -0.00000012),
        (2, 'a', '', '{}', '', '', 0, 6, 'bad', '', '', 1e-5, 100, 0, -1200, '9999-12-31 23:59:59',
         '1970-01-01 00:00:00+00', '9999-12-31', '{}', '{}', '{}', '::1', false,
         '2024-03-01 00:00:01+00', 0)"#;
const EXTRAS: &str =
    "bin small mood code fixed real double money free ts0 tz day ints flags texts ip flag tz0 tiny";

/// Types and settings that the recorded cases leave out.
fn variants() -> Vec<Value> {
    const JSON: &str = "org.apache.kafka.connect.json.JsonConverter";
    let placed =
        |place: &str| EXTRAS.split(' ').map(|name| format!("{name}:{place}")).collect::<Vec<_>>().join(",");
    let both = format!("{},{},small:header:bin", placed("envelope"), placed("header"));
    let schemas = |key, payload| {
        json!({ "key.converter": JSON, "value.converter": JSON, "binary.handling.mode": "bytes",
                "router.table.field.event.key": key, "router.table.field.event.payload": payload })
    };
    vec![
        json!({ "value.converter": JSON, "value.converter.schemas.enable": "false",
                "router.table.field.event.key": "money", "router.table.fields.additional.placement": both }),
        json!({ "value.converter": JSON, "value.converter.schemas.enable": "false", "binary.handling.mode": "hex",
                "decimal.handling.mode": "string", "router.table.field.event.key": "flag",
                "router.table.fields.additional.placement": both }),
        schemas("aggregate_id", "payload"),
        schemas("small", "body"),
        schemas("serial", "bin"),
        json!({ "value.converter": "io.debezium.converters.BinaryDataConverter", "key.converter": JSON,
                "key.converter.schemas.enable": "false", "value.converter.delegate.converter.type": JSON,
                "value.converter.delegate.converter.type.schemas.enable": "false",
                "header.converter": "org.apache.kafka.connect.storage.StringConverter",
                "router.table.field.event.key": "tz",
                "router.table.fields.additional.placement": "flag:header, tiny:header, ts0:header:at" }),
    ]
}

#[test]
fn other_types_and_settings_match_byte_for_byte() {
    // A server of its own, since Debezium's start holds a transaction open.
    let f = Fixture::empty_on(Postgres::start(), Kafka::shared());
    f.db.execute(TABLE);
    let connect = Connect::start(&f.kafka);
    let variants: Vec<_> = variants().iter().map(|settings| with(f.debezium_config(), settings)).collect();
    for (index, variant) in variants.iter().enumerate() {
        let name = format!("debezium{index}");
        let own = json!({ "slot.name": name, "publication.name": "everything", "topic.prefix": name, "router.route.topic.replacement": f.topic(&name) });
        connect.add(&name, &with(variant.clone(), &own)).wait_until_streaming(&f);
    }
    f.db.execute(ROWS);
    let comparable = |topic: &str| {
        let records = f.kafka.reader(Isolation::ReadCommitted).wait_for(&[f.topic(topic)], 2);
        let text = |bytes: Option<Vec<u8>>| bytes.map(|bytes| String::from_utf8(bytes).unwrap());
        let parts = |record: Record| {
            let ours = |name: &str| name.starts_with("outboxd-") || name.starts_with("__debezium.");
            let headers = record.headers.into_iter().filter(|(name, _)| !ours(name));
            let headers: Vec<_> = headers.map(|(name, value)| (name, text(value))).collect();
            (record.partition, text(record.key), text(record.value), headers)
        };
        records.into_iter().map(parts).collect::<Vec<_>>()
    };
    let mut differences = Vec::new();
    for (index, variant) in variants.into_iter().enumerate() {
        let topic = format!("outboxd{index}");
        let own = json!({ "publication.name": null, "slot.name": null,  "snapshot.mode": "initial", "router.route.topic.replacement": topic });
        init_from(&f, &with(variant, &own));
        // Debezium's publication is FOR ALL TABLES.
        f.dir.write("outboxd.toml", written(&f).replace("[postgres]", "[postgres]\nshare_state = true"));
        let mut relay = run_written(&f);
        let (ours, theirs) = (comparable(&topic), comparable(&format!("debezium{index}")));
        differences.extend((ours != theirs).then(|| format!("outboxd:  {ours:?}\nDebezium: {theirs:?}")));
        relay.stop();
        f.wait_until_slot_is_free();
        f.outboxd(&["teardown", "--yes", "--config", "isolated.toml"]).success();
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

//! The recorded runs in `tests/debezium`, from `init --from-debezium` to records read from Kafka.

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    thread,
    time::{SystemTime, UNIX_EPOCH},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use outboxd_tests::{Fixture, Isolation, Record, repository};
use serde_json::{Value, json};

use crate::init::{run_written, written};

const PARTITIONS: i32 = 12;
/// Cases mostly wait, so several run at once.
const AT_ONCE: usize = 6;

#[test]
fn records_are_the_same() {
    check_folder("same");
}

#[test]
fn nothing_is_lost_or_altered_where_debezium_would() {
    check_folder("better");
}

#[test]
fn rare_settings_match_or_are_named() {
    check_folder("may-refuse");
}

fn check_folder(folder: &str) {
    let files = fs::read_dir(repository().join("tests/debezium").join(folder)).unwrap();
    let files: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    assert!(!files.is_empty());
    let failed = files.chunks(AT_ONCE).flat_map(|files| {
        thread::scope(|scope| {
            let named = |file: &Path| thread::Builder::new().name(file.display().to_string());
            let cases: Vec<_> =
                files.iter().map(|file| named(file).spawn_scoped(scope, || check(file)).unwrap()).collect();
            files
                .iter()
                .zip(cases)
                .filter_map(|(file, case)| case.join().err().and(file.file_stem()))
                .collect::<Vec<_>>()
        })
    });
    let failed: Vec<_> = failed.collect();
    assert!(failed.is_empty(), "these cases failed: {failed:?}");
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn check(file: &Path) {
    let case: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let instead = &case["instead"];
    let f = Fixture::empty();
    let execute = |member: &str| items(&case[member]).for_each(|sql| f.db.execute(sql.as_str().unwrap()));
    execute("setup_sql");
    f.dir.write("connector.json", json!({ "name": "outbox", "config": case["connector"] }).to_string());
    let init = f.outboxd(&["init", "--from-debezium", "connector.json"]);
    if let Some(setting) = instead["refuses"].as_str() {
        init.exited(2).says(setting);
        return assert!(!f.dir.path().join("outboxd.toml").exists());
    }
    init.success().says(instead["reports"].as_str().unwrap_or("translated"));

    let mut expected: Vec<_> = items(instead.get("sends").unwrap_or(&case["expect"])).collect();
    let topics: BTreeSet<_> =
        expected.iter().map(|record| f.topic(record["topic"].as_str().unwrap())).collect();
    topics.iter().for_each(|topic| f.kafka.create_topic(topic, PARTITIONS, &[]));
    execute("before_sql");
    let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    let mut relay = run_written(&f);
    execute("sql");
    f.wait_until_confirmed();
    relay.stop();

    assert_eq!(f.topics().into_iter().collect::<BTreeSet<_>>(), topics);
    let mut records = f.kafka.reader(Isolation::ReadCommitted).read(&f.topics());
    // A record with no key may be on any partition. The sorts are stable, so order within one counts.
    records.sort_by_key(|record| {
        (record.topic.clone(), record.key.as_ref().map(|_| record.partition), record.offset)
    });
    expected.sort_by_key(|record| (record["topic"].as_str(), record["partition"].as_i64()));
    assert_eq!(records.len(), expected.len(), "{records:?}");
    for (record, expected) in records.iter().zip(expected) {
        assert!(matches(&f, record, expected), "{record:?}\nis not\n{expected}\nwith\n{}", written(&f));
        match expected["timestamp"].as_i64() {
            // librdkafka cannot send 0, which it takes to mean now.
            Some(millis) => assert_eq!(record.timestamp, millis.max(1)),
            None => assert!(record.timestamp >= started),
        }
    }
    check_parked(&f, items(&instead["parks"]).collect());
}

fn check_parked(f: &Fixture, ids: Vec<&Value>) {
    let parked = f.outboxd(&["parked", "list", "--json", "--config", "isolated.toml"]).success().json();
    assert_eq!(items(&parked).map(|event| &event["id"]).collect::<Vec<_>>(), ids, "{parked}");
    assert!(items(&parked).all(|event| event["reason"].as_str().is_some_and(|reason| !reason.is_empty())));
}

fn matches(f: &Fixture, record: &Record, expected: &Value) -> bool {
    let headers: Vec<_> = record.headers.iter().filter(|(name, _)| !name.starts_with("outboxd-")).collect();
    let same_header = |((name, value), expected): (&&(String, _), &Value)| {
        expected[0] == *name && same(f, value, &expected[1])
    };
    record.topic == f.topic(expected["topic"].as_str().unwrap())
        && expected["partition"].as_i64().is_none_or(|partition| partition == i64::from(record.partition))
        && same(f, &record.key, &expected["key"])
        && same(f, &record.value, &expected["value"])
        && headers.len() == items(&expected["headers"]).count()
        && headers.iter().zip(items(&expected["headers"])).all(same_header)
}

fn same(f: &Fixture, bytes: &Option<Vec<u8>>, expected: &Value) -> bool {
    let Some(bytes) = bytes else { return expected.is_null() };
    if let Some(json) = expected["json"].as_str() {
        // Postgres compares numbers digit by digit.
        return f.db.holds(&format!("$j${json}$j$::jsonb = $j${}$j$::jsonb", String::from_utf8_lossy(bytes)));
    }
    expected.as_str().is_some_and(|text| text.as_bytes() == bytes)
        || expected["base64"] == STANDARD.encode(bytes)
        || expected["sha256"] == hex::encode(openssl::sha::sha256(bytes))
}

//! The promises on a healthy Postgres and Kafka, whatever happens to the relay.

use std::collections::HashSet;
use std::time::Duration;

use outboxd_tests::{Fixture, eventually};

#[test]
fn twenty_kills_lose_invent_and_reorder_nothing() {
    let f = Fixture::new();
    let config = f.config();
    let mut relay = config.start();
    let writers = f.load().messy().rate(2000).start();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        writers.wait_for_more(random.u64(1..600));
        relay.kill();
        relay = config.spawn(&["run"]);
    }
    writers.stop();
    f.delivered();
}

#[test]
fn ten_clean_restarts_under_load_repeat_nothing() {
    let f = Fixture::new();
    let config = f.config();
    let mut relay = config.start();
    let writers = f.load().messy().rate(2000).start();
    for _ in 0..10 {
        writers.wait_for_more(100);
        relay.stop();
        relay = config.start();
    }
    writers.stop();
    f.wait_until_confirmed();
    f.delivered().exactly_once();
}

#[test]
fn a_bulk_copy_resumes_in_its_middle_after_kills_and_clean_stops() {
    let f = Fixture::new();
    let config = f.config();
    f.kafka.create_topic(&f.events(), 3, &[]);
    config.start().stop();
    f.load().copy().rows(100_000).write(100_000);
    let sent = || f.kafka.written(&f.events());
    // Slow enough that the transaction outlasts four runs.
    let proxy = f.kafka.proxy();
    proxy.delay(Duration::from_millis(50));
    let slow = config.clone().set("kafka.brokers", proxy.address()).property("batch.num.messages", "100");
    let mut random = fastrand::Rng::with_seed(3);
    let mut run_a_little = || {
        let (enough, relay) = (sent() + random.u64(500..3000), slow.start());
        eventually("more records", || sent() > enough);
        relay
    };

    run_a_little().stop();
    assert_eq!(
        f.db.value::<u64>("SELECT ordinal FROM outboxd.pipeline"),
        sent(),
        "stopped inside the transaction"
    );
    run_a_little().stop();
    assert_eq!(f.check().repeats, 0);
    run_a_little().kill();
    run_a_little().kill();
    let _relay = config.start();
    f.delivered();

    // COPY logs many rows at one LSN, yet consumers may drop repeats by either header.
    let records = f.kafka.read(&f.events());
    let pairs: HashSet<_> =
        records.iter().map(|it| (it.id(), it.header("outboxd-position").unwrap())).collect();
    let positions: HashSet<_> = pairs.iter().map(|(_, position)| position).collect();
    assert_eq!((pairs.len(), positions.len()), (100_000, 100_000));
}

#[test]
fn records_carry_their_id_and_a_position_that_sorts_in_commit_order() {
    let f = Fixture::new();
    let _relay = f.config().start();
    let late = f.begin_insert("k", "2");
    late.execute(&f.insert_sql("k", "3"));
    let first = f.insert("k", "1");
    late.execute("COMMIT");
    let records = f.records(3);
    assert_eq!(records.iter().map(|record| record.value_text()).collect::<Vec<_>>(), ["1", "2", "3"]);
    assert_eq!(records[0].id(), first);
    assert!(records.is_sorted_by(|a, b| a.header("outboxd-position") < b.header("outboxd-position")));
}

#[test]
fn columns_may_come_and_go_and_several_tables_share_a_slot() {
    let f = Fixture::new();
    f.db.execute(
        "CREATE DOMAIN blob AS bytea;
         CREATE TABLE raw (id int, spare text, body blob) PARTITION BY RANGE (id);
         CREATE TABLE raw_low PARTITION OF raw FOR VALUES FROM (0) TO (10);
         CREATE TABLE unrelated (id int)",
    );
    let raw = f.topic("raw");
    let config = f
        .config()
        .with(&format!(r#"outbox = [{{ table = "raw", topic = "{raw}", key = "k", value = "{{body}}" }}]"#));
    config.start().stop();
    f.db.execute(r"INSERT INTO raw VALUES (1, 'x', '\x00ff'); INSERT INTO unrelated VALUES (1)");
    f.db.execute(r"ALTER TABLE raw DROP spare; INSERT INTO raw VALUES (2, '\x02')");
    let _relay = config.start();
    f.db.execute(
        "ALTER TABLE raw ADD extra int; CREATE TABLE raw_high PARTITION OF raw FOR VALUES FROM (10) TO (20)",
    );
    f.db.execute("INSERT INTO raw VALUES (11, NULL, 5)");
    f.insert("k", "{}");

    let values: Vec<_> = f.kafka.wait_for(&raw, 3).into_iter().map(|record| record.value).collect();
    assert_eq!(values, [Some(vec![0, 255]), Some(vec![2]), None]);
    assert_eq!(f.records(1).len(), 1);
}

#[test]
fn text_does_not_follow_the_databases_settings() {
    let f = Fixture::new();
    for setting in [
        "client_encoding = LATIN1",
        "DateStyle = 'SQL, DMY'",
        "TimeZone = 'Asia/Tokyo'",
        "bytea_output = escape",
    ] {
        f.db.execute(&format!("ALTER DATABASE {} SET {setting}", f.name));
    }
    f.db.execute("CREATE TABLE odd (id int, at timestamptz, word text, body bytea)");
    let insert = |id| format!(r"INSERT INTO odd VALUES ({id}, '2024-03-04 00:00Z', U&'\00E9', '\x00ff')");
    f.db.execute(&insert(1));
    let config = f.config().outbox(&format!(
        r#"table = "odd"
           topic = "{}"
           key = "{{at}} {{word}}"
           value = "{{body}}"
           pending = "true""#,
        f.events()
    ));
    let _relay = config.start();
    f.db.execute(&insert(2));
    for record in f.records(2) {
        assert_eq!(
            (record.key_text(), record.value.as_deref()),
            ("2024-03-04 00:00:00+00 é", Some(&[0, 255][..]))
        );
    }
}

#[test]
fn the_applications_updates_and_deletes_work_and_send_nothing() {
    let f = Fixture::new();
    f.db.execute("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey");
    let _relay = f.config().start();
    let id = f.insert("k", "1");
    f.db.execute("UPDATE outbox SET payload = '2'; DELETE FROM outbox; TRUNCATE outbox");
    let last = f.insert("k", "3");
    assert_eq!(f.records(2).iter().map(|record| record.id()).collect::<Vec<_>>(), [id, last]);
}

#[test]
fn a_prepared_transaction_is_sent_when_it_commits_and_never_if_it_does_not() {
    let f = Fixture::with_own_postgres();
    let _relay = f.config().start();
    for name in ["kept", "undone"] {
        f.begin_insert("k", &format!("{name:?}")).execute(&format!("PREPARE TRANSACTION '{name}'"));
    }
    f.insert("k", "\"plain\"");
    f.db.execute("ROLLBACK PREPARED 'undone'");
    f.db.execute("COMMIT PREPARED 'kept'");
    assert_eq!(f.records(2).iter().map(|record| record.json()).collect::<Vec<_>>(), ["plain", "kept"]);
    f.delivered();
}

#[test]
fn a_mistake_in_the_mapping_shows_before_anything_is_created() {
    let f = Fixture::new();
    f.config()
        .set("outbox.key", "{agregate_id}")
        .run(&["run"])
        .exited(2)
        .says("agregate_id")
        .says("aggregate_id");
    f.config().set("outbox.table", "outbx").run(&["run"]).exited(2).says("public.outbox");
    f.config().property("acks", "1").run(&["run"]).exited(2).says("acks");
    f.insert("k", "{}");
    f.config().run(&["run"]).exited(2).says("pending");
    assert_eq!(f.db.count("pg_namespace WHERE nspname = 'outboxd'") + f.db.count("pg_publication"), 0);
}

#[test]
fn logs_can_be_json_and_hold_no_payload() {
    let f = Fixture::new();
    let mut relay = f.config().env("OUTBOXD_LOG_FORMAT", "json").env("RUST_LOG", "trace").start();
    f.insert("k", r#"{"card": "hunter2"}"#);
    f.wait_until_confirmed();
    let log = relay.stop().stderr;
    assert!(log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()), "{log}");
    assert!(!log.contains("hunter2"), "{log}");
}

//! `outboxd status` works with or without a relay, and says why events are late.

use outboxd_tests::{Config, Fixture, Kafka, Postgres, Signal, eventually};
use serde_json::{Value, json};

/// The status, once one of its problems holds these words.
#[track_caller]
fn with_problem(config: &Config, words: &str) -> Value {
    let has_it = |status: &Value| status["problems"].to_string().contains(words);
    eventually(words, || Some(config.json(&["status"])).filter(has_it))
}

#[test]
fn it_follows_a_pipeline_from_before_its_first_start_to_a_gap() {
    let f = Fixture::new();
    let config = f.config();
    assert_eq!(with_problem(&config, "`outboxd run` sets it up")["state"], "not_set_up");

    let mut relay = config.start();
    f.write(10);
    f.wait_until_confirmed();
    let status = config.json(&["status"]);
    assert_eq!((&status["state"], &status["problems"]), (&json!("streaming"), &json!([])), "{status}");
    assert!(status["leader"].as_str().unwrap().ends_with(&format!(":{}", relay.pid())));
    assert_eq!((&status["publication"], &status["replay_window"]["state"]), (&json!(f.name), &json!("open")));
    config.run(&["status"]).success().says("oldest unsent  none").says("Nothing is wrong");

    f.insert_for("no\x1b[2Jtopic", "key", "{}");
    assert_eq!(with_problem(&config, "outboxd parked list")["parked"], 1);

    relay.stop();
    f.db.execute("CREATE TABLE unrelated AS SELECT generate_series(1, 1000)");
    let status = with_problem(&config, "no relay is running");
    assert_eq!(status["state"], "stopped");
    assert!(status["lag_bytes"].as_u64() > Some(0) && status["wal_held_bytes"].as_u64() > Some(0));
    assert!(status["oldest_unsent_at"].is_null() && status["oldest_unsent_unknown"].is_null(), "{status}");

    let (older, newer) = (f.insert("key", "{}"), f.insert("key", "{}"));
    let (before, status) = (f.confirmed(), config.json(&["status"]));
    let created = |id| format!("(SELECT created_at FROM outbox WHERE id = '{id}')");
    let oldest = status["oldest_unsent_at"].as_str().unwrap();
    assert!(f.db.holds(&format!("'{oldest}' BETWEEN {} AND {}", created(older), created(newer))));
    assert_eq!(f.confirmed(), before);

    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}')", f.name));
    assert_eq!(with_problem(&config, "outboxd recover")["state"], "gap");
}

#[test]
fn it_says_when_kafka_holds_events_up() {
    let f = Fixture::new();
    let kafka = f.kafka.proxy();
    let config = f.config().set("kafka.brokers", kafka.address());
    let _relay = config.start();
    f.write(10);
    f.wait_until_confirmed();
    kafka.stall();
    f.write(10);
    assert!(with_problem(&config, "Kafka is not acknowledging")["oldest_unsent_at"].is_string());
    with_problem(&config, "acknowledged nothing");
    kafka.resume();
    f.delivered();
    eventually("no problem", || config.json(&["status"])["problems"] == json!([]));
}

#[test]
fn it_shows_a_replays_hold_and_a_move_of_publication() {
    let f = Fixture::new();
    f.db.execute("CREATE PUBLICATION theirs FOR TABLE outbox");
    let config = f.config().set("postgres.publication", "theirs");
    let mut relay = config.start();
    config.run(&["replay", "--from-lsn", &f.db.lsn(), "--rewind", "--prepare", "--yes"]).success();
    with_problem(&config, "a replay holds topics");
    config.run(&["replay", "--release", "--yes"]).success();
    relay.stop();
    config.run(&["publication", "narrow", "--yes"]).success();
    config.run(&["status"]).says(&format!("theirs, moving to {}", f.name));
}

#[test]
fn it_says_when_a_standby_holds_events_up() {
    let postgres = Postgres::builder().version(18).setting("synchronous_commit", "local");
    let f = Fixture::on(postgres.start(), Kafka::shared());
    let config = f.config();
    let _relay = config.start();
    f.postgres.set("synchronous_standby_names", "absent");
    f.write(10);
    with_problem(&config, "checkpoints wait for a synchronous standby");
    f.postgres.set("synchronous_standby_names", "");

    f.db.execute("SELECT pg_create_physical_replication_slot('absent', true)");
    f.postgres.set("synchronized_standby_slots", "absent");
    f.write(10);
    with_problem(&config, "synchronized_standby_slots");
}

#[test]
fn watching_outlasts_a_lost_database() {
    let f = Fixture::new();
    let postgres = f.postgres.proxy();
    postgres.refuse();
    let mut watch =
        f.config().set("postgres.url", f.db.url_via(&postgres)).spawn(&["status", "--watch", "--json"]);
    watch.wait_for_log("cannot read the status");
    let _relay = f.config().start();
    postgres.resume();
    let line = watch.wait_until("a status", |watch| Some(watch.stdout().split_once('\n')?.0.to_owned()));
    assert_eq!(line.parse::<Value>().unwrap()["state"], "streaming");
    watch.signal(Signal::INT);
    watch.wait().success();
}

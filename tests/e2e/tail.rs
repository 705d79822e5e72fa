//! `outboxd tail`.

use outboxd_tests::{Fixture, Process};
use serde_json::{Value, json};

const NOTHING_LEFT: &str = "NOT EXISTS (SELECT FROM pg_publication) AND to_regnamespace('outboxd') IS NULL
    AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database())";

fn lines(tail: &mut Process, count: usize) -> Vec<Value> {
    let whole = |tail: &Process| Some(tail.stdout()).filter(|out| out.matches('\n').count() >= count);
    let stdout = tail.wait_until("its records", whole);
    stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn before_a_first_start_it_shows_pending_then_new_rows_and_leaves_nothing() {
    let f = Fixture::new();
    f.insert("history", "0");
    f.db.execute("UPDATE outbox SET published_at = now()");
    let pending = f.insert("a", "1");
    let config = f.config().outbox(r#"pending = "published_at IS NULL""#);
    let mut tail = config.spawn(&["tail", "--json"]);
    tail.wait_for_log("waiting for events");
    let new = f.insert("b", "2");
    let unroutable = f.insert_for("no such topic!", "c", "3");

    let lines = lines(&mut tail, 3);
    assert_eq!(lines.iter().map(|line| &line["id"]).collect::<Vec<_>>(), [&pending, &new, &unroutable]);
    assert_eq!([&lines[1]["topic"], &lines[1]["key"], &lines[1]["value"]], [&f.events(), "b", "2"]);
    assert!(lines[2]["unroutable"].as_str().unwrap().contains("topic"));
    tail.stop();
    assert_eq!(f.db.count("pg_publication"), 0);
    f.db.wait_until(NOTHING_LEFT);
    assert!(f.topics().is_empty());
}

#[test]
fn a_killed_tail_leaves_nothing_either() {
    let f = Fixture::new();
    let mut tail = f.config().spawn(&["tail"]);
    tail.wait_for_log("waiting for events");
    assert!(!f.db.holds(NOTHING_LEFT));
    tail.kill();
    f.db.wait_until(NOTHING_LEFT);
}

#[test]
fn it_shows_the_record_that_the_relay_sends_and_leaves_its_slot_alone() {
    let f = Fixture::new();
    f.config().start().stop();
    f.wait_until_slot_is_free();
    let confirmed = f.confirmed();
    let mut tail = f.config().set("kafka.brokers", "unused").spawn(&["tail", "--json", "--limit", "1"]);
    tail.wait_for_log("waiting for events");
    f.insert("k", r#"{"é": [1, null]}"#);
    let shown = tail.wait().success().json();
    assert_eq!(f.confirmed(), confirmed);

    let _relay = f.config().start();
    let sent = &f.records(1)[0];
    let headers = sent.headers.iter().map(|(name, _)| json!({ "name": name, "value": sent.header(name) }));
    assert_eq!(shown["headers"], headers.collect::<Value>());
    assert_eq!([&shown["key"], &shown["value"]], [sent.key_text(), sent.value_text()]);
}

#[test]
fn control_characters_and_raw_bytes_reach_no_terminal() {
    let f = Fixture::empty();
    f.db.execute(
        r"CREATE TABLE outbox (id int, event_type text, aggregate_id text, payload bytea);
          INSERT INTO outbox VALUES (1, 'orders', E'\x1b[2J\nforged', '\xff001b')",
    );
    let config = f.config().outbox("pending = true");
    let text = config.run(&["tail", "-n", "1"]).success().stdout;
    assert!(text.contains(r"\u{1b}[2J\nforged") && text.contains(r"\xff\u{0}\u{1b}"), "{text}");
    assert_eq!(config.json(&["tail", "-n", "1"])["value"], json!({ "base64": "/wAb" }));
}

//! Replays from the window.

use outboxd_tests::{Fixture, Record, Signal, eventually};

use super::*;

#[test]
fn the_checkpoint_after_50_gives_exactly_51_to_100_though_the_rows_are_gone_and_traffic_goes_on() {
    for delivery in ["at-least-once", "exactly-once"] {
        let f = Fixture::new();
        f.kafka.create_topic(&f.events(), 1, &[]);
        let config =
            f.config().set("delivery", delivery).outbox(r#"headers = { kind = "{aggregate_type}" }"#);
        let relay = config.start();
        insert_numbers(&f, "a", 1..=50);
        let after_50 = checkpoint(&f);
        (51..=100).for_each(|number| insert_numbers(&f, &format!("k{}", number % 7), [number]));
        let originals = f.records(100);
        f.wait_until_confirmed();
        f.db.execute("DELETE FROM outbox");
        f.db.execute("VACUUM FULL outbox");

        let writers = f.load().topics(&[f.topic("live")]).start();
        writers.wait_for_more(50);
        let summary = replay(&config, &["--from-lsn", &after_50, "--topic", &f.events()]).success().json();
        writers.wait_for_more(50);
        writers.stop();

        let unmarked = |record: &Record| {
            let headers = record.headers.iter().filter(|(name, _)| name != MARK).cloned().collect();
            Record { headers, offset: 0, timestamp: 0, ..record.clone() }
        };
        let again = f.kafka.read(&f.events()).split_off(100);
        assert_eq!((summary["events"].as_u64(), replayed(&again).len()), (Some(50), 50));
        assert_eq!(
            again.iter().map(unmarked).collect::<Vec<_>>(),
            originals[50..].iter().map(unmarked).collect::<Vec<_>>()
        );
        f.checker().delivered_to(&f.kafka, &[f.topic("live")]).exactly_once();
        assert_eq!(relay.logged("streaming"), 1, "the relay was fenced or had to reconnect");
        assert_eq!(config.json(&["verify"])["faults"], 0);
    }
}

#[test]
fn bounds_and_filters_select_and_a_dry_run_only_counts() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[]);
    let (config, now) = (f.config(), || f.db.value::<String>("SELECT clock_timestamp()"));
    let _relay = config.start();
    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
         SELECT 'test', 'k' || n % 2, '{}', to_jsonb(n) FROM generate_series(1, 6) n",
        f.events()
    ));
    let (time, lsn) = (now(), f.db.lsn());
    f.insert_for(&f.topic("other"), "k1", "7");
    let records = f.records(6);
    let position = |index: usize| records[index].header("outboxd-position").unwrap();

    let counts = replay(&config, &["--since", "1h", "--dry-run"]).success().json();
    assert_eq!(
        counts["topics"],
        serde_json::json!([{ "topic": f.events(), "events": 6 }, { "topic": f.topic("other"), "events": 1 }])
    );
    config.run(&["replay", "--since", "1h"]).exited(2).says("--yes");
    config.run(&["replay", "--yes"]).exited(2).says("--from-lsn");
    assert_eq!(f.kafka.read(&f.events()).len(), 6);

    let cases: [(&[&str], &[u32]); 7] = [
        (&["--from-lsn", position(1), "--to-lsn", position(3)], &[2, 3, 4]),
        (&["--from-lsn", "0/0", "--to-lsn", &lsn], &[1, 2, 3, 4, 5, 6]),
        (&["--since", &time], &[7]),
        (&["--since", "1h", "--until", &time, "--key", "k0"], &[2, 4, 6]),
        (&["--since", "1h", "--key", "k1"], &[1, 3, 5, 7]),
        (&["--since", "1h", "--topic", &f.topic("other")], &[7]),
        (&["--since", "1h", "--id", records[4].id(), "--id", records[0].id()], &[1, 5]),
    ];
    let (copy, mut reader) = (f.topic("copy"), f.kafka.reader(outboxd_tests::Isolation::ReadCommitted));
    f.kafka.create_topic(&copy, 1, &[]);
    for (options, expected) in cases {
        replay(&config, &[options, &["--to-topic", &copy]].concat()).success();
        assert_eq!(numbers(&reader.read(&[&copy])), expected, "{options:?}");
    }
}

#[test]
fn a_range_that_cannot_be_served_whole_is_refused_with_what_can() {
    let f = Fixture::new();
    let mut relay = f.config().set("replay.window", "1s").start();
    let early = checkpoint(&f);
    insert_numbers(&f, "a", 1..=3);
    f.records(3);
    let is_past = || {
        let listed = f.config().json(&["checkpoints"]);
        listed.as_array().unwrap().iter().any(|line| line["lsn"] == *early && line["replayable"] == false)
    };
    eventually("the window has passed the checkpoint", is_past);
    f.config().run(&["checkpoints", "--all"]).success().says("table only");

    for start in [["--from-lsn", &early], ["--since", "1h"]] {
        replay(&f.config(), &start).exited(1).says("the earliest start is --from-lsn").says("--from-table");
    }
    replay(&f.config(), &["--from-lsn", "FFFF/0"]).exited(1).says("past the end of the log");
    replay(&f.config(), &["--from-lsn", "00000007-0000000000000001-00000000"])
        .exited(1)
        .says("another timeline");
    replay(&f.config(), &["--since", "2999-01-01T00:00Z"]).exited(1).says("in the future");
    replay(&f.config(), &["--since", "yesterday"]).exited(2).says("such as 90m");
    relay.stop();
    replay(&f.config().set("replay.window", "0"), &["--since", "1s"]).exited(1).says("turned off");
    assert_eq!(f.kafka.read(&f.events()).len(), 3);
}

#[test]
fn parked_and_dropped_events_stay_out_and_a_stopped_relay_is_not_overtaken() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[("max.message.bytes", "2000")]);
    let (config, oversized) = (f.config(), format!("\"{}\"", "x".repeat(3000)));
    let mut relay = config.start();
    insert_numbers(&f, "a", [1]);
    f.insert("a", &oversized);
    insert_numbers(&f, "a", [2]);
    f.insert("b", &oversized);
    insert_numbers(&f, "b", [3]);
    f.db.wait_until("(SELECT count(*) FROM outboxd.parked) = 4");
    f.db.execute("UPDATE outboxd.parked SET request = 'drop' WHERE key = 'b' AND cause = 'refused'");
    f.db.wait_until("(SELECT count(*) FROM outboxd.parked) = 2");

    for source in [&["--since", "1h"][..], &["--from-table"]] {
        let summary = replay(&config, source).success().json();
        assert_eq!(summary["skipped"], serde_json::json!({ "parked": 2, "dropped": 1, "unsendable": 0 }));
    }
    relay.stop();
    insert_numbers(&f, "c", [4]);
    let short = replay(&config, &["--since", "1h"]).exited(1).says("is not running");
    assert_eq!(short.json()["complete"], false);
    assert_eq!(numbers(&f.kafka.read(&f.events())), [1, 3, 1, 3, 1, 3, 1, 3]);
}

#[test]
fn an_event_that_can_no_longer_be_sent_stops_the_replay_unless_it_may_be_skipped() {
    let f = Fixture::new();
    let (config, small) = (f.config(), f.topic("small"));
    f.kafka.create_topic(&small, 1, &[("max.message.bytes", "2000")]);
    let _relay = config.start();
    insert_numbers(&f, "a", [1]);
    let id = f.insert("a", &format!("\"{}\"", "x".repeat(3000)));
    insert_numbers(&f, "a", [2]);
    let options = ["--since", "1h", "--to-topic", &small];
    replay(&config, &options).exited(1).says(&id).says("too large");
    let summary = replay(&config, &[&options[..], &["--skip-unsendable"]].concat()).success().json();
    assert_eq!(summary["skipped"]["unsendable"], 1);
    assert_eq!(numbers(&f.kafka.read(&small)), [1, 1, 2]);
}

#[test]
fn an_interrupted_replay_prints_the_command_that_sends_just_the_rest() {
    let f = Fixture::new();
    let config = f.config();
    let _relay = config.start();
    f.load().rows(100).write(300);
    for (name, source) in [("log", &["--since", "1h"][..]), ("table", &["--from-table"])] {
        let copy = f.topic(name);
        f.kafka.create_topic(&copy, 3, &[]);
        let mut slow = config
            .spawn(&[&["replay", "--yes", "--json", "--rate", "5", "--to-topic", &copy], source].concat());
        f.kafka.wait_for(&copy, 3);
        slow.signal(Signal::INT);
        let interrupted = slow.wait().exited(1);
        assert!(interrupted.json()["events"].as_u64().is_some_and(|events| events < 300));
        resume(&f, &interrupted).success();
        f.checker().delivered_to(&f.kafka, &[&copy]).exactly_once();
    }
}

#[test]
fn a_replay_goes_on_from_what_was_acknowledged_when_its_connections_are_cut() {
    let f = Fixture::new();
    let (proxy, copy) = (f.postgres.proxy(), f.topic("copy"));
    f.kafka.create_topic(&copy, 3, &[]);
    let _relay = f.config().start();
    f.load().padding(20_000).write(300);
    let config = f.config().set("postgres.url", f.db.url_via(&proxy));
    let mut replay = config.spawn(&["replay", "--yes", "--since", "1h", "--rate", "50", "--to-topic", &copy]);
    eventually("the replay to be under way", || f.kafka.written(&copy) >= 10);
    proxy.cut();
    replay.wait().success().says("going on from the last acknowledged record");
    f.checker().delivered_to(&f.kafka, &[&copy]);
}

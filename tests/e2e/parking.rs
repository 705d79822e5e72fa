//! An event that cannot be sent holds up its own key and nothing else.

use std::time::Duration;

use outboxd_tests::{Config, Fixture, Kafka, eventually, throughout};
use serde_json::json;

use crate::marking::{ALL_MARKED, MARK};

const BAD_TOPIC: &str = "no such topic!";
const ROOMY: [(&str, &str); 1] = [("max.message.bytes", "3000000")];
pub(crate) const NONE_PARKED: &str = "NOT EXISTS (SELECT FROM outboxd.parked)";

/// Runs a test in each delivery mode, with a relay that creates no topics.
pub(crate) fn in_both_modes(test: impl Fn(&Fixture, Config)) {
    for delivery in ["at-least-once", "exactly-once"] {
        eprintln!("delivery = {delivery}");
        let f = Fixture::new();
        f.kafka.create_topic(&f.events(), 3, &[]);
        test(&f, strict(f.config()).set("delivery", delivery));
    }
}

pub(crate) fn strict(config: Config) -> Config {
    config.property("allow.auto.create.topics", "false").set("parking.topic_grace", "200ms")
}

/// Commits an event of `key-0` that is too large for a topic with the default limit.
fn write_large(f: &Fixture) -> String {
    f.load().keys(1).padding(2_000_000).write(1);
    f.db.value("SELECT id FROM load.ledger ORDER BY rank DESC LIMIT 1")
}

fn await_parked(f: &Fixture, count: u64) {
    f.db.wait_until(&format!("(SELECT count(*) FROM outboxd.parked) = {count}"));
}

fn is_exactly_once(config: &Config) -> bool {
    config.text().contains("exactly-once")
}

#[test]
fn a_large_event_and_an_invalid_topic_hold_up_their_keys_until_retried() {
    in_both_modes(|f, config| {
        let config = config.outbox(MARK);
        let mut relay = config.start();
        f.write(5000);
        let large = write_large(f);
        let invalid = f.insert_for(BAD_TOPIC, "lonely", "{}");
        f.write(4998);
        f.wait_until_confirmed();

        let followers = f.db.count(&format!(
            "outbox WHERE aggregate_id = 'key-0' AND created_at > (SELECT created_at FROM outbox WHERE id = '{large}')"
        ));
        assert!(followers > 0);
        f.delivered_all_but(followers + 2);
        assert_eq!(f.db.count("outbox WHERE published_at IS NULL"), followers + 2);
        assert!(relay.wait_for_log(&large).contains("too large"));
        let list = config.json(&["parked", "list"]);
        assert_eq!(list.as_array().unwrap().len() as u64, followers + 2);
        let causes = [0, 1, 2].map(|index| &list[index]["cause"]);
        assert_eq!(causes, ["refused", "refused", "queued"]);
        assert_eq!([&list[0]["id"], &list[1]["id"]], [&large, &invalid]);

        relay.stop();
        let _relay = config.start();
        f.load().keys(1).write(10);
        await_parked(f, followers + 12);
        config.run(&["parked", "retry", &large]).exited(1).says("too large");
        f.kafka.alter_topic(&f.events(), &ROOMY);
        config.run(&["parked", "retry", &large]).success().says("1 event sent");
        await_parked(f, 1);
        f.db.execute(&format!("DELETE FROM outbox WHERE id = '{invalid}'"));
        f.delivered().exactly_once();
        f.db.wait_until(ALL_MARKED);
    });
}

#[test]
fn an_event_of_2_mb_fails_none_of_its_49_neighbours_and_is_resent_whole() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[]);
    let mut relay = f.config().start();
    let large = format!("{:?}", "x".repeat(2_000_000));
    let inserts = (0..50).map(|n| f.insert_sql(&n.to_string(), if n == 25 { &large } else { "{}" }));
    f.db.execute(&inserts.collect::<Vec<_>>().join(";"));
    let id: String = f.db.value("SELECT id FROM outbox WHERE aggregate_id = '25'");
    assert!(relay.wait_for_log(&id).contains("too large"));
    f.wait_until_confirmed();
    f.delivered_all_but(1);

    f.kafka.alter_topic(&f.events(), &ROOMY);
    f.config().run(&["parked", "retry", &id]).success();
    f.delivered().exactly_once();
    assert!(f.records(50)[49].value_text() == large);
}

#[test]
fn each_kind_of_unsendable_event_is_parked_alone_with_its_reason() {
    let f = Fixture::empty();
    let (events, compacted) = (f.events(), f.topic("compacted"));
    f.kafka.create_topic(&events, 2, &[]);
    f.kafka.create_topic(&compacted, 1, &[("cleanup.policy", "compact")]);
    f.db.execute("CREATE TABLE outbox (id int, event_type text, aggregate_id text, payload text, part int, extra text)");
    let config = f.config().outbox("partition = \"part\"\nheaders_from = \"extra\"");
    let _relay = config.start();
    f.db.execute(&format!(
        "INSERT INTO outbox VALUES
            (1, NULL, 'a', 'v', 0, NULL), (2, '{events}', 'b', 'v', 7, NULL), (3, '{events}', 'c', 'v', 0, '{{broken'),
            (4, '{compacted}', NULL, 'v', 0, NULL),
            (5, '{events}', 'a', 'behind an event with no topic', 0, NULL),
            (6, '{compacted}', 'b', 'another topic', 0, NULL),
            (7, '{events}', NULL, 'no key', 9, NULL), (8, '{events}', NULL, 'no key to wait for', 0, NULL)"
    ));
    f.wait_until_confirmed();
    let list = config.json(&["parked", "list"]);
    let expected = [
        ("1", "topic"),
        ("2", "partition 7"),
        ("3", "not valid JSON"),
        ("4", "compacted"),
        ("5", "earlier"),
        ("7", "partition 9"),
    ];
    assert_eq!(list.as_array().unwrap().len(), expected.len(), "{list:#}");
    for (entry, (id, reason)) in list.as_array().unwrap().iter().zip(expected) {
        assert!(entry["id"] == id && entry["reason"].as_str().unwrap().contains(reason), "{entry}");
    }
    assert_eq!([f.records(1)[0].id(), f.kafka.wait_for(&compacted, 1)[0].id()], ["8", "6"]);
}

#[test]
fn a_retry_waits_for_a_relay_and_uses_its_configuration() {
    in_both_modes(|f, config| {
        f.kafka.create_topic(&f.topic("other"), 1, &[]);
        let mut relay = config.start();
        let ids = [
            f.insert_for(BAD_TOPIC, "k", "1"),
            f.insert("k", "2"),
            f.insert_for(&f.topic("other"), "k", "3"),
        ];
        await_parked(f, 3);
        relay.stop();
        f.wait_until_slot_is_free();
        assert_eq!(config.json(&["parked", "retry"])["waiting"], 3);

        let _relay = config.set("outbox.topic", f.events()).start();
        assert_eq!(f.records(3).iter().map(|record| record.id()).collect::<Vec<_>>(), ids);
        f.db.wait_until(NONE_PARKED);
    });
}

#[test]
fn a_drop_needs_a_reason_leaves_a_record_and_frees_the_key() {
    in_both_modes(|f, config| {
        let config = config.outbox(MARK);
        let _relay = config.start();
        assert_eq!(config.json(&["parked", "list"]), json!([]));
        let (bad, follower) = (f.insert_for(BAD_TOPIC, "k\x1b[2J", r#"{"n": 1}"#), f.insert("k\x1b[2J", "2"));
        await_parked(f, 2);
        for command in
            [&["parked", "list"][..], &["parked", "show", &bad], &["parked", "show", "--number", "2"]]
        {
            assert!(!config.run(command).success().says(r"k\u{1b}[2J").stdout.contains('\x1b'));
        }
        assert_eq!(config.json(&["parked", "show", &bad])["row"]["payload"], r#"{"n": 1}"#);
        assert_eq!(config.json(&["parked", "show", &follower])["record"]["value"], "2");

        config.run(&["parked", "drop", &bad, "--yes"]).exited(2).says("--reason");
        config.run(&["parked", "drop", &bad, "--reason", " ", "--yes"]).exited(2).says("--reason");
        config.run(&["parked", "drop", "--reason", "why", "--yes"]).exited(2).says("--all");
        config.run(&["parked", "drop", &bad, "--reason", "why"]).exited(2).says("--yes");
        config.run(&["parked", "drop", &bad, "typo", "--reason", "why", "--yes"]).exited(1).says("id typo");
        assert_eq!(f.db.count("outboxd.parked WHERE request IS NULL"), 2);

        assert_eq!(config.json(&["parked", "drop", &bad, "--reason", "it's a test", "--yes"])["dropped"], 1);
        assert_eq!(f.records(1)[0].id(), follower);
        f.db.wait_until(NONE_PARKED);
        let request = &config.json(&["parked", "list", "--dropped"])[0]["request"];
        assert_eq!(request["reason"], "it's a test");
        assert!(request["by"].as_str().unwrap().ends_with("(role postgres)") && request["at"].is_string());
        config.run(&["parked", "show", "--dropped", &bad]).success().says("it's a test");
        assert_eq!(f.db.column("SELECT id FROM outbox WHERE published_at IS NULL"), [bad]);
    });
}

#[test]
fn a_missing_topic_parks_and_drains_by_itself_in_order_through_kills() {
    in_both_modes(|f, config| {
        let (config, late) = (config.outbox(MARK), f.topic("late"));
        let load = f.load().topics(&[f.events(), late.clone()]).keys(20);
        load.clone().write(1000);
        let mut relay = config.start();
        let writers = load.clone().rate(2000).start();
        for _ in 0..2 {
            let parked = f.db.count("outboxd.parked");
            eventually("more to be parked", || f.db.count("outboxd.parked") > parked);
            relay.kill();
            relay = config.start();
        }
        writers.stop();
        load.clone().rows(1000).write(12_000);
        f.wait_until_confirmed();
        assert_eq!(f.db.count("outboxd.parked"), f.db.count(&format!("outbox WHERE event_type = '{late}'")));

        let writers = load.rate(200).start();
        f.kafka.create_topic(&late, 3, &[]);
        for _ in 0..2 {
            let sent = || f.kafka.written(&late);
            let before = sent();
            eventually("more to be drained", || sent() > before);
            relay.kill();
            relay = config.start();
        }
        f.db.wait_until(NONE_PARKED);
        writers.stop();
        let report = f.delivered();
        assert!(report.repeats == 0 || !is_exactly_once(&config), "{report}");
        f.db.wait_until(ALL_MARKED);
    });
}

#[test]
fn a_topic_that_comes_within_its_grace_parks_nothing() {
    let f = Fixture::new();
    let _relay = strict(f.config()).set("parking.topic_grace", "1m").start();
    f.write(100);
    throughout(Duration::from_secs(1), "nothing is parked", || f.db.holds(NONE_PARKED));
    f.kafka.create_topic(&f.events(), 3, &[]);
    f.delivered().exactly_once();
    f.wait_until_confirmed();
    assert!(f.db.holds("SELECT parked_through = 0 FROM outboxd.pipeline"));
}

#[test]
fn a_broker_outage_parks_nothing() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 3, &[]);
    f.kafka.create_topic(&f.topic("new"), 3, &[]);
    let proxy = f.kafka.proxy();
    let mut relay = f.config().set("kafka.brokers", proxy.address()).set("parking.topic_grace", "0s").start();
    f.write(10);
    f.wait_until_confirmed();
    proxy.refuse();
    f.load().topics(&[f.events(), f.topic("new")]).write(100);
    relay.wait_for_log("reconnecting");
    proxy.resume();
    f.delivered();
    f.wait_until_confirmed();
    assert!(f.db.holds("SELECT parked_through = 0 FROM outboxd.pipeline"));
}

#[test]
fn a_record_that_only_the_broker_refuses_is_parked_without_its_batch() {
    in_both_modes(|f, config| {
        let mut relay = config.start();
        f.write(10);
        f.wait_until_confirmed();
        // The relay has just read the topic's settings, and trusts them for a while.
        f.kafka.alter_topic(&f.events(), &[("max.message.bytes", "20000")]);
        let guilty = write_incompressible_among_others(f);
        relay.wait_for_log(&guilty);
        f.wait_until_confirmed();
        assert_eq!(f.db.column("SELECT cause FROM outboxd.parked ORDER BY seq"), ["refused", "queued"]);
        f.delivered_all_but(2);
        assert!(relay.logged("reconnecting") > 0, "the broker refused nothing");

        f.kafka.alter_topic(&f.events(), &[("max.message.bytes", "200000")]);
        config.run(&["parked", "retry"]).success();
        let report = f.delivered();
        assert!(report.repeats == 0 || !is_exactly_once(&config), "{report}");
    });
}

/// Commits, together, 60 KB of noise under key `guilty`, a follower, and 49 events on each side.
fn write_incompressible_among_others(f: &Fixture) -> String {
    let topic = f.events();
    let (columns, noise) = (
        "outbox (id, aggregate_type, aggregate_id, event_type, payload, created_at)",
        "(SELECT to_jsonb(string_agg(md5(n::text), '')) FROM generate_series(1, 2000) n)",
    );
    let others =
        format!("INSERT INTO {columns} SELECT * FROM load.events(ARRAY['{topic}'], 5, 1, 49, 0, false)");
    let guilty = |payload| {
        format!(
            "INSERT INTO {columns} VALUES (DEFAULT, 'test', 'guilty', '{topic}', {payload}, clock_timestamp())"
        )
    };
    f.db.execute(&[others.clone(), guilty(noise), guilty("'{}'"), others].join(";"));
    f.db.value(
        "SELECT id FROM outbox WHERE aggregate_id = 'guilty' ORDER BY created_at DESC OFFSET 1 LIMIT 1",
    )
}

#[test]
fn a_limit_below_the_batch_size_refuses_no_record_that_fits() {
    in_both_modes(|f, config| {
        f.kafka.alter_topic(&f.events(), &[("max.message.bytes", "4000")]);
        let relay = config.property("compression.type", "none").start();
        f.load().padding(500).rows(500).write(1000);
        f.delivered().exactly_once();
        assert!(f.db.holds(NONE_PARKED) && relay.logged("reconnecting") == 0);
    });
}

#[test]
fn at_its_limit_the_relay_stops_advancing_and_says_so() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 3, &[]);
    for limit in ["max_events = 5", "max_size = \"1KiB\""] {
        let late = f.topic(&limit[..8]);
        let mut relay = strict(f.config()).with(&format!("parking.{limit}")).start();
        f.load().topics(&[&late]).write(30);
        let before = f.db.lsn();
        f.write(10);
        relay.wait_for_log("stopped advancing");
        f.db.wait_until("SELECT trouble LIKE '%stopped advancing%' FROM outboxd.pipeline");
        assert!(f.db.count("outboxd.parked") < 10 && f.check().missing == 40);
        assert!(f.db.holds(&format!("'{}'::pg_lsn < '{before}'", f.confirmed())));

        f.kafka.create_topic(&late, 1, &[]);
        f.delivered().exactly_once();
        f.db.wait_until("SELECT trouble IS NULL FROM outboxd.pipeline");
        relay.stop();
    }
}

#[test]
fn without_parking_the_relay_stops_at_the_first_bad_event_and_loses_nothing() {
    in_both_modes(|f, config| {
        let config = config.set("parking.enabled", false);
        let mut relay = config.start();
        f.write(20);
        let large = write_large(f);
        f.write(20);
        relay.wait().exited(1).says(&large).says("too large");
        assert!(f.check().missing >= 21 && f.db.holds(NONE_PARKED));

        f.kafka.alter_topic(&f.events(), &ROOMY);
        let _relay = config.start();
        f.delivered();
    });
}

/// One broker serves all the parts, since it takes seconds to start.
#[test]
fn on_a_broker_with_acls() {
    let kafka = Kafka::builder().listener("SASL_PLAINTEXT").sasl_user("relay", "secret").authorizer().start();
    let f = Fixture::on(outboxd_tests::Postgres::shared(), kafka);
    let (events, secret) = (f.events(), f.topic("secret"));
    f.kafka.create_topic(&events, 3, &[("max.message.bytes", "20000")]);
    f.kafka.create_topic(&secret, 3, &[]);
    // Write brings the right to describe a topic, but not to read its settings.
    let allow = |topic| {
        f.kafka.acls(&["--add", "--allow-principal", "User:relay", "--operation", "Write", "--topic", topic])
    };
    let config = strict(f.config())
        .set("kafka.brokers", f.kafka.listener("SASL_PLAINTEXT"))
        .property("security.protocol", "sasl_plaintext")
        .property("sasl.mechanism", "PLAIN")
        .property("sasl.username", "relay")
        .property("sasl.password", "secret");

    // While every topic fails, nothing is parked.
    let mut relay = config.start();
    f.write(20);
    relay.wait_for_log("No other topic works either");
    assert!(f.db.holds(NONE_PARKED));
    allow(&events);
    f.delivered();

    // A forbidden topic parks its events, and they drain once it is allowed.
    f.load().topics(&[&events, &secret]).write(200);
    f.wait_until_confirmed();
    assert!(config.json(&["parked", "list"])[0]["reason"].as_str().unwrap().contains("grant it Write"));
    assert_eq!(f.check().missing, f.db.count(&format!("outbox WHERE event_type = '{secret}'")));
    allow(&secret);
    f.delivered();
    f.db.wait_until(NONE_PARKED);

    // A limit that the relay may not read is found out from the broker's refusal.
    let guilty = write_incompressible_among_others(&f);
    assert!(relay.wait_for_log(&guilty).contains("refused it"));
    f.wait_until_confirmed();
    f.delivered_all_but(2);
    f.kafka.alter_topic(&events, &ROOMY);
    config.run(&["parked", "retry"]).success();
    f.delivered();

    // A compacted topic gets its events even where the relay may not fence former leaders.
    let grant = |rule: &str| {
        f.kafka.acls(
            &format!("--add --allow-principal User:relay --operation All {rule}")
                .split(' ')
                .collect::<Vec<_>>(),
        )
    };
    let compacted = f.topic("compacted");
    f.kafka.create_topic(&compacted, 1, &[("cleanup.policy", "compact")]);
    grant(&format!("--topic {compacted}"));
    f.insert_for(&compacted, "k", "{}");
    relay.wait_for_log("the relay cannot use transactions");
    f.delivered();

    // In exactly-once mode too, the first retry asks the broker afresh.
    relay.stop();
    grant("--resource-pattern-type prefixed --topic outboxd. --transactional-id outboxd.");
    f.kafka.alter_topic(&events, &[("max.message.bytes", "20000")]);
    let _relay = config.clone().set("delivery", "exactly-once").start();
    write_incompressible_among_others(&f);
    f.wait_until_confirmed();
    f.delivered_all_but(2);
    f.kafka.alter_topic(&events, &ROOMY);
    config.run(&["parked", "retry"]).success();
    f.delivered();
}

#[test]
fn a_flood_of_refused_events_does_not_flood_the_log() {
    let f = Fixture::new();
    let mut relay = f.config().start();
    f.load().topics(&[BAD_TOPIC]).rows(1000).write(5000);
    await_parked(&f, 5000);
    assert!(relay.logged("parked an event") < 100);
    relay.wait_for_log("parked more events");
}

//! One partition stays unavailable while the others work.

use outboxd_tests::{Checker, Fixture, Isolation, Kafka, Postgres, eventually};

use crate::monitoring::Http;
use crate::parking::NONE_PARKED;

/// More than the ledger holds, so the healthy topic cannot get by while the checkpoint waits.
const FLOOD: u64 = 36_000;

/// Runs one relay and its standby in each mode, stops a broker, and starts it again.
fn outage(sick_topic: impl Fn(&Kafka, &str), reason: &str) {
    let kafka = Kafka::builder().brokers(3).start();
    let runs = ["at-least-once", "exactly-once"].map(|delivery| {
        let f = Fixture::on(Postgres::shared(), kafka.clone());
        kafka.create_topic(&f.events(), 3, &[]);
        sick_topic(&kafka, &f.topic("sick"));
        let config = f.config().set("delivery", delivery);
        let (leader, http) = Http::add_to(config.clone());
        let relays = [leader.start(), config.start_standby()];
        f.load().topics(&[f.topic("sick")]).write(100);
        f.delivered();
        (f, config, http, relays)
    });

    kafka.stop(3);
    for (f, ..) in &runs {
        f.load().topics(&[f.topic("sick")]).write(100);
        f.load().rows(500).write(FLOOD);
    }
    for (f, config, http, _) in &runs {
        let healthy = format!("SELECT id, key, rank FROM load.ledger WHERE key LIKE '{} %'", f.events());
        Checker::from_query(&f.db, &healthy).delivered_to(&kafka, &[f.events()]).exactly_once();
        f.wait_until_confirmed();
        assert_eq!(f.db.column("SELECT DISTINCT topic FROM outboxd.parked"), [f.topic("sick")]);
        http.wait_for_readiness(503, reason);
        eventually("status to name the cause", || config.run(&["status"]).stdout.contains(reason));
        config.run(&["check"]).exited(1).says(reason);
        f.load().topics(&[f.topic("sick")]).write(100);
    }

    kafka.start_again(3);
    for (f, config, http, _) in &runs {
        let report = f.delivered();
        if config.text().contains("exactly-once") {
            report.exactly_once();
        }
        f.db.wait_until(NONE_PARKED);
        http.wait_for_readiness(200, "leader");
    }
}

#[test]
fn a_partition_without_a_leader_holds_up_only_its_own_events() {
    outage(|kafka, topic| kafka.create_topic_on(topic, &[&[1], &[2], &[3]], &[]), "has no leader");
}

#[test]
fn a_partition_with_too_few_replicas_holds_up_only_its_own_events() {
    let create = |kafka: &Kafka, topic: &str| {
        kafka.create_topic_on(topic, &[&[1, 2], &[2, 1], &[1, 3]], &[("min.insync.replicas", "2")]);
    };
    outage(create, "fewer replicas in sync");
}

/// Kafka 4.4 reports such a commit as done, and never tells the partition. The next abort then takes its records too.
#[test]
fn a_commit_that_misses_a_partition_without_a_leader_loses_nothing() {
    let f = Fixture::on(Postgres::shared(), Kafka::builder().brokers(3).start());
    let (fragile, other, proxy) = (f.topic("fragile"), f.topic("other"), f.kafka.proxy());
    f.kafka.create_topic_on(
        &fragile,
        &[&[3]],
        &[("cleanup.policy", "compact"), ("min.insync.replicas", "1")],
    );
    f.kafka.create_topic_on(&other, &[&[1]], &[("min.insync.replicas", "1")]);
    let config = f.config().set("kafka.brokers", proxy.address()).property("compression.type", "none");
    config.start().stop();
    // The other topic's record is held back, which keeps the transaction open with the fragile topic's in it.
    let open_transaction = |key: &str| {
        f.db.execute(&format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
             VALUES ('t', '{key}', '{fragile}', '1'), ('t', '{key}', '{other}', '\"held back\"')"
        ));
        proxy.stall_at("held back");
        let relay = config.start();
        eventually("the transaction to be open", || {
            let written = f.kafka.reader(Isolation::ReadUncommitted).read(&[&fragile]);
            proxy.is_holding_back("held back") && written.iter().any(|record| record.key_text() == key)
        });
        relay
    };

    let mut relay = open_transaction("committed");
    f.kafka.stop(3);
    proxy.resume();
    f.wait_until_confirmed();
    relay.stop();
    f.kafka.start_again(3);

    open_transaction("aborted").kill();
    proxy.cut();
    proxy.resume();
    let _relay = config.start();
    Checker::from_query(&f.db, "SELECT id FROM outbox").delivered_to(&f.kafka, &[fragile, other]);
}

//! One partition stays unavailable while the others work.

use outboxd_tests::{Checker, Fixture, Isolation, Kafka, PATIENCE, Postgres, block_on, eventually};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};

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
fn miss_a_commit(meanwhile: impl Fn(&Fixture, &str)) {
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
    meanwhile(&f, &fragile);
    relay.stop();

    open_transaction("aborted").kill();
    proxy.cut();
    proxy.resume();
    let _relay = config.start();
    let ids = f.db.column("SELECT id FROM outbox");
    eventually("every event to be committed", || {
        let records = f.kafka.reader(Isolation::ReadCommitted).read(&[&fragile, &other]);
        ids.iter().all(|id| records.iter().any(|record| record.header("id") == Some(id)))
    });
}

#[test]
fn a_commit_that_misses_a_partition_without_a_leader_loses_nothing() {
    miss_a_commit(|f, _| {
        f.wait_until_confirmed();
        f.kafka.start_again(3);
    });
}

#[test]
fn another_producers_record_does_not_pass_for_the_missing_commit() {
    miss_a_commit(|f, fragile| {
        f.kafka.wait_for(&f.topic("other"), 1);
        f.kafka.start_again(3);
        let producer: FutureProducer = f.kafka.client_config().create().unwrap();
        let sent = producer.send_result(FutureRecord::to(fragile).key("theirs").payload("")).unwrap();
        block_on(sent).unwrap().unwrap();
        f.wait_until_confirmed();
    });
}

#[test]
fn another_producers_open_transaction_does_not_hold_up_the_relay() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[]);
    let producer: FutureProducer = f.kafka.client_config().set("transactional.id", &f.name).create().unwrap();
    producer.init_transactions(PATIENCE).and_then(|()| producer.begin_transaction()).unwrap();
    let sent = producer.send_result(FutureRecord::to(&f.events()).key("theirs").payload("")).unwrap();
    block_on(sent).unwrap().unwrap();
    let relay = f.config().set("delivery", "exactly-once").start();
    f.write(20);
    f.wait_until_confirmed();
    producer.abort_transaction(PATIENCE).unwrap();
    f.delivered().exactly_once();
    assert_eq!(relay.logged("reconnecting"), 0);
}

//! A topic is deleted, and perhaps created again, under a relay that has no hold on it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use outboxd_tests::{Config, Fixture, Record, eventually, throughout};

use crate::monitoring::Http;
use crate::parking::NONE_PARKED;
use crate::replay::holds::assert_nothing_stale;

fn problems(config: &Config) -> String {
    config.json(&["status"])["problems"].to_string()
}

#[track_caller]
fn wait_for_problem(config: &Config, words: &str) {
    eventually(&format!("status to say: {words}"), || problems(config).contains(words));
}

#[test]
fn a_topic_that_someone_created_does_not_come_back_with_the_brokers_defaults() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 12, &[("cleanup.policy", "compact")]);
    f.kafka.create_topic(&f.topic("other"), 1, &[]);
    let (config, http) = Http::add_to(f.config().set("parking.topic_grace", "200ms"));
    let mut relay = config.start();
    f.write(50);
    f.wait_until_confirmed();
    relay.freeze();
    f.kafka.delete_topic(&f.events());
    relay.thaw();
    f.write(50);

    wait_for_problem(&config, "It had 12 partitions and compaction");
    http.wait_for_readiness(503, "has been deleted");
    config.run(&["check"]).exited(1).says("has been deleted");
    f.wait_until_confirmed();
    assert_eq!((f.kafka.leaders(&f.events()).len(), f.db.count("outboxd.parked")), (0, 50));

    f.kafka.create_topic(&f.events(), 12, &[("cleanup.policy", "compact")]);
    f.db.wait_until(NONE_PARKED);
    wait_for_problem(&config, "deleted and created again");
    config.run(&["replay", "--rewind", "--topic", &f.events(), "--since", "1h", "--yes"]).success();
    f.delivered_all_but(0);
    assert_nothing_stale(&f);
    http.wait_for_readiness(200, "leader");
    eventually("the alarm to go", || problems(&config) == "[]");
}

#[test]
fn a_topic_that_was_replaced_between_two_relays_raises_the_alarm_until_it_is_forgotten() {
    let f = Fixture::new();
    let config = f.config();
    let mut relay = config.start();
    f.write(10);
    f.wait_until_confirmed();
    relay.stop();
    f.kafka.delete_topic(&f.events());

    let _relay = config.start();
    f.write(10);
    f.delivered_all_but(10);
    wait_for_problem(&config, "deleted and created again");
    config.run(&["forget", "--topic", "unheard-of", "--yes"]).exited(1).says("knows no topic");
    config.run(&["forget", "--topic", &f.events(), "--yes"]).success();
    eventually("the alarm to go", || problems(&config) == "[]");
}

#[test]
fn keys_keep_their_order_in_a_topic_that_is_replaced_under_load() {
    let f = Fixture::new();
    let _relay = f.config().start();
    let writers = f.load().rate(1000).rows(2).start();
    for _ in 0..3 {
        f.records(300);
        f.kafka.ask_to_delete_topic(&f.events());
        writers.wait_for_more(1000);
        f.records(300);
        let (mut ranks, mut seen) = (HashMap::new(), HashSet::new());
        for record in f.kafka.read(&f.events()).iter().filter(|record| seen.insert(record.id().to_owned())) {
            let rank = record.json()["rank"].as_u64();
            assert!(
                ranks.insert(record.key.clone(), rank).flatten() < rank,
                "{} is out of order",
                record.id()
            );
        }
    }
}

/// The broker knows nothing of the relay's producer in the new topic, so it would take a second batch
/// although it has refused the first.
#[test]
fn an_event_that_a_replaced_topic_refuses_is_not_overtaken() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[]);
    let proxy = f.kafka.proxy();
    let config = f.config().set("kafka.brokers", proxy.address()).property("compression.type", "none");
    let _relay = config.property("batch.num.messages", "1").start();
    f.write(10);
    f.wait_until_confirmed();

    f.kafka.delete_topic(&f.events());
    f.kafka.create_topic(&f.events(), 1, &[("max.message.bytes", "1000")]);
    f.kafka.produce(&[Record { topic: f.events(), ..Record::default() }]);
    throughout(Duration::from_secs(1), "the relay sends nothing", || f.kafka.written(&f.events()) == 1);
    proxy.delay(Duration::from_millis(200));
    f.db.execute(
        &[f.insert_sql("k", &format!("\"{}\"", "x".repeat(2000))), f.insert_sql("k", "{}")].join("; "),
    );
    f.wait_until_confirmed();
    assert_eq!((f.db.count("outboxd.parked"), f.kafka.written(&f.events())), (2, 1));
}

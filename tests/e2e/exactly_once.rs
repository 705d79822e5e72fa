//! `delivery = "exactly-once"`, as a `read_committed` consumer sees it.

use outboxd_tests::{Config, Fixture, Process, eventually};

use crate::marking::ALL_MARKED;
use crate::recover::MARKING;

fn exactly_once(f: &Fixture) -> Config {
    f.config().set("delivery", "exactly-once")
}

/// Runs `commit_in_kafka` while no checkpoint can be stored, and then kills the relay.
fn kill_between_the_two_commits(f: &Fixture, relay: &mut Process, commit_in_kafka: impl FnOnce()) {
    let blocker = f.db.session();
    blocker.execute("BEGIN; LOCK outboxd.checkpoint IN SHARE MODE");
    let stored = || f.db.value::<String>("SELECT (lsn, ordinal, backfill_done)::text FROM outboxd.pipeline");
    let before = stored();
    commit_in_kafka();
    relay.kill();
    assert_eq!(stored(), before);
    blocker.execute("ROLLBACK");
}

#[test]
fn kills_under_load_repeat_nothing_and_lose_no_mark() {
    let f = Fixture::new();
    let config = exactly_once(&f).outbox(MARKING);
    let mut relay = config.start();
    let writers = f.load().messy().rate(1000).start();
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..10 {
        writers.wait_for_more(random.u64(1..1000));
        relay.kill();
        relay = config.spawn(&["run"]);
    }
    writers.stop();
    f.db.wait_until(ALL_MARKED);
    f.delivered().exactly_once();
}

#[test]
fn a_kill_between_the_kafka_commit_and_the_checkpoint_repeats_nothing() {
    let f = Fixture::new();
    let config = exactly_once(&f).outbox(MARKING);
    let mut relay = config.start();
    kill_between_the_two_commits(&f, &mut relay, || {
        for _ in 0..3 {
            f.write(200);
            f.delivered();
        }
    });
    assert!(f.db.count("outbox WHERE published_at IS NULL") > 0);
    f.write(100);
    let _relay = config.start();
    f.db.wait_until(ALL_MARKED);
    f.delivered().exactly_once();
}

#[test]
fn a_backfill_and_a_huge_transaction_span_kafka_transactions_and_survive_kills() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 3, &[]);
    let proxy = f.kafka.proxy();
    proxy.delay(std::time::Duration::from_millis(60));
    let config = exactly_once(&f).set("kafka.brokers", proxy.address()).outbox(r#"pending = "true""#);
    let config = config.property("batch.num.messages", "200");
    let kill_at = |progress: &str| {
        let mut relay = config.spawn(&["run"]);
        eventually(progress, || {
            f.db.try_execute(&format!("SELECT 1 / count(*) FROM outboxd.pipeline WHERE {progress}")).is_ok()
        });
        relay.kill();
    };
    f.load().rows(1000).write(30_000);
    kill_at("backfill_done BETWEEN 1 AND 29999");
    f.load().rows(30_000).write(30_000);
    kill_at("ordinal BETWEEN 1 AND 29999");
    let _relay = exactly_once(&f).start();
    f.delivered().exactly_once();
}

#[test]
fn switching_modes_in_either_direction_loses_nothing() {
    let f = Fixture::new();
    // So that a transaction left open by a kill does not keep consumers waiting for long.
    let modes = [f.config(), exactly_once(&f).property("transaction.timeout.ms", "2000")];
    let mut relay = modes[0].start();
    let writers = f.load().messy().start();
    for mode in [1, 0, 1] {
        writers.wait_for_more(200);
        relay.stop();
        relay = modes[mode].start();
    }
    assert_eq!(f.check().repeats, 0, "clean stops repeat nothing");
    for mode in [0, 1] {
        writers.wait_for_more(200);
        relay.kill();
        relay = modes[mode].start();
    }
    writers.stop();
    f.delivered();
}

#[test]
fn the_position_lives_in_a_compacted_topic_and_losing_it_loses_no_event() {
    let f = Fixture::new();
    let config = exactly_once(&f);
    let mut relay = config.start();
    f.write(100);
    f.delivered();
    relay.stop();
    let topic = format!("outboxd.{}.{}", f.name, f.db.value::<String>("SELECT id FROM outboxd.pipeline"));
    assert_eq!(f.kafka.topic_setting(&topic, "cleanup.policy").as_deref(), Some("compact"));

    f.kafka.delete_topic(&topic);
    f.write(100);
    let relay = config.start();
    assert_eq!(relay.logged("Kafka holds no position"), 1);
    f.delivered().exactly_once();
}

#[test]
fn a_table_that_joins_repeats_none_of_the_rows_that_the_slot_already_holds() {
    let f = Fixture::new();
    f.db.execute(
        "CREATE TABLE second (LIKE outbox INCLUDING ALL); CREATE PUBLICATION everything FOR ALL TABLES",
    );
    let config = exactly_once(&f).set("postgres.publication", "everything");
    let write_second = || f.load().table("second").write(100);
    write_second();
    config.start().stop();
    write_second();
    let second = "[[outbox]]\ntable = 'second'\ntopic = '{event_type}'\nkey = '{aggregate_id}'";
    let _relay = config.with(second).outbox(MARKING).start();
    f.wait_until_confirmed();
    f.delivered().exactly_once();
}

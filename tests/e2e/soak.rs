//! Sizes that are too slow for the suite. `CONTRIBUTING.md` has the command.

use std::time::{Duration, Instant};

use outboxd_tests::{Fixture, Kafka, Postgres, eventually_within};

use crate::marking::MARK;
use crate::parking::in_both_modes;
use crate::pruning::{PRUNE, add_history, note_batches, pruning_without_kafka};
use crate::replay::verify::finds_one_of_each_fault_and_repairs_only_the_missing;
use crate::sizes::{self, LONG, MIB};

#[test]
#[ignore = "soak"]
fn a_transaction_of_2_gb_takes_no_more_memory() {
    sizes::large_transactions(210_000, 21_000);
}

#[test]
#[ignore = "soak"]
fn rollbacks_of_2_gb_take_no_more_memory_and_send_nothing() {
    sizes::large_transactions(1000, 210_000);
}

#[test]
#[ignore = "soak"]
fn an_idle_outbox_lets_go_of_1_gib_of_unrelated_log() {
    sizes::unrelated_log(1024 * MIB);
}

#[test]
#[ignore = "soak"]
fn an_update_of_a_million_unrelated_rows_takes_no_memory() {
    sizes::unrelated_update(1_000_000);
}

#[test]
#[ignore = "soak"]
fn a_broker_that_is_frozen_for_a_minute_causes_no_livelock() {
    let kafka = Kafka::start();
    sizes::paused_broker(kafka.clone(), &kafka.brokers(), Duration::from_secs(60), |paused| {
        if paused { kafka.freeze(1) } else { kafka.thaw(1) }
    });
}

#[test]
#[ignore = "soak"]
fn parked_events_by_the_150_000_survive_a_restart_and_drain_within_48_mib() {
    in_both_modes(|f, config| assert!(sizes::many_parked(f, config, 150_000, 500).1 <= 48 * MIB));
}

#[test]
#[ignore = "soak"]
fn verify_finds_one_of_each_fault_among_a_million_events() {
    finds_one_of_each_fault_and_repairs_only_the_missing(&Fixture::with_own_postgres(), 1_000_000);
}

#[test]
#[ignore = "soak"]
fn five_million_old_rows_are_pruned_while_kafka_is_down_and_no_unsent_one_is() {
    pruning_without_kafka(5_000_000);
}

#[test]
#[ignore = "soak"]
fn an_event_of_100_mb_is_parked_retried_and_streamed_and_its_memory_returns() {
    const SIZE: u64 = 100_000_000;
    let kafka = Kafka::builder().property("socket.request.max.bytes", "209715200").start();
    let f = Fixture::on(Postgres::start(), kafka);
    f.kafka.create_topic(&f.events(), 3, &[]);
    let config = f.config().outbox(MARK).property("message.max.bytes", "150000000");
    let write = || {
        f.db.execute(&format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
             SELECT 'test', 'huge', '{}', to_jsonb(string_agg(md5(n::text), '')) FROM generate_series(1, {}) n",
            f.events(),
            SIZE / 32
        ));
        f.write(100);
        f.wait_until_confirmed();
    };
    let measure = |what: &str, step: &dyn Fn()| {
        let mut relay = config.start();
        step();
        let status = format!("/proc/{}/statm", relay.pid());
        eventually_within(Duration::from_secs(60), "the memory to return", || {
            let pages = std::fs::read_to_string(&status).unwrap().split(' ').nth(1).unwrap().parse::<u64>();
            pages.unwrap() * 4096 <= 48 * MIB
        });
        assert_eq!(relay.logged("reconnecting"), 0);
        let peak = relay.stop().peak_rss;
        eprintln!("{what}: {} MiB", peak / MIB);
        assert!(peak <= 48 * MIB + 4 * SIZE, "{what}");
    };
    measure("parked", &write);
    assert_eq!(f.check().missing, 1);
    f.kafka.alter_topic(&f.events(), &[("max.message.bytes", "150000000")]);
    measure("retried", &|| drop(config.run(&["parked", "retry"]).success().says("1 event sent")));
    measure("streamed", &write);
    f.delivered().exactly_once();
}

#[test]
#[ignore = "soak"]
fn five_million_old_rows_are_pruned_with_no_index_while_events_flow() {
    let f = Fixture::with_own_postgres();
    f.db.execute("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey; DROP INDEX outbox_pending");
    add_history(&f, 5_000_000);
    note_batches(&f);
    let mut relay = f.config().outbox("pending = false").outbox(PRUNE).start();
    let (started, writers) = (Instant::now(), f.load().rate(200).start());
    eventually_within(LONG, "the pass to end", || relay.logged("pruned") > 0);
    let (size, took): (u64, String) =
        (f.db.value("SELECT max(size) FROM batches"), f.db.value("SELECT max(took) FROM batches"));
    eprintln!(
        "pruned in {:.1?} and {} MiB; at most {size} rows and {took} a batch",
        started.elapsed(),
        relay.peak_rss() / MIB
    );
    writers.stop();
    f.delivered().exactly_once();
    assert!(size <= 5000 && f.db.count("outbox WHERE aggregate_id = 'history'") == 0);
}

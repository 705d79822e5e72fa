//! Large transactions, backlogs and outages. Each scenario runs small here, and at full size in `soak`.

use std::time::{Duration, Instant};

use outboxd_tests::{Checker, Config, Fixture, Kafka, Postgres, eventually_within, throughout};

use crate::marking::{ALL_MARKED, MARK};
use crate::outages::{BUFFERS_ARE_FULL, slot_stays_before};
use crate::parking::{NONE_PARKED, strict};

pub(crate) const MIB: u64 = 1 << 20;
/// The deadline for a step whose length depends on the size.
pub(crate) const LONG: Duration = Duration::from_secs(600);

/// Rows of 10 kB for the outbox.
fn insert_large_rows(f: &Fixture, rows: u64) -> String {
    format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
         SELECT 'test', n % 100, '{}', to_jsonb(repeat(md5(n::text), 320)) FROM generate_series(1, {rows}) n;",
        f.events()
    )
}

/// Commits `kept` rows at once, after `undone` rows that are rolled back and as many under a savepoint.
pub(crate) fn large_transactions(kept: u64, undone: u64) {
    // Little enough that Postgres spills the rolled-back rows to disk too.
    let f =
        Fixture::on(Postgres::builder().setting("logical_decoding_work_mem", "4MB").start(), Kafka::shared());
    f.db.execute("ALTER TABLE outbox ALTER payload SET STORAGE EXTERNAL");
    let mut relay = f.config().start();
    let idle = relay.peak_rss();
    let (keep, undo) = (insert_large_rows(&f, kept), insert_large_rows(&f, undone));
    f.db.execute(&format!("BEGIN; {undo} ROLLBACK; BEGIN; SAVEPOINT s; {undo} ROLLBACK TO s; {keep} COMMIT"));
    eventually_within(LONG, "the first record", || f.kafka.written(&f.events()) > 0);
    let report = Checker::from_query(&f.db, "SELECT id FROM outbox").delivered_to(&f.kafka, &[f.events()]);
    assert_eq!(report.exactly_once().committed, kept);
    let peak = relay.peak_rss();
    eprintln!("peak memory {} MiB, of which {} MiB when idle", peak / MIB, idle / MIB);
    assert!(peak < idle + 24 * MIB && peak < 128_000_000);
}

#[test]
fn a_transaction_of_100_mb_takes_no_more_memory() {
    large_transactions(10_000, 1000);
}

/// With no event at all, writes `bytes` of log to another table, and as much again to another database.
pub(crate) fn unrelated_log(bytes: u64) {
    let f = Fixture::with_own_postgres();
    let mut relay = f.config().set("replay.window_size", format!("{}MiB", bytes / MIB)).start();
    let await_slot = |suffix: &str, position: &str, within: u64| {
        let name = format!("{}{suffix}", f.name);
        let lag = format!(
            "SELECT pg_current_wal_lsn() - {position} FROM pg_replication_slots WHERE slot_name = '{name}'"
        );
        let lag = eventually_within(LONG, &lag, || Some(f.db.value::<u64>(&lag)).filter(|lag| *lag < within));
        eprintln!("{position} of {name} is {lag} bytes behind");
    };
    for db in [f.db.clone(), f.postgres.admin()] {
        let start = db.lsn();
        db.execute("CREATE TABLE unrelated (filler text) WITH (autovacuum_enabled = off)");
        while db.holds(&format!("pg_current_wal_lsn() - '{start}' < {bytes}")) {
            db.execute(&format!(
                "INSERT INTO unrelated SELECT repeat('x', 1000) FROM generate_series(1, {})",
                bytes / 16_000
            ));
        }
        await_slot("", "confirmed_flush_lsn", MIB);
        // Notes a point that decoding can restart from, as Postgres does by itself every 15 seconds.
        db.execute("CHECKPOINT");
        await_slot("", "restart_lsn", MIB);
    }
    await_slot("_replay", "restart_lsn", bytes + bytes / 2);
    assert_eq!(f.db.column("SELECT tablename FROM pg_publication_tables"), ["outbox"]);
    assert!(f.db.count("outbox") == 0 && f.topics().is_empty());
    assert!(relay.is_running() && relay.logged("reconnecting") == 0);
}

#[test]
fn an_idle_outbox_holds_no_log_beyond_the_replay_window() {
    unrelated_log(16 * MIB);
}

/// One statement updates this many rows of a table that is not published.
pub(crate) fn unrelated_update(rows: u64) {
    let f = Fixture::on(Postgres::builder().setting("autovacuum", "off").start(), Kafka::shared());
    let mut relay = f.config().start();
    let idle = relay.peak_rss();
    f.db.execute(&format!("CREATE TABLE unrelated AS SELECT n FROM generate_series(1, {rows}) n"));
    f.db.execute("UPDATE unrelated SET n = -n");
    f.wait_until_confirmed();
    eprintln!("peak memory {} MiB, of which {} MiB when idle", relay.peak_rss() / MIB, idle / MIB);
    assert!(relay.peak_rss() < idle + 8 * MIB && relay.logged("reconnecting") == 0);

    let stored = f.db.count("outboxd.checkpoint");
    throughout(Duration::from_secs(5), "at most two more checkpoints", || {
        f.db.count("outboxd.checkpoint") <= stored + 2
    });
}

#[test]
fn an_update_of_another_table_takes_no_memory_and_the_relay_comes_to_rest() {
    unrelated_update(300_000);
}

/// The broker answers nothing for `pause`, in the middle of a transaction that fills every buffer.
pub(crate) fn paused_broker(kafka: Kafka, brokers: &str, pause: Duration, set_paused: impl Fn(bool)) {
    let f = Fixture::on(Postgres::builder().setting("wal_sender_timeout", "5s").start(), kafka);
    f.kafka.create_topic(&f.events(), 3, &[]);
    let _relay = f.config().set("kafka.brokers", brokers).start();
    f.write(10);
    f.delivered();

    set_paused(true);
    f.db.execute(&insert_large_rows(&f, 4000));
    let unsent = f.db.lsn();
    f.db.wait_until(BUFFERS_ARE_FULL);
    slot_stays_before(&f, &unsent, pause);
    set_paused(false);
    eprintln!("{}", f.delivered());
    f.wait_until_confirmed();
    assert!(!f.postgres.log().contains("replication timeout"));
}

#[test]
fn a_broker_that_pauses_for_longer_than_the_walsenders_timeout_causes_no_livelock() {
    let proxy = Kafka::shared().proxy();
    // The relay gives its own connection a timeout of 15 seconds.
    paused_broker(Kafka::shared(), &proxy.address(), Duration::from_secs(17), |paused| {
        if paused { proxy.stall() } else { proxy.resume() }
    });
}

/// Parks events of as many keys, restarts and drains them. Returns the idle relay's memory and the highest peak.
pub(crate) fn many_parked(f: &Fixture, config: Config, events: u64, padding: u32) -> (u64, u64) {
    let (config, late) = (config.outbox(MARK), f.topic("late"));
    let mut relay = config.start();
    let idle = relay.peak_rss();
    f.load().topics(&[&late]).keys(1_000_000).padding(padding).rows(events / 15).write(events);
    f.wait_until_confirmed();
    assert_eq!(f.db.count("outboxd.parked"), events);
    let parking = relay.stop().peak_rss;
    let listing = config.run(&["parked", "list", "--json"]).success();
    assert_eq!(listing.json().as_array().unwrap().len() as u64, events);

    let mut relay = config.start();
    f.kafka.create_topic(&late, 3, &[]);
    let started = Instant::now();
    eventually_within(LONG, "the drain", || f.db.holds(NONE_PARKED));
    let peaks = [idle, parking, listing.peak_rss, relay.peak_rss()];
    eprintln!(
        "drained in {:.1?}; MiB idle, parking, listing, draining: {:?}",
        started.elapsed(),
        peaks.map(|it| it / MIB)
    );
    f.delivered().exactly_once();
    f.db.wait_until(ALL_MARKED);
    (idle, peaks.into_iter().max().unwrap())
}

#[test]
fn parked_events_survive_a_restart_and_drain_in_less_memory_than_they_fill() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[]);
    let (idle, peak) = many_parked(&f, strict(f.config()), 3000, 25_000);
    assert!(peak < idle + 24 * MIB);
}

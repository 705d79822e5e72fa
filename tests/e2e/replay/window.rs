//! The trailing slot that keeps the replay window.

use outboxd_tests::{Fixture, Kafka, Postgres};

fn slot(f: &Fixture, column: &str) -> String {
    format!("(SELECT {column} FROM pg_replication_slots WHERE slot_name = '{}_replay')", f.name)
}

/// Returns the condition that the relay has passed it.
fn write_noise(f: &Fixture, mebibytes: u32) -> String {
    let end: String = f
        .db
        .value(&format!("SELECT pg_logical_emit_message(false, 'noise', repeat('x', {mebibytes} << 20))"));
    f.db.execute("CHECKPOINT");
    format!(
        "(SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots WHERE slot_name = '{}')",
        f.name
    )
}

#[test]
fn the_window_moves_on_with_age_never_passes_the_relay_and_can_be_turned_off() {
    let f = Fixture::new();
    let mut relay = f.config().set("replay.window", "1s").start();
    f.write(10);
    f.db.wait_until(&format!("{} >= '{}'", slot(&f, "confirmed_flush_lsn"), f.db.lsn()));
    relay.stop();
    f.wait_until_slot_is_free();
    assert!(f.db.holds(&format!("{} <= '{}'", slot(&f, "confirmed_flush_lsn"), f.confirmed())));

    let _relay = f.config().set("replay.window", "0").start();
    f.db.wait_until(&format!("{} IS NULL", slot(&f, "1")));
}

#[test]
fn a_dropped_window_is_reported_and_made_again() {
    let f = Fixture::new();
    let mut relay = f.config().start();
    let drop = format!("SELECT pg_drop_replication_slot('{}_replay')", f.name);
    outboxd_tests::eventually("the slot is dropped", || f.db.try_execute(&drop).is_ok());
    relay.wait_for_log("the replay window was lost");
    f.db.wait_until(&format!("{} IS NOT NULL", slot(&f, "1")));
    f.write(10);
    f.delivered().exactly_once();
}

#[test]
fn the_window_waits_for_a_free_slot_and_keeps_within_its_size() {
    let f = Fixture::on(Postgres::builder().setting("max_replication_slots", "2").start(), Kafka::shared());
    f.db.execute("SELECT pg_create_physical_replication_slot('other')");
    let mut relay = f.config().set("replay.window_size", "4MiB").start();
    relay.wait_for_log("no replication slot is free");
    f.write(10);
    f.delivered().exactly_once();

    f.db.execute("SELECT pg_drop_replication_slot('other')");
    f.db.wait_until(&format!("{} IS NOT NULL", slot(&f, "1")));
    for _ in 0..10 {
        // A backlog would take the window's place.
        f.db.wait_until(&write_noise(&f, 1));
    }
    f.db.wait_until(&format!("pg_current_wal_lsn() - {} < 6 << 20", slot(&f, "restart_lsn")));
    assert!(f.db.holds(&format!("pg_current_wal_lsn() - {} > 3 << 20", slot(&f, "confirmed_flush_lsn"))));
}

#[test]
fn a_backlog_that_fills_the_window_leaves_it_holding_no_more_than_the_relay() {
    let f = Fixture::on(Postgres::start(), Kafka::shared());
    let kafka = f.kafka.proxy();
    let mut relay = f
        .config()
        .set("kafka.brokers", kafka.address())
        .set("replay.window_size", "4MiB")
        .env("RUST_LOG", "info,outboxd_relay=debug")
        .start();
    f.write(10);
    f.db.wait_until(&write_noise(&f, 1));
    let sent = f.confirmed();

    kafka.stall();
    f.write(10);
    let unsent = f.db.lsn();
    write_noise(&f, 5);
    relay.wait_for_log("the backlog alone fills the replay window");
    f.db.wait_until(&format!("{} >= '{sent}' AND {0} < '{unsent}'", slot(&f, "confirmed_flush_lsn")));
    kafka.resume();
    f.delivered();
    assert!(!relay.stop().stderr.contains("the replay window was lost"));
}

#[test]
fn the_window_fails_over_where_the_relays_slot_does() {
    let f = Fixture::on(Postgres::builder().version(17).start(), Kafka::shared());
    let _relay = f.config().start();
    f.db.wait_until(&slot(&f, "failover"));
}

#[test]
fn an_invalidated_window_is_reported_and_replaced_and_the_relay_loses_nothing() {
    let f = Fixture::with_own_postgres();
    let mut relay = f.config().start();
    for _ in 0..6 {
        f.db.execute("SELECT pg_logical_emit_message(true, 'noise', ''), pg_switch_wal()");
    }
    let has_let_go = format!(
        "(SELECT pg_current_wal_lsn() - restart_lsn < 16 << 20 FROM pg_replication_slots WHERE slot_name = '{}')",
        f.name
    );
    outboxd_tests::eventually("the relay's slot has let go of the log", || {
        f.db.execute("SELECT pg_logical_emit_message(true, 'noise', repeat('x', 200000)); CHECKPOINT");
        f.db.holds(&has_let_go)
    });
    relay.stop();
    f.postgres.set("max_slot_wal_keep_size", "48MB");
    outboxd_tests::eventually("the window is invalidated", || {
        f.db.execute("CHECKPOINT");
        f.db.holds(&format!("{} = 'lost'", slot(&f, "wal_status")))
    });
    f.write(10);
    f.config().run(&["replay", "--yes", "--since", "1h"]).exited(1).says("invalidated");

    let mut relay = f.config().start();
    relay.wait_for_log("the replay window was lost");
    f.delivered().exactly_once();
    assert_eq!(f.config().json(&["verify"])["matched"], 10);
}

//! Kafka or Postgres is down, slow or cut off.

use std::time::Duration;

use outboxd_tests::{Fixture, Kafka, Postgres, eventually, throughout};

/// Long enough for several status updates and checkpoints.
const A_WHILE: Duration = Duration::from_secs(3);

/// The relay has stopped reading, and Postgres has more for it.
pub(crate) const BUFFERS_ARE_FULL: &str =
    "EXISTS (SELECT FROM pg_stat_activity WHERE wait_event ILIKE 'WalSenderWriteData')";

#[track_caller]
pub(crate) fn slot_stays_before(f: &Fixture, lsn: &str, period: Duration) {
    throughout(period, "the slot to wait for the unsent event", || {
        f.db.holds(&format!("'{}'::pg_lsn < '{lsn}'", f.confirmed()))
    });
}

/// Commits an event, and returns a position that is past its commit but not past anything else's.
fn commit_event(f: &Fixture, key: &str) -> String {
    f.insert(key, "{}");
    f.db.lsn()
}

#[test]
fn with_the_broker_stopped_the_slot_waits_memory_stays_flat_and_all_arrives_afterwards() {
    let postgres = Postgres::builder().setting("wal_sender_timeout", "2s").start();
    let f = Fixture::on(postgres, Kafka::start());
    let mut relay = f.config().start();
    f.write(100);
    f.wait_until_confirmed();
    let idle = relay.peak_rss();

    f.kafka.stop(1);
    let unsent = commit_event(&f, "k");
    f.load().padding(2000).rows(100).write(40_000);
    slot_stays_before(&f, &unsent, A_WHILE);
    relay.wait_for_log("acknowledged nothing");
    f.wait_until_slot_is_free();
    slot_stays_before(&f, &unsent, A_WHILE);
    assert!(relay.peak_rss() < idle + (24 << 20), "from {idle} to {} bytes", relay.peak_rss());
    assert_eq!(f.db.count("outboxd.parked"), 0);

    f.kafka.start_again(1);
    f.delivered();
}

#[test]
fn an_event_that_was_read_but_never_acknowledged_comes_again_after_a_kill() {
    let f = Fixture::with_own_postgres();
    let proxy = f.kafka.proxy();
    let mut relay = f.config().set("kafka.brokers", proxy.address()).start();
    f.write(100);
    f.wait_until_confirmed();
    proxy.refuse();
    let unsent = commit_event(&f, "k");
    f.db.execute("CREATE TABLE unrelated AS SELECT n FROM generate_series(1, 10000) n");
    f.wait_until_read();
    slot_stays_before(&f, &unsent, A_WHILE);
    relay.kill();
    let _relay = f.config().start();
    f.delivered();
}

#[test]
fn a_fast_shutdown_is_not_held_up_by_an_idle_a_cut_off_or_a_stalled_relay() {
    let f = Fixture::with_own_postgres();
    let proxy = f.kafka.proxy();
    let mut relay = f.config().set("kafka.brokers", proxy.address()).start();
    f.write(100);
    f.delivered();
    // Well below the walsender's own timeout, which would otherwise end the wait.
    assert!(f.postgres.stop() < Duration::from_secs(10));
    f.postgres.start_again();
    relay.wait_for_nth_log(2, "streaming");
    f.write(100);
    f.wait_until_confirmed();

    // Postgres waits for all that it has sent to be confirmed.
    proxy.refuse();
    f.write(10);
    f.wait_until_read();
    assert!(f.postgres.stop() < Duration::from_secs(30));
    proxy.resume();
    f.postgres.start_again();
    f.delivered();
    f.wait_until_confirmed();

    proxy.stall();
    f.load().padding(4000).rows(100).write(10_000);
    f.db.wait_until(BUFFERS_ARE_FULL);
    assert!(f.postgres.stop() < Duration::from_secs(30));
    proxy.resume();
    f.postgres.start_again();
    f.delivered();
}

#[test]
fn a_postgres_crash_loses_nothing() {
    let f = Fixture::with_own_postgres();
    let _relay = f.config().start();
    let writers = f.load().messy().start();
    for _ in 0..2 {
        writers.wait_for_more(400);
        f.postgres.crash();
        f.postgres.start_again();
    }
    writers.wait_for_more(200);
    writers.stop();
    f.delivered();
}

#[test]
fn a_link_to_postgres_that_dies_silently_is_noticed() {
    let f = Fixture::new();
    let proxy = f.postgres.proxy();
    let mut relay = f.config().set("postgres.url", f.db.url_via(&proxy)).start();
    f.write(100);
    f.delivered();
    proxy.stall_open();
    f.write(100);
    relay.wait_for_log("reconnecting");
    f.delivered();
}

#[test]
fn cut_connections_lose_nothing() {
    let f = Fixture::new();
    let (postgres, kafka) = (f.postgres.proxy(), f.kafka.proxy());
    let _relay =
        f.config().set("postgres.url", f.db.url_via(&postgres)).set("kafka.brokers", kafka.address()).start();
    let writers = f.load().messy().start();
    for proxy in [&postgres, &kafka].repeat(3) {
        writers.wait_for_more(200);
        proxy.cut();
    }
    writers.stop();
    f.delivered();
}

#[test]
fn while_checkpoints_wait_for_a_synchronous_standby_events_flow_and_the_slot_waits() {
    let f = Fixture::with_own_postgres();
    f.db.execute(&format!("ALTER DATABASE {} SET synchronous_commit = local", f.name));
    let mut relay = f.config().start();
    f.write(10);
    f.wait_until_confirmed();
    f.postgres.set("synchronous_standby_names", "absent");
    let application = f.db.session();
    let insert = f.insert_sql("k", "1");
    eventually("a checkpoint to wait", || {
        application.execute(&insert);
        f.db.holds("EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')")
    });
    application.execute(&insert);
    let unstored = f.db.lsn();
    relay.wait_for_log("synchronous standby");
    application.execute(&insert);
    f.delivered().exactly_once();
    slot_stays_before(&f, &unstored, A_WHILE);

    f.postgres.set("synchronous_standby_names", "");
    f.wait_until_confirmed();
    assert_eq!(relay.logged("reconnecting"), 0);
}

#[test]
fn no_later_checkpoint_passes_the_parked_event_of_one_that_failed() {
    let f = Fixture::new();
    let mut relay = f.config().start();
    f.db.execute(
        "CREATE SEQUENCE attempts;
         CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF nextval('attempts') = 1 THEN RAISE 'disk trouble'; END IF;
             RETURN NEW;
         END $$;
         CREATE TRIGGER fail_once BEFORE INSERT ON outboxd.parked FOR EACH ROW EXECUTE FUNCTION fail_once()",
    );
    f.insert_for("not a topic", "k", "{}");
    relay.wait_for_log("disk trouble");
    f.wait_until_confirmed();
    assert_eq!(f.db.count("outboxd.parked"), 1);
}

#[test]
fn the_relay_waits_for_servers_that_are_not_up_yet() {
    let f = Fixture::new();
    let (postgres, kafka) = (f.postgres.proxy(), f.kafka.proxy());
    postgres.refuse();
    kafka.refuse();
    let config =
        f.config().set("postgres.url", f.db.url_via(&postgres)).set("kafka.brokers", kafka.address());
    let mut relay = config.spawn(&["run"]);
    relay.wait_for_log("cannot connect to Postgres");
    postgres.resume();
    relay.wait_for_log("Kafka is not reachable");
    assert_eq!(f.db.count(&format!("pg_replication_slots WHERE database = '{}'", f.name)), 0);
    kafka.resume();
    relay.wait_for_log("streaming");
    f.write(10);
    f.delivered();
}

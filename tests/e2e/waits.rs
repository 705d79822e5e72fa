//! A wait ends when its peer is dead, and goes on while the peer is only slow.

use std::time::Duration;

use outboxd_tests::{Config, Fixture, PATIENCE, Signal, eventually, eventually_within, throughout};
use rustix::process::{Pid, kill_process};

use crate::monitoring::Http;

/// Stops a server process until it is dropped.
struct Stopped(Pid);

impl Stopped {
    fn new(pid: i32) -> Self {
        let pid = Pid::from_raw(pid).unwrap();
        kill_process(pid, Signal::STOP).unwrap();
        Self(pid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::CONT);
    }
}

#[test]
fn a_walsender_that_is_busy_with_one_large_transaction_is_waited_for() {
    let f = Fixture::with_own_postgres();
    let mut relay = f.config().start();
    let pid: i32 = f.db.value("SELECT pid FROM pg_stat_replication");
    // Stopping it in the middle of its work stands in for a transaction that takes minutes to skip.
    let stopped = eventually("to catch the walsender at work", || {
        f.db.execute("DROP TABLE IF EXISTS report; CREATE TABLE report AS SELECT generate_series(1, 200000)");
        let stopped = Stopped::new(pid);
        f.db.holds(&format!("SELECT wait_event IS NULL FROM pg_stat_activity WHERE pid = {pid}"))
            .then_some(stopped)
    });
    f.write(10);
    throughout(Duration::from_secs(24), "the relay waits", || relay.logged("reconnecting") == 0);
    drop(stopped);
    f.delivered().exactly_once();
    assert!(relay.is_running());
}

#[test]
fn whichever_sql_connection_stalls_events_flow_again() {
    let f = Fixture::new();
    let proxy = f.postgres.proxy();
    let _relay = f.config().set("postgres.url", f.db.url_via(&proxy)).start();
    f.write(10);
    f.wait_until_confirmed();
    // The connection that stores checkpoints stays well, so only the stalled ones can show the fault.
    let others = "SELECT client_port FROM pg_stat_activity
        WHERE datname = current_database() AND application_name = 'outboxd'
        AND pid <> (SELECT leader_pid FROM outboxd.pipeline)";
    f.db.column(others).iter().for_each(|port| proxy.stall_one(port.parse().unwrap()));
    // This makes Postgres describe the table again, and so the relay look at the catalog.
    f.db.execute("ANALYZE outbox");
    f.write(10);
    f.delivered();
}

#[test]
fn a_database_that_defaults_to_read_only_still_has_its_log_freed() {
    let f = Fixture::new();
    let config = f.config().outbox(r#"after_publish = "delete""#);
    config.start().stop();
    f.write(10);
    f.db.execute(&format!("ALTER DATABASE {} SET default_transaction_read_only = on", f.name));
    let _relay = config.start();
    f.delivered();
    f.wait_until_confirmed();
    assert_eq!(f.db.count("outbox"), 0);
}

#[test]
fn sighup_is_logged_and_stops_nothing() {
    let f = Fixture::new();
    let mut relay = f.config().start();
    relay.signal(Signal::HUP);
    relay.wait_for_log("restart the relay to apply a change");
    f.write(10);
    f.delivered();
}

/// `status`, `/readyz` and the metrics all have to give the cause.
#[track_caller]
fn all_say(config: &Config, http: &Http, words: &str) {
    let problems = eventually(&format!("status to say: {words}"), || {
        Some(config.json(&["status"])["problems"].to_string()).filter(|problems| problems.contains(words))
    });
    assert!(!problems.contains("frozen"), "{problems}");
    http.wait_for_readiness(503, words);
    assert_eq!(http.metric("alarms"), Some(1.0));
}

#[test]
fn slow_marking_is_named_as_the_cause() {
    let f = Fixture::with_own_postgres();
    f.db.execute(
        "CREATE TABLE brake (); INSERT INTO brake DEFAULT VALUES;
         CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             WHILE EXISTS (SELECT FROM brake) LOOP PERFORM pg_sleep(0.1); END LOOP;
             RETURN NEW;
         END $$;
         CREATE TRIGGER dawdle BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION dawdle()",
    );
    let (config, http) =
        Http::add_to(f.config().outbox(r#"after_publish = { set = "published_at = now()" }"#));
    let relay = config.start();
    f.write(10);
    all_say(&config, &http, "after_publish is slow");
    f.db.execute("DELETE FROM brake");
    f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)");
    http.wait_for_readiness(200, "leader");
    assert_eq!(relay.logged("reconnecting"), 0);
}

#[test]
fn a_broker_that_does_not_acknowledge_is_named_as_the_cause() {
    let f = Fixture::new();
    let proxy = f.kafka.proxy();
    let (config, http) = Http::add_to(f.config().set("kafka.brokers", proxy.address()));
    let _relay = config.start();
    f.write(10);
    f.wait_until_confirmed();
    proxy.stall_replies();
    f.write(10);
    all_say(&config, &http, &format!("of topic {}", f.events()));
}

#[test]
fn a_relay_that_freezes_while_taking_over_does_not_keep_the_others_out() {
    let f = Fixture::new();
    let proxy = f.postgres.proxy();
    f.config().start().stop();
    // By this request it holds the lock that lets one relay at a time take the slot.
    proxy.stall_at("START_REPLICATION");
    let mut stuck = f.config().set("postgres.url", f.db.url_via(&proxy)).spawn(&["run"]);
    eventually("it to ask for the slot", || proxy.is_holding_back("START_REPLICATION"));
    stuck.freeze();
    let _relay = f.config().start();
}

#[test]
#[ignore = "takes over a minute"]
fn a_leader_whose_request_never_ends_hands_over() {
    let f = Fixture::with_own_postgres();
    f.db.execute(
        "CREATE SEQUENCE calls;
         CREATE FUNCTION hang_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF nextval('calls') = 1 THEN PERFORM pg_sleep(3600); END IF;
             RETURN NEW;
         END $$;
         CREATE TRIGGER hang_once BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION hang_once()",
    );
    let config = f.config().outbox(r#"after_publish = { set = "published_at = now()" }"#);
    let (leader, standby) = (config.start(), config.start_standby());
    f.write(10);
    eventually_within(2 * PATIENCE, "the standby to lead", || standby.logged("streaming") > 0);
    assert_eq!(leader.logged("having made no progress"), 1);
    f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)");
}

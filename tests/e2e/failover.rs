//! A standby is promoted, or a disk is restored, under a relay.

use std::fs;
use std::path::PathBuf;

use outboxd_tests::{Config, Fixture, Kafka, PATIENCE, Postgres, eventually};

use crate::recover::{deliver_and_stop, recover};

const MODES: [&str; 2] = ["at-least-once", "exactly-once"];
const LOST_EVENTS: &str = "Kafka holds events that this database has lost";
const SYNCED: &str = "EXISTS (SELECT FROM pg_replication_slots WHERE synced AND NOT temporary AND slot_name NOT LIKE '%replay')";

/// A primary in `f`, and its standby.
struct Pair {
    f: Fixture,
    standby: Postgres,
    config: Config,
}

impl Pair {
    fn start(version: u32, delivery: &str) -> Self {
        let f = Fixture::on(Postgres::builder().version(version).start(), Kafka::shared());
        f.db.execute("SELECT pg_create_physical_replication_slot('standby', true)");
        let mut standby = f.postgres.standby().setting("primary_slot_name", "standby");
        if version >= 17 {
            standby = standby.setting("hot_standby_feedback", "on").setting("sync_replication_slots", "on");
        }
        let standby = standby.start();
        // The standby comes first, so the relay has to pass it over.
        let url = format!("postgres://postgres@{},{}/{}", standby.address(), f.postgres.address(), f.name);
        let config = f.config().set("delivery", delivery).set("postgres.url", url);
        Self { f, standby, config }
    }

    /// The standby keeps its copy of a slot only once the original has moved on.
    fn sync_slots(&self) {
        eventually("the slot to be copied to the standby", || {
            self.f.db.execute("SELECT pg_log_standby_snapshot()");
            self.f.write(10);
            // Cuts short the pause between two rounds of copying.
            self.standby.admin().execute("SELECT pg_reload_conf()");
            self.standby.admin().holds(SYNCED)
        });
    }

    /// No commit returns, and no event is sent, before the standby has it.
    fn lose_nothing(&self) {
        self.f.postgres.set("synchronized_standby_slots", "standby");
        self.f.postgres.set("synchronous_standby_names", "walreceiver");
    }

    fn fail_over(&mut self) {
        self.f.postgres.crash();
        self.standby.promote();
        self.f.move_to(self.standby.clone());
    }

    /// From here on, the primary's commits do not reach the standby.
    fn cut_off_standby(&self) {
        self.standby.catch_up_with(&self.f.postgres);
        self.standby.set("primary_conninfo", "");
        self.standby.admin().wait_until("NOT EXISTS (SELECT FROM pg_stat_wal_receiver)");
    }

    /// Has `count` events sent that the standby lacks.
    fn send_doomed(&self, count: u64) {
        self.cut_off_standby();
        self.f.load().rows(1).topics(&[self.f.topic("doomed")]).write(count);
        self.f.delivered();
    }
}

#[test]
fn with_failover_slots_a_promotion_under_load_needs_no_step() {
    for delivery in MODES {
        let mut pair = Pair::start(18, delivery);
        pair.lose_nothing();
        let mut relay = pair.config.start();
        pair.sync_slots();
        let writers = pair.f.load().messy().start();
        writers.wait_for_more(300);
        pair.fail_over();
        relay.wait_for_nth_log(2, "streaming");
        writers.wait_for_more(300);
        writers.stop();
        let report = pair.f.delivered();
        if delivery == "exactly-once" {
            report.exactly_once();
        }
        assert_eq!(relay.logged(LOST_EVENTS), 0);
        relay.stop();
    }
}

#[test]
fn events_written_while_the_relay_was_stopped_survive_a_promotion_even_with_an_adopted_slot() {
    let mut pair = Pair::start(17, MODES[0]);
    let name = pair.f.name.clone();
    pair.f.db.execute(&format!("CREATE PUBLICATION {name} FOR TABLE outbox"));
    pair.f.db.execute(&format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')"));
    let mut relay = pair.config.start();
    pair.sync_slots();
    relay.stop();
    pair.f.write(50);
    pair.f.db.execute("DELETE FROM outbox");
    pair.standby.catch_up_with(&pair.f.postgres);
    pair.fail_over();
    let _relay = pair.config.start();
    pair.f.delivered().exactly_once();
}

#[test]
fn events_wait_for_a_standby_that_is_down_and_the_relay_says_so() {
    let pair = Pair::start(18, MODES[0]);
    pair.f.postgres.set("synchronized_standby_slots", "standby");
    let mut relay = pair.config.start();
    pair.standby.stop();
    pair.f.write(20);
    relay.wait_for_log("synchronized_standby_slots");
    assert_eq!(pair.f.check().missing, 20);
    pair.standby.start_again();
    pair.f.delivered().exactly_once();
}

/// The new timeline reuses the old one's positions, so resuming by them would skip its first events.
#[test]
fn events_that_the_new_primary_lost_are_reported_and_hide_no_new_ones() {
    for delivery in MODES {
        let mut pair = Pair::start(18, delivery);
        let mut relay = pair.config.start();
        pair.sync_slots();
        pair.f.write(50);
        pair.send_doomed(40);
        relay.freeze();
        pair.fail_over();
        pair.f.load().rows(1).write(80);
        relay.thaw();
        relay.wait_for_log(LOST_EVENTS);
        let report = pair.f.checker().delivered_to(&pair.f.kafka, &[pair.f.events()]);
        if delivery == "exactly-once" {
            report.exactly_once();
        }
    }
}

#[test]
fn without_failover_slots_a_promotion_under_load_is_a_loud_gap() {
    for delivery in MODES {
        let mut pair = Pair::start(15, delivery);
        let mut relay = pair.config.start();
        let writers = pair.f.load().messy().start();
        writers.wait_for_more(300);
        // A clean shutdown hands the standby everything, so Kafka holds no event that it lacks.
        pair.f.postgres.stop();
        pair.standby.promote();
        pair.f.move_to(pair.standby.clone());
        relay.wait().exited(3).says("after a failover to timeline 2");
        writers.wait_for_more(100);
        pair.config
            .run(&["recover", "--yes"])
            .success()
            .says("Kafka may hold events that the new primary lost");
        let _relay = pair.config.start();
        writers.wait_for_more(100);
        writers.stop();
        pair.f.delivered();
    }
}

#[test]
fn auto_recover_closes_the_gap_of_a_failover_and_no_other() {
    for delivery in MODES {
        let mut pair = Pair::start(15, delivery);
        let config = pair.config.clone().set("postgres.auto_recover", true);
        let mut relays = [config.start(), config.start_standby()];
        pair.f.write(50);
        pair.send_doomed(10);
        pair.fail_over();
        let writers = pair.f.load().messy().start();

        eventually("a recovery", || relays.iter().any(|relay| relay.logged("Kafka may hold events") > 0));
        writers.wait_for_more(200);
        writers.stop();
        pair.f.checker().delivered_to(&pair.f.kafka, &[pair.f.events()]);
        assert_eq!(relays.iter().map(|relay| relay.logged("recovered.")).sum::<usize>(), 1);

        pair.f.db.execute(&format!("ALTER PUBLICATION {} DROP TABLE outbox", pair.f.name));
        relays.iter_mut().for_each(|relay| drop(relay.wait().exited(3)));
    }
}

#[test]
fn events_written_while_the_relay_was_stopped_are_recovered_after_a_promotion() {
    let mut pair = Pair::start(15, MODES[0]);
    deliver_and_stop(&pair.f, &pair.config);
    pair.f.write(50);
    pair.standby.catch_up_with(&pair.f.postgres);
    pair.fail_over();
    recover(&pair.f, &pair.config, "after a failover");
}

/// A copy of the disk keeps the system id, the timeline and the slot. Only the position in Kafka is from the future.
#[test]
fn after_a_disk_is_restored_the_position_in_kafka_skips_nothing() {
    let f = Fixture::with_own_postgres();
    let config = f.config().set("delivery", "exactly-once");
    // The restored log ends short of Kafka's position, has outgrown it, or forks before it on a new timeline.
    for (written_after_restore, is_promoted) in [(10, false), (300, false), (10, true)] {
        let mut relay = config.start();
        f.write(20);
        f.checker().delivered_to(&f.kafka, &[f.events()]);
        // The copy holds a checkpoint of the leader that goes on to write Kafka's position.
        let disk = f.postgres.copy_disk();
        let ends_short = written_after_restore < 100 && !is_promoted;
        if ends_short {
            // More than recovery and a few events can write.
            f.db.execute("SELECT pg_logical_emit_message(false, 'padding', repeat('x', 4000000))");
        }
        f.load().rows(1).topics(&[f.topic("doomed")]).write(100);
        f.checker().read(&f.kafka, PATIENCE, || f.topics());
        relay.stop();
        let stopped_at: String = f.db.value("SELECT now()");

        f.postgres.restore_disk(&disk);
        f.db.wait_until(&format!("now() > '{stopped_at}'::timestamptz + interval '1 s'"));
        f.load().rows(1).write(written_after_restore);
        if is_promoted {
            let data: PathBuf = f.db.value("SHOW data_directory");
            f.postgres.stop();
            fs::write(data.join("standby.signal"), "").unwrap();
            f.postgres.start_again();
            f.postgres.promote();
        }
        let mut relay = config.start();
        f.checker().delivered_to(&f.kafka, &[f.events()]);
        relay.wait_for_log(if ends_short { LOST_EVENTS } else { "resuming from the checkpoint" });
        relay.stop();
    }
}

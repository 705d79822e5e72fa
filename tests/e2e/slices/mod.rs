//! A long backlog is decoded in slices, and the stream takes over at their end or when they fail.

mod equivalence;

use outboxd_tests::{Config, Fixture, Kafka, Postgres, Process, Proxy, eventually};

const SLICING: &str = "catching up in slices";
const RETURNING: &str = "returning to the stream";
const GIVEN_UP: &str = "cannot be read in slices";
const WORKERS: &str = "pg_stat_activity WHERE query LIKE 'COPY (SELECT data %'";
/// The first slice is decoded, and waits to be read.
const WAITING: &str = "EXISTS (SELECT FROM pg_stat_activity WHERE query LIKE 'COPY (SELECT data %' AND wait_event = 'ClientWrite')";
const NO_COPY: &str = "NOT EXISTS (SELECT FROM pg_replication_slots WHERE temporary)";
/// The payloads of events at which Kafka is made to wait. One comes before the first slice, and one inside it.
const GATES: [&str; 2] = ["\"first gate\"", "\"second gate\""];

struct Backlog {
    f: Fixture,
    config: Config,
    kafka_link: Proxy,
    start: String,
}

impl Backlog {
    /// Over 400 MiB of log, most of it empty. After each gate come more events than a relay holds in memory.
    fn write(postgres: Postgres, delivery: &str) -> Self {
        let f = Fixture::on(postgres, Kafka::shared());
        f.kafka.create_topic(&f.events(), 3, &[]);
        let kafka_link = f.kafka.proxy();
        let config = f.config().set("delivery", delivery).set("kafka.brokers", kafka_link.address());
        let config = config.property("compression.type", "none").set("replay.window_size", "10GiB");
        config.start().stop();
        let start = f.db.lsn();
        f.load().rows(1).write(300);
        for (gate, segments) in GATES.into_iter().zip([3, 6]) {
            f.insert("gate", gate);
            f.load().rows(5).padding(5000).write(4000);
            f.db.skip_segments(segments);
        }
        for _ in 0..6 {
            f.load().messy().write(300);
            f.db.skip_segments(3);
        }
        f.write(100);
        Self { f, config, kafka_link, start }
    }

    /// Keeps the stream before the first slice until `is_ready`, so that it cannot pass the slices before they come.
    fn start(&self, config: &Config, args: &[&str], is_ready: impl Fn(&Process) -> bool) -> Process {
        self.kafka_link.stall_at("first gate");
        let mut process = config.spawn(args);
        process.wait_until("the slices to be ready or refused", |it| is_ready(it).then_some(()));
        process
    }

    fn start_slicing(&self, args: &[&str]) -> Process {
        self.start(&self.config, args, |_| self.f.db.holds(WAITING))
    }

    /// Ends the workers while the reader is in the middle of a slice.
    fn break_slices(&self) {
        self.kafka_link.resume_until("second gate");
        eventually("the second gate", || self.kafka_link.is_holding_back("second gate"));
        self.f.db.execute(&format!("SELECT pg_terminate_backend(pid) FROM {WORKERS}"));
        self.kafka_link.resume();
    }
}

#[test]
fn the_leader_catches_up_in_slices_and_returns_to_the_stream_with_no_repeat() {
    for delivery in ["at-least-once", "exactly-once"] {
        let backlog = Backlog::write(Postgres::start(), delivery);
        let Backlog { f, config, .. } = &backlog;
        // This lets the slot free the log up to here, once it is confirmed.
        let last_events = f.db.lsn();
        f.db.execute("CHECKPOINT");
        let mut relay = backlog.start_slicing(&["run"]);
        let standby = config.start_standby();
        backlog.kafka_link.resume();
        relay.wait_for_log(RETURNING);
        relay.wait_for_nth_log(2, "streaming");
        f.db.wait_until(NO_COPY);
        f.db.wait_until(&format!(
            "SELECT restart_lsn >= '{last_events}' FROM pg_replication_slots WHERE slot_name = '{}'",
            f.name
        ));
        f.write(50);
        f.delivered().exactly_once();
        let counts = [SLICING, GIVEN_UP, "reconnecting"].map(|text| relay.logged(text));
        assert_eq!((counts, standby.logged("streaming")), ([1, 0, 0], 0), "{}", relay.log());
    }
}

#[test]
fn the_stream_takes_over_from_workers_that_are_ended() {
    let backlog = Backlog::write(Postgres::start(), "at-least-once");
    let mut relay = backlog.start_slicing(&["run"]);
    backlog.break_slices();
    relay.wait_for_log(GIVEN_UP);
    backlog.f.delivered().exactly_once();
    assert_eq!(
        [SLICING, RETURNING, "reconnecting"].map(|text| relay.logged(text)),
        [1, 1, 0],
        "{}",
        relay.log()
    );
}

#[test]
fn a_relay_that_is_killed_in_a_slice_repeats_nothing_in_exactly_once_mode() {
    let backlog = Backlog::write(Postgres::start(), "exactly-once");
    let mut relay = backlog.start_slicing(&["run"]);
    backlog.kafka_link.resume_until("second gate");
    relay.wait_for_log(SLICING);
    eventually("the second gate", || backlog.kafka_link.is_holding_back("second gate"));
    relay.kill();
    backlog.kafka_link.cut();
    backlog.kafka_link.resume();
    let _relay = backlog.config.start();
    backlog.f.delivered().exactly_once();
    backlog.f.db.wait_until(NO_COPY);
}

#[test]
fn what_postgres_refuses_at_the_start_leaves_the_stream_undisturbed() {
    for (setting, value, why) in
        [("temp_file_limit", "1MB", "temp_file_limit"), ("max_replication_slots", "5", "too few")]
    {
        let backlog = Backlog::write(Postgres::builder().setting(setting, value).start(), "at-least-once");
        let relay = backlog.start(&backlog.config, &["run"], |relay| {
            relay.logged(why) > 0 || backlog.f.postgres.log().contains(why)
        });
        backlog.kafka_link.resume();
        backlog.f.delivered().exactly_once();
        backlog.f.db.wait_until(NO_COPY);
        assert_eq!(
            [why, SLICING, RETURNING].map(|text| relay.logged(text).min(1)),
            [1, 0, 0],
            "{}",
            relay.log()
        );
    }
}

#[test]
fn slices_give_nothing_that_a_synchronized_standby_lacks() {
    let backlog = Backlog::write(Postgres::builder().version(18).start(), "at-least-once");
    let f = &backlog.f;
    f.db.execute("SELECT pg_create_physical_replication_slot('standby', true)");
    f.postgres.set("synchronized_standby_slots", "standby");
    // The standby keeps up until the relay asks how far it has come.
    let (link, question) = (f.postgres.proxy(), "string_to_table");
    link.stall_at(question);
    let mut relay =
        backlog.start(&backlog.config.clone().set("postgres.url", f.db.url_via(&link)), &["run"], |_| {
            f.db.execute("SELECT pg_replication_slot_advance('standby', pg_current_wal_flush_lsn())");
            link.is_holding_back(question)
        });
    f.write(20);
    link.resume();
    f.db.wait_until(WAITING);
    backlog.kafka_link.resume();
    relay.wait_for_log(RETURNING);
    relay.wait_for_nth_log(2, "streaming");
    f.delivered_all_but(20);
}

#[test]
fn replay_reads_slices_and_goes_on_when_they_fail() {
    let backlog = Backlog::write(Postgres::start(), "at-least-once");
    let Backlog { f, config, start, .. } = &backlog;
    let mut relay = config.start();
    f.wait_until_confirmed();
    relay.stop();
    f.db.wait_until(NO_COPY);
    for (topic, breaks) in [("whole", false), ("broken", true)] {
        let topic = format!("{}-{topic}", f.name);
        f.kafka.create_topic(&topic, 3, &[]);
        let mut replay =
            backlog.start_slicing(&["replay", "--yes", "--from-lsn", start, "--to-topic", &topic]);
        if breaks {
            backlog.break_slices()
        } else {
            backlog.kafka_link.resume()
        }
        replay.wait().success().says(SLICING);
        assert_eq!(replay.logged(GIVEN_UP), usize::from(breaks));
        f.checker().delivered_to(&f.kafka, &[topic]).exactly_once();
        f.db.wait_until(NO_COPY);
    }
    config.run(&["verify", "--from-lsn", start]).success();
}

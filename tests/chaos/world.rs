//! The servers and relays, and what can be asked of them.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::thread::sleep;

use outboxd_tests::{
    Config, Fixture, Kafka, PATIENCE, Postgres, Process, Proxy, Session, Signal, eventually_within,
};

pub(crate) const KEYS: u32 = 1000;
/// The topics' `max.message.bytes`: usually, and while refused events are retried.
pub(crate) const SMALL_LIMIT: u32 = 500_000;
pub(crate) const LARGE_LIMIT: u32 = 1_000_000;

const OUTBOX: &str = r#"headers_from = "headers"
    pending = "published_at IS NULL"
    deliver_at = "deliver_at"
    after_publish = { set = "published_at = now()" }"#;

pub(crate) struct World {
    pub(crate) relays: Vec<Relay>,
    pub(crate) replicated_topics: Vec<String>,
    /// Its partitions have no replica to spare, so any broker's fault makes one unavailable.
    pub(crate) fragile_topic: String,
    /// How often a fault has met a leader that was reading slices.
    pub(crate) slices: AtomicU64,
    pub(crate) fixture: Fixture,
}

/// Each has links of its own, and a role of its own by which Postgres tells us who leads.
pub(crate) struct Relay {
    process: Mutex<Process>,
    pub(crate) config: Mutex<Config>,
    pub(crate) role: String,
    pub(crate) postgres_link: Proxy,
    pub(crate) kafka_link: Proxy,
}

/// Who holds the slot, and how far it is confirmed.
#[derive(Clone, Copy)]
pub(crate) struct Lead {
    pub(crate) relay: usize,
    pub(crate) confirmed: u64,
}

impl World {
    pub(crate) fn start(relays: u8, delivery: &str) -> Self {
        // Little WAL between checkpoints keeps crash recovery short.
        let settings = [("shared_buffers", "512MB"), ("max_wal_size", "128MB"), ("full_page_writes", "off")];
        let postgres =
            settings.iter().fold(Postgres::builder(), |builder, (name, value)| builder.setting(name, value));
        let fixture = Fixture::on(postgres.start(), Kafka::builder().brokers(3).start());
        let (replicated_topics, fragile_topic) =
            (vec![fixture.topic("a"), fixture.topic("b")], fixture.topic("c"));
        fixture.kafka.create_topics(
            &replicated_topics,
            6,
            &[("max.message.bytes", &SMALL_LIMIT.to_string())],
        );
        // Kafka 4.4 breaks transactions on a partition that has no leader: see docs/guarantees.md.
        let (replicas, in_sync): (&[&[i32]], _) = match delivery {
            "exactly-once" => (&[&[1, 2], &[2, 3], &[3, 1]], "2"),
            _ => (&[&[1], &[2], &[3]], "1"),
        };
        fixture.kafka.create_topic_on(&fragile_topic, replicas, &[("min.insync.replicas", in_sync)]);

        let start_relay = |number| {
            let (role, postgres_link, kafka_link) =
                (format!("relay{number}"), fixture.postgres.proxy(), fixture.kafka.proxy());
            fixture.db.execute(&format!("CREATE ROLE {role} LOGIN SUPERUSER"));
            let config = fixture
                .config()
                .set("delivery", delivery)
                .outbox(OUTBOX)
                .set(
                    "postgres.url",
                    format!("postgres://{role}@{}/{}", postgres_link.address(), fixture.name),
                )
                .set("kafka.brokers", kafka_link.address());
            let process = if number == 0 { config.start() } else { config.start_standby() };
            Relay {
                process: Mutex::new(process),
                config: Mutex::new(config),
                role,
                postgres_link,
                kafka_link,
            }
        };
        let relays = (0..relays).map(start_relay).collect();
        Self { relays, replicated_topics, fragile_topic, slices: AtomicU64::new(0), fixture }
    }

    /// For the load, which takes these in turn. One key in eleven goes to the fragile topic.
    pub(crate) fn topic_of_each_key(&self) -> Vec<&String> {
        self.replicated_topics.iter().cycle().take(10).chain([&self.fragile_topic]).collect()
    }

    /// `None` while the slot is free or Postgres is down.
    fn lead(&self) -> Option<Lead> {
        let sql = format!(
            "SELECT usename::text, (confirmed_flush_lsn - '0/0')::bigint
             FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid WHERE slot_name = '{}'",
            self.fixture.name
        );
        let session = Session::connect(&self.fixture.db.url()).ok()?;
        let row = outboxd_tests::block_on(session.client.query_opt(&sql, &[])).ok()??;
        let relay = self.relays.iter().position(|relay| relay.role == row.get::<_, &str>(0))?;
        Some(Lead { relay, confirmed: row.get::<_, i64>(1) as u64 })
    }

    pub(crate) fn wait_for_lead(&self, what: &str, wanted: impl Fn(&Lead) -> bool) -> Lead {
        eventually_within(2 * PATIENCE, what, || {
            self.assert_relays_run();
            // Each look costs a connection.
            sleep(std::time::Duration::from_millis(50));
            self.lead().filter(&wanted)
        })
    }

    /// No fault here is a reason for a relay to exit.
    fn assert_relays_run(&self) {
        for mut process in self.relays.iter().filter_map(|relay| relay.process.try_lock().ok()) {
            assert!(process.is_running(), "a relay exited by itself: {:?}", process.wait().code);
        }
    }

    /// Waits until some relay moves the slot, which takes acknowledgements from Kafka.
    pub(crate) fn wait_for_progress(&self) -> Lead {
        let before = self.wait_for_lead("a relay to take the slot", |_| true);
        self.wait_for_lead("the slot to move", |lead| lead.confirmed > before.confirmed)
    }

    pub(crate) fn wait_until_caught_up(&self) {
        let end: u64 = self.fixture.db.value("SELECT pg_current_wal_lsn() - '0/0'");
        let mut confirmed = 0;
        while confirmed < end {
            confirmed =
                self.wait_for_lead("the slot to catch up", |lead| lead.confirmed > confirmed).confirmed;
        }
    }

    /// Schedules some events, and cancels some that have time left. Postgres may be down.
    pub(crate) fn set_timers(&self) {
        let (topic, url) = (&self.replicated_topics[0], self.fixture.db.url());
        let schedule = format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, deliver_at)
             SELECT 'timer', 'timer-' || n, '{topic}', now() + n * interval '500 ms' FROM generate_series(1, 10) n RETURNING id"
        );
        let Ok(session) = Session::connect(&url) else { return };
        let Ok(rows) = outboxd_tests::block_on(session.client.query(&format!("{schedule}::text"), &[]))
        else {
            return;
        };
        let last: &str = rows[9].get(0);
        let _ = session.try_execute(&format!(
            "DELETE FROM outbox WHERE id = '{last}' AND deliver_at > clock_timestamp() + '2 s'"
        ));
    }

    pub(crate) fn without_relays(&self, meanwhile: impl FnOnce()) {
        let mut processes: Vec<_> = self.relays.iter().map(|relay| relay.process.lock().unwrap()).collect();
        processes.iter_mut().for_each(|process| process.kill());
        meanwhile();
        for (process, relay) in processes.iter_mut().zip(&self.relays) {
            **process = relay.config.lock().unwrap().spawn(&["run"]);
        }
    }

    pub(crate) fn stop_relays(&self) {
        self.relays.iter().for_each(|relay| drop(relay.process.lock().unwrap().stop()));
    }

    /// Lets the refused events go, and waits until nothing is parked.
    pub(crate) fn deliver_parked(&self) {
        self.set_size_limit(LARGE_LIMIT);
        eventually_within(5 * PATIENCE, "the parked events to be sent", || {
            self.retry_parked();
            self.fixture.db.count("outboxd.parked") == 0
        });
    }

    pub(crate) fn set_size_limit(&self, bytes: u32) {
        for topic in &self.replicated_topics {
            self.fixture.kafka.alter_topic(topic, &[("max.message.bytes", &bytes.to_string())]);
        }
    }

    /// The command fails if another fault keeps the leader from answering. Its request stands all the same.
    pub(crate) fn retry_parked(&self) {
        let config = self.relays[0].config.lock().unwrap().clone();
        config.set("postgres.url", self.fixture.db.url()).run(&["parked", "retry", "--all"]);
    }
}

impl Relay {
    pub(crate) fn restart(&self, signal: Signal) {
        let mut process = self.process.lock().unwrap();
        process.signal(signal);
        process.wait();
        *process = self.config.lock().unwrap().spawn(&["run"]);
    }

    pub(crate) fn has_logged(&self, text: &str) -> bool {
        self.process.lock().unwrap().logged(text) > 0
    }

    pub(crate) fn frozen(&self, meanwhile: impl FnOnce()) {
        let mut process = self.process.lock().unwrap();
        process.freeze();
        meanwhile();
        process.thaw();
    }
}

//! The servers and relays, and how each fault strikes and heals.

use std::sync::Mutex;
use std::thread::sleep;

use outboxd_tests::{
    Config, Fixture, Kafka, PATIENCE, Postgres, Process, Proxy, Session, Signal, eventually_within,
};

use crate::plan::{Fault, Strike};

pub(crate) struct World {
    relays: Vec<Relay>,
    pub(crate) topics: Vec<String>,
    pub(crate) fixture: Fixture,
}

/// Each has links of its own, and a role of its own by which Postgres tells us who leads.
struct Relay {
    process: Mutex<Process>,
    config: Config,
    role: String,
    postgres_link: Proxy,
    kafka_link: Proxy,
}

/// Who holds the slot, and how far it is confirmed.
#[derive(Clone, Copy)]
pub(crate) struct Lead {
    pub(crate) relay: usize,
    confirmed: u64,
}

impl World {
    pub(crate) fn start(relays: u8, configure: impl Fn(Config) -> Config) -> Self {
        // Little WAL between checkpoints keeps crash recovery short.
        let settings = [("shared_buffers", "512MB"), ("max_wal_size", "128MB"), ("full_page_writes", "off")];
        let postgres =
            settings.iter().fold(Postgres::builder(), |builder, (name, value)| builder.setting(name, value));
        let fixture = Fixture::on(postgres.start(), Kafka::builder().brokers(3).start());
        let topics = vec![fixture.topic("a"), fixture.topic("b")];
        fixture.kafka.create_topics(&topics, 6, &[]);

        let start_relay = |number| {
            let (role, postgres_link, kafka_link) =
                (format!("relay{number}"), fixture.postgres.proxy(), fixture.kafka.proxy());
            fixture.db.execute(&format!("CREATE ROLE {role} LOGIN SUPERUSER"));
            let config = configure(fixture.config())
                .set(
                    "postgres.url",
                    format!("postgres://{role}@{}/{}", postgres_link.address(), fixture.name),
                )
                .set("kafka.brokers", kafka_link.address());
            let process = if number == 0 { config.start() } else { config.start_standby() };
            Relay { process: Mutex::new(process), config, role, postgres_link, kafka_link }
        };
        Self { relays: (0..relays).map(start_relay).collect(), topics, fixture }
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

    fn wait_for_lead(&self, what: &str, wanted: impl Fn(&Lead) -> bool) -> Lead {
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

    pub(crate) fn stop_relays(&self) {
        self.relays.iter().for_each(|relay| drop(relay.process.lock().unwrap().stop()));
    }

    /// Returns once the fault has been undone.
    pub(crate) fn strike(&self, &Strike { fault, after, lasting, broker }: &Strike, leader: usize) {
        let Fixture { kafka, postgres, .. } = &self.fixture;
        let relay = &self.relays[leader];
        sleep(after);
        match fault {
            Fault::KillRelay => relay.restart(Signal::KILL),
            Fault::StopRelay => relay.restart(Signal::TERM),
            Fault::FreezeRelay => relay.frozen(|| sleep(lasting)),
            Fault::ReplaceFrozenRelay => relay.frozen(|| {
                self.wait_for_lead("a standby to replace the frozen relay", |lead| lead.relay != leader);
                self.wait_for_progress();
            }),
            Fault::KillBroker | Fault::StopBroker => {
                kafka.wait_until_in_sync();
                if fault == Fault::KillBroker {
                    kafka.kill(broker)
                } else {
                    kafka.stop(broker)
                }
                kafka.start_again(broker);
            }
            Fault::FreezeBroker => {
                kafka.wait_until_in_sync();
                kafka.freeze(broker);
                // At times longer than its session, so that it wakes as a deposed leader.
                sleep(5 * lasting);
                kafka.thaw(broker);
            }
            Fault::MoveLeaders => {
                kafka.wait_until_in_sync();
                kafka.move_leaders(&self.topics[broker as usize % self.topics.len()]);
            }
            Fault::CrashPostgres => {
                postgres.crash();
                postgres.start_again();
            }
            Fault::RestartPostgres => postgres.restart(),
            Fault::CutPostgresLink => disturb(&relay.postgres_link, Proxy::refuse, |_| sleep(lasting / 2)),
            Fault::StallPostgresLink => disturb(&relay.postgres_link, Proxy::stall, |_| sleep(lasting)),
            Fault::CutKafkaLink => disturb(&relay.kafka_link, Proxy::refuse, |_| sleep(lasting / 2)),
            Fault::StallKafkaLink => disturb(&relay.kafka_link, Proxy::stall, |_| sleep(lasting)),
            Fault::LoseAcknowledgements => disturb(&relay.kafka_link, Proxy::stall_replies, |link| {
                sleep(lasting);
                link.cut();
            }),
        }
    }
}

fn disturb(link: &Proxy, fault: fn(&Proxy), meanwhile: impl FnOnce(&Proxy)) {
    fault(link);
    meanwhile(link);
    link.resume();
}

impl Relay {
    fn restart(&self, signal: Signal) {
        let mut process = self.process.lock().unwrap();
        process.signal(signal);
        process.wait();
        *process = self.config.spawn(&["run"]);
    }

    fn frozen(&self, meanwhile: impl FnOnce()) {
        let mut process = self.process.lock().unwrap();
        process.freeze();
        meanwhile();
        process.thaw();
    }
}

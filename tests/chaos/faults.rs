//! How each fault strikes and heals.

use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::Duration;

use outboxd_tests::{Fixture, Proxy, Session, Signal, eventually};

use crate::plan::{Fault, Strike};
use crate::world::{KEYS, LARGE_LIMIT, Lead, Relay, SMALL_LIMIT, World};

/// Changes that the writers can bear, each with its reverse.
const MIGRATIONS: [(&str, &str); 6] = [
    ("ADD note text DEFAULT 'x'", "DROP note"),
    ("RENAME published_at TO sent_at", "RENAME sent_at TO published_at"),
    ("RENAME headers TO metadata", "RENAME metadata TO headers"),
    ("ALTER aggregate_id TYPE varchar", "ALTER aggregate_id TYPE text"),
    ("OWNER TO relay0", "OWNER TO postgres"),
    ("REPLICA IDENTITY FULL", "REPLICA IDENTITY DEFAULT"),
];

impl World {
    /// Returns once the fault has been undone.
    pub(crate) fn strike(&self, &Strike { fault, after, lasting, broker, choice }: &Strike, leader: usize) {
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
                kafka.move_leaders(&self.replicated_topics[choice % self.replicated_topics.len()]);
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
            Fault::StallOneConnection => self.stall_one_connection(relay, choice),
            Fault::LosePartition => self.lose_partition(broker),
            Fault::RefuseEvents => self.refuse_events(choice, lasting),
            Fault::Migrate => {
                let (there, back) = MIGRATIONS[choice % MIGRATIONS.len()];
                self.fixture.db.execute(&format!("ALTER TABLE outbox {there}"));
                sleep(2 * lasting);
                self.fixture.db.execute(&format!("ALTER TABLE outbox {back}"));
            }
            Fault::RollConfiguration => self.roll_configuration(choice, lasting),
            Fault::InterruptSlices => self.interrupt_slices(choice, lasting / 2),
        }
    }

    fn interrupt_slices(&self, choice: usize, delay: Duration) {
        let db = &self.fixture.db;
        let load = self.fixture.load().topics(&self.topic_of_each_key()).keys(KEYS).seed(choice as u64);
        self.without_relays(|| {
            load.clone().rows(1).write(300);
            for segments in [1, 3, 5, 12] {
                load.clone().rows(50).padding(2000).write(3000);
                db.skip_segments(segments);
            }
        });
        let end: u64 = db.value("SELECT pg_current_wal_lsn() - '0/0'");
        // Another fault may keep the slices from starting.
        let is_slicing = |lead: &Lead| self.relays[lead.relay].has_logged("catching up in slices");
        let lead =
            self.wait_for_lead("slices, or the backlog's end", |it| is_slicing(it) || it.confirmed >= end);
        self.slices.fetch_add(is_slicing(&lead).into(), Relaxed);
        sleep(delay);
        match choice % 3 {
            0 => self.relays[lead.relay].restart(Signal::KILL),
            1 => db
                .execute("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE temporary"),
            _ => {}
        }
    }

    fn stall_one_connection(&self, relay: &Relay, choice: usize) {
        let query =
            format!("SELECT client_port FROM pg_stat_activity WHERE usename = '{}' ORDER BY pid", relay.role);
        let ports = eventually("the relay to connect", || {
            Some(self.fixture.db.column(&query)).filter(|it| !it.is_empty())
        });
        relay.postgres_link.stall_one(ports[choice % ports.len()].parse().unwrap());
        // The first wait could end on a confirmation that was already on its way.
        self.wait_until_caught_up();
        self.wait_until_caught_up();
        relay.postgres_link.resume();
    }

    fn lose_partition(&self, broker: i32) {
        let Fixture { kafka, db, .. } = &self.fixture;
        kafka.wait_until_in_sync();
        kafka.stop(broker);
        // Postgres may be down too.
        let parked =
            format!("SELECT 1 / count(*) FROM outboxd.parked WHERE topic = '{}'", self.fragile_topic);
        self.wait_for_lead("the partition's events to be parked", |_| {
            Session::connect(&db.url()).and_then(|session| session.try_execute(&parked)).is_ok()
        });
        self.wait_for_progress();
        kafka.start_again(broker);
    }

    /// Events that the retry does not reach in time stay parked, with the later ones of their keys.
    fn refuse_events(&self, choice: usize, lasting: Duration) {
        let load = self.fixture.load().topics(&self.topic_of_each_key()).keys(KEYS);
        load.seed(choice as u64).padding(SMALL_LIMIT + 1).write(3);
        sleep(lasting);
        self.set_size_limit(LARGE_LIMIT);
        self.retry_parked();
        self.set_size_limit(SMALL_LIMIT);
    }

    /// The new outbox gets events as soon as a leader has taken it on, while older relays still stand by.
    fn roll_configuration(&self, choice: usize, lasting: Duration) {
        let db = &self.fixture.db;
        let prefix: String = db.value("SELECT 'roll-' || cardinality(prefixes) FROM outboxd.pipeline");
        let outbox = format!(
            "[[outbox]]\nmessages = '{prefix}'\nid = '{{content}}'\ntopic = '{}'",
            self.replicated_topics[0]
        );
        let is_taken_on = format!("SELECT '{prefix}' = ANY (prefixes) FROM outboxd.pipeline");
        let write = format!(
            "WITH new AS (INSERT INTO load.ledger (id) SELECT gen_random_uuid() FROM generate_series(1, 10)
                          WHERE ({is_taken_on}) RETURNING id)
             SELECT pg_logical_emit_message(true, '{prefix}', id::text) FROM new"
        );
        for relay in self.relays.iter().cycle().skip(choice).take(self.relays.len()) {
            let newer = relay.config.lock().unwrap().clone().with(&outbox);
            *relay.config.lock().unwrap() = newer;
            relay.restart(Signal::TERM);
            sleep(lasting / 2);
            db.execute(&write);
        }
        self.wait_for_lead("a relay with the new outbox to lead", |_| db.holds(&is_taken_on));
        db.execute(&write);
    }
}

fn disturb(link: &Proxy, fault: fn(&Proxy), meanwhile: impl FnOnce(&Proxy)) {
    fault(link);
    meanwhile(link);
    link.resume();
}

//! Timing one contestant through one backlog.
//!
//! A contestant that streams is timed from its START_REPLICATION, so that nobody's start-up counts.
//! The poller is timed from its first record, and the rest from their launch. No consumer runs meanwhile: the end is when the topics'
//! end offsets last moved, and the records are checked afterwards.

use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use outboxd_tests::{Config, Connect, PATIENCE, Poller, Process};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use crate::arena::Arena;
use crate::relays::{FOR_LATENCY, FOR_THROUGHPUT, Links, Running, Usage, adopting, as_init_writes, tuned};
use crate::results::{Figures, Measure};
use crate::scenarios::Contestant;
use crate::workload::{Backlog, PUBLICATION, unique_name};

const LOOK_EVERY: Duration = Duration::from_millis(20);
const SCHEDULED_AHEAD: Duration = Duration::from_secs(8);
const POLLER_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

pub(crate) fn poller(backlog: &Backlog) -> Running {
    Running::Poller(Poller::start(
        &backlog.fixture.db,
        backlog.fixture.kafka.client_config(),
        POLLER_INTERVAL,
    ))
}

pub(crate) fn run(arena: &mut Arena, backlog: &Backlog, contestant: Contestant) -> Figures {
    use Contestant::*;
    backlog.reset();
    let links = Links::new(arena, backlog);
    let slot = backlog.copy_slot();
    let outboxd = adopting(links.outboxd(arena, backlog, &slot), &slot);
    let debezium = links.debezium(backlog, &slot);
    let mut race = Race::new(arena, backlog, &slot);
    match contestant {
        Outboxd => race.relay(|_| Running::outboxd(&outboxd)),
        ExactlyOnce => race.relay(|_| Running::outboxd(&outboxd.set("delivery", "exactly-once"))),
        Scraped => race.relay(|_| Running::scraped(outboxd)),
        Marking => {
            race.marks = true;
            let config = as_init_writes(outboxd, backlog);
            race.relay(|_| Running::outboxd(&config))
        }
        MarkingBackfill => {
            race.clock = Clock::Launch;
            let config = as_init_writes(links.outboxd(race.arena, backlog, &unique_name()), backlog);
            race.relay(|_| Running::outboxd(&config))
        }
        Backfill => {
            race.clock = Clock::Launch;
            let config = links.outboxd(race.arena, backlog, &unique_name());
            let config = config.outbox("pending = 'published_at IS NULL'\norder_by = 'created_at'");
            race.relay(|_| Running::outboxd(&config))
        }
        Scheduled => {
            let due = crate::schedule::set_time(backlog, SCHEDULED_AHEAD);
            let config = as_init_writes(links.outboxd(race.arena, backlog, &unique_name()), backlog);
            let running = Running::outboxd(&config);
            sleep(due.checked_sub(now()).expect("the relay started before the rows were due"));
            race.clock = Clock::Launch;
            race.relay(|_| running)
        }
        Replay => {
            let config = outboxd.set("replay.window_size", "1TiB");
            race.relay_unmeasured(&config);
            backlog.empty_topics();
            let (from, topic) = (&backlog.start_lsn, &backlog.topics[0]);
            race.clock = Clock::Launch;
            let figures =
                race.command(|| config.spawn(&["replay", "--from-lsn", from, "--to-topic", topic, "--yes"]));
            backlog.assert_arrived();
            figures
        }
        Verify => {
            race.relay_unmeasured(&outboxd);
            race.clock = Clock::Launch;
            race.command(|| outboxd.spawn(&["verify", "--from-table"]))
        }
        Enqueue => crate::client::enqueue(backlog),
        Consume => {
            race.relay_unmeasured(&outboxd);
            crate::client::consume(backlog)
        }
        DebeziumTuned | DebeziumDefault => {
            let config = if contestant == DebeziumTuned {
                tuned(debezium, FOR_THROUGHPUT, race.arena)
            } else {
                debezium
            };
            race.used_before = race.arena.worker().process.cpu_time();
            race.relay(|arena| Running::debezium(arena, &slot, &config))
        }
        Contestant::Poller => {
            (race.clock, race.marks, race.used_before) =
                (Clock::FirstRecord, true, Usage::of_this_process().cpu);
            race.relay(|_| poller(backlog))
        }
        PgRecvlogical => {
            let mut command = backlog.fixture.postgres.program("pg_recvlogical");
            command.args(["--start", "--no-loop", "--file=/dev/null", "--fsync-interval=0", "--slot", &slot]);
            command.args(["--dbname", &links.postgres_url(backlog), "--endpos", &backlog.end_lsn]);
            command.args(["-o", "proto_version=1", "-o", &format!("publication_names={PUBLICATION}")]);
            race.command(|| Process::spawn("pg_recvlogical", &command, &backlog.fixture.dir))
        }
        Decoding => race.decoding(),
    }
}

/// From launching a cold process to the first record in Kafka.
pub(crate) fn first_event(arena: &mut Arena, backlog: &Backlog, contestant: Contestant) -> Figures {
    backlog.reset();
    let (links, slot, offsets) = (Links::new(arena, backlog), backlog.copy_slot(), EndOffsets::of(backlog));
    let launched = now();
    let worker = contestant.is_debezium().then(|| Connect::start(&arena.kafka));
    let running = match &worker {
        Some(worker) => {
            Running::Debezium(worker.add(&slot, &tuned(links.debezium(backlog, &slot), FOR_LATENCY, arena)))
        }
        None => Running::outboxd(&adopting(links.outboxd(arena, backlog, &slot), &slot)),
    };
    while offsets.sum() == 0 {
        assert!(now() - launched < PATIENCE, "no event came");
        sleep(Duration::from_millis(2));
    }
    let waited = now() - launched;
    backlog.assert_arrived();
    running.stop();
    Figures::from([(Measure::FirstEvent, waited.as_secs_f64() * 1e3)])
}

struct Race<'a> {
    arena: &'a mut Arena,
    backlog: &'a Backlog,
    slot: &'a str,
    clock: Clock,
    first_record: Option<Duration>,
    /// It is not done until no row is pending.
    marks: bool,
    /// CPU time that the contestant's process had used before this run.
    used_before: Duration,
}

/// What starts the clock.
enum Clock {
    Streaming,
    Launch,
    FirstRecord,
}

struct Start {
    launched: Duration,
    servers_cpu: (Duration, Duration),
}

impl<'a> Race<'a> {
    fn new(arena: &'a mut Arena, backlog: &'a Backlog, slot: &'a str) -> Self {
        Self {
            arena,
            backlog,
            slot,
            clock: Clock::Streaming,
            first_record: None,
            marks: false,
            used_before: Duration::ZERO,
        }
    }

    fn start(&self) -> Start {
        Start { servers_cpu: self.arena.cpu(), launched: now() }
    }

    fn relay(&mut self, launch: impl FnOnce(&mut Arena) -> Running) -> Figures {
        let (offsets, start) = (EndOffsets::of(self.backlog), self.start());
        let mut running = launch(self.arena);
        let end = self.wait_for_end(&offsets, &mut running);
        let usage = running.usage(self.arena);
        let figures = self.figures(&start, end, Some(usage));
        running.stop();
        self.backlog.assert_arrived();
        figures
    }

    fn relay_unmeasured(&mut self, config: &Config) {
        let mut running = Running::outboxd(config);
        self.wait_for_end(&EndOffsets::of(self.backlog), &mut running);
        running.stop();
    }

    /// Transaction markers take offsets too, so the count alone does not tell the end.
    fn wait_for_end(&mut self, offsets: &EndOffsets, running: &mut Running) -> Duration {
        let (mut sum, mut moved) = (0, now());
        // The newest pending row is the quickest to find.
        let pending =
            "SELECT 1 FROM outbox WHERE published_at IS NULL AND (deliver_at IS NULL OR deliver_at < now())
            ORDER BY deliver_at DESC, created_at DESC LIMIT 1";
        let mut marking = self.marks;
        loop {
            sleep(LOOK_EVERY);
            let latest = offsets.sum();
            let all_sent = latest >= self.backlog.workload.events;
            if latest > sum || (all_sent && marking) {
                (sum, moved) = (latest, now());
                self.first_record.get_or_insert(moved);
                marking = marking && !(all_sent && self.backlog.fixture.db.rows(pending).is_empty());
            } else if all_sent && now() - moved > 15 * LOOK_EVERY {
                return moved;
            } else if now() - moved > Duration::from_secs(5) {
                running.assert_healthy();
                assert!(now() - moved < 5 * PATIENCE, "it stopped after {sum} records");
            }
        }
    }

    fn command(&mut self, launch: impl FnOnce() -> Process) -> Figures {
        let start = self.start();
        let mut process = launch();
        while process.is_running() {
            sleep(LOOK_EVERY / 2);
        }
        let end = now();
        process.wait().success();
        self.figures(&start, end, Some(Usage::of(&mut process)))
    }

    /// Decoding with no client to send to: the most that one slot can give.
    fn decoding(&mut self) -> Figures {
        let session = self.backlog.fixture.db.session();
        session.execute("SET work_mem = '2GB'");
        let start = self.start();
        let messages: u64 = session.value(&format!(
            "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('{}', '{}', NULL,
                 'proto_version', '1', 'publication_names', '{PUBLICATION}')",
            self.slot, self.backlog.end_lsn
        ));
        assert!(messages > self.backlog.workload.events, "only {messages} messages were decoded");
        self.clock = Clock::Launch;
        self.figures(&start, now(), None)
    }

    fn figures(&self, start: &Start, end: Duration, usage: Option<Usage>) -> Figures {
        let ((postgres, broker), (postgres_before, broker_before)) = (self.arena.cpu(), start.servers_cpu);
        let began = match self.clock {
            Clock::Streaming => self.arena.streaming_began(self.slot),
            Clock::Launch => start.launched,
            Clock::FirstRecord => self.first_record.unwrap() - LOOK_EVERY,
        };
        let events = self.backlog.workload.events as f64;
        let each = |after: Duration, before| after.saturating_sub(before).as_secs_f64() * 1e6 / events;
        let mut figures = Figures::from([
            (Measure::Rate, events / (end - began).as_secs_f64()),
            (Measure::PostgresCpu, each(postgres, postgres_before)),
            (Measure::BrokerCpu, each(broker, broker_before)),
        ]);
        if let Some(usage) = usage {
            figures.insert(Measure::Cpu, each(usage.cpu, self.used_before));
            figures.extend(usage.peak_rss.map(|bytes| (Measure::Memory, bytes as f64 / 1048576.0)));
        }
        figures
    }
}

/// Asks for the end of every partition in one request.
struct EndOffsets {
    consumer: BaseConsumer,
    partitions: TopicPartitionList,
}

impl EndOffsets {
    fn of(backlog: &Backlog) -> Self {
        let mut partitions = TopicPartitionList::new();
        for topic in &backlog.topics {
            partitions.add_partition_range(topic, 0, backlog.workload.partitions() - 1);
        }
        partitions.set_all_offsets(Offset::End).unwrap();
        let mut config = backlog.fixture.kafka.client_config();
        let offsets = Self {
            consumer: config.set("isolation.level", "read_uncommitted").create().unwrap(),
            partitions,
        };
        // Connects before the clock starts.
        offsets.sum();
        offsets
    }

    fn sum(&self) -> u64 {
        let ends = self.consumer.offsets_for_times(self.partitions.clone(), PATIENCE).unwrap();
        ends.elements().iter().filter_map(|end| u64::try_from(end.offset().to_raw()?).ok()).sum()
    }
}

//! Commit to consumer, at a fixed rate of arrivals.
//!
//! pgbench commits one event at a time and logs when each commit returned. A consumer in this
//! process notes when each record came. Both read the same clock.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use outboxd_tests::{Isolation, PATIENCE, Process, Scratch};
use rdkafka::Message;

use crate::arena::Arena;
use crate::drain::{now, poller};
use crate::relays::{FOR_LATENCY, Links, Running, adopting, as_init_writes, tuned};
use crate::results::{Figures, Measure};
use crate::scenarios::Contestant;
use crate::workload::{Backlog, committed};

/// Load that runs first and is not counted.
const LEAD_IN: Duration = Duration::from_secs(2);

pub(crate) fn run(
    arena: &mut Arena,
    backlog: &Backlog,
    contestant: Contestant,
    rate: u32,
    seconds: u64,
) -> Figures {
    backlog.reset();
    let (f, links, slot) = (&backlog.fixture, Links::new(arena, backlog), backlog.copy_slot());
    let (outboxd, debezium) =
        (adopting(links.outboxd(arena, backlog, &slot), &slot), links.debezium(backlog, &slot));
    let mut running = match contestant {
        Contestant::Marking => Running::outboxd(&as_init_writes(outboxd, backlog)),
        Contestant::ExactlyOnce => Running::outboxd(&outboxd.set("delivery", "exactly-once")),
        Contestant::DebeziumTuned => Running::debezium(arena, &slot, &tuned(debezium, FOR_LATENCY, arena)),
        Contestant::DebeziumDefault => Running::debezium(arena, &slot, &debezium),
        Contestant::Poller => poller(backlog),
        _ => Running::outboxd(&outboxd),
    };
    // The small backlog shows that the contestant is up.
    backlog.assert_arrived();

    let (mut reader, mut arrivals) = (f.kafka.reader(Isolation::ReadCommitted), Vec::new());
    reader.read(&backlog.topics);
    let (expected, arrived) = (AtomicUsize::new(0), Cell::new(0));
    let (commits, cpu) = thread::scope(|scope| {
        let meter = scope.spawn(|| meter(arena, &mut running, rate, seconds));
        let writer = scope.spawn(|| {
            let commits = write(backlog, rate, LEAD_IN.as_secs() + seconds);
            expected.store(commits.len(), Relaxed);
            commits
        });
        let deadline = now() + LEAD_IN + Duration::from_secs(seconds) + PATIENCE;
        let more = || match writer.is_finished().then(|| expected.load(Relaxed)) {
            None => true,
            Some(expected) => arrived.get() < expected && now() < deadline,
        };
        reader.follow(&backlog.topics, more, |message| {
            arrivals.push((now(), message.detach()));
            arrived.set(arrivals.len());
        });
        (writer.join().expect("pgbench failed"), meter.join().unwrap())
    });
    assert_eq!(arrivals.len(), commits.len(), "events that came and events that were committed");
    let peak = running.usage(arena).peak_rss;
    running.stop();
    committed(f).delivered_to(&f.kafka, &backlog.topics).exactly_once();

    let counted_from = *commits.values().min().unwrap() + LEAD_IN;
    let (mut to_consumer, mut to_producer) = (Vec::new(), Vec::new());
    for (arrived, message) in &arrivals {
        let payload: serde_json::Value = serde_json::from_slice(message.payload().unwrap()).unwrap();
        let committed = commits[&serde_json::from_value(payload["commit"].clone()).unwrap()];
        if committed >= counted_from {
            // librdkafka stamps a record as it takes it, rounding down to the millisecond. Rounding up errs against us.
            let taken = Duration::from_millis(message.timestamp().to_millis().unwrap() as u64 + 1);
            to_consumer.push(arrived.saturating_sub(committed));
            to_producer.push(taken.saturating_sub(committed));
        }
    }
    let mut figures = Figures::from([
        (Measure::Rate, to_consumer.len() as f64 / seconds as f64),
        (Measure::P50, percentile(&mut to_consumer, 50)),
        (Measure::P99, percentile(&mut to_consumer, 99)),
    ]);
    figures.extend(cpu);
    figures.extend(peak.map(|bytes| (Measure::Memory, bytes as f64 / 1048576.0)));
    figures.extend(contestant.is_ours().then(|| (Measure::ProducerP99, percentile(&mut to_producer, 99))));
    figures
}

/// The CPU that an event takes, from the end of the lead-in until a second before the load ends.
fn meter(arena: &mut Arena, running: &mut Running, rate: u32, seconds: u64) -> [(Measure, f64); 2] {
    let mut sample = |wait| {
        thread::sleep(wait);
        (now(), running.usage(arena).cpu, arena.cpu().0)
    };
    let (began, own_before, postgres_before) = sample(LEAD_IN);
    let (ended, own, postgres) = sample(Duration::from_secs(seconds - 1));
    let each = |used: Duration| used.as_secs_f64() * 1e6 / (f64::from(rate) * (ended - began).as_secs_f64());
    [
        (Measure::Cpu, each(own - own_before)),
        (Measure::PostgresCpu, each(postgres.saturating_sub(postgres_before))),
    ]
}

/// In milliseconds.
fn percentile(delays: &mut [Duration], percent: usize) -> f64 {
    delays.select_nth_unstable((delays.len() * percent).div_ceil(100) - 1).1.as_secs_f64() * 1e3
}

/// Returns when each commit returned, by client and transaction number.
fn write(backlog: &Backlog, rate: u32, seconds: u64) -> HashMap<(u64, u64), Duration> {
    let (f, dir) = (&backlog.fixture, Scratch::default());
    // Each client has keys of its own, so `created_at` rises in a key's commit order.
    let script = format!(
        "\\set n :n + 1
         \\set key :client_id * 1000 + random(0, 999)
         \\set body random(0, {})
         INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
         SELECT 'order', 'live-' || :key::int, '{}',
                body || jsonb_build_object('commit', ARRAY[:client_id::int, :n::int])
         FROM bodies WHERE n = :body;\n",
        backlog.workload.distinct_bodies() - 1,
        backlog.topics[0]
    );
    let mut pgbench = f.postgres.program("pgbench");
    pgbench.args(["--no-vacuum", "--protocol=prepared", "--client=8", "--define=n=0", "--log", "--file"]);
    pgbench.arg(dir.write("event.sql", script)).args([format!("--rate={rate}"), format!("--time={seconds}")]);
    let mut process = Process::spawn("pgbench", pgbench.arg(format!("{}?sslmode=disable", f.db.url())), &dir);
    process.wait_within(Duration::from_secs(seconds) + PATIENCE).success();

    let log = fs::read_to_string(dir.path().join(format!("pgbench_log.{}", process.pid()))).unwrap();
    let entry = |line: &str| {
        let fields: Vec<u64> = line.split(' ').map(|field| field.parse().unwrap()).collect();
        let [client, number, _, _, seconds, micros, ..] = fields[..] else {
            panic!("pgbench logged: {line}")
        };
        ((client, number), Duration::from_secs(seconds) + Duration::from_micros(micros))
    };
    log.lines().map(entry).collect()
}

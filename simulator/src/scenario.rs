//! One run, from its seed to its outcome.

use std::fmt;
use std::panic::catch_unwind;
use std::time::Duration;

use outboxd_decoder::Lsn;
use outboxd_engine::{Settings, State};

use crate::events::{self, ILLEGAL_TOPIC, Row};
use crate::faults::Faults;
use crate::promises::Promise;
use crate::runtime::{self, chance, millis, number, pick, sleep};
use crate::trace::{self, trace};
use crate::world::{Kafka, Partition, Postgres, Topic, World, world};
use crate::{network, operator, relay};

/// How long the relays get once the faults have stopped. Most of it is the watchdog's patience with two hangs.
const DRAIN: Duration = Duration::from_secs(420);
/// How long the last event may take to reach Kafka where nothing ever went wrong.
const QUIET_DELAY: Duration = Duration::from_millis(700);
/// How far ahead an event is scheduled in such a run.
const QUIET_SCHEDULE: Duration = Duration::from_secs(1);
/// Longer than any process stays frozen or any request stays on its way, so that the last former leader has its say.
const AFTERMATH: Duration = Duration::from_secs(65);
/// A healthy run takes far fewer steps, so one that takes this many is spinning.
const MAX_STEPS: u64 = 2_000_000;
/// Faults strike at requests most often. This is their weight at any other await.
const ANY_AWAIT: f64 = 0.05;

const TOPICS: [&str; 3] = ["orders", "payments", "users"];
const KEYS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub seed: u64,
    /// The first promise that was broken.
    pub violation: Option<String>,
    pub events: usize,
    pub faults: usize,
    pub steps: u64,
    pub duration: Duration,
    /// Empty unless it was asked for.
    pub trace: String,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, violation, events, faults, steps, duration, trace } = self;
        let result = violation.as_deref().unwrap_or("every promise held");
        write!(
            f,
            "{trace}seed {seed}: {result} ({events} events, {faults} faults, {steps} steps, {duration:.1?})"
        )
    }
}

pub fn simulate(seed: u64, with_trace: bool) -> Outcome {
    let (outcome, trace) = if with_trace { trace::record(|| run(seed)) } else { (run(seed), String::new()) };
    Outcome { trace, ..outcome }
}

fn run(seed: u64) -> Outcome {
    runtime::reset(seed);
    // In a quiet run nothing goes wrong, so nothing may be repeated, restarted or late.
    let is_quiet = chance(0.05);
    draw_world(is_quiet).install();
    let (finish, finished) = std::sync::mpsc::channel();
    runtime::spawn(None, async move {
        direct(is_quiet).await;
        let _ = finish.send(());
    });
    let mut steps = 0;
    while finished.try_recv().is_err() && world(|world| world.violation.is_none()) {
        match catch_unwind(runtime::step) {
            Ok(process) => _ = network::strike(process, ANY_AWAIT),
            Err(_) => world(|world| world.violate("a task panicked".into())),
        }
        steps += 1;
        if steps == MAX_STEPS {
            world(|world| world.violate("the relays are spinning".into()));
        }
    }
    let outcome = world(|world| {
        let (violation, events, faults) =
            (world.violation.take(), world.rows.len(), world.faults.struck.len());
        Outcome { seed, violation, events, faults, steps, duration: runtime::elapsed(), trace: String::new() }
    });
    runtime::shut_down();
    outcome
}

async fn direct(is_quiet: bool) {
    (0..number(1..4)).for_each(|machine| runtime::spawn(None, relay::keep_running(machine)));
    runtime::spawn(None, operator::run_servers());
    let busy_for = millis(1000..pick(&[5_000, 20_000, 60_000]));
    if !is_quiet && chance(0.6) {
        runtime::spawn(None, operator::meddle(busy_for));
    }
    write_events(busy_for, if is_quiet { QUIET_SCHEDULE } else { millis(0..20_000) }).await;
    sleep(busy_for.saturating_sub(runtime::elapsed())).await;

    trace!("the faults stop");
    world(|world| world.faults.chances.clear());
    let calm = runtime::elapsed();
    if !is_quiet && chance(0.5) && world(|world| world.can_cope()) {
        eventually(World::has_coped).await;
    }
    runtime::spawn(None, operator::mend());
    if is_quiet {
        let last_due =
            world(|world| world.postgres.due_at.values().flatten().max().copied()).unwrap_or_default();
        sleep(QUIET_DELAY.max((last_due + Duration::from_secs(1)).saturating_sub(runtime::elapsed()))).await;
        world(|world| {
            world.check(world.all_is_sent().map_err(|why| format!("{why}, although nothing has gone wrong")))
        });
    }
    eventually(World::has_drained).await;
    if world(|world| world.faults.may_linger()) {
        sleep(AFTERMATH.saturating_sub(runtime::elapsed() - calm)).await;
    }
    world(|world| {
        world.check(world.order_holds());
        if is_quiet && world.failures > 0 {
            world.violate("a relay started afresh, although nothing had gone wrong".into());
        }
    });
}

async fn eventually(promise: fn(&World) -> Promise) {
    let began = runtime::elapsed();
    while let Err(why) = world(|world| promise(world)) {
        if runtime::elapsed() - began > DRAIN {
            return world(|world| world.violate(format!("after {DRAIN:?} without a fault, {why}")));
        }
        sleep(Duration::from_millis(500)).await;
    }
}

/// The application commits the rows in bursts, over about this long. It schedules some for up to `ahead`, and later
/// moves or cancels some of those.
async fn write_events(duration: Duration, ahead: Duration) {
    let (mut next, total) = world(|world| (world.postgres.committed(), world.rows.len()));
    let (bursts, largest) = (pick(&[2, 6, 30]), pick(&[2, 5, 30]));
    let per_burst = (total - next).div_ceil(bursts);
    while next < total {
        sleep(millis(0..2 * duration.as_millis() as usize / bursts)).await;
        let end = total.min(next + per_burst);
        while next < end {
            let events = next..end.min(next + number(1..largest));
            trace!("the application commits events {events:?}");
            next = events.end;
            world(|World { postgres, rows, .. }| {
                let time = || runtime::elapsed() + millis(1..ahead.as_millis() as usize + 2);
                let waiting = postgres.due_at.iter_mut().filter(|(_, due)| **due > Some(runtime::elapsed()));
                for (id, due) in waiting.filter(|_| chance(0.05)) {
                    *due = chance(0.5).then(time);
                    trace!("event {id} is now due at {due:?}");
                }
                postgres
                    .due_at
                    .extend(events.clone().filter(|id| rows[*id].is_scheduled).map(|id| (id, Some(time()))));
                postgres.commit(events);
            });
            sleep(millis(0..pick(&[1, 1, 50]))).await;
        }
    }
}

fn draw_world(is_quiet: bool) -> World {
    let rate = |usual| if !is_quiet && chance(0.4) { usual } else { 0.0 };
    let settings = Settings {
        exactly_once: chance(0.5),
        auto_recover: false,
        may_park: chance(0.93),
        max_parked_events: pick(&[3, 20, 100_000, 100_000]),
        max_parked_bytes: pick(&[500, 1 << 30, 1 << 30]),
        topic_grace: Duration::from_secs(pick(&[1, 10])),
    };
    // Only rows this large fill the engine's buffers.
    let size = if chance(0.02) { 400_000..900_000 } else { 1..100 };
    let (missing, tight, compacted) = (rate(0.4), rate(0.4), pick(&[0.0, 0.4]));
    let topic = |name| {
        let partitions = (0..number(1..4)).map(|_| Partition::default()).collect();
        let max_message_bytes = if chance(tight) { size.end + 150 } else { 2 << 20 };
        (
            name,
            Topic {
                exists: !chance(missing),
                is_compacted: chance(compacted),
                max_message_bytes,
                partitions,
            },
        )
    };
    let kafka = Kafka { topics: TOPICS.map(topic).into(), ..Kafka::default() };

    let (poison, filtered, keys) = (rate(0.04), pick(&[0.0, 0.2]), &KEYS[..number(1..KEYS.len() + 1)]);
    // Without parking, an event that can never be sent would stop the relay for good.
    let (illegal, keyless) = if settings.may_park { (rate(0.03), rate(0.1)) } else { (0.0, 0.0) };
    let (count, marks) = (number(5..pick(&[20, 60, 150])), chance(0.7));
    let (backfill_total, scheduled) =
        (if chance(0.4) { number(0..count) } else { 0 }, pick(&[0.0, 0.1, 0.5]));
    let row = |id| {
        let topic = if chance(illegal) { ILLEGAL_TOPIC } else { pick(&TOPICS) };
        let mut row = Row::new(id, topic, (!chance(keyless)).then(|| pick(keys)), number(size.clone()));
        (row.is_poison, row.is_filtered) = (chance(poison), chance(filtered));
        row.is_scheduled = marks && id >= backfill_total && chance(scheduled);
        row
    };
    let rows: std::sync::Arc<[_]> = (0..count).map(row).collect();

    let (start, backfill_total) = (Lsn(0x1000), backfill_total as u64);
    let mut state = State {
        ready: true,
        system_id: Postgres::SYSTEM_ID.into(),
        timeline: 1,
        backfill_total,
        ..State::default()
    };
    (state.name, state.id, state.slot, state.progress.position) =
        ("shop".into(), "1".into(), "shop".into(), start.into());
    let postgres = Postgres { state, log_end: start, confirmed: start, ..Postgres::default() };
    let (shape, faults) = (events::shape(marks), if is_quiet { Faults::default() } else { Faults::draw() });
    trace!("{settings:?}");
    trace!(
        "{} rows, of which {backfill_total} in the backfill; marking: {}; faults: {:.4?}",
        rows.len(),
        shape.marks,
        faults.chances
    );
    for (id, Row { topic, key, size, is_poison, is_filtered, .. }) in rows.iter().enumerate() {
        let remark = if *is_filtered {
            ", filtered"
        } else if *is_poison {
            ", poison"
        } else {
            ""
        };
        trace!("event {id}: topic {topic}, key {key:?}, {size} bytes{remark}");
    }
    World { settings, shape, rows, postgres, kafka, faults, failures: 0, violation: None }
}

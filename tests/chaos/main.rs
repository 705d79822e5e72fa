//! What `scripts/chaos` runs.

mod faults;
mod plan;
mod world;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum, value_parser};
use outboxd_tests::{PATIENCE, Report, eventually_within};
use serde_json::json;

use crate::plan::Fault;
use crate::world::{KEYS, World};

/// Runs relays on three Kafka brokers and Postgres under load, breaks them in overlapping waves,
/// and then checks every event and that every row is marked.
/// Set OUTBOXD_KEEP=1 to keep the logs and data of a failed run.
#[derive(Parser)]
#[command(name = "scripts/chaos")]
struct Options {
    /// Each mode is a run of its own
    #[arg(long, value_delimiter = ',', default_value = "at-least-once,exactly-once")]
    #[arg(value_parser = ["at-least-once", "exactly-once"])]
    delivery: Vec<String>,
    #[arg(long, default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    faults: u32,
    /// The least number of events to write while the faults strike
    #[arg(long, default_value_t = 5_000_000)]
    events: u64,
    /// Strike with these only
    #[arg(long, value_delimiter = ',')]
    only: Vec<Fault>,
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(2..))]
    relays: u8,
    /// Repeats the faults of an earlier run, though not the servers' timing [default: random]
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long)]
    json: bool,
}

/// About what a fault and the recovery from it take. It spreads the events over the run.
const SECONDS_PER_FAULT: u64 = 2;

struct Outcome {
    report: Report,
    /// Events that were parked for a while.
    parked: u64,
    slices: u64,
    scheduled: u64,
    faults: BTreeMap<String, u32>,
    longest_recovery: Duration,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let mut runs = Vec::new();
    for delivery in &options.delivery {
        eprintln!("{delivery}, --seed {seed}");
        let start = Instant::now();
        let Ok(Outcome { report, parked, slices, scheduled, faults, longest_recovery }) =
            std::panic::catch_unwind(|| run(&options, delivery, seed))
        else {
            eprintln!("the {delivery} run with --seed {seed} failed");
            return ExitCode::FAILURE;
        };
        let seconds = start.elapsed().as_secs();
        if !options.json {
            println!("{delivery}, seed {seed}: {} faults in {seconds} s\n  {report}", options.faults);
            println!("  {parked} events were parked for a while");
            println!("  {scheduled} were scheduled, and {slices} backlogs were read in slices");
            println!("  longest wait for the slot to move after a wave: {longest_recovery:.1?}");
            faults.iter().for_each(|(fault, count)| println!("  {count:>4} {fault}"));
        }
        runs.push(json!({
            "delivery": delivery, "seed": seed, "seconds": seconds, "faults": faults,
            "longest_recovery_seconds": longest_recovery.as_secs_f64(),
            "committed": report.committed, "missing": report.missing, "invented": report.invented,
            "reordered": report.reordered + report.scattered, "repeats": report.repeats,
            "parked": parked, "slices": slices, "scheduled": scheduled,
        }));
    }
    if options.json {
        println!("{:#}", json!(runs));
    }
    ExitCode::SUCCESS
}

fn run(options: &Options, delivery: &str, seed: u64) -> Outcome {
    let world = World::start(options.relays, delivery);
    let f = &world.fixture;
    let total = u64::from(options.faults);
    let rate = (options.events / (total * SECONDS_PER_FAULT)).max(100);
    // At most about 100 transactions a second, which leaves the cores to the relays and brokers.
    let load = f.load().messy().topics(&world.topic_of_each_key()).keys(KEYS).rows((rate / 100).max(5));
    let writers = load.rate(rate).seed(seed).start();

    let kinds = if options.only.is_empty() { Fault::value_variants() } else { &options.only };
    let (start, mut lead) = (Instant::now(), world.wait_for_progress());
    let (mut faults, mut struck, mut longest_recovery) = (BTreeMap::new(), 0, Duration::ZERO);
    for wave in plan::waves(kinds, options.faults as usize, seed) {
        let names: Vec<_> = wave.iter().map(|strike| strike.fault.name()).collect();
        struck += wave.len() as u64;
        let (seconds, events) = (start.elapsed().as_secs(), writers.committed());
        eprintln!("{seconds:>4} s {events:>9} events {struck:>4}/{total}  {}", names.join(" + "));
        thread::scope(|scope| {
            for strike in &wave {
                scope.spawn(|| world.strike(strike, lead.relay));
            }
            for _ in 0..5 {
                world.set_timers();
                thread::sleep(Duration::from_millis(200));
            }
        });
        let healed = Instant::now();
        lead = world.wait_for_progress();
        longest_recovery = longest_recovery.max(healed.elapsed());
        names.into_iter().for_each(|name| *faults.entry(name).or_default() += 1);
        let share = options.events * struck / total;
        eventually_within(10 * PATIENCE, "the writers to keep up", || writers.committed() >= share);
    }
    writers.stop();

    eprintln!("checking every event");
    world.wait_until_caught_up();
    world.deliver_parked();
    f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)");
    assert_eq!(f.db.count("outbox WHERE published_at < deliver_at"), 0, "events went out before their time");
    let scheduled = f.db.count("outbox WHERE deliver_at IS NOT NULL");
    let parked = f.db.value("SELECT parked_through FROM outboxd.pipeline");
    world.stop_relays();
    let report = f.delivered();
    let report = if delivery == "exactly-once" { report.exactly_once() } else { report };
    let slices = world.slices.load(Ordering::Relaxed);
    Outcome { report, parked, slices, scheduled, faults, longest_recovery }
}

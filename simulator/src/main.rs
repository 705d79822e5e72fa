//! Runs many seeds on every core, or one seed with its trace.

use std::process::ExitCode;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use clap::Parser;
use outboxd_simulator::simulate;

/// Runs the outboxd engine against models of Postgres and Kafka, and checks its promises.
#[derive(Parser)]
#[command(name = "scripts/simulate")]
struct Args {
    /// Run only this seed, and print its trace
    #[arg(long, conflicts_with_all = ["seeds", "from"])]
    seed: Option<u64>,
    /// How many seeds to run
    #[arg(long, default_value = "10000")]
    seeds: u64,
    /// The first of them
    #[arg(long, default_value = "0")]
    from: u64,
}

fn main() -> ExitCode {
    let Args { seed, seeds, from } = Args::parse();
    let Some(seed) = seed.or_else(|| first_failure(from, from.saturating_add(seeds))) else {
        return ExitCode::SUCCESS;
    };
    let outcome = simulate(seed, true);
    println!("{outcome}");
    if outcome.violation.is_none() {
        return ExitCode::SUCCESS;
    }
    println!("To repeat it: scripts/simulate --seed {seed}");
    ExitCode::FAILURE
}

/// The lowest seed that breaks a promise, so the answer does not depend on the number of cores.
fn first_failure(from: u64, end: u64) -> Option<u64> {
    let (next, failed) = (AtomicU64::new(from), AtomicU64::new(end));
    let (events, faults, seconds) = <(AtomicU64, AtomicU64, AtomicU64)>::default();
    let work = || {
        while let seed = next.fetch_add(1, Relaxed)
            && seed < failed.load(Relaxed)
        {
            let outcome = simulate(seed, false);
            events.fetch_add(outcome.events as u64, Relaxed);
            faults.fetch_add(outcome.faults as u64, Relaxed);
            seconds.fetch_add(outcome.duration.as_secs(), Relaxed);
            outcome.violation.inspect(|_| _ = failed.fetch_min(seed, Relaxed));
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work))
    });
    let failed = Some(failed.into_inner()).filter(|seed| *seed < end);
    if failed.is_none() {
        let (seeds, hours) = (end - from, seconds.into_inner() / 3600);
        println!(
            "Every promise held in {seeds} seeds from {from}: {events:?} events, {faults:?} faults, {hours} simulated hours."
        );
    }
    failed
}

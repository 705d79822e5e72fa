//! What `scripts/bench` runs.

mod arena;
mod client;
mod drain;
mod idle;
mod latency;
mod network;
mod relays;
mod report;
mod results;
mod scenarios;
mod schedule;
mod targets;
mod workload;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, value_parser};

use crate::arena::{Arena, Tweaks};
use crate::results::Run;
use crate::scenarios::{Contestant, Kind, Scenario};
use crate::workload::{Backlog, Workload};

/// Runs each contestant in turn on the same WAL and the same broker, and checks that every event
/// arrived. Prints a Markdown report, and writes it and a plot beside the results file.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Options {
    /// What to measure [default: everything, which needs about 30 GB of disk]
    #[arg(value_parser = PossibleValuesParser::new(scenarios::ALL.iter().map(|s| PossibleValue::new(s.name).help(s.about))))]
    scenarios: Vec<String>,
    /// Whom to run, of those that a scenario has
    #[arg(long, short, value_delimiter = ',')]
    contestants: Vec<Contestant>,
    /// The headline scenarios, smaller and once each, in a few minutes
    #[arg(long)]
    quick: bool,
    /// Runs of each contestant; a backlog of 5,000,000 events or more is run once
    #[arg(long, short, default_value_t = 3, default_value_if("quick", "true", "1"))]
    repeat: u32,
    /// Size of every backlog, as a percentage of its usual size
    #[arg(long, default_value_t = 100, default_value_if("quick", "true", "30"), value_parser = value_parser!(u64).range(1..=1000))]
    percent: u64,
    /// Size of every backlog
    #[arg(long, conflicts_with = "percent", value_parser = value_parser!(u64).range(1..=100_000_000))]
    events: Option<u64>,
    /// Length of a latency run
    #[arg(long, default_value_t = 20, default_value_if("quick", "true", "5"), value_parser = value_parser!(u64).range(2..=3600))]
    seconds: u64,
    /// Events that warm up the broker and the Connect worker first; 0 skips all warming up
    #[arg(long, value_name = "EVENTS", default_value_t = 500_000)]
    warm_up: u64,
    /// File to add the results to; the report covers all of it [default: a new one under target/bench]
    #[arg(long, value_name = "FILE")]
    results: Option<PathBuf>,
    /// Measure nothing, and only report on the results file
    #[arg(long, requires = "results")]
    report: bool,
    /// Print the runs in place of the report
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    tweaks: Tweaks,
}

/// A run this long averages out the noise by itself.
const LONG_RUN_EVENTS: u64 = 5_000_000;
const QUICK: [&str; 6] = ["drain", "small-transactions", "latency-100", "latency-2000", "start", "marking"];

impl Options {
    fn selection(&self) -> Vec<(&'static Scenario, Vec<Contestant>)> {
        let named = |scenario: &&Scenario| match &self.scenarios[..] {
            [] => !self.quick || QUICK.contains(&scenario.name),
            names => names.iter().any(|name| name == scenario.name),
        };
        let chosen = |who: &Contestant| self.contestants.is_empty() || self.contestants.contains(who);
        let with_contestants = |scenario: &'static Scenario| {
            let contestants: Vec<_> = scenario.contestants.iter().copied().filter(chosen).collect();
            (!contestants.is_empty()).then_some((scenario, contestants))
        };
        scenarios::ALL.iter().filter(named).filter_map(with_contestants).collect()
    }

    fn workload(&self, scenario: &Scenario) -> Workload {
        let usual = scenario.workload;
        let events = self.events.unwrap_or(usual.events * self.percent / 100);
        if scenario.kind == Kind::Drain { Workload { events, ..usual } } else { usual }
    }
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let new_file =
        || outboxd_tests::repository().join(format!("target/bench/{}.jsonl", drain::now().as_secs()));
    let path = options.results.clone().unwrap_or_else(new_file);
    let all_ran = options.report || measure(&options, &path)?;

    let runs = results::read(&path)?;
    let markdown = report::markdown(&runs);
    fs::write(path.with_extension("md"), &markdown)?;
    fs::write(path.with_extension("svg"), report::svg(&runs))?;
    println!("{}", if options.json { serde_json::to_string_pretty(&runs)? } else { markdown });
    eprintln!("results are in {}, with .md and .svg beside it", path.display());
    Ok(if all_ran { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether every run succeeded. One that fails does not end the others.
fn measure(options: &Options, path: &Path) -> Result<bool> {
    ensure!(
        env::var_os("OUTBOXD_FULL_SPEED").is_some(),
        "use scripts/bench, which tunes the servers for speed"
    );
    let selection = options.selection();
    ensure!(!selection.is_empty(), "none of these scenarios has any of these contestants");
    let mut arena = Arena::start(options.tweaks.clone());
    let setting = setting(&arena);
    warm_up(&mut arena, options);

    let mut all_ran = true;
    for (scenario, contestants) in selection {
        let (workload, mut kept) = (options.workload(scenario), None);
        arena.use_postgres(workload.postgres);
        let repeat = if workload.events < LONG_RUN_EVENTS { options.repeat } else { 1 };
        // Contestants take turns, so that a slow spell of the machine hits them all.
        for &contestant in (0..repeat).flat_map(|_| &contestants) {
            let backlog = kept.get_or_insert_with(|| Backlog::write(&arena, workload));
            let outcome = catch_unwind(AssertUnwindSafe(|| match scenario.kind {
                Kind::Drain => drain::run(&mut arena, backlog, contestant),
                Kind::FirstEvent => drain::first_event(&mut arena, backlog, contestant),
                Kind::Latency(rate) => latency::run(&mut arena, backlog, contestant, rate, options.seconds),
                Kind::Idle => idle::run(&mut arena, backlog, options.seconds),
            }));
            all_ran &= outcome.is_ok();
            if outcome.is_err() && contestant.is_debezium() {
                arena.discard_worker();
                kept = None;
                warm_up(&mut arena, options);
            }
            if contestant.spoils_backlog() || matches!(scenario.kind, Kind::Latency(_)) {
                kept = None;
            }
            let (scenario, figures) = (scenario.name.to_owned(), outcome.unwrap_or_default());
            let run =
                Run { scenario, contestant, events: workload.events, figures, setting: setting.clone() };
            eprintln!("{run}");
            results::append(path, &run)?;
        }
    }
    Ok(all_ran)
}

/// Lets the JVMs compile the paths that the selected scenarios use: large batches, and many small ones.
fn warm_up(arena: &mut Arena, options: &Options) {
    if options.warm_up == 0 {
        return;
    }
    eprintln!("warming up");
    let selection = options.selection();
    let uses_worker = selection.iter().any(|(scenario, contestants)| {
        scenario.kind != Kind::FirstEvent && contestants.iter().any(|who| who.is_debezium())
    });
    // The broker takes other paths for librdkafka's requests than for the Java client's.
    let contestants =
        || uses_worker.then_some(Contestant::DebeziumTuned).into_iter().chain([Contestant::Outboxd]);
    let backlog = |arena: &Arena, events| Backlog::write(arena, Workload { events, ..Workload::STANDARD });
    // In two passes, since a new connector makes the JVM discard some of what it compiled.
    let half = backlog(arena, options.warm_up.div_ceil(2));
    for contestant in contestants().chain(contestants()) {
        drain::run(arena, &half, contestant);
    }
    drop(half);
    if selection.iter().any(|(scenario, _)| matches!(scenario.kind, Kind::Latency(_))) {
        for contestant in contestants() {
            latency::run(arena, &backlog(arena, 100), contestant, 2000, 15);
        }
    }
}

fn setting(arena: &Arena) -> String {
    let line = |file, name: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned()))
    };
    let processor = line("/proc/cpuinfo", "model name").unwrap_or_else(|| env::consts::ARCH.into());
    let kib =
        line("/proc/meminfo", "MemTotal").and_then(|text| text.trim_end_matches(" kB").parse::<f64>().ok());
    let mut setting = format!(
        "{} cores of {processor} and {:.0} GiB, shared by everything. Postgres {}, {}.",
        std::thread::available_parallelism().map_or(1, usize::from),
        kib.unwrap_or(0.0) / 1048576.0,
        arena
            .postgres
            .admin()
            .value::<String>("SELECT split_part(current_setting('server_version'), ' ', 1)"),
        outboxd_tests::java_versions(),
    );
    setting += &match &arena.network {
        Ok(_) => " Postgres is in a network namespace, behind a veth pair.".to_owned(),
        Err(why) => format!(" **Postgres is on loopback**, since no network namespace could be made: {why}."),
    };
    let Tweaks { outboxd, debezium } = &arena.tweaks;
    if !(outboxd.is_empty() && debezium.is_empty()) {
        setting += &format!(" Tweaks: outboxd {outboxd:?}, Debezium {debezium:?}.");
    }
    if cfg!(debug_assertions) {
        setting += " The poller, the proxy and the latency consumer ran unoptimised, which slows them.";
    }
    setting
}

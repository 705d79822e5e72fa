//! The results file: one JSON line for each run, so that a benchmark can be made in parts.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::scenarios::Contestant;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Measure {
    Rate,
    Cpu,
    PostgresCpu,
    BrokerCpu,
    Memory,
    P50,
    P99,
    /// The part of the way that is outboxd's own, and not the broker's or the consumer's.
    ProducerP99,
    FirstEvent,
    Statements,
    CpuShare,
    PostgresCpuShare,
}

impl Measure {
    pub(crate) fn heading(self) -> &'static str {
        match self {
            Self::Rate => "events/s",
            Self::Cpu => "own CPU, µs/event",
            Self::PostgresCpu => "Postgres CPU, µs/event",
            Self::BrokerCpu => "broker CPU, µs/event",
            Self::Memory => "peak MiB",
            Self::P50 => "p50 ms",
            Self::P99 => "p99 ms",
            Self::ProducerP99 => "p99 ms to the producer",
            Self::FirstEvent => "ms to first event",
            Self::Statements => "statements/s",
            Self::CpuShare => "own CPU, % of a core",
            Self::PostgresCpuShare => "Postgres CPU, % of a core",
        }
    }
}

pub(crate) type Figures = BTreeMap<Measure, f64>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) scenario: String,
    pub(crate) contestant: Contestant,
    pub(crate) events: u64,
    /// Empty if the run failed.
    pub(crate) figures: Figures,
    /// The machine, the versions and any tweaks.
    pub(crate) setting: String,
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<18} {:<22}", self.scenario, self.contestant.label())?;
        if self.figures.is_empty() {
            return write!(f, "FAILED");
        }
        self.figures
            .iter()
            .try_for_each(|(measure, value)| write!(f, " | {} {}", number(*value), measure.heading()))
    }
}

pub(crate) fn append(path: &Path, run: &Run) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = OpenOptions::new().create(true).append(true).open(path)?;
    Ok(writeln!(file, "{}", serde_json::to_string(run)?)?)
}

pub(crate) fn read(path: &Path) -> Result<Vec<Run>> {
    let parse = || -> Result<_> {
        Ok(serde_json::Deserializer::from_slice(&fs::read(path)?).into_iter().collect::<Result<_, _>>()?)
    };
    parse().with_context(|| format!("cannot read results from {}", path.display()))
}

/// The runs of one contestant in one scenario, at the size that the scenario last ran with.
pub(crate) struct Series<'a>(pub(crate) Vec<&'a Run>);

impl<'a> Series<'a> {
    pub(crate) fn of(runs: &'a [Run], scenario: &str, contestant: Contestant) -> Self {
        let runs = runs.iter().filter(|run| run.scenario == scenario);
        let events = runs.clone().next_back().map(|run| run.events);
        Self(runs.filter(|run| run.contestant == contestant && Some(run.events) == events).collect())
    }

    pub(crate) fn sorted(&self, measure: Measure) -> Vec<f64> {
        let mut values: Vec<_> = self.0.iter().filter_map(|run| run.figures.get(&measure).copied()).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    pub(crate) fn median(&self, measure: Measure) -> Option<f64> {
        let values = self.sorted(measure);
        Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
    }

    /// The lowest and the highest, if there are two.
    pub(crate) fn spread(&self, measure: Measure) -> Option<(f64, f64)> {
        let [lowest, .., highest] = self.sorted(measure)[..] else { return None };
        Some((lowest, highest))
    }
}

/// Three significant digits, with thousands set apart.
pub(crate) fn number(value: f64) -> String {
    if value < 999.5 || !value.is_finite() {
        let decimals = [9.995, 99.95].iter().filter(|&&limit| value < limit).count();
        return format!("{value:.decimals$}");
    }
    let unit = 10f64.powi(value.log10() as i32 - 2);
    grouped(((value / unit).round() * unit) as u64)
}

pub(crate) fn grouped(value: u64) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", grouped(value / 1000), value % 1000) }
}

//! The figures that outboxd aims for, mostly as ratios within one benchmark.

use crate::results::{Measure, Run, Series};
use crate::scenarios::{self, Contestant, Kind};

type Figure = (&'static str, Contestant, Measure);

#[derive(Clone, Copy)]
pub(crate) enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

pub(crate) struct Target {
    pub(crate) figure: Figure,
    /// What the figure is divided by, if anything.
    pub(crate) over: Option<Figure>,
    pub(crate) bound: Bound,
}

impl Target {
    pub(crate) fn measured(&self, runs: &[Run]) -> Option<f64> {
        let median = |(scenario, contestant, measure)| Series::of(runs, scenario, contestant).median(measure);
        Some(median(self.figure)? / self.over.map_or(Some(1.0), median)?)
    }

    pub(crate) fn is_met_by(&self, value: f64) -> bool {
        match self.bound {
            Bound::AtLeast(bound) => value >= bound,
            Bound::AtMost(bound) => value <= bound,
        }
    }
}

pub(crate) fn all() -> Vec<Target> {
    use {Bound::*, Contestant::*, Measure::*};
    let versus = |scenario, measure, ours, theirs, bound| Target {
        figure: (scenario, ours, measure),
        over: Some((scenario, theirs, measure)),
        bound,
    };
    let memory =
        |scenario, ours, mib| Target { figure: (scenario, ours, Memory), over: None, bound: AtMost(mib) };
    let tenfold = |ours, measure, bound| Target {
        figure: ("tenfold", ours, measure),
        over: Some(("drain", ours, measure)),
        bound,
    };
    let mut targets = vec![
        versus("drain", Rate, Outboxd, DebeziumTuned, AtLeast(3.0)),
        versus("drain", Rate, Outboxd, PgRecvlogical, AtLeast(1.5)),
        versus("drain", Cpu, Outboxd, DebeziumTuned, AtMost(1.0 / 8.0)),
        versus("drain", Memory, Outboxd, DebeziumTuned, AtMost(1.0 / 20.0)),
        versus("latency-100", P99, Outboxd, DebeziumTuned, AtMost(0.5)),
        versus("latency-100", P99, Outboxd, Poller, AtMost(0.1)),
        versus("latency-2000", P99, Outboxd, DebeziumTuned, AtMost(0.5)),
        versus("latency-2000", P99, Outboxd, Poller, AtMost(0.1)),
        versus("start", FirstEvent, Outboxd, DebeziumTuned, AtMost(0.1)),
        versus("drain", Rate, ExactlyOnce, Outboxd, AtLeast(0.85)),
        versus("drain", Rate, Scraped, Outboxd, AtLeast(0.98)),
        versus("drain", Rate, Replay, Outboxd, AtLeast(1.0)),
        versus("drain", Rate, Backfill, Outboxd, AtLeast(1.0)),
        versus("backfill", Rate, Backfill, Outboxd, AtLeast(1.0)),
        memory("backfill", Backfill, 48.0),
        versus("marking", Rate, Marking, Poller, AtLeast(2.0)),
        versus("small-transactions", Rate, Outboxd, PgRecvlogical, AtLeast(1.0)),
        memory("small-transactions", Outboxd, 32.0),
        versus("one-transaction", Rate, Outboxd, PgRecvlogical, AtLeast(1.0)),
        memory("one-transaction", Outboxd, 32.0),
        // Ten times the backlog in at most eleven times as long, and in the same memory but for noise.
        tenfold(Outboxd, Rate, AtLeast(10.0 / 11.0)),
        tenfold(Outboxd, Memory, AtMost(1.1)),
        tenfold(Verify, Rate, AtLeast(10.0 / 11.0)),
        memory("tenfold", Verify, 256.0),
    ];
    let variants =
        scenarios::ALL.iter().filter(|scenario| scenario.kind == Kind::Drain && scenario.name != "drain");
    let contested = variants.filter(|scenario| scenario.contestants.contains(&DebeziumTuned));
    targets
        .extend(contested.map(|scenario| versus(scenario.name, Rate, Outboxd, DebeziumTuned, AtLeast(1.0))));
    targets
}

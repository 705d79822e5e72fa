//! The figures that outboxd aims for, mostly as ratios within one benchmark.

use crate::results::{Measure, Run, Series};
use crate::scenarios::{self, Contestant, Kind, Scenario};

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
    /// From the medians, and from our worst run and their best.
    pub(crate) fn measured(&self, runs: &[Run]) -> Option<(f64, f64)> {
        let median_and_ends = |(scenario, contestant, measure)| {
            let series = Series::of(runs, scenario, contestant);
            let values = series.sorted(measure);
            Some([series.median(measure)?, *values.first()?, *values.last()?])
        };
        let [median, lowest, highest] = median_and_ends(self.figure)?;
        let [their_median, their_lowest, their_highest] =
            self.over.map_or(Some([1.0; 3]), median_and_ends)?;
        let worst =
            if let Bound::AtMost(_) = self.bound { highest / their_lowest } else { lowest / their_highest };
        Some((median / their_median, worst))
    }

    /// A target of being faster also takes being so in every run.
    pub(crate) fn is_met_by(&self, median: f64, worst: f64) -> bool {
        match self.bound {
            Bound::AtLeast(bound) => median >= bound && (bound <= 1.0 || worst > 1.0),
            Bound::AtMost(bound) => median <= bound,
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
    let limit = |figure, most| Target { figure, over: None, bound: AtMost(most) };
    let memory = |scenario, ours, mib| limit((scenario, ours, Memory), mib);
    let tenfold = |ours, measure, bound| Target {
        figure: ("tenfold", ours, measure),
        over: Some(("drain", ours, measure)),
        bound,
    };
    let beside_waiting_rows = |measure, most| Target {
        figure: ("waiting", Marking, measure),
        over: Some(("latency-200", Marking, measure)),
        bound: AtMost(most),
    };
    let mut targets = vec![
        versus("drain", Rate, Outboxd, DebeziumTuned, AtLeast(3.0)),
        versus("small-transactions", Rate, Outboxd, DebeziumTuned, AtLeast(2.0)),
        versus("drain", PostgresCpu, Outboxd, DebeziumTuned, AtMost(1.0)),
        versus("small-transactions", PostgresCpu, Outboxd, DebeziumTuned, AtMost(1.0)),
        versus("latency-200", PostgresCpu, Outboxd, DebeziumTuned, AtMost(1.0)),
        versus("latency-2000", PostgresCpu, Outboxd, DebeziumTuned, AtMost(1.0)),
        versus("latency-2000", Cpu, Outboxd, DebeziumTuned, AtMost(1.0 / 3.0)),
        versus("drain", Rate, Outboxd, PgRecvlogical, AtLeast(1.5)),
        versus("drain", Cpu, Outboxd, DebeziumTuned, AtMost(1.0 / 8.0)),
        versus("drain", Memory, Outboxd, DebeziumTuned, AtMost(1.0 / 20.0)),
        versus("latency-100", P99, Outboxd, DebeziumTuned, AtMost(0.5)),
        versus("latency-100", P99, Outboxd, Poller, AtMost(0.1)),
        versus("latency-2000", P99, Outboxd, DebeziumTuned, AtMost(0.5)),
        versus("latency-2000", P99, Outboxd, Poller, AtMost(0.1)),
        versus("start", FirstEvent, Outboxd, DebeziumTuned, AtMost(0.1)),
        versus("drain", Rate, ExactlyOnce, Outboxd, AtLeast(0.9)),
        versus("latency-100", P99, ExactlyOnce, Outboxd, AtMost(4.0)),
        versus("latency-2000", P99, ExactlyOnce, Outboxd, AtMost(4.0)),
        versus("drain", Rate, Verify, Outboxd, AtLeast(1.0)),
        versus("drain", Rate, Scraped, Outboxd, AtLeast(0.98)),
        versus("drain", Rate, Replay, Outboxd, AtLeast(1.0)),
        versus("drain", Rate, Backfill, Outboxd, AtLeast(1.0)),
        versus("backfill", Rate, Backfill, Outboxd, AtLeast(1.0)),
        memory("backfill", Backfill, 48.0),
        versus("marking", Rate, Marking, Poller, AtLeast(2.0)),
        versus("marking", Rate, Marking, DebeziumTuned, AtLeast(1.3)),
        Target {
            figure: ("marking-partitions", Marking, Rate),
            over: Some(("marking", Marking, Rate)),
            bound: AtLeast(0.5),
        },
        versus("scheduled", Rate, Scheduled, MarkingBackfill, AtLeast(1.0)),
        beside_waiting_rows(P50, 1.1),
        beside_waiting_rows(Memory, 1.1),
        limit(("idle", Marking, Statements), 2.0),
        limit(("idle-200", Marking, Statements), 2.0),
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
    let is_variant = |scenario: &&Scenario| {
        scenario.kind == Kind::Drain
            && [Outboxd, DebeziumTuned].iter().all(|who| scenario.contestants.contains(who))
            && !["drain", "small-transactions"].contains(&scenario.name)
    };
    for scenario in scenarios::ALL.iter().filter(is_variant) {
        let lead = if scenario.workload.round_trip.is_zero() { 1.3 } else { 1.0 };
        targets.push(versus(scenario.name, Rate, Outboxd, DebeziumTuned, AtLeast(lead)));
    }
    targets
}

//! Results as Markdown tables and as a plot.

use std::collections::BTreeSet;

use crate::results::{Measure, Run, Series, grouped, number};
use crate::scenarios::{self, Contestant, Kind};
use crate::targets::{self, Bound};

pub(crate) fn markdown(runs: &[Run]) -> String {
    use Measure::*;
    let settings: BTreeSet<_> = runs.iter().map(|run| format!("{}\n", run.setting)).collect();
    let sections = [
        settings.into_iter().collect::<Vec<_>>().join("\n"),
        "Figures are medians, with the lowest and highest in brackets.\n".to_owned(),
        figures(runs, |kind| kind == Kind::Drain, &[Rate, Cpu, PostgresCpu, BrokerCpu, Memory]),
        figures(
            runs,
            |kind| matches!(kind, Kind::Latency(_)),
            &[P99, P50, ProducerP99, Rate, Cpu, PostgresCpu],
        ),
        figures(runs, |kind| kind == Kind::Idle, &[Statements, CpuShare, PostgresCpuShare]),
        figures(runs, |kind| kind == Kind::FirstEvent, &[FirstEvent]),
        against_targets(runs),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn table(headings: &[&str], rows: &[Vec<String>]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let head = [headings.join(" | "), vec!["---"; headings.len()].join(" | ")];
    head.into_iter()
        .chain(rows.iter().map(|row| row.join(" | ")))
        .map(|line| format!("| {line} |\n"))
        .collect()
}

/// The first measure is shown with its spread.
fn figures(runs: &[Run], wanted: fn(Kind) -> bool, measures: &[Measure]) -> String {
    let mut rows = Vec::new();
    for scenario in scenarios::ALL.iter().filter(|scenario| wanted(scenario.kind)) {
        for &contestant in scenario.contestants {
            let series = Series::of(runs, scenario.name, contestant);
            let Some(Run { events, .. }) = series.0.first() else { continue };
            let size = if scenario.kind == Kind::Drain {
                format!(", {} events", grouped(*events))
            } else {
                String::new()
            };
            let count = match series.0.iter().filter(|run| run.figures.is_empty()).count() {
                0 => series.0.len().to_string(),
                failed => format!("{} ({failed} failed)", series.0.len()),
            };
            let mut cells: Vec<_> = measures
                .iter()
                .map(|&measure| series.median(measure).map(number).unwrap_or_default())
                .collect();
            if let Some((lowest, highest)) = series.spread(measures[0]) {
                cells[0] += &format!(" ({}–{})", number(lowest), number(highest));
            }
            rows.push(
                [vec![format!("{}{size}", scenario.name), contestant.label().into(), count], cells].concat(),
            );
        }
    }
    let headings = ["scenario", "contestant", "runs"].into_iter().chain(measures.iter().map(|m| m.heading()));
    table(&headings.collect::<Vec<_>>(), &rows)
}

fn against_targets(runs: &[Run]) -> String {
    let (mut rows, all) = (Vec::new(), targets::all());
    for target in &all {
        let Some((value, worst)) = target.measured(runs) else { continue };
        let (scenario, contestant, measure) = target.figure;
        let over = match target.over {
            Some((other, rival, _)) if other == scenario => format!(" ÷ {}", rival.label()),
            Some((other, rival, _)) if rival != contestant => format!(" ÷ {} in {other}", rival.label()),
            Some((other, ..)) => format!(" ÷ the same in {other}"),
            None => String::new(),
        };
        let ratio =
            |value: f64| if value < 0.3 { format!("1/{}", number(1.0 / value)) } else { number(value) };
        let bound = match target.bound {
            Bound::AtLeast(bound) => format!("at least {}", ratio(bound)),
            Bound::AtMost(bound) => format!("at most {}", ratio(bound)),
        };
        let verdict = if target.is_met_by(value, worst) { "yes" } else { "**no**" };
        let what = format!("{}{over}", contestant.label());
        rows.push(vec![
            scenario.into(),
            measure.heading().into(),
            what,
            ratio(value),
            ratio(worst),
            bound,
            verdict.into(),
        ]);
    }
    let table = table(&["scenario", "measure", "of", "median", "worst", "target", "met"], &rows);
    format!("{table}\n{} of {} targets were measured.\n", rows.len(), all.len())
}

/// Bars for the headline figures, one panel each.
pub(crate) fn svg(runs: &[Run]) -> String {
    use Contestant::*;
    const PANELS: [(&str, Measure, &str); 5] = [
        ("drain", Measure::Rate, "Backlog of 10 rows a transaction, events a second (more is better)"),
        (
            "small-transactions",
            Measure::Rate,
            "Backlog of one row a transaction, events a second (more is better)",
        ),
        ("drain", Measure::Cpu, "Own CPU, µs an event (less is better)"),
        ("drain", Measure::Memory, "Peak memory, MiB (less is better)"),
        ("latency-2000", Measure::P99, "Commit to consumer at 2,000 events/s, p99 ms (less is better)"),
    ];
    const LABEL_WIDTH: f64 = 170.0;
    const BAR_WIDTH: f64 = 440.0;
    let (mut body, mut y) = (String::new(), 0);
    for (scenario, measure, title) in PANELS {
        let references = if measure == Measure::Rate { &[PgRecvlogical, Decoding][..] } else { &[] };
        let contestants =
            [Outboxd, ExactlyOnce, DebeziumTuned, DebeziumDefault, Poller].iter().chain(references);
        let bars: Vec<_> = contestants
            .filter_map(|&who| Some((who, Series::of(runs, scenario, who).median(measure)?)))
            .collect();
        let Some(longest) = bars.iter().map(|bar| bar.1).reduce(f64::max) else { continue };
        y += 32;
        body += &format!("<text x='16' y='{y}' font-weight='bold'>{title}</text>\n");
        for (who, value) in bars {
            y += 22;
            let width = (BAR_WIDTH * value / longest).max(1.0);
            let (top, end, fill) =
                (y - 13, LABEL_WIDTH + width + 6.0, if who.is_ours() { "#0b6bcb" } else { "#9aa4b1" });
            body += &format!("<text x='16' y='{y}'>{}</text>", who.label());
            body +=
                &format!("<rect x='{LABEL_WIDTH}' y='{top}' width='{width:.1}' height='16' fill='{fill}'/>");
            body += &format!("<text x='{end:.1}' y='{y}'>{}</text>\n", number(value));
        }
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='690' height='{}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        y + 20
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(contestant: Contestant, events: u64, rate: Option<f64>) -> Run {
        let figures = rate.map(|rate| (Measure::Rate, rate)).into_iter().collect();
        Run { scenario: "drain".into(), contestant, events, figures, setting: String::new() }
    }

    #[test]
    fn a_report_has_medians_of_the_latest_size_failures_and_missed_targets() {
        let report = markdown(&[
            run(Contestant::Outboxd, 10, Some(9e9)),
            run(Contestant::Outboxd, 1000, Some(90_000.0)),
            run(Contestant::Outboxd, 1000, Some(123_456.0)),
            run(Contestant::Outboxd, 1000, Some(100_000.0)),
            run(Contestant::DebeziumTuned, 1000, Some(30_000.0)),
            run(Contestant::DebeziumTuned, 1000, None),
            run(Contestant::DebeziumTuned, 1000, Some(50_000.0)),
        ]);
        assert!(
            report.contains("| drain, 1,000 events | outboxd | 3 | 100,000 (90,000–123,000) |"),
            "{report}"
        );
        assert!(report.contains("| Debezium, tuned | 3 (1 failed) | 40,000 (30,000–50,000) |"), "{report}");
        assert!(
            report.contains("| outboxd ÷ Debezium, tuned | 2.50 | 1.80 | at least 3.00 | **no** |"),
            "{report}"
        );
        assert!(report.contains("\n1 of "), "{report}");
    }

    #[test]
    fn every_target_can_be_measured() {
        for target in targets::all() {
            for (name, contestant, _) in target.over.into_iter().chain([target.figure]) {
                let runs =
                    scenarios::ALL.iter().any(|s| s.name == name && s.contestants.contains(&contestant));
                assert!(runs, "{contestant:?} does not run in {name}");
            }
        }
    }
}

use std::process::ExitCode;

use outboxd_config::Delivery;
use outboxd_ops::verify::{Audit, Example, Finding, Report, Request};

use super::span::Start;
use super::{ConfigFile, Consent, Output};
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    start: Start,
    /// Only the rows that meet this SQL condition
    #[arg(long = "where", value_name = "SQL", requires = "from_table")]
    condition: Option<String>,
    /// Only the events of this topic; may be repeated
    #[arg(long)]
    topic: Vec<String>,
    /// Publish the missing events
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

#[derive(serde::Serialize)]
struct Outcome<'a> {
    source: &'static str,
    faults: u64,
    #[serde(flatten)]
    report: &'a Report,
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<ExitCode> {
    let deployment = file.connect().await?;
    let from_table = args.start.from_table;
    let request = Request {
        from: args.start.bound(&deployment).await?,
        from_table,
        condition: args.condition,
        topics: args.topic,
    };
    let counter = terminal::Counter::new();
    let mut audit = Audit::run(&deployment, &request, &|what, count| counter.show(what, count)).await?;
    drop(counter);

    let mut repair = Ok(());
    if args.repair && audit.repairable() > 0 {
        repair = async {
            args.consent.confirm(&format!("Publish the {} missing events?", audit.repairable()))?;
            let counter = terminal::Counter::new();
            anyhow::Ok(
                audit.repair(&terminal::stop_signal()?, &|what, count| counter.show(what, count)).await?,
            )
        }
        .await;
    }

    let report = audit.report();
    let faults = report.faults(deployment.config.delivery == Delivery::ExactlyOnce);
    let outcome = Outcome { source: if from_table { "table" } else { "log" }, faults, report };
    args.output.print(&outcome, describe(report, faults, !args.repair && audit.repairable() > 0))?;
    let proves_nothing = report.events == 0 && report.uncompared_recovery.is_some();
    repair.map(|()| if faults == 0 && !proves_nothing { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(report: &Report, faults: u64, suggest_repair: bool) -> String {
    let source = report.from.map_or_else(|| "the table".to_owned(), |lsn| format!("the log since {lsn}"));
    let mut lines = vec![format!("Compared {} events from {source} with Kafka.", report.events)];
    lines.extend(
        (report.recovered > 0).then(|| format!("The first {} are from the last recovery.", report.recovered)),
    );
    let counts = [
        (report.matched, "match", None),
        (report.missing, "missing", Some(Finding::Missing)),
        (report.different, "different", Some(Finding::Different)),
        (report.out_of_order, "out of order", Some(Finding::OutOfOrder)),
        (report.unroutable, "give no record", Some(Finding::Unroutable)),
        (
            report.reused_id,
            "have the id of a different event, so an inbox drops them",
            Some(Finding::ReusedId),
        ),
        (report.repeated, "repeated", Some(Finding::Repeated)),
        (report.in_flight, "in flight", None),
        (report.parked, "parked", None),
        (report.dropped, "dropped by an operator", None),
        (report.compacted, "replaced by a later record of their key", None),
        (report.expired, "expired", None),
        (report.late, "delivered late, by a replay or repair", None),
        (report.replayed, "records came from a replay or repair", None),
        (report.unknown, "records belong to none of these events", None),
        (report.repaired, "repaired now", None),
    ];
    for (count, what, finding) in counts.into_iter().filter(|(count, ..)| *count > 0) {
        lines.push(format!("{count:>10}  {what}"));
        lines.extend(report.examples.iter().filter(|example| Some(example.finding) == finding).map(example));
    }
    lines.extend(report.absent_topics.iter().map(|topic| format!("Topic {topic} does not exist.")));
    lines.extend(report.uncompared_recovery.map(|at| {
        format!("The events recovered at {at:.0} are no longer in the replay window, and were not compared.")
    }));
    lines.push(match faults {
        0 if report.events == 0 && report.from.is_some() => {
            "Nothing was compared. With --from-table, the rows in the table are.".to_owned()
        }
        0 if report.events == 0 => "Nothing was compared.".to_owned(),
        0 => "No faults.".to_owned(),
        _ if suggest_repair => format!("Faults: {faults}. With --repair, the missing events are published."),
        _ => format!("Faults: {faults}."),
    });
    lines.join("\n")
}

fn example(example: &Example) -> String {
    let record = example.partition.zip(example.offset);
    let parts = [
        example.topic.clone(),
        record.map(|(partition, offset)| format!("partition {partition}, offset {offset}")),
        example.position.clone(),
        example.detail.as_ref().map(|detail| format!("({detail})")),
    ];
    let id = example.id.as_deref().unwrap_or("without an id");
    format!("{:14}{id}  {}", "", parts.into_iter().flatten().collect::<Vec<_>>().join("  "))
}

use std::process::ExitCode;

use outboxd_ops::recover::{self, Estimate, Published, Recovery, Report};
use outboxd_router::printable;
use serde_json::json;

use super::{ConfigFile, Consent, Output};
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Publish only the rows that also meet this SQL condition, where you know that the others were sent
    #[arg(long = "where", value_name = "SQL")]
    only: Option<String>,
    /// Go on although events may get ids that other events had
    #[arg(long)]
    keep_ids: bool,
    /// Say what happened and how many rows would be published, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<ExitCode> {
    let deployment = file.connect().await?;
    let Some(recovery) = Recovery::prepare(deployment.duplicate().await?, args.only.as_deref()).await? else {
        let state = deployment.store().ready_state().await?;
        let waiting = state.backfill_left();
        let text = format!("There is no gap, and nothing was changed.{}", still_waiting(waiting));
        args.output.print(&json!({ "gap": false, "waiting": waiting }), text)?;
        return Ok(ExitCode::SUCCESS);
    };

    if !args.keep_ids {
        recovery.ensure_ids_are_unique().await?;
    }
    let reason = recovery.gap.reason.clone();
    let what_happened = format!("What happened: {}.", printable(&reason));
    // Where nobody is asked, the log is not read twice only to count it.
    let is_asked = args.dry_run || !args.consent.yes;
    let estimate = if is_asked { recovery.estimate().await? } else { recovery.estimate_tables().await? };
    if args.dry_run {
        let mut json = serde_json::to_value(&estimate)?;
        (json["gap"], json["reason"]) = (true.into(), reason.into());
        args.output
            .print(&json, format!("{what_happened}\n{}\nNothing was changed.", forecast(&estimate)))?;
        return Ok(ExitCode::SUCCESS);
    }
    args.consent.confirm(&format!("{what_happened}\n{}\nPublish them, and resume?", forecast(&estimate)))?;

    let report = recovery.stage().await?;
    let likely_repeats = if report.from_tables == 0 { Some(0) } else { estimate.likely_repeats };
    if !args.output.json {
        if args.consent.yes {
            terminal::print(what_happened)?;
        }
        terminal::print(describe(&report, likely_repeats))?;
    }
    let published = recover::publish(&deployment, &report, &terminal::stop_signal()?).await;
    // Also if publishing has failed: a second run would find no gap, and have nothing to report.
    if args.output.json {
        let (mut json, published) = (serde_json::to_value(&report)?, published.as_ref().ok());
        (json["gap"], json["likely_repeats"]) = (true.into(), json!(likely_repeats));
        (json["waiting"], json["parked"]) =
            (json!(published.map(|it| it.waiting)), json!(published.map(|it| it.parked)));
        terminal::print_json(&json)?;
    }
    let published = published?;
    if !args.output.json {
        terminal::print(conclusion(published))?;
    }
    Ok(if published.waiting == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn forecast(Estimate { rows, log_serves_alone, likely_repeats, narrow_with }: &Estimate) -> String {
    if *log_serves_alone {
        return format!(
            "An old slot holds every missed event. This publishes about {rows} events from it, in commit order."
        );
    }
    let advice = match (narrow_with, likely_repeats) {
        (_, Some(0)) => String::new(),
        (Some(condition), _) => format!(
            "\nIf you know that every unsent row meets this condition, pass it to --where to leave the others out:\n  {}",
            printable(&condition)
        ),
        (None, _) => "\nTo leave out those that you know were sent, pass --where a condition for the others."
            .to_owned(),
    };
    format!("This publishes about {rows} rows from the tables, {}.{advice}", repeats(*likely_repeats))
}

fn repeats(likely: Option<u64>) -> String {
    match likely {
        Some(0) => "of which a few may be repeats".to_owned(),
        Some(count) => format!("of which {count} are likely repeats"),
        None => "all of which may be repeats, since nothing in them shows whether they were sent".to_owned(),
    }
}

fn conclusion(Published { waiting, parked }: Published) -> String {
    let parked = match parked {
        0 if waiting == 0 => return "Everything is published. Start `outboxd run`.".to_owned(),
        0 => String::new(),
        _ => format!(
            " {parked} of the events were parked instead of published; `outboxd parked list` says why."
        ),
    };
    let next = if waiting == 0 { " Start `outboxd run`.".to_owned() } else { still_waiting(waiting) };
    format!("The gap is closed.{parked}{next}")
}

fn describe(report: &Report, likely_repeats: Option<u64>) -> String {
    let Report { slot, position, from_tables, from_log, left_out, .. } = report;
    let mut lines = Vec::new();
    lines.extend(report.publication_mended.then(|| "Mended the publication.".to_owned()));
    lines.push(match report.slot_created {
        true => format!("Created slot {slot} at {position}."),
        false => format!("Slot {slot} resumes at {position}."),
    });
    lines.push(format!(
        "To publish: {from_tables} rows from the tables, {}, and {from_log} events from the log.",
        repeats(likely_repeats)
    ));
    lines.extend(
        (*left_out > 0).then(|| format!("Left out: {left_out} rows that are parked or were dropped.")),
    );
    lines.extend(report.unknown.iter().map(|it| format!("Cannot be known: {}", printable(&it))));
    lines.join("\n")
}

fn still_waiting(events: u64) -> String {
    match events {
        0 => String::new(),
        _ => format!(" {events} staged events are still to be published; `outboxd run` does that first."),
    }
}

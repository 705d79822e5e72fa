use std::process::ExitCode;

use outboxd_relay::printable;
use outboxd_relay::recover::{self, Recovery, Report};
use serde_json::json;

use super::{ConfigFile, Consent, Output};
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Publish only the rows that also meet this SQL condition, where you know that the others were sent
    #[arg(long = "where", value_name = "SQL")]
    only: Option<String>,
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
        let state = deployment.ready_state().await?;
        let waiting = state.backfill_total.saturating_sub(state.progress.backfill);
        let text = format!("There is no gap, and nothing was changed.{}", still_waiting(waiting));
        args.output.print(&json!({ "gap": false, "waiting": waiting }), text)?;
        return Ok(ExitCode::SUCCESS);
    };

    let (reason, rows) = (&recovery.gap.reason, recovery.count_rows().await?);
    let what_happened = format!("What happened: {}.", printable(reason.as_bytes()));
    if args.dry_run {
        let text = format!("{what_happened}\nAbout {rows} rows would be published. Nothing was changed.");
        args.output.print(&json!({ "gap": true, "reason": reason, "rows": rows }), text)?;
        return Ok(ExitCode::SUCCESS);
    }
    let question = format!("{what_happened}\nPublish about {rows} rows, some perhaps again, and resume?");
    args.consent.confirm(&question)?;

    let report = recovery.stage().await?;
    if !args.output.json {
        if args.consent.yes {
            terminal::print(what_happened)?;
        }
        terminal::print(describe(&report))?;
    }
    let published = recover::publish(&deployment, &terminal::stop_signal()?).await;
    // Also if publishing has failed: a second run would find no gap, and have nothing to report.
    if args.output.json {
        let mut json = serde_json::to_value(&report)?;
        (json["gap"], json["waiting"]) = (true.into(), json!(published.as_ref().ok()));
        terminal::print_json(&json)?;
    }
    let waiting = published?;
    match waiting {
        _ if args.output.json => {}
        0 => terminal::print("Everything is published. Start `outboxd run`.")?,
        _ => terminal::print(format!("The gap is closed.{}", still_waiting(waiting)))?,
    }
    Ok(if waiting == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(report: &Report) -> String {
    let Report { slot, position, from_tables, from_log, left_out, .. } = report;
    let mut lines = Vec::new();
    lines.extend(report.publication_mended.then(|| "Mended the publication.".to_owned()));
    lines.push(match report.slot_created {
        true => format!("Created slot {slot} at {position}."),
        false => format!("Slot {slot} resumes at {position}."),
    });
    lines.push(format!(
        "To publish: {from_tables} rows from the tables, of which some may be repeats, and {from_log} events from the log."
    ));
    lines.extend(
        (*left_out > 0).then(|| format!("Left out: {left_out} rows that are parked or were dropped.")),
    );
    lines.extend(report.unknown.iter().map(|it| format!("Cannot be known: {}", printable(it.as_bytes()))));
    lines.join("\n")
}

fn still_waiting(events: u64) -> String {
    match events {
        0 => String::new(),
        _ => format!(" {events} staged events are still to be published; `outboxd run` does that first."),
    }
}

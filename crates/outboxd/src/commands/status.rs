use std::io::{IsTerminal, stdout};
use std::time::Duration;

use bytesize::ByteSize;
use jiff::{SignedDuration, Timestamp};
use outboxd_ops::status::{Details, Phase, Status};
use outboxd_relay::Deployment;
use outboxd_relay::window::{Closed, Reach, Window};
use outboxd_router::printable;

use super::{ConfigFile, Output};
use crate::terminal;

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub(super) struct Args {
    /// Repeat every two seconds until interrupted
    #[arg(long)]
    watch: bool,
    /// Print JSON; with --watch, one line each time
    #[arg(long)]
    json: bool,
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<()> {
    let config = file.load()?;
    let read = async || Status::read(&Deployment::connect(config.clone()).await?).await;
    if !args.watch {
        let status = read().await?;
        return Output { json: args.json }.print(&status, render(&status));
    }
    let watch = async {
        let separator = if stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
        loop {
            match read().await {
                Ok(status) if args.json => terminal::print(serde_json::to_string(&status)?)?,
                Ok(status) => terminal::print(format!("{separator}{}", render(&status)))?,
                // A restart or failover is just when someone is watching.
                Err(error) => tracing::warn!(%error, "cannot read the status"),
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    };
    terminal::stop_signal()?.run_until_cancelled(watch).await.unwrap_or(Ok(()))
}

fn render(status: &Status) -> String {
    let state = match status.state {
        Phase::NotSetUp => "not set up",
        Phase::Stopped => "stopped",
        Phase::Backfilling => "backfilling",
        Phase::Streaming => "streaming",
        Phase::Gap => "stopped at a gap",
    };
    let mut rows = vec![("pipeline", status.pipeline.clone()), ("state", state.to_owned())];
    rows.extend(status.details.iter().flat_map(|details| figures(details, status.at)));
    let mut lines: Vec<_> = rows.iter().map(|(label, value)| format!("{label:15}{value}")).collect();
    lines.push(String::new());
    lines.extend(status.problems.iter().map(|problem| format!("! {problem}")));
    lines.extend(status.problems.is_empty().then(|| "Nothing is wrong.".to_owned()));
    lines.iter().map(|line| printable(&line)).collect::<Vec<_>>().join("\n")
}

fn figures(details: &Details, now: Timestamp) -> Vec<(&'static str, String)> {
    let ago =
        |time| format!("{:#} ago", SignedDuration::from_secs(now.duration_since(time).as_secs().max(0)));
    let vitals = &details.vitals;
    let margin = vitals.wal_margin_bytes.map_or("with no limit".to_owned(), |margin| {
        format!("{} short of invalidation", ByteSize(margin.max(0) as u64))
    });
    let unsent = match (details.oldest_unsent_at, &details.oldest_unsent_unknown) {
        _ if details.gap.is_some() => "unknown".to_owned(),
        _ if details.backfill_left() > 0 => "a row of the backfill".to_owned(),
        (Some(committed_at), _) => format!("committed {}", ago(committed_at)),
        (None, Some(reason)) => format!("unknown: {reason}"),
        (None, None) => "none".to_owned(),
    };
    let replay = match &details.replay_window {
        Window::Open(Reach { from, since, held_bytes, .. }) => {
            let since = since.map(|time| format!(", {}", ago(time))).unwrap_or_default();
            format!("back to {from}{since} ({} of WAL)", ByteSize(*held_bytes))
        }
        Window::Closed(Closed::Off) => "off".to_owned(),
        Window::Closed(_) => "no window".to_owned(),
    };
    let moving = details.next_publication.as_ref().map(|next| format!(", moving to {next}"));
    let mut rows = vec![
        ("leader", details.leader.clone().unwrap_or("none".into())),
        ("slot", details.slot.clone()),
        ("publication", format!("{}{}", details.publication, moving.unwrap_or_default())),
        ("position", format!("{}, stored {}", details.position, ago(details.stored_at))),
        ("lag", format!("{} of WAL", ByteSize(vitals.lag_bytes))),
        ("oldest unsent", unsent),
        ("WAL held", format!("{}, {margin}", ByteSize(vitals.wal_held_bytes))),
        ("replay", replay),
        ("parked", details.parked.to_string()),
    ];
    rows.extend(
        details.scheduled.map(|it| ("scheduled", format!("{} waiting, {} overdue", it.waiting, it.overdue))),
    );
    if details.backfill_left() > 0 {
        rows.push(("backfill", format!("{} of {} rows", details.backfill_done, details.backfill_total)));
    }
    rows.extend(details.trouble_at.map(|time| ("last failure", ago(time))));
    rows
}

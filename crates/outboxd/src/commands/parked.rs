mod view;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::bail;
use outboxd_base::{Error, poll_while_moving};
use outboxd_checkpoint::admin::{Action, Outcome, Selection};
use outboxd_relay::Deployment;
use outboxd_router::printable;
use outboxd_source::slot;

use super::{ConfigFile, Consent, Output};
use crate::terminal;

/// How long to wait for a running relay that carries out none of the requests.
const PATIENCE: Duration = Duration::from_secs(20);
/// How long to wait for a relay that is starting or reconnecting.
const RECONNECTING: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the parked events, oldest first
    List {
        #[command(flatten)]
        events: Events,
        /// List the dropped events instead, with who dropped them, when and why
        #[arg(long)]
        dropped: bool,
        /// List at most this many [default: 100, or with --json all]
        #[arg(long, value_name = "COUNT")]
        limit: Option<u64>,
    },
    /// Show one event: why it is parked, its row, and the record that it would be now
    #[command(group(clap::ArgGroup::new("which").required(true).multiple(true).args(["ids", "numbers"])))]
    Show {
        #[command(flatten)]
        events: Events,
        /// Look among the dropped events instead
        #[arg(long)]
        dropped: bool,
    },
    /// Have the relay try events again, in order and with its current configuration; all, unless some are named
    Retry {
        #[command(flatten)]
        events: Events,
    },
    /// Have the relay give events up for good, which frees those queued behind them
    #[command(group(clap::ArgGroup::new("which").required(true).multiple(true).args(["ids", "numbers", "topic", "all"])))]
    Drop {
        #[command(flatten)]
        events: Events,
        /// Why; it is kept with the event
        #[arg(long)]
        reason: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
struct Events {
    /// Events by their id
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Events by their number in the list
    #[arg(long = "number", value_name = "N", value_delimiter = ',')]
    numbers: Vec<i64>,
    /// Only the events for this topic
    #[arg(long)]
    topic: Option<String>,
    /// Every event
    #[arg(long, conflicts_with_all = ["ids", "numbers", "topic"])]
    all: bool,
}

impl Events {
    fn select(self, dropped: bool) -> Selection {
        let ids = self.ids.into_iter().map(String::into_bytes).collect();
        Selection { ids, numbers: self.numbers, topic: self.topic, through: None, dropped }
    }
}

pub(super) async fn execute(file: &ConfigFile, Args { command, output }: Args) -> anyhow::Result<ExitCode> {
    let deployment = file.connect().await?;
    let slot = deployment.store().ready_state().await?.slot;
    match command {
        Command::List { events, dropped, limit } => {
            view::list(&deployment, &events.select(dropped), limit, output.json).await?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Show { events, dropped } => {
            view::show(&deployment, &events.select(dropped), output.json).await?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Retry { events } => {
            let selection = events.select(false);
            ensure_parked(&deployment, &selection).await?;
            report(&request(&deployment, &slot, &selection, Action::Retry).await?, output)
        }
        Command::Drop { events, reason, consent } => {
            if reason.trim().is_empty() {
                bail!(Error::Config("--reason is empty; say why the events are dropped".into()));
            }
            let mut selection = events.select(false);
            ensure_parked(&deployment, &selection).await?;
            // Events parked while the question waits are not part of the answer.
            selection.through = Some(deployment.store().ready_state().await?.progress.parked);
            let count = events_counted(selection.count(deployment.store()).await?);
            consent.confirm(&format!("Drop {count}, never to be sent?"))?;
            report(&request(&deployment, &slot, &selection, Action::Drop { reason: &reason }).await?, output)
        }
    }
}

/// A mistyped id must not pass for an event that has been dealt with.
async fn ensure_parked(deployment: &Deployment, selection: &Selection) -> anyhow::Result<()> {
    let one =
        |ids, numbers| Selection { ids, numbers, topic: selection.topic.clone(), ..Selection::default() };
    let by_id =
        selection.ids.iter().map(|id| (format!("id {}", printable(id)), one(vec![id.clone()], vec![])));
    let by_number = selection.numbers.iter().map(|n| (format!("number {n}"), one(vec![], vec![*n])));
    for (name, selection) in by_id.chain(by_number) {
        if selection.count(deployment.store()).await? == 0 {
            bail!("no parked event has {name}, so nothing was changed; see `outboxd parked list`");
        }
    }
    Ok(())
}

/// Waits for the outcome while a relay runs and makes progress.
async fn request(
    deployment: &Deployment,
    slot: &str,
    selection: &Selection,
    action: Action<'_>,
) -> anyhow::Result<Outcome> {
    let user = whoami::username().unwrap_or_else(|_| "unknown".to_owned());
    let receipt = selection.request(deployment.store(), action, &user).await?;
    let (counter, mut outcome, mut rest) = (terminal::Counter::new(), Outcome::default(), Duration::ZERO);
    let look = async || {
        // With many events parked, each look costs the database.
        tokio::time::sleep(rest).await;
        let asked = Instant::now();
        outcome = receipt.outcome(deployment.store(), selection).await?;
        rest = 4 * asked.elapsed();
        counter.show("events wait for the relay", outcome.waiting as u64);
        let is_running = slot::holder(&deployment.sql, slot).await?.is_some();
        Ok((outcome.waiting > 0)
            .then_some((outcome.waiting, if is_running { PATIENCE } else { RECONNECTING })))
    };
    poll_while_moving(look).await?;
    Ok(outcome)
}

fn report(outcome: &Outcome, output: Output) -> anyhow::Result<ExitCode> {
    let reason = printable(&outcome.reason.as_deref().unwrap_or_default());
    let fates = [
        (outcome.sent, "sent.".to_owned()),
        (outcome.dropped, "dropped; `outboxd parked list --dropped` keeps the record.".to_owned()),
        (outcome.still_parked, format!("still parked: {reason}")),
        (
            outcome.waiting,
            "requested, for the relay to carry out once it runs; see `outboxd status`.".to_owned(),
        ),
    ];
    let fates = fates.iter().filter(|(count, _)| *count > 0);
    let lines: Vec<_> = fates.map(|(count, fate)| format!("{} {fate}", events_counted(*count))).collect();
    output
        .print(outcome, if lines.is_empty() { "No event to act on.".to_owned() } else { lines.join("\n") })?;
    Ok(if outcome.still_parked > 0 { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn events_counted(count: i64) -> String {
    format!("{count} event{}", if count == 1 { "" } else { "s" })
}

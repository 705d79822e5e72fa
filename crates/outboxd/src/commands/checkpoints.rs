use comfy_table::{Table, presets};
use jiff::Timestamp;
use outboxd_checkpoint::Checkpoint;
use outboxd_engine::EventPosition;
use outboxd_relay::window::{self, Window};

use super::{ConfigFile, Output};
use crate::terminal;

#[derive(clap::Args)]
pub(super) struct Args {
    /// List only the newest N [default: 20, or all with --json]
    #[arg(long, short = 'n', value_name = "N", conflicts_with = "all")]
    limit: Option<usize>,
    /// List all of them
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    output: Output,
}

const SHOWN: usize = 20;

#[derive(serde::Serialize)]
struct Line {
    stored_at: Timestamp,
    lsn: String,
    /// Exact also in the middle of a transaction.
    position: String,
    timeline: u32,
    /// From the log.
    replayable: bool,
    #[serde(skip)]
    is_mid_transaction: bool,
}

pub(super) async fn execute(file: &ConfigFile, Args { limit, all, output }: Args) -> anyhow::Result<()> {
    let deployment = file.connect().await?;
    let state = deployment.store().ready_state().await?;
    let window = window::status(&deployment, &state).await?;
    let checkpoints = deployment.store().history().await?;
    let line = |Checkpoint { stored_at, system_id, timeline, position, .. }: &Checkpoint| Line {
        stored_at: *stored_at,
        lsn: position.lsn.to_string(),
        position: EventPosition { timeline: *timeline, commit_lsn: position.lsn, ordinal: position.ordinal }
            .to_string(),
        timeline: *timeline,
        replayable: *system_id == state.system_id
            && matches!(&window, Window::Open(reach) if position.lsn >= reach.from),
        is_mid_transaction: position.ordinal > 0,
    };
    let limit = limit.unwrap_or(if all || output.json { usize::MAX } else { SHOWN });
    let lines: Vec<_> = checkpoints.iter().take(limit).map(line).collect();
    if output.json {
        return terminal::print_json(&lines);
    }

    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["STORED", "POSITION", "REPLAY FROM"]);
    for line in &lines {
        let position = if line.is_mid_transaction { &line.position } else { &line.lsn };
        let source = if line.replayable { "log" } else { "table only" };
        table.add_row([&format!("{:.3}", line.stored_at), position, source]);
    }
    terminal::print(table.trim_fmt())?;
    if lines.len() < checkpoints.len() {
        terminal::print(format!(
            "\n{} older ones are left out; --all lists them.",
            checkpoints.len() - lines.len()
        ))?;
    }
    terminal::print(match window {
        Window::Open(reach) => {
            let since = reach.since.map(|time| format!(" ({time:.3})")).unwrap_or_default();
            format!(
                "\nThe log reaches back to {}{since}. To publish again: outboxd replay --from-lsn POSITION",
                reach.from
            )
        }
        Window::Closed(why) => format!("\nOnly `outboxd replay --from-table` works now: {why}."),
    })
}

use std::process::ExitCode;

use outboxd_relay::setup::publication;

use super::ConfigFile;
use crate::terminal;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Move from an adopted publication to an insert-only one of just the outbox tables
    Narrow {
        /// Do not ask first
        #[arg(long)]
        yes: bool,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

pub(super) async fn execute(
    file: &ConfigFile,
    Command::Narrow { yes, json }: Command,
) -> anyhow::Result<ExitCode> {
    let deployment = file.connect().await?;
    let old = deployment.ready_state().await?.publication;
    terminal::confirm(
        &format!("Move from publication {old} to {}? The replay window starts afresh.", deployment.name),
        yes,
    )?;
    let next = publication::narrow(&deployment).await?;
    if json {
        terminal::print_json(&serde_json::json!({ "from": old, "to": next.name, "at": next.at }))?;
    } else {
        terminal::print(format!(
            "The relay moves to publication {} once it has passed {}. Keep {old} until `outboxd status` shows the new one.",
            next.name, next.at
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

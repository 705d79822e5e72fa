use super::{ConfigFile, Consent, Output};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Move from an adopted publication to an insert-only one of just the outbox tables
    Narrow {
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        output: Output,
    },
}

pub(super) async fn execute(
    file: &ConfigFile,
    Command::Narrow { consent, output }: Command,
) -> anyhow::Result<()> {
    let deployment = file.connect().await?;
    let old = deployment.store().ready_state().await?.publication;
    consent.confirm(&format!(
        "Move from publication {old} to {}? The replay window starts afresh.",
        deployment.name
    ))?;
    let next = outboxd_ops::narrow(&deployment).await?;
    let text = format!(
        "The relay moves to publication {} once it has passed {}. Keep {old} until `outboxd status` shows the new one.",
        next.name, next.at
    );
    output.print(&serde_json::json!({ "from": old, "to": next.name, "at": next.at }), text)
}

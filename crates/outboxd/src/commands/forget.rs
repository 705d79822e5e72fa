use outboxd_base::Error;
use outboxd_relay::setup::tables;
use outboxd_router::printable;

use super::{ConfigFile, Consent, Output};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("what").required(true).args(["table", "messages", "topic"])))]
pub(super) struct Args {
    /// Let relays run without this table's [[outbox]]
    #[arg(long, value_name = "TABLE")]
    table: Option<String>,
    /// Let relays run without the [[outbox]] for this prefix
    #[arg(long, value_name = "PREFIX")]
    messages: Option<String>,
    /// Give up the events of this deleted topic, and take the next topic of its name as it is
    #[arg(long)]
    topic: Option<String>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn execute(file: &ConfigFile, args: Args) -> anyhow::Result<()> {
    let deployment = file.connect().await?;
    let state = deployment.store().upgraded_state().await?;
    let (name, text) = if let Some(topic) = args.topic {
        let shown = printable(&topic);
        args.consent
            .confirm(&format!("Give up the events that topic {shown} held before it was deleted?"))?;
        if !deployment.store().forget_topics(Some(std::slice::from_ref(&topic))).await? {
            return Err(Error::Failed(format!(
                "the pipeline knows no topic {shown}; `outboxd status` names those at fault"
            ))
            .into());
        }
        (topic, format!("Forgot topic {shown}."))
    } else {
        let name =
            tables::stored_name(&deployment.sql, &state, args.table.as_deref(), args.messages.as_deref())
                .await?;
        let shown = printable(&name);
        args.consent
            .confirm(&format!("Let relays skip the events of {shown}, also those that are not sent yet?"))?;
        deployment.store().forget_outbox(&name).await?;
        (
            name,
            format!("Relays may now run without {shown}. One that still has it goes on sending its events."),
        )
    };
    args.output.print(&serde_json::json!({ "forgot": name }), text)
}

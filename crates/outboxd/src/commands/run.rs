use std::process::ExitCode;
use std::sync::Arc;

use outboxd_relay::Relay;

use super::ConfigFile;
use crate::terminal;

pub(super) async fn execute(file: &ConfigFile) -> anyhow::Result<ExitCode> {
    let relay =
        Relay { config: file.load()?, metrics: Arc::default(), tracer: None, stop: terminal::stop_signal()? };
    relay.run().await?;
    tracing::info!("stopped");
    Ok(ExitCode::SUCCESS)
}

use std::sync::Arc;
use std::time::Duration;

use outboxd_config::Config;
use outboxd_engine::{Metrics, Role};
use outboxd_ops::check::{self, Verdict};
use outboxd_ops::recover::after_failover;
use outboxd_relay::{Deployment, Monitor};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::ConfigFile;
use crate::traces::Traces;
use crate::{http, terminal};

const ROLE_POLL: Duration = Duration::from_millis(250);

pub(super) async fn execute(file: &ConfigFile) -> anyhow::Result<()> {
    let config = file.load()?;
    let mut engine = outboxd_relay::engine(config.clone(), after_failover, terminal::stop_signal()?)?;
    if let Some(section) = &config.http {
        let listener = http::listen(section.listen).await?;
        tokio::spawn(http::serve(listener, Monitor::start(config.clone(), engine.metrics.clone())?));
    }
    tokio::spawn(outlive_hangups(signal(SignalKind::hangup())?));
    tokio::spawn(log_advice(config, engine.metrics.clone()));
    let traces = Traces::from_environment();
    engine.tracer = traces.as_ref().map(Traces::tracer);
    let outcome = engine.run().await;
    if let Some(traces) = traces {
        traces.flush();
    }
    outcome?;
    tracing::info!("stopped");
    Ok(())
}

/// Operators send SIGHUP to have a daemon reload its configuration or reopen its logs, never to stop it.
async fn outlive_hangups(mut hangups: Signal) {
    while hangups.recv().await.is_some() {
        tracing::warn!(
            "ignoring SIGHUP: the configuration is read only at start, so restart the relay to apply a change"
        );
    }
}

/// Waits until the relay is under way, so that no event waits for this.
async fn log_advice(config: Arc<Config>, metrics: Arc<Metrics>) {
    while metrics.role() == Role::Connecting {
        tokio::time::sleep(ROLE_POLL).await;
    }
    match async { check::advice(&Deployment::connect(config).await?).await }.await {
        Ok(findings) => {
            for finding in findings.iter().filter(|finding| finding.verdict != Verdict::Ok) {
                tracing::warn!("advice: {}", finding.message);
            }
        }
        Err(error) => tracing::debug!(%error, "cannot look for advice"),
    }
}

//! Reads the pipeline's figures from Postgres for the metrics, so that a scrape never waits for the database.
//! It takes no part in relaying, so it serves a standby as well as a leader.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use outboxd_config::Config;
use tokio::time::{sleep, timeout};

use crate::metrics::{Metrics, Reading};
use crate::status::Vitals;
use crate::window::{self, Closed};
use crate::{Deployment, Error, Result};

const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

/// Starts a thread that lasts as long as the process. On the relay's own thread, the figures would be
/// slowest to come during a backlog, when they matter most.
pub fn start(config: Arc<Config>, metrics: Arc<Metrics>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new()
        .name("monitor".into())
        .spawn(move || runtime.block_on(run(config, metrics)))
        .map(drop)
}

async fn run(config: Arc<Config>, metrics: Arc<Metrics>) {
    metrics.set_pipeline(config.name.as_deref().unwrap_or_default());
    loop {
        // The relay's own connections meet the same failure, and report it.
        let Err(error) = watch(&config, &metrics).await;
        tracing::debug!(%error, "cannot read the slot's figures");
        metrics.handle_reading(None, Instant::now());
        sleep(2 * INTERVAL).await;
    }
}

async fn watch(config: &Arc<Config>, metrics: &Metrics) -> Result<Infallible> {
    let deployment = Deployment::connect(config.clone()).await?;
    metrics.set_pipeline(&deployment.name);
    loop {
        let silent = |_| Error::Transient(format!("Postgres did not answer within {TIMEOUT:?}"));
        let reading = timeout(TIMEOUT, read(&deployment)).await.map_err(silent)??;
        metrics.handle_reading(reading, Instant::now());
        sleep(INTERVAL).await;
    }
}

async fn read(deployment: &Deployment) -> Result<Option<Reading>> {
    let Some(state) = deployment.state_if_ready().await? else { return Ok(None) };
    Ok(Some(Reading {
        vitals: Vitals::read(deployment, &state).await?,
        window_is_open: match window::trailing_slot(deployment).await? {
            Err(Closed::Off) => None,
            slot => Some(slot.is_ok()),
        },
        progress: state.progress,
        backfill_total: state.backfill_total,
    }))
}

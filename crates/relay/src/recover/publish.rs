//! Runs the relay just until the staged events are out.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{Deployment, Relay, Result};

const POLL: Duration = Duration::from_millis(100);
/// After this long without progress the rest is left to `run`.
const PATIENCE: Duration = Duration::from_secs(30);

/// Returns how many staged events still wait. If another relay takes the lead, it waits for that one.
pub async fn publish(deployment: &Deployment, stop: &CancellationToken) -> Result<u64> {
    let waiting = async || {
        let state = deployment.ready_state().await?;
        Ok(state.backfill_total.saturating_sub(state.progress.backfill))
    };
    let (config, stop) = (deployment.config.clone(), stop.child_token());
    let relay = Relay { config, metrics: Default::default(), tracer: None, stop: stop.clone() };
    let watch = async {
        let _stops_the_relay = stop.clone().drop_guard();
        let (mut left, mut since) = (waiting().await?, Instant::now());
        while left > 0 && since.elapsed() < PATIENCE && !stop.is_cancelled() {
            sleep(POLL).await;
            if std::mem::replace(&mut left, waiting().await?) != left {
                since = Instant::now();
            }
        }
        Ok(())
    };
    tokio::try_join!(watch, relay.run())?;
    waiting().await
}

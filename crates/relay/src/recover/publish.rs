//! Runs the relay just until the staged events are out.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Report;
use crate::{Deployment, Relay, Result};

const POLL: Duration = Duration::from_millis(100);
/// After this long without progress the rest is left to `run`.
const PATIENCE: Duration = Duration::from_secs(30);

/// The staged events that have not reached Kafka.
#[derive(Debug, Clone, Copy)]
pub struct Published {
    /// The relay has not got to them.
    pub waiting: u64,
    pub parked: u64,
}

/// If another relay takes the lead, this waits for that one.
pub async fn publish(
    deployment: &Deployment,
    staged: &Report,
    stop: &CancellationToken,
) -> Result<Published> {
    let waiting = async || -> Result<u64> {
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
    let query = "SELECT count(*) FROM outboxd.parked WHERE pipeline = $1 AND (place -> 'table' ->> 'row')::bigint >= $2";
    let parked: i64 =
        deployment.sql.query_one_scalar(query, &[&deployment.name, &(staged.first_row as i64)]).await?;
    Ok(Published { waiting: waiting().await?, parked: parked as u64 })
}

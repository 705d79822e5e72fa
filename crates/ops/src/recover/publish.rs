//! Runs the relay just until the staged events are out.

use std::time::Duration;

use outboxd_base::{Result, poll_while_moving};
use outboxd_relay::Deployment;
use tokio_util::sync::CancellationToken;

use super::{Report, after_failover};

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
    let waiting = async || deployment.store().ready_state().await.map(|state| state.backfill_left());
    let stop = stop.child_token();
    let relay = outboxd_relay::engine(deployment.config.clone(), after_failover, stop.clone())?;
    let watch = async {
        let _stops_the_relay = stop.clone().drop_guard();
        let look = async || {
            Ok(Some((waiting().await?, PATIENCE)).filter(|(left, _)| *left > 0 && !stop.is_cancelled()))
        };
        poll_while_moving(look).await
    };
    tokio::try_join!(watch, relay.run())?;
    let parked = deployment.store().count_parked(Some(staged.first_row)).await?;
    Ok(Published { waiting: waiting().await?, parked })
}

//! The leader's chores. They have their own connection, and no failure of theirs stops the relay.

use std::time::Duration;

use outboxd_checkpoint::history;
use tokio::time::sleep;

use crate::{Deployment, Result};

const THINNING_INTERVAL: Duration = Duration::from_secs(300);

/// Runs until it is dropped with its session.
pub(crate) async fn run(deployment: Deployment) {
    loop {
        if let Err(error) = thin_history(&deployment).await {
            tracing::warn!(%error, "cannot thin the checkpoint history");
        }
        sleep(THINNING_INTERVAL).await;
    }
}

async fn thin_history(deployment: &Deployment) -> Result<()> {
    history::thin(&deployment.sql, &deployment.name).await?;
    Ok(())
}

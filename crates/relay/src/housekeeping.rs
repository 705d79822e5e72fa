//! The leader's chores. They have their own connection, and no failure of theirs stops the relay.

use std::time::Duration;

use outboxd_checkpoint::{Lease, history};
use outboxd_decoder::System;
use tokio::time::{sleep, timeout};

use crate::alarms::Alarms;
use crate::delivered::stranded;
use crate::ids::Watch;
use crate::window::upkeep::Upkeep;
use crate::{Deployment, Result, pruning};

const THINNING_INTERVAL: Duration = Duration::from_secs(300);
const WINDOW_INTERVAL: Duration = Duration::from_secs(2);
const IDS_INTERVAL: Duration = Duration::from_secs(1);
const OPENING_TIMEOUT: Duration = Duration::from_secs(3);

/// Opens the replay window, and returns the work that runs until it is dropped with its session.
/// Await this before confirming anything to `slot`, so that the first events are in the window.
pub(crate) async fn prepare(
    deployment: Deployment,
    lease: Lease,
    slot: &str,
    system: System,
    alarms: Alarms,
) -> impl Future<Output = ()> + use<> {
    let mut window = Upkeep::new(slot, alarms.clone());
    let ids = Watch::new(alarms.clone());
    // The first round tries again, and reports.
    let _ = timeout(OPENING_TIMEOUT, window.ensure_slot(&deployment)).await;
    async move {
        tokio::join!(
            repeat(&deployment, &lease, "keep the replay window", WINDOW_INTERVAL, window),
            repeat(&deployment, &lease, "watch the ids", IDS_INTERVAL, ids),
            repeat(&deployment, &lease, "thin the checkpoint history", THINNING_INTERVAL, Thinning),
            pruning::run(&deployment, &lease, &system),
            stranded::run(&deployment, &system, &alarms),
        );
    }
}

trait Chore {
    fn perform(&mut self, deployment: &Deployment) -> impl Future<Output = Result<()>> + Send;
}

impl Chore for Upkeep {
    async fn perform(&mut self, deployment: &Deployment) -> Result<()> {
        self.tend(deployment).await
    }
}

impl Chore for Watch {
    async fn perform(&mut self, deployment: &Deployment) -> Result<()> {
        self.look(deployment).await
    }
}

struct Thinning;

impl Chore for Thinning {
    async fn perform(&mut self, deployment: &Deployment) -> Result<()> {
        history::thin(&deployment.sql, &deployment.name).await?;
        Ok(())
    }
}

/// Reports a failure once, and not again until it has changed.
async fn repeat(shared: &Deployment, lease: &Lease, task: &str, interval: Duration, mut chore: impl Chore) {
    let (mut replacement, mut reported) = (None, None);
    loop {
        if replacement.as_ref().unwrap_or(shared).sql.is_closed() {
            replacement = shared.duplicate().await.ok();
        }
        let deployment = replacement.as_ref().unwrap_or(shared);
        // Slots are not transactional, so this is as close as their upkeep can be tied to the lease.
        let failure =
            match deployment.sql.query_typed(&format!("SELECT WHERE {}", lease.condition()), &[]).await {
                Ok(held) if held.is_empty() => return,
                Ok(_) => chore.perform(deployment).await.err(),
                Err(error) => Some(error.into()),
            };
        let failure = failure.map(|error| error.to_string());
        if let Some(error) = failure.as_ref().filter(|_| failure != reported) {
            tracing::warn!(error, "cannot {task}");
        }
        reported = failure;
        sleep(interval).await;
    }
}

//! The leader's chores. They have their own connections, and no failure of theirs stops the relay.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use outboxd_base::Result;
use outboxd_checkpoint::Lease;
use outboxd_engine::Metrics;
use outboxd_engine::alarms::Alarms;
use outboxd_source::{Outboxes, Scheduled, ids};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::Deployment;
use crate::delivered::{Context, pruning, stranded};
use crate::rest::Rest;
use crate::window::{self, upkeep::Upkeep};

const THINNING_INTERVAL: Duration = Duration::from_secs(300);
const WINDOW_INTERVAL: Duration = Duration::from_secs(2);
const CENSUS_INTERVAL: Duration = Duration::from_secs(15);
const IDS_INTERVAL: Duration = Duration::from_secs(1);
/// Slots change without a trace in the log, and the replay window also moves with time.
const LONGEST_REST: Duration = Duration::from_secs(30);
const OPENING_TIMEOUT: Duration = Duration::from_secs(3);

/// Opens the replay window first, so that the first events confirmed to the slot are in it.
pub(crate) async fn start(context: Context, slot: &str) -> AbortOnDropHandle<()> {
    let mut window = Upkeep::new(slot, context.metrics.alarms.clone());
    // The first round tries again, and reports.
    let _ = timeout(OPENING_TIMEOUT, window.ensure_slot(&context.deployment)).await;
    let is_scheduled = context.outboxes.iter().any(|outbox| outbox.config.deliver_at.is_some());
    let census = Census { metrics: context.metrics.clone(), outboxes: None };
    AbortOnDropHandle::new(tokio::spawn(async move {
        let ids = IdWatch { alarms: context.metrics.alarms.clone(), reader: None, is_needless: false };
        tokio::join!(
            repeat(&context, "keep the replay window", WINDOW_INTERVAL, window),
            repeat(&context, "watch the ids", IDS_INTERVAL, ids),
            repeat(&context, "thin the checkpoint history and the swept rows", THINNING_INTERVAL, Thinning),
            OptionFuture::from(is_scheduled.then(|| repeat(
                &context,
                "count the waiting rows",
                CENSUS_INTERVAL,
                census
            ))),
            pruning::run(&context),
            stranded::run(&context),
        );
    }))
}

trait Chore {
    fn perform(&mut self, deployment: &Deployment, lease: &Lease) -> impl Future<Output = Result<()>> + Send;
}

impl Chore for Upkeep {
    async fn perform(&mut self, deployment: &Deployment, lease: &Lease) -> Result<()> {
        self.tend(deployment, lease).await
    }
}

struct Thinning;

impl Chore for Thinning {
    async fn perform(&mut self, deployment: &Deployment, lease: &Lease) -> Result<()> {
        lease.thin_history(&deployment.sql).await?;
        let window = window::trailing_slot(deployment).await?.ok();
        lease.discard_swept(&deployment.sql, window.and_then(|slot| slot.confirmed)).await
    }
}

/// Counts the rows that wait for their time.
struct Census {
    metrics: Arc<Metrics>,
    /// They are resolved anew after a failure, since a table may have been altered.
    outboxes: Option<Outboxes>,
}

impl Chore for Census {
    async fn perform(&mut self, deployment: &Deployment, _: &Lease) -> Result<()> {
        let outboxes =
            if let Some(known) = self.outboxes.take() { known } else { deployment.outboxes().await? };
        let counts = Scheduled::count(&deployment.sql, &outboxes).await?.unwrap_or_default();
        self.metrics.waiting_rows.set(counts.waiting as i64);
        self.metrics.overdue_rows.set(counts.overdue as i64);
        self.outboxes = Some(outboxes);
        Ok(())
    }
}

/// Remembers how far each sequence has counted.
struct IdWatch {
    alarms: Alarms,
    /// A connection of its own, since reading a table waits for any migration that has locked it.
    reader: Option<(Deployment, Outboxes)>,
    /// No table takes its ids from a sequence, so there is nothing to watch for the rest of the session.
    is_needless: bool,
}

impl Chore for IdWatch {
    async fn perform(&mut self, shared: &Deployment, lease: &Lease) -> Result<()> {
        let (deployment, outboxes) = match self.reader.take() {
            _ if self.is_needless => return Ok(()),
            Some(reader) => reader,
            // After a failure both are made anew, since the columns may have changed.
            None => {
                let deployment = shared.duplicate().await?;
                // Waiting for a standby would keep the pipeline's row locked.
                deployment.sql.batch_execute("SET synchronous_commit = local").await?;
                let outboxes = deployment.outboxes().await?;
                (deployment, outboxes)
            }
        };
        let stored = deployment.store().column("sequences").await?.unwrap_or_default();
        let updated = ids::watch(&deployment.sql, &outboxes, &stored, &self.alarms).await?;
        self.is_needless = updated.is_none();
        if let Some(updated) = updated.filter(|updated| *updated != stored) {
            lease.store_sequences(&deployment.sql, &updated).await?;
        }
        self.reader = (!self.is_needless).then_some((deployment, outboxes));
        Ok(())
    }
}

/// Reports a failure once, and not again until it has changed.
async fn repeat(context: &Context, task: &str, interval: Duration, mut chore: impl Chore) {
    let Context { deployment: shared, lease, .. } = context;
    let (mut replacement, mut reported, mut rest) = (None, None, Rest::default());
    loop {
        if replacement.as_ref().unwrap_or(shared).sql.is_closed() {
            replacement = shared.duplicate().await.ok();
        }
        let deployment = replacement.as_ref().unwrap_or(shared);
        // Slots are not transactional, so this is as close as their upkeep can be tied to the lease.
        let failure =
            match deployment.sql.query_typed(&format!("SELECT WHERE {}", lease.condition()), &[]).await {
                Ok(held) if held.is_empty() => return,
                Ok(_) => chore.perform(deployment, lease).await.err(),
                Err(error) => Some(error.into()),
            };
        let failure = failure.map(|error| error.to_string());
        if let Some(error) = failure.as_ref().filter(|_| failure != reported) {
            tracing::warn!(error, "cannot {task}");
        }
        reported = failure;
        rest.take(&context.metrics, interval, if reported.is_some() { interval } else { LONGEST_REST }).await;
    }
}

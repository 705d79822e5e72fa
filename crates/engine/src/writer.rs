//! The leader's work in Postgres: it checks the guards, marks rows, and stores checkpoints.

use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_publisher::TopicUpdate;

use crate::alarms::Cause;
use crate::parking::{Disposition, Parked, ParkedIndex, StoredEvent};
use crate::waits::{Step, Waits};
use crate::{LeaderStore, Mark, Metrics, Progress, Requests, Write, topics};

/// What has to be written together with the next checkpoint.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) marks: Vec<Mark>,
    pub(crate) parked: Vec<Parked>,
    pub(crate) dispositions: Vec<(i64, Disposition)>,
    /// It parks events or disposes of some, even if those have been stored ahead of it.
    pub(crate) changes_parked: bool,
    pub(crate) events: u64,
    /// Roughly the memory that it takes.
    pub(crate) weight: usize,
}

/// For each topic that was looked at, whether the broker must not be asked to create it.
pub(crate) type Protections = Vec<(String, bool)>;

pub(crate) struct CheckpointWriter<S> {
    store: S,
    metrics: Arc<Metrics>,
    waits: Waits,
    /// A round has begun and not succeeded. Its batch is gone, so no later position may be stored.
    has_lost_batch: bool,
}

impl<S: LeaderStore> CheckpointWriter<S> {
    pub(crate) fn new(store: S, waits: Waits, metrics: Arc<Metrics>) -> Self {
        Self { store, metrics, waits, has_lost_batch: false }
    }

    pub(crate) async fn write(&mut self, write: Write) -> Result<()> {
        let _work = self.waits.begin(Step::Storing);
        self.store.write(write).await
    }

    /// Forgets the events that were parked past `through`, since they will be read again, and counts the rest.
    pub(crate) async fn load_parked(&mut self, through: i64) -> Result<ParkedIndex> {
        let _work = self.waits.begin(Step::ReadingParked);
        self.store.write(Write::ForgetParkedAfter(through)).await?;
        self.store.parked_index().await
    }

    pub(crate) async fn parked_page(&self, after: i64, every_row: bool) -> Result<Vec<StoredEvent>> {
        let _work = self.waits.begin(Step::ReadingParked);
        self.store.parked_page(after, every_row).await
    }

    /// Checks the guards, stores the checkpoint if there is one, and reads the requests. Once this has
    /// returned, the checkpoint is durable and may be confirmed.
    pub(crate) async fn round(
        &mut self,
        checkpoint: Option<(Progress, Batch)>,
        updates: Vec<TopicUpdate>,
        is_last: bool,
    ) -> Result<(Requests, Protections)> {
        if std::mem::replace(&mut self.has_lost_batch, true) {
            return Err(Error::Transient("an earlier checkpoint was not stored".into()));
        }
        let work = self.waits.begin(Step::Guards);
        // Marks are made outside the lease's transaction, so a replaced leader has to stop before them.
        self.store.ensure_leading().await?;
        self.store.check_guards(&self.metrics.alarms).await?;
        let protections = self.review_topics(updates).await?;
        if let Some((progress, Batch { marks, parked, dispositions, .. })) = checkpoint {
            work.go_on_to(Step::Marking);
            let pending_marks = self.store.mark(marks).await?;
            work.go_on_to(Step::Storing);
            self.store.write(Write::Checkpoint { progress, parked, dispositions, pending_marks }).await?;
        }
        work.go_on_to(Step::Marking);
        self.store.retry_marks(is_last, &self.metrics.alarms).await?;
        work.go_on_to(Step::Storing);
        let mut requests = self.store.exchange(self.metrics.trouble()).await?;
        self.metrics.alarms.set_all(Cause::Topic, requests.topic_faults.drain(..));
        self.has_lost_batch = false;
        Ok((requests, protections))
    }

    /// Compares the topics as they are now with what is stored of them.
    async fn review_topics(&mut self, updates: Vec<TopicUpdate>) -> Result<Protections> {
        if updates.is_empty() {
            return Ok(Vec::new());
        }
        let stored = self.store.topics(Some(updates.iter().map(|it| it.topic.clone()).collect())).await?;
        let (mut protections, mut changed) = (Vec::new(), Vec::new());
        for update in updates {
            let known = stored.get(&update.topic);
            let now = topics::reconcile(known, &update);
            protections.push((update.topic.clone(), now.as_ref().is_some_and(|now| !now.on_demand)));
            changed.extend(now.filter(|now| Some(now) != known).map(|now| (update.topic, now)));
        }
        if !changed.is_empty() {
            self.store.write(Write::Topics(changed)).await?;
        }
        Ok(protections)
    }
}

//! Runs the checkpoint writer beside the pipeline, so that no event waits for Postgres. This is the only place
//! where a position is confirmed to the slot.

use std::sync::Arc;

use outboxd_base::{Result, Runtime, Task};
use outboxd_decoder::Lsn;
use outboxd_publisher::TopicUpdate;
use tokio::sync::Mutex;

use super::effects::Effects;
use crate::cadence::{Cadence, Polling};
use crate::sweep::Signals;
use crate::writer::{Batch, CheckpointWriter, Protections};
use crate::{Host, Links, Progress, Requests};

type Round = Task<Result<(Requests, Protections)>>;

/// At most one round is under way at a time.
pub(crate) struct Rounds<H: Host> {
    pub(crate) writer: Arc<Mutex<CheckpointWriter<H::Store>>>,
    pub(super) links: Arc<H::Links>,
    pub(crate) signals: Arc<Signals>,
    running: Option<(Round, Stored)>,
    pub(super) polling: Polling,
    cadence: Cadence,
}

/// What a round stores.
#[derive(Clone, Copy, Default)]
pub(super) struct Stored {
    pub(super) progress: Option<Progress>,
    pub(super) weight: usize,
    pub(super) changes_parked: bool,
}

pub(super) type Finished = (Stored, Requests, Protections);

impl<H: Host> Rounds<H> {
    pub(crate) fn new(
        writer: CheckpointWriter<H::Store>,
        links: Arc<H::Links>,
        signals: Arc<Signals>,
    ) -> Self {
        let writer = Arc::new(Mutex::new(writer));
        Self {
            writer,
            links,
            signals,
            running: None,
            polling: Polling::new(H::Runtime::now()),
            cadence: Cadence::default(),
        }
    }

    pub(super) fn running(&self) -> Option<Stored> {
        self.running.as_ref().map(|(_, stored)| *stored)
    }

    /// `Some` if a round is due, and `true` if it should store a checkpoint at `safe`. `log_end` is known if the leader
    /// has caught up.
    pub(super) fn poll_due(&mut self, safe: Lsn, log_end: Option<Lsn>, effects: &Effects) -> Option<bool> {
        let now = H::Runtime::now();
        let should_store = effects.fill_a_batch()
            || self.cadence.poll_store(safe, effects.batch.events > 0, now)
            || self.signals.poll_checkpoint(safe);
        (should_store || self.polling.is_due(log_end, now)).then_some(should_store)
    }

    pub(super) fn start(
        &mut self,
        checkpoint: Option<(Progress, Batch)>,
        updates: Vec<TopicUpdate>,
        is_last: bool,
    ) {
        let stored = checkpoint.as_ref().map_or_else(Stored::default, |(progress, batch)| Stored {
            progress: Some(*progress),
            weight: batch.weight,
            changes_parked: batch.changes_parked,
        });
        let writer = self.writer.clone();
        let task =
            H::Runtime::spawn(async move { writer.lock().await.round(checkpoint, updates, is_last).await });
        self.running = Some((task, stored));
    }

    /// Waits for the round under way, and confirms what it has stored. `None` if there is none. Cancel safe.
    pub(super) async fn finish(&mut self) -> Option<Result<Finished>> {
        let outcome = (&mut self.running.as_mut()?.0).await;
        let (_, stored) = self.running.take()?;
        if let (Ok(_), Some(progress)) = (&outcome, stored.progress) {
            self.links.confirm(progress.position.lsn);
            self.signals.handle_stored(progress.position.lsn);
        }
        Some(outcome.map(|(requests, protections)| (stored, requests, protections)))
    }
}

//! What the sweep and the pipeline tell each other.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use outboxd_base::{Error, Result, Runtime};
use outboxd_decoder::Lsn;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Chunks, Merged};
use crate::{Item, Source};

/// The end of the log can stay unflushed for many seconds, and the leader cannot read it until then. If it has not
/// got there after this long, a checkpoint is stored to flush it.
const FIRST_NUDGE: Duration = Duration::from_millis(50);
const LONGEST_NUDGE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Signals {
    /// How far the leader has read the log.
    reached: AtomicU64,
    /// Counts the closings and the openings, so it is odd while the gate is closed.
    gate: AtomicU64,
    state: Mutex<State>,
    for_sweep: Notify,
    for_pipeline: Notify,
}

#[derive(Default)]
struct State {
    stored: Lsn,
    /// A checkpoint is wanted as soon as it would reach this.
    wanted: Option<Lsn>,
    wants_flush: bool,
    failure: Option<Error>,
}

impl Signals {
    /// Whether the sweep wants a checkpoint at `safe`. If so, it counts as begun.
    pub(crate) fn poll_checkpoint(&self, safe: Lsn) -> bool {
        let mut state = self.state.lock();
        state.wanted.take_if(|wanted| *wanted <= safe).is_some() | std::mem::take(&mut state.wants_flush)
    }

    pub(crate) fn handle_stored(&self, lsn: Lsn) {
        let mut state = self.state.lock();
        state.stored = lsn;
        state.wanted.take_if(|wanted| *wanted <= lsn);
        self.for_sweep.notify_one();
    }

    /// Waits until the pipeline should take another turn. Cancel safe.
    pub(crate) async fn changed(&self) {
        self.for_pipeline.notified().await;
    }

    pub(super) fn reached(&self) -> Lsn {
        Lsn(self.reached.load(Relaxed))
    }

    pub(super) async fn await_stored<R: Runtime>(&self, lsn: Lsn) {
        self.state.lock().wanted = Some(lsn);
        let mut patience = FIRST_NUDGE;
        while self.state.lock().stored < lsn {
            self.for_pipeline.notify_one();
            tokio::select! {
                biased;
                () = self.for_sweep.notified() => {}
                () = R::sleep(patience) => {
                    self.state.lock().wants_flush = self.reached() < lsn;
                    patience = LONGEST_NUDGE.min(patience * 2);
                }
            }
        }
    }

    /// Until the gate opens again, the leader takes nothing from its log that it had not received by now. So it has
    /// not passed any position that Postgres gives for the end of the log from here on.
    pub(super) fn close_gate(&self) {
        self.gate.fetch_add(1, SeqCst);
    }

    pub(super) fn open_gate(&self) {
        self.gate.fetch_add(1, SeqCst);
        self.for_pipeline.notify_one();
    }

    /// Ends the session. The gate has to be closed.
    pub(super) fn fail(&self, error: Error) {
        self.state.lock().failure = Some(error);
        self.for_pipeline.notify_one();
    }
}

/// The leader's source: the log with its chunks, behind the gate.
pub(crate) struct Gated<S, C> {
    pub(crate) merged: Merged<S, C>,
    signals: Arc<Signals>,
    /// The gate's count when the chunks were last looked for.
    gate: u64,
}

impl<S, C> Gated<S, C> {
    pub(crate) fn new(merged: Merged<S, C>, signals: Arc<Signals>) -> Self {
        Self { merged, signals, gate: 0 }
    }
}

impl<S: Source, C: Chunks> Source for Gated<S, C> {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        let gate = self.signals.gate.load(SeqCst);
        if gate % 2 == 1 {
            return self.signals.state.lock().failure.take().map_or(Ok(None), Err);
        } else if std::mem::replace(&mut self.gate, gate) != gate {
            self.merged.expect_more();
        }
        let item = self.merged.next().await?;
        if let Some(Item::Reached(lsn)) = item {
            self.signals.reached.store(lsn.0, Relaxed);
        }
        Ok(item)
    }

    async fn fill(&mut self) -> Result<bool> {
        if self.signals.gate.load(SeqCst) % 2 == 1 {
            // The pipeline is waiting for `changed` beside this.
            std::future::pending::<()>().await;
        }
        self.merged.fill().await
    }

    fn is_behind(&self) -> bool {
        self.merged.is_behind()
    }
}

//! What the leader is waiting for, as its parts tell the watchdog.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

/// Work on the connection that stores checkpoints.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Guards,
    Marking,
    Storing,
    ReadingParked,
}

#[derive(Debug, Clone)]
pub(crate) struct Snapshot {
    /// When the pipeline last went round its loop.
    pub(crate) turned_at: Instant,
    /// The present step, and when the work that it is part of began.
    pub(crate) step: Option<(Step, Instant)>,
    /// The topic and partition of the oldest unacknowledged record, and since when it has been that.
    pub(crate) oldest_record: Option<(String, i32, Instant)>,
}

/// Clones share the state.
#[derive(Clone)]
pub(crate) struct Waits {
    pub(crate) state: Arc<Mutex<Snapshot>>,
    now: fn() -> Instant,
}

impl Waits {
    pub(crate) fn new(now: fn() -> Instant) -> Self {
        Self {
            state: Arc::new(Mutex::new(Snapshot { turned_at: now(), step: None, oldest_record: None })),
            now,
        }
    }

    pub(crate) fn handle_turn(&self, oldest_record: Option<(&str, i32, Instant)>) {
        let mut state = self.state.lock();
        state.turned_at = (self.now)();
        if state.oldest_record.as_ref().map(|record| record.2) != oldest_record.map(|record| record.2) {
            state.oldest_record =
                oldest_record.map(|(topic, partition, since)| (topic.to_owned(), partition, since));
        }
    }

    /// The work lasts until the result is dropped.
    pub(crate) fn begin(&self, step: Step) -> Work {
        self.state.lock().step = Some((step, (self.now)()));
        Work(self.clone())
    }
}

pub(crate) struct Work(Waits);

impl Work {
    pub(crate) fn go_on_to(&self, next: Step) {
        if let Some((step, _)) = &mut self.0.state.lock().step {
            *step = next;
        }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        // The pipeline may have been waiting for this work, and must not look stuck before its next turn.
        if state.step.take().is_some_and(|(_, since)| since >= state.turned_at) {
            state.turned_at = (self.0.now)();
        }
    }
}

//! The changes of a slot: from its stream, and from slices while that is far behind.
//!
//! The stream keeps the slot and carries the confirmations throughout. It is read until the first slice is ready,
//! so whatever Postgres refuses at the start costs nothing. After that its walsender stands still and cannot be told
//! to skip. So the changes end with the slices, or at their first failure, and the reader opens another stream.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use outboxd_base::{Result, Runtime, Task, Tokio};
use outboxd_decoder::{Change, Lsn};
use outboxd_replication::{Slices, Stream};

use super::catch_up::{Subscription, Workers};

/// So many transactions of a backlog come before a look at its size. Slices cannot divide one large transaction.
const TRANSACTIONS_BEFORE_A_LOOK: u32 = 256;
const LOOK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Changes {
    pub(super) stream: Stream,
    pub(super) subscription: Subscription,
    /// `None` keeps to the stream.
    pub(super) workers: Option<Workers>,
    phase: Phase,
    has_ended: bool,
    /// Where the stream stands, if its last change was the end of a transaction.
    boundary: Option<Lsn>,
    transactions: u32,
    next_look: Instant,
}

enum Phase {
    Streaming,
    Preparing(Task<Result<Option<Slices>>>),
    /// The stream has not reached the first slice yet.
    Prepared(Box<Slices>),
    Slicing(Box<Slices>),
}

impl Changes {
    pub(super) fn new(stream: Stream, subscription: Subscription) -> Self {
        Self {
            stream,
            subscription,
            workers: None,
            phase: Phase::Streaming,
            has_ended: false,
            boundary: None,
            transactions: 0,
            next_look: Instant::now(),
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub(super) fn is_behind(&self) -> bool {
        matches!(self.phase, Phase::Slicing(_)) || self.stream.is_behind()
    }

    /// The next change that is at hand. The reader wants none from `until` on.
    #[inline]
    pub(super) fn poll(&mut self, until: Lsn) -> Result<Option<Change<'_>>> {
        if let Some(reached) = self.boundary.take() {
            self.handle_boundary(reached, until);
        }
        let Phase::Slicing(slices) = &mut self.phase else {
            let change = self.stream.poll_change()?;
            if let Some(Change::Reached(lsn)) = change {
                self.boundary = Some(lsn);
            }
            return Ok(change);
        };
        if self.has_ended {
            return Ok(None);
        }
        Ok(slices.poll_change().unwrap_or_else(|error| {
            // If the log is at fault, the stream will meet the same and report it.
            self.workers.iter().for_each(|workers| workers.handle_failure(&error));
            self.has_ended = true;
            None
        }))
    }

    /// Waits for more. `false` once the slices have ended. Cancel safe.
    pub(super) async fn fill(&mut self) -> Result<bool> {
        match &mut self.phase {
            _ if self.has_ended => {}
            Phase::Slicing(slices) => {
                self.stream.ensure_open()?;
                let outcome = slices.fill().await.map_err(Into::into);
                self.has_ended = !self.or_give_up(outcome);
            }
            _ => self.stream.fill().await?,
        }
        Ok(!self.has_ended)
    }

    pub(super) async fn close(self) {
        drop(self.phase);
        self.stream.close().await;
    }

    #[inline]
    fn handle_boundary(&mut self, reached: Lsn, until: Lsn) {
        self.phase = match std::mem::replace(&mut self.phase, Phase::Streaming) {
            Phase::Streaming => self.look(reached, until).map_or(Phase::Streaming, Phase::Preparing),
            Phase::Preparing(mut task) => match (&mut task).now_or_never() {
                None => Phase::Preparing(task),
                Some(slices) => {
                    self.or_give_up(slices).map(Box::new).map_or(Phase::Streaming, Phase::Prepared)
                }
            },
            Phase::Prepared(slices) if reached >= slices.left().end => Phase::Streaming,
            Phase::Prepared(mut slices) if reached >= slices.left().start => {
                tracing::info!(from = %reached, to = %slices.left().end, "catching up in slices");
                slices.skip_to(reached);
                Phase::Slicing(slices)
            }
            phase => phase,
        };
    }

    #[inline]
    fn look(&mut self, reached: Lsn, until: Lsn) -> Option<Task<Result<Option<Slices>>>> {
        self.transactions = if self.stream.is_behind() { self.transactions.saturating_add(1) } else { 0 };
        if self.transactions < TRANSACTIONS_BEFORE_A_LOOK {
            return None;
        }
        self.transactions = 0;
        let workers =
            self.workers.as_ref().filter(|it| it.may_start() && Instant::now() >= self.next_look)?;
        self.next_look = Instant::now() + LOOK_INTERVAL;
        Some(Tokio::spawn(self.subscription.clone().slices(workers.limit, reached, until)))
    }

    fn or_give_up<T: Default>(&self, outcome: Result<T>) -> T {
        outcome
            .inspect_err(|error| self.workers.iter().for_each(|it| it.handle_failure(error)))
            .unwrap_or_default()
    }
}

//! Sends the rows that become due without an insert: those that were scheduled, and those set back to pending.
//!
//! ```text
//! look --> wait until the stored position --> copy those that --> place them --> the leader's source
//!          has passed all that it saw         have not changed    in the log     gives them there
//! ```
//!
//! A look cannot tell such a row from one that is on its way through the stream. But once the stored position has
//! passed the look, the stream is done with every row that it saw: each is marked, parked, dropped, or has a pending
//! mark. A row that is none of these, and is still the same version, is one that the stream will never send.
//!
//! The copies are stored with a position at the end of the log, and from there on they are events like any other.
//! So checkpoints, exactly-once delivery and replay need no special case, and the next look waits for them too.

mod merged;
mod signals;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_base::{Error, Result, Runtime};
use outboxd_decoder::Lsn;

pub use self::merged::{Chunk, Chunks, Merged};
pub(crate) use self::signals::{Gated, Signals};
use crate::Reply;

/// The least time between two looks that only a move of the log calls for.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(1);
/// Every other event waits while the copies are placed.
const PLACING_TIMEOUT: Duration = Duration::from_secs(10);

/// The tables' side of a sweep. The three steps are taken in this order, and any may be followed by another look.
pub trait Sweeper: Send + 'static {
    /// Notes some of the rows that are pending and due, and that are not parked, dropped or waiting for their mark.
    fn look(&mut self, has_log_moved: bool) -> impl Reply<Look>;
    /// Copies those of them for which all that still holds, and which have not changed. `false` if there are none.
    /// Nothing is committed yet, and the lease holds until [`Self::place`] has ended.
    fn copy(&mut self) -> impl Reply<bool>;
    /// Commits the copies as [`Chunk`]s at the end of the log, and gives a position past them.
    fn place(&mut self) -> impl Reply<Lsn>;
}

#[derive(Debug, Default)]
pub struct Look {
    /// If it noted any row, a position past every commit that it could see.
    pub seen_until: Option<Lsn>,
    /// When to look again although the log stands still.
    pub again_in: Option<Duration>,
}

/// Sweeps until it is dropped, or has failed in a way that ends the session.
pub(crate) async fn run<R: Runtime>(mut sweeper: impl Sweeper, signals: Arc<Signals>) -> Infallible {
    let (mut timing, mut reported) = (Timing::new(R::now()), None);
    loop {
        let has_log_moved = match timing.poll(signals.reached(), R::now()) {
            Ok(has_log_moved) => has_log_moved,
            Err(pause) => {
                R::sleep(pause).await;
                continue;
            }
        };
        let outcome = sweep::<R>(&mut sweeper, &signals, has_log_moved).await;
        let failure = outcome.as_ref().err().map(Error::to_string);
        if let Some(error) = failure.as_ref().filter(|_| failure != reported) {
            tracing::warn!(error, "cannot look for rows that have become due, will retry");
        }
        reported = failure;
        timing.due_at = outcome.unwrap_or(Some(R::now() + RETRY));
        timing.looks_owed += u8::from(reported.is_some() && timing.looks_owed == 0);
    }
}

/// Returns when the next sweep is due.
async fn sweep<R: Runtime>(
    sweeper: &mut impl Sweeper,
    signals: &Signals,
    has_log_moved: bool,
) -> Result<Option<Instant>> {
    let Look { seen_until, again_in } = sweeper.look(has_log_moved).await?;
    let due_at = again_in.map(|pause| R::now() + pause);
    let Some(seen_until) = seen_until else { return Ok(due_at) };
    signals.await_stored::<R>(seen_until).await;
    if !sweeper.copy().await? {
        return Ok(due_at);
    }
    signals.close_gate();
    let placed = tokio::select! {
        biased;
        placed = sweeper.place() => placed,
        () = R::sleep(PLACING_TIMEOUT) => Err(Error::Transient(format!("Postgres did not commit within {PLACING_TIMEOUT:?}"))),
    };
    match placed {
        Ok(placed_until) => {
            signals.open_gate();
            // Until then another look would only find the same rows.
            signals.await_stored::<R>(placed_until).await;
            Ok(Some(R::now()))
        }
        // The commit may yet take effect, at a position that the leader must not have passed.
        Err(error) => {
            signals.fail(error.context("cannot store the rows that have become due"));
            std::future::pending().await
        }
    }
}

/// Decides when to look. Pure.
struct Timing {
    reached: Lsn,
    /// A commit can reach the log a moment before it is visible, so each move of the log calls for two looks.
    looks_owed: u8,
    not_before: Instant,
    due_at: Option<Instant>,
}

impl Timing {
    fn new(now: Instant) -> Self {
        Self { reached: Lsn(0), looks_owed: 2, not_before: now, due_at: None }
    }

    /// Either a look is due, and this says whether the log has moved, or it says how long to wait.
    fn poll(&mut self, reached: Lsn, now: Instant) -> Result<bool, Duration> {
        if std::mem::replace(&mut self.reached, reached) != reached {
            self.looks_owed = 2;
        }
        let has_log_moved = self.looks_owed > 0;
        match has_log_moved.then_some(self.not_before).into_iter().chain(self.due_at).min() {
            Some(at) if at <= now => {
                (self.looks_owed, self.not_before) = (self.looks_owed.saturating_sub(1), now + LOOK_INTERVAL);
                self.due_at = None;
                Ok(has_log_moved)
            }
            next => Err(next.map_or(POLL, |at| POLL.min(at - now))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_still_log_is_looked_at_only_when_a_row_is_due() {
        let start = Instant::now();
        let (mut timing, mut now, mut looks) = (Timing::new(start), start, Vec::new());
        while now - start < Duration::from_secs(60) {
            let millis = (now - start).as_millis();
            match timing.poll(Lsn(u64::from(millis >= 10_000)), now) {
                Ok(has_log_moved) => {
                    looks.push((millis, has_log_moved));
                    timing.due_at = (millis < 30_100).then(|| start + Duration::from_millis(30_100));
                }
                Err(pause) => now += pause,
            }
        }
        assert_eq!(looks, [(0, true), (500, true), (10_000, true), (10_500, true), (30_100, false)]);
    }
}

//! Time, randomness and tasks, behind a trait so that the simulator can supply its own.

use std::time::{Duration, Instant};

use futures_util::FutureExt;

use crate::Result;

/// The result of a task. Dropping it cancels the task.
pub type Task<T> = futures_util::future::RemoteHandle<T>;

pub trait Runtime: Send + Sync + 'static {
    fn now() -> Instant;
    fn unix_micros() -> i64;
    fn random() -> u64;
    fn sleep(duration: Duration) -> impl Future<Output = ()> + Send;
    fn yield_now() -> impl Future<Output = ()> + Send;
    fn detach(task: impl Future<Output = ()> + Send + 'static);

    fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> Task<T> {
        let (task, result) = task.remote_handle();
        Self::detach(task);
        result
    }

    /// `None` if the work does not end within `limit`.
    fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
        async move {
            tokio::select! {
                biased;
                outcome = work => Some(outcome),
                () = Self::sleep(limit) => None,
            }
        }
    }
}

/// The real clock, and tasks on the current Tokio runtime.
pub struct Tokio;

impl Runtime for Tokio {
    #[inline]
    fn now() -> Instant {
        Instant::now()
    }

    fn unix_micros() -> i64 {
        jiff::Timestamp::now().as_microsecond()
    }

    fn random() -> u64 {
        fastrand::u64(..)
    }

    fn sleep(duration: Duration) -> impl Future<Output = ()> + Send {
        tokio::time::sleep(duration)
    }

    fn yield_now() -> impl Future<Output = ()> + Send {
        tokio::task::yield_now()
    }

    fn detach(task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(task);
    }
}

/// Repeats `probe` until it gives a value. `None` if `patience` runs out first.
pub async fn poll_until<T>(
    patience: Duration,
    mut probe: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut found = None;
    let look = async || {
        found = probe().await?;
        Ok(found.is_none().then_some(((), patience)))
    };
    poll_while_moving(look).await.map(|_| found)
}

/// Repeats `probe` until it gives `None`. Before that it gives some measure of progress, and how long that may
/// stand still. `false` if it has stood still for longer.
pub async fn poll_while_moving<P: PartialEq>(
    mut probe: impl AsyncFnMut() -> Result<Option<(P, Duration)>>,
) -> Result<bool> {
    let (began, mut last, mut moved_at) = (Instant::now(), None, Instant::now());
    while let Some((progress, patience)) = probe().await? {
        if last.as_ref() != Some(&progress) {
            (last, moved_at) = (Some(progress), Instant::now());
        } else if moved_at.elapsed() > patience {
            return Ok(false);
        }
        let pause = (began.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(200));
        Tokio::sleep(pause).await;
    }
    Ok(true)
}

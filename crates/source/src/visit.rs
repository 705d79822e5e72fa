//! The one loop over a source, for everything but the leader.

use std::ops::ControlFlow;

use outboxd_base::Result;
use outboxd_engine::{Event, Item, Source};

pub trait Visit: Source {
    /// Shows each event to `visit` until that breaks, and returns what it broke with. Another call goes on from there.
    async fn try_for_each<B>(
        &mut self,
        mut visit: impl AsyncFnMut(Event<'_>) -> Result<ControlFlow<B>>,
    ) -> Result<Option<B>> {
        loop {
            while let Some(item) = self.next().await? {
                if let Item::Event(event) = item
                    && let ControlFlow::Break(value) = visit(event).await?
                {
                    return Ok(Some(value));
                }
            }
            // A backlog is never pending, and the caller may be waiting for a signal or a deadline beside us.
            tokio::task::yield_now().await;
            if !self.fill().await? {
                return Ok(None);
            }
        }
    }

    async fn for_each(&mut self, mut visit: impl AsyncFnMut(Event<'_>) -> Result<()>) -> Result<()> {
        self.try_for_each(async |event| visit(event).await.map(ControlFlow::<()>::Continue)).await.map(drop)
    }
}

impl<S: Source> Visit for S {}

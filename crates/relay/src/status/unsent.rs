//! The events past the stored position, read from a temporary copy of the slot.

use jiff::Timestamp;
use outboxd_checkpoint::State;
use outboxd_decoder::Lsn;

use crate::guard::Fingerprint;
use crate::slot::SlotCopy;
use crate::{Deployment, Event, Feed, Item, Outboxes, Result, Scratch, Source, window};

pub(crate) struct Unsent {
    feed: Feed,
    /// The end of the log when the search began.
    end: Lsn,
    scratch: Scratch,
}

impl Unsent {
    /// `None` if the log ends at the stored position.
    pub(crate) async fn open(
        deployment: &Deployment,
        state: &State,
        outboxes: &Outboxes,
    ) -> Result<Option<Self>> {
        let (from, end) = (state.progress.position, window::log_end(&deployment.sql).await?);
        if from.lsn >= end {
            return Ok(None);
        }
        let SlotCopy { name, connection, .. } = SlotCopy::take(deployment, &state.slot).await?;
        let fingerprint = Fingerprint::stored(state)?;
        let feed =
            deployment.read_log(connection, &name, &state.publication, from, outboxes, fingerprint).await?;
        Ok(Some(Self { feed, end, scratch: Scratch::default() }))
    }

    /// What `read` makes of the next event. Takes as long as decoding the log up to it does.
    pub(crate) async fn next<T>(&mut self, read: fn(&Event<'_>) -> T) -> Result<Option<T>> {
        loop {
            self.feed.fill().await?;
            match self.feed.next().await? {
                Some(Item::Event(event)) if !matches!(event.route(&mut self.scratch), Ok(None)) => {
                    return Ok(Some(read(&event)));
                }
                Some(Item::Reached(lsn)) if lsn >= self.end => return Ok(None),
                // A log that is always at hand must not keep timers from firing.
                _ => tokio::task::consume_budget().await,
            }
        }
    }

    pub(crate) async fn close(self) {
        self.feed.close().await;
    }
}

pub(crate) fn committed_at(event: &Event<'_>) -> Timestamp {
    let time = event.place.origin().and_then(|origin| Timestamp::from_microsecond(origin.committed_at).ok());
    time.unwrap_or_default()
}

/// When the oldest unsent event committed.
pub(super) async fn oldest(deployment: &Deployment, state: &State) -> Result<Option<Timestamp>> {
    let outboxes = Outboxes::resolve(&deployment.sql, &deployment.config).await?;
    let Some(mut unsent) = Unsent::open(deployment, state, &outboxes).await? else { return Ok(None) };
    let oldest = unsent.next(committed_at).await?;
    unsent.close().await;
    Ok(oldest)
}

//! Takes events from a source, and sees each one acknowledged by Kafka or parked.
//!
//! Every event, sent or not, gets an entry in the ledger, and whatever must be written about it rides
//! on that entry. An entry leaves only when it and all before it are acknowledged. So the checkpoint,
//! the marks and the parked events always describe one and the same prefix of the events.

mod catch_up;
mod dispatch;
mod effects;
mod grace;
mod parking;
mod receipts;
mod retry;
mod rounds;
mod storing;

use outboxd_base::{Error, Result, Runtime};
use outboxd_decoder::{Lsn, Origin};
use tokio_util::sync::CancellationToken;

use self::dispatch::Dispatched;
pub(crate) use self::dispatch::Dispatcher;
use self::effects::Effect;
pub(crate) use self::parking::Parking;
pub(crate) use self::receipts::Receipts;
pub(crate) use self::rounds::Rounds;
use crate::alarms::Cause;
use crate::parking::{BlockedKeys, Parked};
use crate::transactions::Transactions;
use crate::waits::Waits;
use crate::{Event, Host, Item, Metrics, Position, Progress, Source, Write};

/// Why [`Pipeline::run`] returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Exhausted,
    Stopping,
    NextPublication,
}

/// Puts the work of its four parts in order. Each part keeps its own state, and none calls another.
pub(crate) struct Pipeline<'a, H: Host> {
    pub(crate) dispatcher: Dispatcher<H::Producer>,
    pub(crate) parking: Parking,
    pub(crate) transactions: Transactions<'a, H>,
    pub(crate) rounds: Rounds<H>,

    pub(crate) receipts: Receipts,
    /// The last event taken from the log.
    pub(crate) last_event: Option<Origin>,
    pub(crate) next_publication_at: Option<Lsn>,
    pub(crate) waits: Waits,
    pub(crate) metrics: &'a Metrics,
    pub(crate) stop: &'a CancellationToken,
}

impl<H: Host> Pipeline<'_, H> {
    /// Returns with events still in flight: call [`Self::settle`] to see them stored.
    pub(crate) async fn run(&mut self, source: &mut impl Source) -> Result<End> {
        let stop = self.stop;
        loop {
            while self.has_room()
                && let Some(item) = source.next().await?
            {
                self.accept(item).await?;
            }
            self.turn(source.is_behind()).await?;
            self.retry_parked().await?;

            let at = self.dispatcher.latest().position;
            if stop.is_cancelled() {
                return Ok(End::Stopping);
            } else if self.next_publication_at.is_some_and(|next| at.lsn >= next && at.ordinal == 0) {
                return Ok(End::NextPublication);
            }
            // The source may never be pending, and the caller may be waiting for a deadline beside us.
            H::Runtime::yield_now().await;
            tokio::select! {
                biased;
                more = source.fill(), if self.has_room() => if !more? { return Ok(End::Exhausted) },
                () = async {}, if self.parking.scan.is_some() && self.rounds.running().is_none() => {}
                activity = self.activity() => activity?,
                () = stop.cancelled() => {}
            }
        }
    }

    pub(crate) async fn write(&self, write: Write) -> Result<()> {
        self.rounds.writer.lock().await.write(write).await
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.dispatcher.sender.has_room() && self.dispatcher.effects.have_room() && !self.parking.is_full()
    }

    #[inline]
    async fn accept(&mut self, item: Item<'_>) -> Result<()> {
        let latest = self.dispatcher.latest();
        let event = match item {
            Item::Event(event) => event,
            Item::Reached(lsn) => {
                // Just after the start, Postgres reports positions from before it.
                let position = latest.position.max(Position::from(lsn));
                self.dispatcher.sender.ledger.advance(Progress { position, ..latest });
                return Ok(());
            }
            Item::Nothing => return Ok(()),
        };
        let progress = event.place.pass(latest);
        if self.receipts.cover(progress) {
            self.dispatcher.pass_over(&event, true);
            return Ok(());
        }
        match self.dispatch(&event, progress, None).await? {
            Dispatched::Sent => {}
            Dispatched::Filtered => self.dispatcher.sender.ledger.advance(progress),
            Dispatched::Stopped(obstacle) => {
                let parked =
                    Parked { seq: progress.parked + 1, obstacle: *obstacle, event: event.to_owned() };
                self.parking.admit(&parked.obstacle, parked.event.tuple.len())?;
                let progress = Progress { parked: parked.seq, ..progress };
                self.dispatcher.append(progress, Some(Effect::Park(Box::new(parked))));
            }
        }
        self.last_event = event.place.origin().copied().or(self.last_event);
        Ok(())
    }

    /// Sends the event if it can go. For a parked event, `ahead` are the keys of the earlier ones that stay.
    #[inline]
    async fn dispatch(
        &mut self,
        event: &Event<'_>,
        progress: Progress,
        ahead: Option<&BlockedKeys>,
    ) -> Result<Dispatched> {
        loop {
            let Some(outcome) = self.dispatcher.dispatch(event, progress, &self.parking.index, ahead).await?
            else {
                Box::pin(self.fence()).await?;
                continue;
            };
            if let Dispatched::Sent = outcome {
                self.transactions.handle_sent();
            }
            return Ok(outcome);
        }
    }

    /// In at-least-once mode, changes to transactions before the first record goes to a compacted topic. Where
    /// Kafka allows no transactions the events still flow, as they would to any other topic.
    async fn fence(&mut self) -> Result<()> {
        self.dispatcher.awaits_fence = false;
        self.settle().await?;
        match self.transactions.fence().await {
            Ok(producer) => {
                self.write(Write::TransactionalId(self.transactions.id.clone())).await?;
                self.dispatcher.sender.publisher.switch_to(producer);
                self.transactions.are_in_use = true;
                // The new producer watches only the topics that it has met, and a scan meets the unavailable ones.
                self.parking.scan_is_due = true;
                tracing::info!(
                    "sending in transactions, so that no former leader can write to a compacted topic"
                );
            }
            // One failure may be an outage that passes, so the next session tries once more.
            Err(error @ Error::Transient(_)) if self.transactions.failures < 2 => return Err(error),
            Err(error) => {
                let message = format!(
                    "a topic is compacted and the relay cannot use transactions, so a former leader that wakes could \
                     leave old values last: {error}. Restart the relay once that is mended"
                );
                self.metrics.alarms.set(Cause::Unfenced, "", Some(message));
            }
        }
        Ok(())
    }
}

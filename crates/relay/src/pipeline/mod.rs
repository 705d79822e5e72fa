//! Takes events from a source, and sees each one acknowledged by Kafka or parked.
//!
//! Every event, sent or not, gets an entry in the ledger, and whatever must be written about it rides
//! on that entry. An entry leaves only when it and all before it are acknowledged. So the checkpoint,
//! the marks and the parked events always describe one and the same prefix of the events.

mod catch_up;
mod dispatch;
mod drain;
mod fencing;
mod grace;
mod receipts;
mod storing;

use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_checkpoint::{Cadence, Ledger, Position, Progress};
use outboxd_config::Config;
use outboxd_decoder::{Feedback, Lsn, Origin};
use outboxd_publisher::Publisher;
use outboxd_router::Record;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use self::dispatch::{Dispatcher, Outcome};
pub(crate) use self::receipts::Receipts;
use self::storing::Round;
use crate::keeper::{Batch, Keeper};
use crate::marking::Mark;
use crate::metrics::Metrics;
use crate::parking::{Holds, Lot, Obstacle, Parked, Pass, Verdict};
use crate::transactions::{Fence, Transactions};
use crate::waits::Waits;
use crate::{Error, Event, Item, Outboxes, Relay, Result, Source, Tracer, printable};

/// Bounds the ledger while one partition is stalled and the others go on.
pub(crate) const MAX_ENTRIES: usize = 32_768;
/// Memory for effects that are not stored yet, and what each costs beyond its bytes.
const MAX_WEIGHT: usize = 6 << 20;
const EFFECT_COST: usize = 256;
/// At most this many parked events are logged one by one in each period.
const LOGGED_AT_ONCE: u64 = 20;
const LOG_PERIOD: Duration = Duration::from_secs(10);

/// What an event leaves in the ledger.
#[derive(Default)]
struct Entry {
    /// Unix microseconds, for an event sent straight from the log.
    committed_at: Option<i64>,
    effect: Option<Effect>,
    /// Ends when it is dropped.
    span: Option<Box<dyn Send>>,
}

enum Effect {
    Mark(Mark),
    Park(Box<Parked>),
    Verdict(i64, Verdict),
}

impl Effect {
    fn weight(&self) -> usize {
        match self {
            Self::Mark(mark) => EFFECT_COST + mark.size(),
            Self::Park(parked) => 4 * EFFECT_COST + parked.tuple.len(),
            Self::Verdict(..) => EFFECT_COST,
        }
    }
}

/// Why [`Pipeline::run`] returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Exhausted,
    Stopping,
    NextPublication,
}

pub(crate) struct Pipeline {
    config: Arc<Config>,
    outboxes: Outboxes,
    dispatcher: Dispatcher,
    ledger: Ledger<Entry>,
    last_event: Option<Origin>,
    lot: Lot,
    pass: Option<Pass>,
    pass_is_due: bool,
    /// Events refused since this time.
    refused: (u64, Instant),
    receipts: Receipts,
    fence: Fence,
    transactions: Option<Transactions>,
    waits: Waits,

    /// Effects that have left the ledger and wait for the next checkpoint.
    batch: Batch,
    /// Of all effects not stored yet, wherever they are.
    weight: usize,
    keeper: Arc<Mutex<Keeper>>,
    round: Option<Round>,
    last_round: Instant,
    cadence: Cadence,
    next_publication_at: Option<Lsn>,

    feedback: Feedback,
    metrics: Arc<Metrics>,
    tracer: Option<Arc<dyn Tracer>>,
    stop: CancellationToken,
}

/// What a session has gathered for its pipeline.
pub(crate) struct Parts {
    pub(crate) outboxes: Outboxes,
    pub(crate) publisher: Publisher,
    pub(crate) fence: Fence,
    pub(crate) transactions: Option<Transactions>,
    pub(crate) receipts: Receipts,
    pub(crate) waits: Waits,
    pub(crate) keeper: Keeper,
    pub(crate) feedback: Feedback,
    pub(crate) start: Progress,
    pub(crate) lot: Lot,
}

impl Pipeline {
    pub(crate) fn new(relay: &Relay, parts: Parts) -> Self {
        Self {
            config: relay.config.clone(),
            outboxes: parts.outboxes,
            dispatcher: Dispatcher::new(parts.publisher, &relay.config.parking, parts.transactions.is_none()),
            ledger: Ledger::new(parts.start),
            last_event: None,
            pass: None,
            pass_is_due: parts.lot.events > 0,

            refused: (0, Instant::now()),
            receipts: if parts.lot.topic_holds.is_empty() { parts.receipts } else { Receipts::default() },
            fence: parts.fence,
            transactions: parts.transactions,
            waits: parts.waits,
            lot: parts.lot,
            batch: Batch::default(),
            weight: 0,
            keeper: Arc::new(Mutex::new(parts.keeper)),
            round: None,
            last_round: Instant::now(),
            cadence: Cadence::default(),
            next_publication_at: None,
            feedback: parts.feedback,
            metrics: relay.metrics.clone(),
            tracer: relay.tracer.clone(),
            stop: relay.stop.clone(),
        }
    }

    pub(crate) fn publisher(&mut self) -> &mut Publisher {
        &mut self.dispatcher.publisher
    }

    /// The last event taken from the log.
    pub(crate) fn last_event(&self) -> Option<Origin> {
        self.last_event
    }

    /// Returns with events still in flight: call [`Self::settle`] to see them stored.
    pub(crate) async fn run(&mut self, source: &mut impl Source) -> Result<End> {
        let stop = self.stop.clone();
        loop {
            while self.has_room()
                && let Some(item) = source.next().await?
            {
                self.accept(item).await?;
            }
            self.turn(source.is_behind()).await?;
            self.tend_parked().await?;

            let at = self.ledger.latest().position;
            if stop.is_cancelled() {
                return Ok(End::Stopping);
            } else if self.next_publication_at.is_some_and(|next| at.lsn >= next && at.ordinal == 0) {
                return Ok(End::NextPublication);
            }
            // The source may never be pending, and the caller may be waiting for a deadline beside us.
            tokio::task::yield_now().await;
            tokio::select! {
                biased;
                more = source.fill(), if self.has_room() => if !more? { return Ok(End::Exhausted) },
                () = async {}, if self.pass.is_some() && self.round.is_none() => {}
                activity = self.activity() => activity?,
                () = stop.cancelled() => {}
            }
        }
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.dispatcher.publisher.has_room()
            && self.ledger.len() < MAX_ENTRIES
            && self.weight < MAX_WEIGHT
            && !self.lot.is_full(&self.config.parking)
    }

    #[inline]
    async fn accept(&mut self, item: Item<'_>) -> Result<()> {
        let event = match item {
            Item::Event(event) => event,
            Item::Reached(lsn) => {
                self.reach(lsn);
                return Ok(());
            }
            Item::Nothing => return Ok(()),
        };
        let progress = event.place.pass(self.ledger.latest());
        if self.receipts.cover(progress) {
            self.pass_over(&event, true);
            return Ok(());
        }
        match self.dispatch(&event, progress, None).await? {
            Outcome::Sent => {}
            Outcome::Filtered => self.ledger.advance(progress),
            Outcome::Stopped(obstacle) => self.park(&event, progress, *obstacle)?,
        }
        self.last_event = event.place.origin().copied().or(self.last_event);
        Ok(())
    }

    /// Just after the start, Postgres reports positions from before it.
    #[inline]
    fn reach(&mut self, lsn: Lsn) {
        let latest = self.ledger.latest();
        self.ledger.advance(Progress { position: latest.position.max(Position::from(lsn)), ..latest });
    }

    /// Sends the event if it can go, with a ledger entry that waits for Kafka. For a parked event,
    /// `ahead` are the earlier ones that stay.
    #[inline]
    async fn dispatch(
        &mut self,
        event: &Event<'_>,
        progress: Progress,
        ahead: Option<&Holds>,
    ) -> Result<Outcome> {
        let committed_at = event.place.origin().filter(|_| ahead.is_none()).map(|origin| origin.committed_at);
        loop {
            let open = |record: &Record<'_>| {
                if let Some(transactions) = &mut self.transactions {
                    transactions.handle_sent();
                }
                let span = self.tracer.as_ref().and_then(|tracer| tracer.begin(record));
                let effect = weigh(&mut self.weight, Mark::of(event).map(Effect::Mark));
                self.ledger.open(progress, Entry { committed_at, effect, span })
            };
            match self.dispatcher.dispatch(event, &self.lot, ahead, open).await? {
                Some(outcome) => return Ok(outcome),
                None => Box::pin(self.fence()).await?,
            }
        }
    }

    /// Accounts for an event that an earlier session has sent or parked.
    fn pass_over(&mut self, event: &Event<'_>, was_sent: bool) {
        let mark = Mark::of(event).filter(|_| was_sent && !self.dispatcher.leaves_out(event));
        self.append(event.place.pass(self.ledger.latest()), mark.map(Effect::Mark));
    }

    fn park(&mut self, event: &Event<'_>, progress: Progress, obstacle: Obstacle) -> Result<()> {
        use crate::parking::Cause::{Refused, Topic};
        let id = || printable(obstacle.id.as_deref().unwrap_or(b"without an id"));
        match obstacle.cause {
            Refused | Topic if !self.config.parking.enabled => {
                return Err(Error::Failed(format!(
                    "event {} cannot be sent: {}. It stays unconfirmed: mend the cause, or set parking.enabled = true",
                    id(),
                    obstacle.reason
                )));
            }
            Refused => {
                self.refused.0 += 1;
                if self.refused.0 <= LOGGED_AT_ONCE {
                    tracing::warn!(
                        id = id(),
                        reason = obstacle.reason,
                        "parked an event; see `outboxd parked list`"
                    );
                }
            }
            _ => {}
        }
        let parked = Box::new(Parked::new(progress.parked + 1, event, obstacle));
        self.lot.add(&parked.obstacle.address, parked.tuple.len());
        self.append(Progress { parked: parked.seq, ..progress }, Some(Effect::Park(parked)));
        Ok(())
    }

    /// Logs how many refused events went unmentioned in the last period.
    fn sum_up_refusals(&mut self) {
        let (events, since) = self.refused;
        if since.elapsed() >= LOG_PERIOD {
            self.refused = (0, Instant::now());
            if events > LOGGED_AT_ONCE {
                tracing::warn!(
                    events = events - LOGGED_AT_ONCE,
                    "parked more events; see `outboxd parked list`"
                );
            }
        }
    }

    /// Adds an entry that does not wait for Kafka.
    fn append(&mut self, progress: Progress, effect: Option<Effect>) {
        self.ledger.append(progress, Entry { effect: weigh(&mut self.weight, effect), ..Entry::default() });
    }
}

#[inline]
fn weigh(total: &mut usize, effect: Option<Effect>) -> Option<Effect> {
    effect.inspect(|effect| *total += effect.weight())
}

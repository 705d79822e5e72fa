//! Routes each event and sends it, or says what stands in its way, and follows it until Kafka has answered.

use std::sync::Arc;

use outboxd_base::{Result, Runtime};
use outboxd_publisher::Transport;
use outboxd_router::Unroutable;

use super::effects::{Effect, Effects};
use super::grace::Grace;
use super::receipts::Receipts;
use crate::parking::{Address, BlockedKeys, Cause, Obstacle, ParkedIndex};
use crate::{Event, Metrics, Progress, Scratch, Sender, Settings, Tracer};

/// What an event leaves in the ledger.
#[derive(Default)]
pub(crate) struct Entry {
    /// Unix microseconds, for an event sent straight from the log.
    committed_at: Option<i64>,
    effect: Option<Effect>,
    /// Ends when it is dropped.
    span: Option<Box<dyn Send>>,
}

pub(super) enum Dispatched {
    Sent,
    Filtered,
    Stopped(Box<Obstacle>),
}

pub(crate) struct Dispatcher<T: Transport> {
    pub(crate) sender: Sender<T, Entry>,
    pub(super) effects: Effects,
    pub(super) grace: Grace,
    /// Earlier leaders have to be fenced before a record goes to a compacted topic.
    pub(super) awaits_fence: bool,
    settings: Settings,
    metrics: Arc<Metrics>,
    tracer: Option<Arc<dyn Tracer>>,
    scratch: Scratch,
}

impl<T: Transport> Dispatcher<T> {
    pub(crate) fn new(
        sender: Sender<T, Entry>,
        settings: Settings,
        metrics: Arc<Metrics>,
        tracer: Option<Arc<dyn Tracer>>,
    ) -> Self {
        let (effects, grace, scratch) = Default::default();
        Self {
            sender,
            effects,
            grace,
            awaits_fence: !settings.exactly_once,
            settings,
            metrics,
            tracer,
            scratch,
        }
    }

    /// For a parked event, `ahead` are the keys of the earlier ones that stay. `None` if the event has to come
    /// again once the earlier leaders are fenced.
    #[inline]
    pub(super) async fn dispatch(
        &mut self,
        event: &Event<'_>,
        progress: Progress,
        parked: &ParkedIndex,
        ahead: Option<&BlockedKeys>,
    ) -> Result<Option<Dispatched>> {
        let stopped = |cause, reason, id, address| {
            Ok(Some(Dispatched::Stopped(Box::new(Obstacle { cause, reason, id, address }))))
        };
        let record = match event.route(&mut self.scratch) {
            Ok(Some(record)) => record,
            Ok(None) => return Ok(Some(Dispatched::Filtered)),
            Err(Unroutable { reason, id, topic, key }) => {
                return stopped(Cause::Refused, reason, id, Address { topic, key });
            }
        };
        let (cause, reason) = if let Some(hindrance) = parked.hindrance(record.topic, record.key, ahead) {
            hindrance
        } else {
            let publisher = &mut self.sender.publisher;
            let placed = match publisher.place(&record).await? {
                Err(rejection) if ahead.is_none() => {
                    Box::pin(self.grace.give(&self.settings, publisher, &record, rejection)).await?
                }
                placed => placed,
            };
            match placed {
                Ok(placement) if placement.is_compacted && self.awaits_fence => return Ok(None),
                Ok(placement) => {
                    let entry = Entry {
                        committed_at: event
                            .place
                            .origin()
                            .filter(|_| ahead.is_none())
                            .map(|it| it.committed_at),
                        effect: self.effects.admit(event.mark().map(Effect::Mark)),
                        span: self.tracer.as_ref().and_then(|tracer| tracer.begin(&record)),
                    };
                    self.sender.send(&record, placement, progress, entry)?;
                    return Ok(Some(Dispatched::Sent));
                }
                Err(rejection) => {
                    self.grace.handle_parked(&rejection);
                    (if rejection.may_heal() { Cause::Topic } else { Cause::Refused }, rejection.to_string())
                }
            }
        };
        let address = Address { topic: Some(record.topic.to_owned()), key: record.key.map(<[u8]>::to_vec) };
        stopped(cause, reason, Some(record.id.to_vec()), address)
    }

    /// Where the pipeline will stand once every event taken so far is done.
    #[inline]
    pub(super) fn latest(&self) -> Progress {
        self.sender.ledger.latest()
    }

    /// Adds an entry that does not wait for Kafka.
    pub(super) fn append(&mut self, progress: Progress, effect: Option<Effect>) {
        self.sender.ledger.append(progress, Entry { effect: self.effects.admit(effect), ..Entry::default() });
    }

    /// Accounts for an event that an earlier session has sent or parked.
    pub(super) fn pass_over(&mut self, event: &Event<'_>, was_sent: bool) {
        let mark = event.mark().filter(|_| was_sent && !matches!(event.route(&mut self.scratch), Ok(None)));
        self.append(event.place.pass(self.latest()), mark.map(Effect::Mark));
    }

    /// Takes in Kafka's answers.
    pub(super) fn collect(&mut self) -> Result<()> {
        let now = T::Runtime::unix_micros();
        self.sender.collect(|entry| entry.handle_acknowledged(&self.metrics, now))?;
        self.gather();
        Ok(())
    }

    pub(super) async fn abandon(&mut self) {
        self.sender
            .abandon(|entry| entry.handle_acknowledged(&self.metrics, T::Runtime::unix_micros()))
            .await;
    }

    /// Moves the acknowledged prefix from the ledger to the next batch.
    pub(super) fn gather(&mut self) {
        while let Some(entry) = self.sender.ledger.poll_safe() {
            self.effects.gather(entry.effect);
        }
        self.metrics.set_oldest_unsent(self.sender.ledger.oldest().and_then(|entry| entry.committed_at));
    }

    /// After a failure, the events still in the ledger that the next session need not send again.
    pub(super) fn receipts(&self) -> Receipts {
        let (mut receipts, mut before) = (Receipts::default(), self.sender.ledger.safe());
        for (progress, is_acknowledged, entry) in self.sender.ledger.entries() {
            match entry.effect {
                // A parked event will be sent again, and so must the later events of its key.
                Some(Effect::Dispose(..)) => return Receipts::default(),
                Some(Effect::Mark(_)) | None if is_acknowledged => receipts.add(before, progress),
                _ => {}
            }
            before = progress;
        }
        if self.sender.publisher.acknowledged_in_order() { receipts } else { Receipts::default() }
    }
}

impl Entry {
    #[inline]
    fn handle_acknowledged(&mut self, metrics: &Metrics, now: i64) {
        self.span = None;
        if let Some(committed_at) = self.committed_at {
            // The database's clock may be ahead of ours.
            metrics.latency.0.observe(now.saturating_sub(committed_at).max(0) as f64 / 1e6);
        }
    }
}

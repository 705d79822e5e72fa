//! Routes one event and sends it, or says what stands in its way.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use outboxd_publisher::{Placement, Publisher, Rejection};
use outboxd_router::{Record, Unroutable};

use crate::parking::{Address, Cause, Holds, Lot, Obstacle};
use crate::{Error, Event, Result, Scratch};

/// Everything waits while a topic is given its grace. So for a while after one has run out, the next is short.
const IMPATIENT_FOR: Duration = Duration::from_secs(60);
const SHORT_GRACE: Duration = Duration::from_millis(200);

pub(super) enum Outcome {
    Sent,
    Filtered,
    Stopped(Box<Obstacle>),
}

pub(super) struct Dispatcher {
    pub(super) publisher: Publisher,
    scratch: Scratch,
    grace: Grace,
}

struct Grace {
    period: Duration,
    used_up_by: HashSet<String>,
    last_ran_out: Option<Instant>,
}

impl Dispatcher {
    pub(super) fn new(publisher: Publisher, topic_grace: Duration) -> Self {
        let grace = Grace { period: topic_grace, used_up_by: HashSet::new(), last_ran_out: None };
        Self { publisher, scratch: Scratch::default(), grace }
    }

    /// Whether the mapping's filter leaves the event out.
    pub(super) fn leaves_out(&mut self, event: &Event<'_>) -> bool {
        matches!(event.route(&mut self.scratch), Ok(None))
    }

    /// For a parked event, `ahead` are the earlier ones that stay. `open` gives the ticket for a record
    /// about to be sent.
    #[inline]
    pub(super) async fn dispatch(
        &mut self,
        event: &Event<'_>,
        lot: &Lot,
        ahead: Option<&Holds>,
        open: impl FnOnce(&Record<'_>) -> u64,
    ) -> Result<Outcome> {
        let record = match event.route(&mut self.scratch) {
            Ok(Some(record)) => record,
            Ok(None) => return Ok(Outcome::Filtered),
            Err(Unroutable { reason, id, topic, key }) => {
                let address = Address { topic, key };
                return Ok(Outcome::Stopped(Box::new(Obstacle {
                    cause: Cause::Refused,
                    reason,
                    id,
                    address,
                })));
            }
        };
        let (cause, reason) = if let Some(hindrance) = lot.hindrance(record.topic, record.key, ahead) {
            hindrance
        } else {
            let mut placed = self.publisher.place(&record).await?;
            if let (Err(rejection @ Rejection::Topic(..)), None) = (&placed, ahead)
                && let Some(later) =
                    Box::pin(self.grace.give(&mut self.publisher, &record, rejection)).await?
            {
                placed = later;
            }
            match placed {
                Ok(placement) => {
                    self.publisher.send(&record, placement, open(&record))?;
                    return Ok(Outcome::Sent);
                }
                Err(Rejection::Record(reason)) => (Cause::Refused, reason),
                Err(rejection) => (Cause::Topic, rejection.to_string()),
            }
        };
        let address = Address { topic: Some(record.topic.to_owned()), key: record.key.map(<[u8]>::to_vec) };
        Ok(Outcome::Stopped(Box::new(Obstacle { cause, reason, id: Some(record.id.to_vec()), address })))
    }
}

impl Grace {
    /// Waits a little for a topic that may be just being created, and places the record again if it comes.
    async fn give(
        &mut self,
        publisher: &mut Publisher,
        record: &Record<'_>,
        rejection: &Rejection,
    ) -> Result<Option<Result<Placement, Rejection>>> {
        let topic = record.topic;
        if self.used_up_by.contains(topic) {
            return Ok(None);
        }
        let impatient = self.last_ran_out.is_some_and(|at| at.elapsed() < IMPATIENT_FOR);
        let period = if impatient { self.period.min(SHORT_GRACE) } else { self.period };
        if publisher.await_topic(topic, Instant::now() + period).await? {
            return Ok(Some(publisher.place(record).await?));
        }
        if !publisher.others_work(topic).await? {
            return Err(Error::Transient(format!(
                "{rejection}. No other topic works either, so events wait in the log"
            )));
        }
        tracing::warn!(reason = %rejection, "parking a topic's events until it works");
        self.used_up_by.insert(topic.to_owned());
        self.last_ran_out = Some(Instant::now());
        Ok(None)
    }
}

//! Routes one event and sends it, or says what stands in its way.

use outboxd_config::Parking;
use outboxd_publisher::Publisher;
use outboxd_router::{Record, Unroutable};

use super::grace::Grace;
use crate::parking::{Address, Cause, Holds, Lot, Obstacle};
use crate::{Event, Result, Scratch};

pub(super) enum Outcome {
    Sent,
    Filtered,
    Stopped(Box<Obstacle>),
}

pub(super) struct Dispatcher {
    pub(super) publisher: Publisher,
    pub(super) grace: Grace,
    /// Earlier leaders have to be fenced before a record goes to a compacted topic.
    pub(super) awaits_fence: bool,
    scratch: Scratch,
}

impl Dispatcher {
    pub(super) fn new(publisher: Publisher, parking: &Parking, awaits_fence: bool) -> Self {
        Self { publisher, grace: Grace::new(parking), awaits_fence, scratch: Scratch::default() }
    }

    /// Whether the mapping's filter leaves the event out.
    pub(super) fn leaves_out(&mut self, event: &Event<'_>) -> bool {
        matches!(event.route(&mut self.scratch), Ok(None))
    }

    /// For a parked event, `ahead` are the earlier ones that stay. `open` gives the ticket for a record
    /// about to be sent. `None` if the event has to come again once the earlier leaders are fenced.
    #[inline]
    pub(super) async fn dispatch(
        &mut self,
        event: &Event<'_>,
        lot: &Lot,
        ahead: Option<&Holds>,
        open: impl FnOnce(&Record<'_>) -> u64,
    ) -> Result<Option<Outcome>> {
        let record = match event.route(&mut self.scratch) {
            Ok(Some(record)) => record,
            Ok(None) => return Ok(Some(Outcome::Filtered)),
            Err(Unroutable { reason, id, topic, key }) => {
                let obstacle =
                    Obstacle { cause: Cause::Refused, reason, id, address: Address { topic, key } };
                return Ok(Some(Outcome::Stopped(Box::new(obstacle))));
            }
        };
        let (cause, reason) = if let Some(hindrance) = lot.hindrance(record.topic, record.key, ahead) {
            hindrance
        } else {
            let placed = match self.publisher.place(&record).await? {
                Err(rejection) if ahead.is_none() => {
                    Box::pin(self.grace.give(&mut self.publisher, &record, rejection)).await?
                }
                placed => placed,
            };
            match placed {
                Ok(placement) if placement.is_compacted && self.awaits_fence => return Ok(None),
                Ok(placement) => {
                    self.publisher.send(&record, placement, open(&record))?;
                    return Ok(Some(Outcome::Sent));
                }
                Err(rejection) => {
                    self.grace.handle_parked(&rejection);
                    (if rejection.may_heal() { Cause::Topic } else { Cause::Refused }, rejection.to_string())
                }
            }
        };
        let address = Address { topic: Some(record.topic.to_owned()), key: record.key.map(<[u8]>::to_vec) };
        Ok(Some(Outcome::Stopped(Box::new(Obstacle {
            cause,
            reason,
            id: Some(record.id.to_vec()),
            address,
        }))))
    }
}

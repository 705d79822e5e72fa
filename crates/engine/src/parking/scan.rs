use super::{BlockedKeys, Cause, Disposition, Obstacle, ParkedIndex, QUEUED, StoredEvent};
use crate::OwnedEvent;

/// One walk through the parked events, oldest first.
///
/// [`examine`](Self::examine) each event. Where that calls for it, try to send the event past those
/// [`staying`](Self::staying), and [`conclude`](Self::conclude). Both keep the index up to date.
#[derive(Default)]
pub(crate) struct RetryScan {
    /// The number of the last event looked at.
    pub(crate) after: i64,
    /// The keys of the events looked at that stay.
    pub(crate) staying: BlockedKeys,
}

pub(crate) enum Decision<'a> {
    Resend(&'a OwnedEvent),
    /// `None` leaves the stored event as it is.
    Settled(Option<Disposition>),
}

impl RetryScan {
    pub(crate) fn examine<'a>(&mut self, index: &mut ParkedIndex, stored: &'a StoredEvent) -> Decision<'a> {
        self.after = stored.seq;
        let address = &stored.address;
        let (cause, reason) = match &stored.event {
            None if stored.drop_requested => {
                index.remove(address, stored.size);
                return Decision::Settled(Some(Disposition::Dropped));
            }
            None => {
                self.staying.add(address);
                return Decision::Settled(None);
            }
            // The configuration may route the event elsewhere by now, but it keeps its order at the old address too.
            Some(_) if self.staying.blocks(address.topic.as_deref(), address.key.as_deref()) => {
                (Cause::Queued, QUEUED)
            }
            Some(Err(reason)) => (Cause::Refused, reason.as_str()),
            Some(Ok(event)) => return Decision::Resend(event),
        };
        let obstacle = Obstacle { cause, reason: reason.to_owned(), id: None, address: address.clone() };
        Decision::Settled(self.conclude(index, stored, Some(Box::new(obstacle))))
    }

    /// Without an obstacle, the event has been sent or left out by the filter.
    pub(crate) fn conclude(
        &mut self,
        index: &mut ParkedIndex,
        stored: &StoredEvent,
        obstacle: Option<Box<Obstacle>>,
    ) -> Option<Disposition> {
        let Some(obstacle) = obstacle else {
            index.remove(&stored.address, stored.size);
            return Some(Disposition::Released);
        };
        self.staying.add(&obstacle.address);
        index.keys.remove(&stored.address);
        index.keys.add(&obstacle.address);
        let has_changed = obstacle.reason != stored.reason || obstacle.address != stored.address;
        (has_changed || stored.retry_requested).then_some(Disposition::Kept(obstacle))
    }
}

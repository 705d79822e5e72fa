use outboxd_checkpoint::Progress;

use super::store::{StoredRow, Waiting};
use super::{Cause, Holds, Lot, Obstacle, Verdict};

/// One walk through the parked events, oldest first. Pure.
///
/// [`examine`](Self::examine) each event. Where that calls for it, try to send the event past those
/// [`staying`](Self::staying), and [`conclude`](Self::conclude). Both keep the [`Lot`] up to date.
#[derive(Default)]
pub(crate) struct Pass {
    /// The last event looked at.
    pub(crate) after: i64,
    /// The events looked at that stay.
    pub(crate) staying: Holds,
}

pub(crate) enum Step<'a> {
    Resend(&'a StoredRow),
    /// `None` leaves the stored event as it is.
    Decided(Option<Verdict>),
}

impl Pass {
    /// Whether no event has been parked after those of this page.
    pub(crate) fn ends_with(page: &[Waiting], progress: Progress) -> bool {
        page.last().is_none_or(|last| last.seq >= progress.parked)
    }

    pub(crate) fn examine<'a>(&mut self, lot: &mut Lot, waiting: &'a Waiting) -> Step<'a> {
        self.after = waiting.seq;
        let address = &waiting.address;
        Step::Decided(match &waiting.row {
            None if waiting.drop_requested => {
                lot.remove(address, waiting.size);
                Some(Verdict::Dropped)
            }
            None => {
                self.staying.hold(address);
                None
            }
            // Under its old address too, in case the configuration has moved it since.
            Some(_) if self.staying.blocks(address.topic.as_deref(), address.key.as_deref()) => {
                self.conclude(lot, waiting, Some(waiting.obstacle(Cause::Queued, super::QUEUED.to_owned())))
            }
            Some(row) => return Step::Resend(row),
        })
    }

    /// Without an obstacle, the event has been sent or left out by the filter.
    pub(crate) fn conclude(
        &mut self,
        lot: &mut Lot,
        waiting: &Waiting,
        obstacle: Option<Box<Obstacle>>,
    ) -> Option<Verdict> {
        let Some(obstacle) = obstacle else {
            lot.remove(&waiting.address, waiting.size);
            return Some(Verdict::Released);
        };
        self.staying.hold(&obstacle.address);
        lot.holds.release(&waiting.address);
        lot.holds.hold(&obstacle.address);
        let is_news = obstacle.reason != waiting.reason || obstacle.address != waiting.address;
        (is_news || waiting.retry_requested).then_some(Verdict::Kept(obstacle))
    }
}

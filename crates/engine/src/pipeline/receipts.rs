//! What Kafka had acknowledged beyond the checkpoint when a session failed.
//!
//! One stuck partition holds the checkpoint back while the others take thousands of records. The next
//! session of the same process reads those events again, and need not send them again.

use std::collections::VecDeque;
use std::ops::Range;

use crate::{Position, Progress};

/// A point between two events. The backfill comes before the log.
type Point = (u64, Position);

fn point(progress: Progress) -> Point {
    (progress.backfill, progress.position)
}

/// Stretches of events, in order.
#[derive(Debug, Default)]
pub(crate) struct Receipts(VecDeque<Range<Point>>);

impl Receipts {
    /// Adds the events after `from` and up to `to`, which follow all that were added before.
    pub(super) fn add(&mut self, from: Progress, to: Progress) {
        match self.0.back_mut() {
            Some(last) if last.end == point(from) => last.end = point(to),
            _ => self.0.push_back(point(from)..point(to)),
        }
    }

    /// Whether the event that ends at `progress` has been acknowledged. Ask in order.
    #[inline]
    pub(super) fn cover(&mut self, progress: Progress) -> bool {
        while self.0.pop_front_if(|stretch| stretch.end < point(progress)).is_some() {}
        self.0.front().is_some_and(|stretch| stretch.start < point(progress))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_added_events_are_covered() {
        let after = |events| Progress { backfill: events, ..Progress::default() };
        let mut receipts = Receipts::default();
        [2, 3, 6].into_iter().for_each(|event| receipts.add(after(event - 1), after(event)));
        assert_eq!((1..9).filter(|event| receipts.cover(after(*event))).collect::<Vec<_>>(), [2, 3, 6]);
    }
}

//! Which position is safe to store.

use std::collections::VecDeque;

use crate::Progress;

/// Everything read from the sources, in order, until all before it is acknowledged.
///
/// [`open`](Self::open) an entry for each record sent, and [`acknowledge`](Self::acknowledge) it in any
/// order. [`poll_safe`](Self::poll_safe) then hands the entries back in their first order and moves
/// [`safe`](Self::safe) past them. An entry that is never acknowledged holds `safe` back for good.
#[derive(Debug)]
pub struct Ledger<T> {
    entries: VecDeque<Entry<T>>,
    first_ticket: u64,
    safe: Progress,
}

#[derive(Debug)]
struct Entry<T> {
    acknowledged: bool,
    /// Where the pipeline stands once this entry and all before it are done.
    progress: Progress,
    item: T,
}

impl<T> Ledger<T> {
    pub fn new(start: Progress) -> Self {
        Self { entries: VecDeque::new(), first_ticket: 0, safe: start }
    }

    /// The progress that may be stored, together with what the entries polled so far call for.
    pub fn safe(&self) -> Progress {
        self.safe
    }

    /// The progress of the newest entry.
    #[inline]
    pub fn latest(&self) -> Progress {
        self.entries.back().map_or(self.safe, |entry| entry.progress)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn oldest(&self) -> Option<&T> {
        self.entries.front().map(|entry| &entry.item)
    }

    /// Each entry's progress, whether it is acknowledged, and its item. Oldest first.
    pub fn entries(&self) -> impl Iterator<Item = (Progress, bool, &T)> {
        self.entries.iter().map(|entry| (entry.progress, entry.acknowledged, &entry.item))
    }

    /// Adds an entry that waits for Kafka, and returns its ticket.
    #[inline]
    pub fn open(&mut self, progress: Progress, item: T) -> u64 {
        self.entries.push_back(Entry { acknowledged: false, progress, item });
        self.first_ticket + self.entries.len() as u64 - 1
    }

    /// Adds an entry that waits only for those before it.
    pub fn append(&mut self, progress: Progress, item: T) {
        self.entries.push_back(Entry { acknowledged: true, progress, item });
    }

    /// Notes progress that brought no event, such as a commit or a keepalive.
    #[inline]
    pub fn advance(&mut self, progress: Progress) {
        *self.entries.back_mut().map_or(&mut self.safe, |entry| &mut entry.progress) = progress;
    }

    #[inline]
    pub fn acknowledge(&mut self, ticket: u64) -> Option<&mut T> {
        let entry = self.entries.get_mut(usize::try_from(ticket.checked_sub(self.first_ticket)?).ok()?)?;
        entry.acknowledged = true;
        Some(&mut entry.item)
    }

    #[inline]
    pub fn poll_safe(&mut self) -> Option<T> {
        let entry = self.entries.pop_front_if(|entry| entry.acknowledged)?;
        self.first_ticket += 1;
        self.safe = entry.progress;
        Some(entry.item)
    }
}

#[cfg(test)]
mod tests {
    use outboxd_decoder::Lsn;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn at(lsn: u64) -> Progress {
        Progress { position: Lsn(lsn).into(), ..Progress::default() }
    }

    #[test]
    fn a_keepalive_waits_for_the_events_before_it() {
        let mut ledger = Ledger::new(at(0));
        ledger.advance(at(5));
        let ticket = ledger.open(at(10), ());
        ledger.advance(at(99));
        assert_eq!((ledger.poll_safe(), ledger.safe()), (None, at(5)));
        ledger.acknowledge(ticket);
        assert_eq!((ledger.poll_safe(), ledger.safe()), (Some(()), at(99)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn safe_is_the_longest_acknowledged_prefix(order in Just((0..50u64).collect::<Vec<_>>()).prop_shuffle()) {
            let mut ledger = Ledger::new(at(0));
            let tickets: Vec<_> = (0..50).map(|event| ledger.open(at(event + 1), event)).collect();
            let mut polled = Vec::new();
            for (step, event) in order.iter().enumerate() {
                ledger.acknowledge(tickets[*event as usize]);
                polled.extend(std::iter::from_fn(|| ledger.poll_safe()));
                let prefix = order[step + 1..].iter().copied().min().unwrap_or(50);
                prop_assert_eq!(ledger.safe(), at(prefix));
                prop_assert!(polled.iter().copied().eq(0..prefix));
            }
        }
    }
}

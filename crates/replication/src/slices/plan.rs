//! Where a stretch of the log is cut into slices.

use std::ops::Range;

use outboxd_decoder::Lsn;

/// Hands out slices that follow each other without a gap. Pure.
///
/// The first slices are small, so that events come soon. They then double, because each costs Postgres a second
/// reading of some log before it.
#[derive(Debug, Clone)]
pub struct Plan {
    left: Range<Lsn>,
    size: u64,
    largest: u64,
    /// Compressed values make a result larger than its log, and then the slices have to be smaller.
    fitting: u64,
}

impl Plan {
    /// Sizes are in bytes. Postgres holds a slice's whole result, so `largest` is meant for that as well.
    pub fn new(stretch: Range<Lsn>, first: u64, largest: u64) -> Self {
        Self { left: stretch, size: first, largest, fitting: largest }
    }

    /// What has not been handed out.
    pub fn left(&self) -> Range<Lsn> {
        self.left.clone()
    }

    /// `sharing` workers should each get a part of the last stretch, so that they end together.
    pub(crate) fn next_slice(&mut self, sharing: usize) -> Option<Range<Lsn>> {
        let (start, left) = (self.left.start, self.left.end.since(self.left.start));
        let size = self.size.min(self.fitting).max(1);
        let parts = left.div_ceil(size);
        self.left.start.0 += if parts <= sharing as u64 { left.checked_div(parts)? } else { size };
        self.size = size.saturating_mul(2);
        Some(start..self.left.start)
    }

    pub(crate) fn handle_result(&mut self, slice: &Range<Lsn>, bytes: u64) {
        let expansion = bytes as f64 / slice.end.since(slice.start) as f64;
        self.fitting = (self.largest as f64 / expansion.max(1.0)) as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(length: u64, expansion: u64) -> Vec<u64> {
        let (mut plan, mut end, mut sizes) = (Plan::new(Lsn(5)..Lsn(5 + length), 10, 80), Lsn(5), Vec::new());
        while let Some(slice) = plan.next_slice(2) {
            assert_eq!(std::mem::replace(&mut end, slice.end), slice.start);
            sizes.push(slice.end.since(slice.start));
            plan.handle_result(&slice, slice.end.since(slice.start) * expansion);
        }
        assert_eq!(end, Lsn(5 + length));
        sizes
    }

    #[test]
    fn slices_double_up_to_the_largest_and_the_last_are_shared_evenly() {
        assert_eq!(sizes(251, 1), [10, 20, 40, 80, 50, 51]);
        assert_eq!(sizes(3, 0), [3]);
        assert!(sizes(0, 1).is_empty());
    }

    #[test]
    fn slices_shrink_until_their_results_fit() {
        assert_eq!(sizes(26, 20), [10, 4, 4, 4, 4]);
        assert_eq!(sizes(23, 1000)[..3], [10, 1, 1]);
    }
}

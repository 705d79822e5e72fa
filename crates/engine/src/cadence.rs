//! When to store a checkpoint.

use std::time::{Duration, Instant};

use outboxd_decoder::Lsn;

/// The least time between two checkpoints, and so about what a crash repeats.
const BUSY: Duration = Duration::from_millis(250);
/// More log than a checkpoint writes itself.
const OTHERS_WROTE: u64 = 128 << 10;
const FIRST_IDLE: Duration = Duration::from_secs(4);
const LONGEST_IDLE: Duration = Duration::from_secs(300);

/// Decides when a checkpoint is worth storing.
///
/// Storing one writes to the log, which moves the position, which could call for another. So small
/// moves without events are stored ever more rarely. They still are stored, because Postgres frees a
/// slot's log only after a few further confirmations.
#[derive(Debug)]
pub(crate) struct Cadence {
    last: Option<(Instant, Lsn)>,
    idle_interval: Duration,
}

impl Default for Cadence {
    fn default() -> Self {
        Self { last: None, idle_interval: FIRST_IDLE }
    }
}

impl Cadence {
    /// Whether to store `lsn` now. If so, it counts as stored.
    pub(crate) fn poll_store(&mut self, lsn: Lsn, has_events: bool, now: Instant) -> bool {
        let (elapsed, moved) =
            self.last.map_or((Duration::MAX, u64::MAX), |(at, last)| (now - at, lsn.since(last)));
        let busy = has_events || moved >= OTHERS_WROTE;
        let due = if busy { elapsed >= BUSY } else { moved > 0 && elapsed >= self.idle_interval };
        if due {
            self.last = Some((now, lsn));
            self.idle_interval = if busy { FIRST_IDLE } else { LONGEST_IDLE.min(self.idle_interval * 2) };
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_own_writes_die_down_and_real_traffic_is_stored_at_once() {
        let (mut cadence, start) = (Cadence::default(), Instant::now());
        let mut stores = 0;
        for second in 0..3600 {
            stores +=
                u64::from(cadence.poll_store(Lsn(stores * 500), false, start + Duration::from_secs(second)));
        }
        assert!((10..20).contains(&stores), "{stores}");
        let now = start + Duration::from_secs(3600);
        assert!(cadence.poll_store(Lsn(1 << 20), false, now));
        assert!(!cadence.poll_store(Lsn(1 << 20), true, now));
        assert!(cadence.poll_store(Lsn(1 << 20), true, now + BUSY));
    }
}

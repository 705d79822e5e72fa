//! When to store a checkpoint, and when to look at the database without one.

use std::time::{Duration, Instant};

use outboxd_decoder::Lsn;

/// The least time between two checkpoints, and so about what a crash repeats.
const BUSY: Duration = Duration::from_millis(250);
/// More log than a checkpoint writes itself.
const OTHERS_WROTE: u64 = 128 << 10;
const FIRST_IDLE: Duration = Duration::from_secs(4);
const LONGEST_IDLE: Duration = Duration::from_secs(300);
const LOOK: Duration = Duration::from_secs(1);
const STILL_LOOK: Duration = Duration::from_secs(30);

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

/// Decides when to read the guards and the requests although there is nothing to store.
///
/// Whatever changes them writes to the log, so while that is still they are read only rarely. A commit can reach
/// the log a moment before it is visible, so each move calls for two looks.
#[derive(Debug)]
pub(crate) struct Polling {
    looked_at: Instant,
    /// Where the log stood at the last look, and at the one before it.
    ends: [Option<Lsn>; 2],
}

impl Polling {
    pub(crate) fn new(now: Instant) -> Self {
        Self { looked_at: now, ends: [None; 2] }
    }

    /// `end` is the end of the log, if the leader has read up to there.
    pub(crate) fn is_due(&self, end: Option<Lsn>, now: Instant) -> bool {
        now - self.looked_at >= if self.is_still(end) { STILL_LOOK } else { LOOK }
    }

    pub(crate) fn is_still(&self, end: Option<Lsn>) -> bool {
        end.is_some() && self.ends == [end; 2]
    }

    pub(crate) fn handle_look(&mut self, end: Option<Lsn>, now: Instant) {
        *self = Self { looked_at: now, ends: [end, self.ends[0]] };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_still_log_is_looked_at_rarely_and_a_move_twice() {
        let start = Instant::now();
        let looks = |end: fn(u64) -> Option<Lsn>| -> Vec<u64> {
            let mut polling = Polling::new(start);
            let mut look = |second: &u64| {
                let now = start + Duration::from_secs(*second);
                polling.is_due(end(*second), now).then(|| polling.handle_look(end(*second), now)).is_some()
            };
            (0..70).filter(&mut look).collect()
        };
        assert_eq!(looks(|second| Some(Lsn(u64::from(second >= 35)))), [1, 2, 32, 35, 36, 66]);
        assert_eq!(looks(|_| None).len(), 69, "a leader that is not reading cannot tell");
    }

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

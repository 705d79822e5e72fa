//! Decides when a partition's next record may go to the transport.
//!
//! Idempotence keeps a partition in order only once the broker knows this producer there. Until
//! then it accepts any sequence number, so a second batch can be written while the first is refused
//! or awaits a retry. A lane therefore sends its first record alone, and again after idleness,
//! since the broker forgets. Other lanes do not wait for it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long after an acknowledgement the broker is taken to still know this producer. It forgets when the
/// topic is deleted and created again, which gives no sign to a producer that is idle meanwhile.
const TRUST: Duration = Duration::from_secs(1);

/// One partition's records in flight, and those waiting behind them.
///
/// Offer each record to [`Lane::try_send`], and [`Lane::enqueue`] it if that declines. After each
/// [`Lane::handle_ack`], send what [`Lane::poll_send`] gives. `window` is how many bytes may be in
/// flight; a lone record always may. Only an idle lane reads the clock.
#[derive(Debug)]
pub(crate) struct Lane<T> {
    bytes_in_flight: usize,
    last_ack: Option<Instant>,
    waiting: VecDeque<(T, usize)>,
}

impl<T> Default for Lane<T> {
    fn default() -> Self {
        Self { bytes_in_flight: 0, last_ack: None, waiting: VecDeque::new() }
    }
}

impl<T> Lane<T> {
    /// Counts a record of `size` bytes, which is above zero, as in flight if it may go now.
    #[inline]
    pub(crate) fn try_send(&mut self, size: usize, window: usize, now: impl FnOnce() -> Instant) -> bool {
        self.waiting.is_empty() && self.admit(size, window, now)
    }

    pub(crate) fn enqueue(&mut self, record: T, size: usize) {
        self.waiting.push_back((record, size));
    }

    /// The broker may have forgotten this producer, so the next record goes alone.
    pub(crate) fn reset(&mut self) {
        self.last_ack = None;
    }

    /// Forgets the waiting records.
    pub(crate) fn clear(&mut self) {
        self.waiting.clear();
    }

    #[inline]
    pub(crate) fn handle_ack(&mut self, size: usize, now: Instant) {
        self.bytes_in_flight -= size;
        self.last_ack = Some(now);
    }

    #[inline]
    pub(crate) fn poll_send(&mut self, window: usize, now: impl FnOnce() -> Instant) -> Option<T> {
        let size = self.waiting.front()?.1;
        if !self.admit(size, window, now) {
            return None;
        }
        let (record, _) = self.waiting.pop_front()?;
        if self.waiting.is_empty() {
            self.waiting.shrink_to_fit();
        }
        Some(record)
    }

    #[inline]
    fn admit(&mut self, size: usize, window: usize, now: impl FnOnce() -> Instant) -> bool {
        if self.bytes_in_flight == 0 {
            self.last_ack.take_if(|last| now().duration_since(*last) > TRUST);
        } else if self.last_ack.is_none() || self.bytes_in_flight + size > window {
            return false;
        }
        self.bytes_in_flight += size;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIDE: usize = 1 << 20;

    #[test]
    fn the_first_record_goes_alone_and_again_after_idleness() {
        let (mut lane, start) = (Lane::default(), Instant::now());
        for now in [start, start + 2 * TRUST] {
            assert!(lane.try_send(10, WIDE, || now));
            for record in ["second", "third"] {
                assert!(!lane.try_send(10, WIDE, || now));
                lane.enqueue(record, 10);
            }
            assert_eq!(lane.poll_send(WIDE, || now), None);
            lane.handle_ack(10, now);
            assert!(!lane.try_send(10, WIDE, || now), "must not pass the waiting records");
            assert_eq!([(); 3].map(|()| lane.poll_send(WIDE, || now)), [Some("second"), Some("third"), None]);
            lane.handle_ack(20, now);
        }
    }

    #[test]
    fn a_lane_that_was_reset_sends_one_record_alone_again() {
        let (mut lane, now) = (Lane::<()>::default(), Instant::now());
        assert!(lane.try_send(10, WIDE, || now));
        lane.handle_ack(10, now);
        lane.reset();
        assert_eq!([(); 2].map(|()| lane.try_send(10, WIDE, || now)), [true, false]);
    }

    #[test]
    fn the_window_bounds_all_but_a_lone_record() {
        let (mut lane, now) = (Lane::<()>::default(), Instant::now());
        assert!(lane.try_send(500, 100, || now));
        lane.handle_ack(500, now);
        assert_eq!([60, 40, 1].map(|size| lane.try_send(size, 100, || now)), [true, true, false]);
    }
}

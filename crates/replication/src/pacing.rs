//! Makes a backlog cheaper to send and to read.
//!
//! The walsender makes one `send` for each message. A reader that keeps up gets a packet for each, and the
//! walsender then spends longer in the kernel than in decoding. So while it is behind, the reader trails the sender
//! by more than its window holds. The window is then always closed, and messages gather in the sender's buffer and
//! travel together.
//!
//! The window has to hold what is sent in a round trip, or it would cap the rate. So it grows with the link's length
//! and the fastest rate seen.

use std::time::Duration;

use tokio::time::Instant;

/// A transaction sent this long after its commit is part of a backlog.
const BEHIND_MICROS: i64 = 100_000;
/// What may gather in the sender's buffer, which Linux lets grow to 4 MiB and charges at up to twice the data.
const GATHERED_BYTES: usize = 768 << 10;
const NARROWEST: usize = 128 << 10;
/// Bytes a second that every window lets through.
const LEAST_RATE: f64 = 150e6;
/// A slow sender has few packets to save, and trailing it by a whole lap would only delay the end.
const LONGEST_TRAIL_MICROS: i64 = 25_000;

/// Says when to read next, and how wide the window should be. Pure. The server's times are in microseconds, on its
/// own clock.
pub(crate) struct Pacer {
    round_trip: Duration,
    window: usize,
    widest: usize,
    behind: bool,
    started: Instant,
    last_sent_at: i64,
    /// The least that our clock has been ahead of a message's: the clocks' difference plus the transit time.
    least_delay: i64,
    /// About how long the sender takes over a lap when nothing holds it up.
    trail: i64,
    /// A lap is as many bytes as the reader trails by.
    lap_began_at: i64,
    lap_bytes: usize,
}

impl Pacer {
    /// The window cannot be set wider than `widest`.
    pub(crate) fn new(round_trip: Duration, widest: usize, now: Instant) -> Self {
        let window = NARROWEST.max((LEAST_RATE * round_trip.as_secs_f64()) as usize);
        let (behind, last_sent_at, lap_began_at, lap_bytes) = Default::default();
        let least_delay = i64::MAX;
        Self {
            round_trip,
            window,
            widest,
            behind,
            started: now,
            last_sent_at,
            least_delay,
            trail: LONGEST_TRAIL_MICROS,
            lap_began_at,
            lap_bytes,
        }
    }

    /// `None` on a link that is too long for any window that can be set. The kernel's own tuning may go wider.
    pub(crate) fn window(&self) -> Option<usize> {
        Some(self.window).filter(|window| *window <= self.widest)
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.behind
    }

    #[inline]
    pub(crate) fn handle_message(&mut self, committed_at: i64, sent_at: i64, size: usize) {
        self.behind = sent_at.saturating_sub(committed_at) > BEHIND_MICROS;
        self.last_sent_at = sent_at;
        self.lap_bytes += size;
        // The kernel's buffer holds up to twice the window that was asked for.
        if self.lap_bytes >= GATHERED_BYTES + 2 * self.window {
            self.end_lap(sent_at);
        }
    }

    fn end_lap(&mut self, sent_at: i64) {
        let took = sent_at.saturating_sub(self.lap_began_at).max(1);
        // A lap also takes long when the sender has waited for us. Trailing by that much would make it wait again,
        // and so on for good. So the trail shortens at once, and lengthens only slowly.
        self.trail = took.min(self.trail + self.trail / 8 + 1).min(LONGEST_TRAIL_MICROS);
        let in_a_round_trip = self.lap_bytes * self.round_trip.as_micros() as usize / took as usize;
        self.window = self.window.max(self.widest.min(in_a_round_trip * 3 / 2));
        (self.lap_began_at, self.lap_bytes) = (sent_at, 0);
    }

    /// The server sends one whenever it runs out of log. After any other, the next message corrects this.
    pub(crate) fn handle_keepalive(&mut self) {
        self.behind = false;
    }

    /// Call once the messages of the read made at `read_at` have been handled.
    pub(crate) fn next_read(&mut self, read_at: Instant) -> Option<Instant> {
        let delay = ((read_at - self.started).as_micros() as i64).saturating_sub(self.last_sent_at);
        self.least_delay = self.least_delay.min(delay);
        let early = self.trail.saturating_sub(delay.saturating_sub(self.least_delay));
        // Before the first lap nothing says how much the sender's buffer holds.
        (self.behind && early > 0 && self.lap_began_at != 0)
            .then(|| read_at + Duration::from_micros(early as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAN: Duration = Duration::from_micros(200);
    const LAP: usize = GATHERED_BYTES + 2 * NARROWEST;
    const WIDEST: usize = 4 << 20;

    #[test]
    fn a_backlog_is_read_a_fixed_time_after_it_was_sent_whatever_the_servers_clock() {
        for clock in [7_000_000_i64, 1 << 50] {
            let start = Instant::now();
            let at = |micros: i64| start + Duration::from_micros(micros as u64);
            let mut pacer = Pacer::new(LAN, WIDEST, start);
            let mut read = |committed: i64, sent: i64, size, read| {
                pacer.handle_message(clock + committed, clock + sent, size);
                pacer.next_read(at(read))
            };
            assert_eq!(read(-500_000, 0, LAP, 0), Some(at(LONGEST_TRAIL_MICROS)));
            assert_eq!(read(-500_000, 2000, 500, 25_000), Some(at(2000 + LONGEST_TRAIL_MICROS)));
            assert_eq!(read(-500_000, 4000, 500, 50_000), None, "a slow reader never waits");
            assert_eq!(read(59_000, 60_000, 500, 60_000), None, "nor does one that has caught up");
        }
    }

    #[test]
    fn a_fast_sender_is_trailed_by_no_more_than_its_buffer_holds_even_after_it_has_waited() {
        let start = Instant::now();
        let mut pacer = Pacer::new(LAN, WIDEST, start);
        for (sent, trail) in [(5000, 5000), (8000, 3000), (90_000, 3376)] {
            let now = start + Duration::from_micros(sent as u64);
            pacer.handle_message(-500_000, sent, LAP);
            assert_eq!(pacer.next_read(now), Some(now + Duration::from_micros(trail as u64)));
        }
    }

    #[test]
    fn the_window_widens_until_it_no_longer_caps_the_rate_and_never_narrows() {
        let mut pacer = Pacer::new(Duration::from_millis(2), WIDEST, Instant::now());
        let mut sent = 0;
        let mut lap_at = |bytes_a_micro: usize| {
            let lap = GATHERED_BYTES + 2 * pacer.window().unwrap();
            sent += (lap / bytes_a_micro) as i64;
            pacer.handle_message(-500_000, sent, lap);
            pacer.window().unwrap()
        };
        assert_eq!(lap_at(50), 300_000);
        let widened = lap_at(400);
        assert!(widened > 400 * 2000, "{widened}");
        assert_eq!(lap_at(50), widened);
        assert_eq!(lap_at(10_000), WIDEST);
    }

    #[test]
    fn a_link_too_long_for_any_window_that_can_be_set_is_left_to_the_kernel() {
        let window = |round_trip| Pacer::new(round_trip, 208 << 10, Instant::now()).window();
        assert_eq!(window(LAN), Some(NARROWEST));
        assert_eq!(window(Duration::from_millis(20)), None);
    }
}

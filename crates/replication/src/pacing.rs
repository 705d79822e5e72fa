//! Makes a backlog cheaper to send and to read.
//!
//! The walsender makes one `send` for each message. A reader that keeps up gets a packet for each, and
//! over loopback the walsender then spends longer in the kernel than in decoding. So while it is behind,
//! the reader stays a few milliseconds behind the sender too. Its small window is then always closed,
//! and messages gather in the sender's buffer and travel together. That buffer is finite, so a fast
//! sender is trailed by less, or the delay would cap its rate.

use std::time::Duration;

use outboxd_connect::Socket;
use socket2::SockRef;
use tokio::time::Instant;

/// A transaction sent this long after its commit is part of a backlog.
const BEHIND_MICROS: i64 = 100_000;
const TRAIL_MICROS: i64 = 16_000;
/// Well within the sender's buffer, which Linux lets grow to 4 MiB and charges at up to twice the data.
const TRAIL_BYTES: usize = 1 << 20;
const LOOPBACK_WINDOW: usize = 128 << 10;
/// Over a longer round trip, a fixed window would cap the rate.
const NEARBY: Duration = Duration::from_millis(1);

/// Only speed depends on this, so a failure is ignored.
pub(crate) fn narrow_window(socket: &Socket, round_trip: Duration) {
    let socket = SockRef::from(socket);
    let peer = socket.peer_addr().ok().and_then(|address| address.as_socket());
    if round_trip < NEARBY && peer.is_some_and(|peer| peer.ip().is_loopback()) {
        let _ = socket.set_recv_buffer_size(LOOPBACK_WINDOW);
    }
}

/// Says when to read next. Pure. The server's times are in microseconds, on its own clock.
pub(crate) struct Pacer {
    behind: bool,
    started: Instant,
    last_sent_at: i64,
    /// The least that our clock has been ahead of a message's: the clocks' difference plus the transit time.
    least_delay: i64,
    trail: i64,
    /// When the server began to send the current `TRAIL_BYTES`, and how many of them have come.
    lap: (i64, usize),
}

impl Pacer {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            behind: false,
            started: now,
            last_sent_at: 0,
            least_delay: i64::MAX,
            trail: TRAIL_MICROS,
            lap: (0, 0),
        }
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.behind
    }

    #[inline]
    pub(crate) fn handle_message(&mut self, committed_at: i64, sent_at: i64, size: usize) {
        self.behind = sent_at.saturating_sub(committed_at) > BEHIND_MICROS;
        self.last_sent_at = sent_at;
        self.lap.1 += size;
        if self.lap.1 >= TRAIL_BYTES {
            self.trail = sent_at.saturating_sub(self.lap.0).clamp(0, TRAIL_MICROS);
            self.lap = (sent_at, 0);
        }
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
        (self.behind && early > 0).then(|| read_at + Duration::from_micros(early as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_is_read_a_fixed_time_after_it_was_sent_whatever_the_servers_clock() {
        for clock in [7_000_000_i64, 1 << 50] {
            let start = Instant::now();
            let at = |micros: i64| start + Duration::from_micros(micros as u64);
            let mut pacer = Pacer::new(start);
            let mut read = |committed: i64, sent: i64, read| {
                pacer.handle_message(clock + committed, clock + sent, 500);
                pacer.next_read(at(read))
            };
            assert_eq!(read(-500_000, 0, 0), Some(at(TRAIL_MICROS)));
            assert_eq!(read(-500_000, 2000, TRAIL_MICROS), Some(at(2000 + TRAIL_MICROS)));
            assert_eq!(read(-500_000, 4000, 50_000), None, "a slow reader never waits");
            assert_eq!(read(59_000, 60_000, 60_000), None, "nor does one that has caught up");
        }
    }

    #[test]
    fn a_fast_sender_is_trailed_by_no_more_than_its_buffer_holds() {
        let start = Instant::now();
        let mut pacer = Pacer::new(start);
        for (sent, trail) in [(5000, 5000), (8000, 3000), (90_000, TRAIL_MICROS)] {
            let now = start + Duration::from_micros(sent as u64);
            pacer.handle_message(-500_000, sent, TRAIL_BYTES);
            assert_eq!(pacer.next_read(now), Some(now + Duration::from_micros(trail as u64)));
        }
    }
}

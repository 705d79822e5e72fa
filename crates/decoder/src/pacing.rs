//! Makes a backlog cheaper for the server to send.
//!
//! The walsender makes one `send` per message. While the reader keeps up, each becomes a packet of
//! its own, and the walsender spends longer in the kernel than in decoding. Once the receive window
//! is closed they coalesce. So a reader that is behind leaves a small window full most of the time.

use std::time::Duration;

use outboxd_connect::Socket;
use socket2::SockRef;
use tokio::time::{Instant, sleep_until};

/// A transaction sent this long after its commit is part of a backlog.
const BEHIND_MICROS: i64 = 100_000;
const PAUSE: Duration = Duration::from_millis(1);
const SMALL_WINDOW: usize = 64 << 10;
/// Over a longer round trip, a small window would cap the rate.
const NEARBY: Duration = Duration::from_millis(1);

pub(crate) struct Pacer {
    behind: bool,
    not_before: Option<Instant>,
}

impl Pacer {
    pub(crate) fn new(socket: &Socket, round_trip: Duration) -> Self {
        if socket.is_tcp() && round_trip < NEARBY {
            // Only speed depends on this.
            let _ = SockRef::from(socket).set_recv_buffer_size(SMALL_WINDOW);
        }
        Self { behind: false, not_before: None }
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.behind
    }

    /// Both times are the server's, so clock skew plays no part.
    #[inline]
    pub(crate) fn handle_event(&mut self, committed_at: i64, sent_at: i64) {
        self.behind = sent_at.saturating_sub(committed_at) > BEHIND_MICROS;
    }

    pub(crate) fn handle_read(&mut self, _bytes: usize) {
        self.not_before = self.behind.then(|| Instant::now() + PAUSE);
    }

    pub(crate) async fn wait(&self) {
        if let Some(instant) = self.not_before {
            sleep_until(instant).await;
        }
    }
}

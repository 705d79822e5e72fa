//! Status updates, sent by a task of their own so that nothing downstream can delay them.

use std::sync::Arc;
use std::time::Duration;

use outboxd_decoder::Lsn;
use outboxd_decoder::wire::StatusUpdate;
use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::Error;

/// After this long without a status update Postgres frees the slot, so it bounds how long a frozen
/// relay keeps a standby waiting.
pub(crate) const SENDER_TIMEOUT: Duration = Duration::from_secs(15);
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const TERMINATE: &[u8] = b"X\0\0\0\x04";

/// The way back to the slot. Usable while a row is borrowed from the stream.
#[derive(Clone)]
pub struct Feedback(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    received: Lsn,
    confirmed: Lsn,
    reply_is_due: bool,
    closing: bool,
    last_sent: Instant,
    silent_since: Option<Instant>,
}

impl Feedback {
    pub(crate) fn new() -> Self {
        let (received, confirmed, reply_is_due, closing, silent_since) = Default::default();
        let state =
            State { received, confirmed, reply_is_due, closing, last_sent: Instant::now(), silent_since };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Notify::new() }))
    }

    /// Lets Postgres forget every transaction that committed before `lsn`. Never moves backwards.
    pub fn confirm(&self, lsn: Lsn) {
        self.update(|state| state.confirmed = state.confirmed.max(lsn));
    }

    /// Fails once the slot may have passed to another process.
    pub fn ensure_held(&self) -> Result<(), Error> {
        if self.0.state.lock().last_sent.elapsed() < SENDER_TIMEOUT { Ok(()) } else { Err(Error::Suspended) }
    }

    /// When the walsender was last heard from, if the stream has been waiting for it for some seconds.
    pub fn silent_since(&self) -> Option<std::time::Instant> {
        self.0.state.lock().silent_since.map(Into::into)
    }

    pub(crate) fn set_silent_since(&self, since: Option<Instant>) {
        self.0.state.lock().silent_since = since;
    }

    pub(crate) fn handle_keepalive(&self, wal_end: Lsn, reply_requested: bool) {
        self.0.state.lock().received = wal_end;
        if reply_requested {
            self.update(|state| state.reply_is_due = true);
        }
    }

    pub(crate) fn close(&self) {
        self.update(|state| state.closing = true);
    }

    pub(crate) async fn report(self, mut socket: impl AsyncWrite + Unpin) -> Result<(), Error> {
        loop {
            // An idle server sends nothing unasked, so a dead link would look like an idle one.
            let reply_requested = timeout(STATUS_INTERVAL, self.0.changed.notified()).await.is_err();
            self.ensure_held()?;
            let (frames, closing) = self.0.state.lock().poll_frames(reply_requested);
            socket.write_all(&frames).await?;
            socket.flush().await?;
            if closing {
                return Ok(());
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.0.state.lock());
        self.0.changed.notify_one();
    }
}

impl State {
    fn poll_frames(&mut self, reply_requested: bool) -> (Vec<u8>, bool) {
        self.last_sent = Instant::now();
        let received = self.received;
        let mut frames = StatusUpdate { received, flushed: self.confirmed, reply_requested }.frame();
        if std::mem::take(&mut self.reply_is_due) {
            // A server that is shutting down waits until all it sent is flushed, unless the client
            // names no flush position. That answer releases it and confirms nothing.
            frames.extend(StatusUpdate { received, flushed: Lsn(0), reply_requested: false }.frame());
        }
        if self.closing {
            frames.extend(TERMINATE);
        }
        (frames, self.closing)
    }
}

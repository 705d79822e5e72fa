//! Decides whether an event may be parked, and reports on those that are.

use std::time::{Duration, Instant};

use outboxd_base::{Error, Result};
use outboxd_router::printable;

use crate::parking::{Cause, Obstacle, ParkedIndex, RetryScan};
use crate::{Metrics, Settings};

/// At most this many parked events are logged one by one in each period.
const LOGGED_AT_ONCE: u64 = 20;
const LOG_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct Parking {
    pub(super) index: ParkedIndex,
    pub(super) scan: Option<RetryScan>,
    /// Something has happened that may let a parked event go.
    pub(super) scan_is_due: bool,
    settings: Settings,
    /// How many events have been refused since this time.
    refused: (u64, Instant),
}

impl Parking {
    pub(crate) fn new(index: ParkedIndex, settings: Settings, now: Instant) -> Self {
        Self { index, scan: None, scan_is_due: true, settings, refused: (0, now) }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        let ParkedIndex { events, bytes, .. } = self.index;
        events > 0 && (events >= self.settings.max_parked_events || bytes >= self.settings.max_parked_bytes)
    }

    /// Counts an event of `size` bytes as parked, unless the configuration forbids that.
    pub(super) fn admit(
        &mut self,
        Obstacle { cause, reason, id, address }: &Obstacle,
        size: usize,
    ) -> Result<()> {
        let id = || printable(id.as_deref().unwrap_or(b"without an id"));
        if matches!(cause, Cause::Refused | Cause::Topic) && !self.settings.may_park {
            return Err(Error::Failed(format!(
                "event {} cannot be sent: {reason}. It stays unconfirmed: mend the cause, or set parking.enabled = true",
                id()
            )));
        }
        if *cause == Cause::Refused {
            self.refused.0 += 1;
            if self.refused.0 <= LOGGED_AT_ONCE {
                tracing::warn!(id = id(), reason, "parked an event; see `outboxd parked list`");
            }
        }
        self.index.add(address, size);
        Ok(())
    }

    pub(super) fn report(&mut self, metrics: &Metrics, now: Instant) {
        if now - self.refused.1 >= LOG_PERIOD
            && let events @ 1.. =
                std::mem::replace(&mut self.refused, (0, now)).0.saturating_sub(LOGGED_AT_ONCE)
        {
            tracing::warn!(events, "parked more events; see `outboxd parked list`");
        }
        let ParkedIndex { events, bytes, .. } = self.index;
        metrics.parked_events.set(events as i64);
        metrics.parked_bytes.set(bytes as i64);
        let trouble = self.is_full().then(|| {
            format!(
                "the relay has stopped advancing: {events} events ({bytes} bytes) are parked, which reaches \
                 parking.max_events or parking.max_size; see `outboxd parked list`"
            )
        });
        if metrics.set_trouble(trouble.clone())
            && let Some(trouble) = trouble
        {
            tracing::error!("{trouble}");
        }
    }
}

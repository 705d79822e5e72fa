//! Keeps work that only reads the database from running while nothing there changes.

use std::time::{Duration, Instant};

use outboxd_engine::{Metrics, Role};
use tokio::time::sleep;

const POLL: Duration = Duration::from_secs(1);

/// The pause between two passes of such work.
#[derive(Default)]
pub(crate) struct Rest {
    /// The leader's count of changes when the last pass began.
    seen: u64,
}

impl Rest {
    /// Waits for `least`, and then for a change that the last pass may have missed. Not everything shows in the
    /// log, so it waits no longer than `most`.
    pub(crate) async fn take(&mut self, metrics: &Metrics, least: Duration, most: Duration) {
        let began = Instant::now();
        sleep(least).await;
        while metrics.role() == Role::Leader && metrics.changes.get() == self.seen && began.elapsed() < most {
            sleep(POLL).await;
        }
        self.seen = metrics.changes.get();
    }
}

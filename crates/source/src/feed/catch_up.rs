//! Decides whether a backlog is worth reading in slices, and what they may take of the database.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_base::{Error, Result};
use outboxd_connect::{Database, Sql};
use outboxd_decoder::{Encoding, Lsn, System};
use outboxd_replication::{LONGEST_REREAD, Plan, Slices, Worker};
use parking_lot::Mutex;
use tokio_postgres::types::Type;

use crate::slot::{self, SlotCopy};

/// For less log than this, the return to the stream costs what the slices gain.
const LEAST_BACKLOG: u64 = 256 << 20;
/// The slot frees no log until the stream is opened again, so a longer backlog is taken in several stretches.
const LONGEST_STRETCH: u64 = 4 << 30;
/// What the stream is left to give while the first slice is decoded.
const HEAD: u64 = 32 << 20;
const FIRST_SLICE: u64 = 64 << 20;
const LARGEST_SLICE: u64 = 256 << 20;
/// So many slots and walsenders stay free for standbys, backups and other relays.
const SPARE: i64 = 2;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(600);

/// How many backends may decode slices. Clones share the memory of a failure, which has to outlast a session.
#[derive(Clone)]
pub struct Workers {
    pub(super) limit: usize,
    failed_at: Arc<Mutex<Option<Instant>>>,
}

impl Workers {
    pub fn new(limit: usize) -> Self {
        Self { limit, failed_at: Arc::default() }
    }

    /// One worker would be no faster than the walsender.
    pub(super) fn may_start(&self) -> bool {
        self.limit > 1 && self.failed_at.lock().is_none_or(|at| at.elapsed() > REST_AFTER_FAILURE)
    }

    pub(super) fn handle_failure(&self, error: &dyn Display) {
        tracing::info!(why = %error, "the backlog cannot be read in slices, so the stream gives it");
        *self.failed_at.lock() = Some(Instant::now());
    }

    /// Lets a slot free the log that was confirmed while its walsender stood still. The next walsender would read
    /// all of that again, several times more slowly. The slot must not be in use, and its position stays the same.
    pub async fn release_log(&self, sql: &Sql, name: &str) -> Result<()> {
        let slot = slot::find(sql, name).await?;
        let Some((restart, confirmed)) = slot.and_then(|it| it.restart.zip(it.confirmed)) else {
            return Ok(());
        };
        let by_slices = LEAST_BACKLOG - HEAD..LONGEST_STRETCH + 2 * LONGEST_REREAD;
        if self.limit > 1
            && advances_safely(sql.version())
            && by_slices.contains(&confirmed.since(restart))
            && let Err(error) = slot::advance(sql, name, confirmed).await
        {
            tracing::debug!(%error, "cannot advance the slot");
        }
        Ok(())
    }
}

/// Until May 2025, advancing a slot could let vacuum remove catalog rows that an open transaction still needed.
fn advances_safely(version: u32) -> bool {
    [14_0018, 15_0013, 16_0009, 17_0005]
        .iter()
        .all(|fixed| fixed / 1_0000 != version / 1_0000 || version >= *fixed)
}

/// What a stream reads, so that slices can read the same.
#[derive(Clone)]
pub(super) struct Subscription {
    pub(super) server: Database,
    pub(super) system: System,
    pub(super) slot: String,
    pub(super) publication: String,
    pub(super) encoding: Option<Encoding>,
}

impl Subscription {
    /// Slices from a little after `reached`, of which the first is ready to be read. `None` if there is too little
    /// log before `until`.
    pub(super) async fn slices(
        self,
        most_workers: usize,
        reached: Lsn,
        until: Lsn,
    ) -> Result<Option<Slices>> {
        let sql = self.server.sql("outboxd").await?;
        let Capacity { end, restart, free } = Capacity::read(&sql, &self.slot).await?;
        let (start, end) = (Lsn(reached.0 + HEAD), end.min(until).min(Lsn(reached.0 + LONGEST_STRETCH)));
        if end.since(reached) < LEAST_BACKLOG || reached.since(restart) > LONGEST_REREAD {
            return Ok(None);
        }
        let count = most_workers.min((free - SPARE).max(0) as usize);
        if !advances_safely(sql.version()) {
            return Err(Error::Failed("that takes a release of Postgres from May 2025 or later".into()));
        } else if count < 2 {
            return Err(Error::Failed("too few of max_replication_slots or max_wal_senders are free".into()));
        }
        let mut workers = Vec::new();
        for _ in 0..count {
            let SlotCopy { name, from, connection } = SlotCopy::take(&sql, &self.slot).await?;
            let (theirs, ours) = (connection.system(), &self.system);
            if theirs.id != ours.id || theirs.history.current() != ours.history.current() {
                return Err(Error::Transient("another server has answered".into()));
            } else if from > start {
                // The stream has been quicker, and Postgres would skip to the slot's position without a word.
                return Ok(None);
            }
            workers.push(Worker::new(connection, &name, &self.publication, self.encoding.is_some()).await?);
        }
        let plan = Plan::new(start..end, FIRST_SLICE, LARGEST_SLICE);
        let mut slices = Slices::start(workers, plan, self.encoding);
        slices.fill().await?;
        Ok(Some(slices))
    }
}

struct Capacity {
    /// How far the walsender would send.
    end: Lsn,
    restart: Lsn,
    /// Slots or walsenders, whichever are fewer.
    free: i64,
}

impl Capacity {
    async fn read(sql: &Sql, slot: &str) -> Result<Self> {
        // The walsender of a failover slot sends nothing that these standbys lack. A copy of it would not wait.
        let query = "SELECT least(pg_current_wal_flush_lsn(), (SELECT min(coalesce(restart_lsn, '0/0'))
                    FROM string_to_table(translate(current_setting('synchronized_standby_slots', true), '\" ', ''), ',') name
                    LEFT JOIN pg_replication_slots ON slot_name = lower(name))),
                restart_lsn,
                least(current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
                      current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication))
            FROM pg_replication_slots WHERE slot_name = $1";
        let row = sql.query_typed_one(query, &[(&slot, Type::TEXT)]).await?;
        Ok(Self { end: row.try_get(0)?, restart: row.try_get(1)?, free: row.try_get(2)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_releases_with_the_fix_advance_safely() {
        assert!([14_0018, 15_0018, 17_0005, 18_0000].into_iter().all(advances_safely));
        assert!(![14_0017, 15_0012, 16_0008, 17_0004].into_iter().any(advances_safely));
    }
}

//! The writes that set a pipeline up, change it or recover it. Most need the set-up lock.

use std::ops::Range;

use jiff::Timestamp;
use outboxd_base::Result;
use outboxd_connect::quote_literal;
use outboxd_decoder::{Lsn, System};
use outboxd_engine::NextPublication;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_postgres::types::{Json, PgLsn};

use crate::{Sample, Store};

/// The events of the last recovery, which count as the first of the replay window that it has started.
///
/// A recovery stages what the log could no longer give, so the log holds nothing to compare those events with.
/// Their rows therefore stay in the backfill after they are sent, until the window moves on. They must not stay
/// longer: `verify` could not see the events between them and the window, and might repair a stale value.
#[derive(Debug, Serialize, Deserialize)]
pub struct Recovered {
    pub at: Timestamp,
    /// Where the stream resumed.
    pub position: Lsn,
    /// The rows of the backfill that hold the events, while they are kept.
    pub kept: Option<Range<u64>>,
}

impl Store<'_> {
    /// Takes the set-up lock, which keeps other processes from setting up, recovering or leading this pipeline
    /// until [`Self::unlock`] or the end of the connection. `false` if one of them is at it.
    pub async fn try_lock(self) -> Result<bool> {
        self.scalar("SELECT pg_try_advisory_lock(hashtext('outboxd'), hashtext($1))", &[]).await
    }

    pub async fn unlock(self) -> Result<()> {
        self.execute("SELECT pg_advisory_unlock(hashtext('outboxd'), hashtext($1))", &[]).await
    }

    /// Records the intent to set up. The slot and the publication each come with whether they are adopted.
    pub async fn register(self, id: &str, slot: (&str, bool), publication: (&str, bool)) -> Result<()> {
        let insert = "INSERT INTO outboxd.pipeline AS p (name, id, slot, slot_adopted, publication, publication_adopted, table_starts)
            VALUES ($1, $2, $3, $4, $5, $6, '[]') ON CONFLICT (name) DO UPDATE SET slot = $3, slot_adopted = $4, publication = $5,
                publication_adopted = $6 AND (p.publication_adopted OR p.publication <> $5)";
        self.execute(insert, &[&id, &slot.0, &slot.1, &publication.0, &publication.1]).await
    }

    /// Makes the pipeline ready to stream from `start`, which is where its slot stands, and ends any lease.
    /// Take `fingerprint` and `sample` before creating the slot.
    pub async fn restart_at(
        self,
        system: &System,
        start: Lsn,
        fingerprint: &Value,
        sample: Sample,
    ) -> Result<()> {
        let changes = "ready = true, system_id = $2, timeline = $3, lsn = $4, ordinal = 0, fingerprint = $5,
            stored_at = now(), stored_by = 0, term = 0, gap = NULL, trouble = NULL";
        let timeline = i64::from(system.history.current());
        self.update(changes, &[&system.id, &timeline, &PgLsn::from(start.0), fingerprint]).await?;
        self.append_history(sample).await
    }

    /// Makes these the pipeline's outboxes, and ends any lease. One that has left the set is protected again if
    /// it comes back.
    pub async fn set_outboxes(self, fingerprint: &Value, prefixes: &[String], names: &[&str]) -> Result<()> {
        let changes = "fingerprint = $2, prefixes = $3, term = 0,
            forgotten = ARRAY(SELECT unnest(forgotten) INTERSECT SELECT unnest($4::text[]))";
        self.update(changes, &[fingerprint, &prefixes, &names]).await
    }

    /// Moves what is stored about renamed tables from their old names to their new ones.
    pub async fn rename_outboxes(self, renamed: &[(String, String)]) -> Result<()> {
        for (from, to) in renamed {
            for table in ["backfill", "swept", "unmarked", "parked", "dropped"] {
                let update =
                    format!("UPDATE outboxd.{table} SET outbox = $3 WHERE pipeline = $1 AND outbox = $2");
                self.execute(&update, &[from, to]).await?;
            }
        }
        Ok(())
    }

    /// Lets a configuration leave the outbox out. It stays in the set until a relay without it leads.
    pub async fn forget_outbox(self, name: &str) -> Result<()> {
        self.update("forgotten = array_remove(forgotten, $2) || $2::text", &[&name]).await
    }

    pub async fn set_table_starts(self, starts: &Value) -> Result<()> {
        self.update("table_starts = $2", &[starts]).await
    }

    pub async fn set_next_publication(self, next: &NextPublication) -> Result<()> {
        self.update("next_publication = $2", &[&Json(next)]).await
    }

    /// Records the gap unless one stands already, and ends any lease.
    pub async fn begin_recovery(self, reason: &str) -> Result<()> {
        self.update("gap = coalesce(gap, $2), term = 0, next_publication = NULL", &[&reason]).await
    }

    /// After a recovery, transaction ids and positions may be another cluster's. Every transaction that the
    /// pending marks could name has ended by then. With `ids_too`, the relay takes each sequence as it finds it.
    pub async fn forget_transactions(self, ids_too: bool) -> Result<()> {
        self.update("sequences = CASE WHEN $2 THEN '{}' ELSE sequences END", &[&ids_too]).await?;
        self.execute("UPDATE outboxd.unmarked SET xid = NULL WHERE pipeline = $1", &[]).await
    }

    pub async fn set_own_slot(self, slot: &str) -> Result<()> {
        self.update("slot = $2, slot_adopted = false", &[&slot]).await
    }

    /// Call this in the transaction that stages the events.
    pub async fn set_recovered(self, recovered: &Recovered) -> Result<()> {
        self.update("recovery = $2", &[&Json(recovered)]).await
    }

    /// No replay may start before the stored position from now on.
    pub async fn raise_window_floor(self) -> Result<()> {
        self.update("window_floor = lsn", &[]).await
    }

    pub async fn set_gap(self, reason: Option<&str>) -> Result<()> {
        self.update("gap = $2", &[&reason]).await
    }

    /// The SQL that removes all of a pipeline's state.
    pub fn removal(name: &str) -> String {
        format!("DELETE FROM outboxd.pipeline WHERE name = {}", quote_literal(name))
    }
}

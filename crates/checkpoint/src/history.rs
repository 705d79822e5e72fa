//! Past checkpoints, each with a sample that relates log positions to transaction ids.

use jiff::Timestamp;
use outboxd_base::Result;
use outboxd_connect::from_row;
use outboxd_decoder::Lsn;
use outboxd_engine::Position;
use tokio_postgres::types::{PgLsn, Type};
use tokio_postgres::{Client, Row};

use crate::store::read_position;
use crate::{Lease, Store};

/// A transaction that commits at or past `lsn` has an id at or above `xmin`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sample {
    /// With its epoch, so it never wraps.
    pub xmin: i64,
    pub lsn: Lsn,
}

impl Sample {
    pub async fn take(sql: &Client) -> Result<Self> {
        // The statement's snapshot is taken before it runs, so before the position is read.
        let query = "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint AS sample_xmin,
            pg_current_wal_insert_lsn() AS sample_lsn";
        Self::from_row(&sql.query_typed_one(query, &[]).await?)
    }

    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self { xmin: row.try_get("sample_xmin")?, lsn: row.try_get("sample_lsn")? })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Checkpoint {
    pub stored_at: Timestamp,
    pub system_id: String,
    pub timeline: u32,
    pub position: Position,
    pub sample: Sample,
}

impl Checkpoint {
    /// The log had got at least this far by `stored_at`, so later commits lie at or past it.
    pub fn log_end(&self) -> Lsn {
        self.sample.lsn.max(self.position.lsn)
    }
}

impl Store<'_> {
    /// Newest first. Thinning keeps it to some thousand rows.
    pub async fn history(self) -> Result<Vec<Checkpoint>> {
        let query =
            "SELECT stored_at, system_id, timeline, lsn, ordinal, sample_xmin::text::bigint, sample_lsn
            FROM outboxd.checkpoint WHERE pipeline = $1 ORDER BY seq DESC";
        let checkpoint = |row: &Row| {
            let (timeline, position) =
                (row.try_get::<_, i64>("timeline")? as u32, read_position(row)?.unwrap_or_default());
            Ok(
                from_row!(row, Checkpoint { stored_at, system_id; timeline, position, sample: Sample::from_row(row)? }),
            )
        };
        self.query(query, &[]).await?.iter().map(checkpoint).collect()
    }

    /// Where the pipeline stood in this cluster's log at `time`.
    pub async fn position_at(self, time: Timestamp) -> Result<Option<Lsn>> {
        let query = "SELECT c.lsn FROM outboxd.checkpoint c
            JOIN outboxd.pipeline p ON p.name = c.pipeline AND p.system_id = c.system_id
            WHERE p.name = $1 AND c.stored_at <= $2 ORDER BY c.seq DESC LIMIT 1";
        self.scalar(query, &[&time]).await
    }

    /// Whether `lsn` has passed what was the end of the log a moment ago.
    pub async fn keeps_up(self, lsn: Lsn) -> Result<bool> {
        let query = "SELECT true FROM outboxd.checkpoint
            WHERE pipeline = $1 AND stored_at > now() - interval '2s' AND sample_lsn <= $2 LIMIT 1";
        self.scalar(query, &[&PgLsn::from(lsn.0)]).await
    }

    /// When the first checkpoint was stored, and by which transaction.
    pub async fn first_checkpoint(self) -> Result<Option<(Timestamp, i64)>> {
        let query = "SELECT stored_at, oldest + ((xmin::text::bigint - oldest) & 4294967295)
            FROM outboxd.checkpoint, LATERAL (SELECT sample_xmin::text::bigint) sample(oldest)
            WHERE pipeline = $1 ORDER BY seq LIMIT 1";
        self.query(query, &[]).await?.pop().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).transpose()
    }

    /// Adds the pipeline's current position to its history.
    pub(crate) async fn append_history(self, Sample { xmin, lsn }: Sample) -> Result<()> {
        let insert = "INSERT INTO outboxd.checkpoint (pipeline, system_id, timeline, lsn, ordinal, sample_xmin, sample_lsn)
            SELECT name, system_id, timeline, lsn, ordinal, $2::text::xid8, $3 FROM outboxd.pipeline WHERE name = $1";
        let lsn = PgLsn::from(lsn.0);
        self.sql
            .execute_typed(insert, &[(&self.name, Type::TEXT), (&xmin, Type::INT8), (&lsn, Type::PG_LSN)])
            .await?;
        Ok(())
    }
}

impl Lease {
    /// Keeps every checkpoint for 10 minutes, then the first of each minute for 2 days, of each hour
    /// for 30 days, and of each day after that. The first and last of each timeline always stay.
    pub async fn thin_history(&self, sql: &Client) -> Result<()> {
        let delete = "DELETE FROM outboxd.checkpoint WHERE pipeline = $1 AND seq IN (
            SELECT seq FROM (
                SELECT seq, stored_at, max(seq) OVER (PARTITION BY system_id, timeline) AS last,
                    min(seq) OVER (PARTITION BY system_id, timeline, date_trunc(CASE
                        WHEN stored_at > now() - interval '2 days' THEN 'minute'
                        WHEN stored_at > now() - interval '30 days' THEN 'hour'
                        ELSE 'day' END, stored_at)) AS first
                FROM outboxd.checkpoint WHERE pipeline = $1) aged
            WHERE stored_at < now() - interval '10 minutes' AND seq NOT IN (first, last))";
        self.store(sql).execute(&format!("{delete} AND {}", self.condition()), &[]).await
    }
}

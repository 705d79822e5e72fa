//! Past checkpoints, each with a sample that relates log positions to transaction ids.

use jiff::Timestamp;
use outboxd_decoder::Lsn;
use tokio_postgres::types::{PgLsn, Type};
use tokio_postgres::{Client, Error, Row};

use crate::{Position, read_lsn, read_position};

/// A transaction that commits at or past `lsn` has an id at or above `xmin`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sample {
    /// With its epoch, so it never wraps.
    pub xmin: i64,
    pub lsn: Lsn,
}

impl Sample {
    pub async fn take(sql: &Client) -> Result<Self, Error> {
        // The statement's snapshot is taken before it runs, so before the position is read.
        let query = "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint AS sample_xmin,
            pg_current_wal_insert_lsn() AS sample_lsn";
        Self::from_row(&sql.query_typed_one(query, &[]).await?)
    }

    fn from_row(row: &Row) -> Result<Self, Error> {
        Ok(Self { xmin: row.try_get("sample_xmin")?, lsn: read_lsn(row, "sample_lsn")?.unwrap_or_default() })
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

/// Adds the pipeline's current position to its history.
pub async fn append(sql: &Client, name: &str, sample: Sample) -> Result<(), Error> {
    let insert = "INSERT INTO outboxd.checkpoint (pipeline, system_id, timeline, lsn, ordinal, sample_xmin, sample_lsn)
        SELECT name, system_id, timeline, lsn, ordinal, $2::text::xid8, $3 FROM outboxd.pipeline WHERE name = $1";
    let lsn = PgLsn::from(sample.lsn.0);
    sql.execute_typed(insert, &[(&name, Type::TEXT), (&sample.xmin, Type::INT8), (&lsn, Type::PG_LSN)])
        .await?;
    Ok(())
}

/// Newest first. Thinning keeps it to some thousand rows.
pub async fn list(sql: &Client, name: &str) -> Result<Vec<Checkpoint>, Error> {
    let query = "SELECT stored_at, system_id, timeline, lsn, ordinal, sample_xmin::text::bigint, sample_lsn
        FROM outboxd.checkpoint WHERE pipeline = $1 ORDER BY seq DESC";
    let checkpoint = |row: &Row| {
        Ok(Checkpoint {
            stored_at: row.try_get("stored_at")?,
            system_id: row.try_get("system_id")?,
            timeline: row.try_get::<_, i64>("timeline")? as u32,
            position: read_position(row)?.unwrap_or_default(),
            sample: Sample::from_row(row)?,
        })
    };
    sql.query(query, &[&name]).await?.iter().map(checkpoint).collect()
}

/// Where the pipeline stood in this cluster's log at `time`.
pub async fn position_at(sql: &Client, name: &str, time: Timestamp) -> Result<Option<Lsn>, Error> {
    let query = "SELECT c.lsn FROM outboxd.checkpoint c
        JOIN outboxd.pipeline p ON p.name = c.pipeline AND p.system_id = c.system_id
        WHERE p.name = $1 AND c.stored_at <= $2 ORDER BY c.seq DESC LIMIT 1";
    sql.query_opt(query, &[&name, &time]).await?.map_or(Ok(None), |row| read_lsn(&row, "lsn"))
}

/// Keeps every checkpoint for 10 minutes, then the first of each minute for 2 days, of each hour
/// for 30 days, and of each day after that. The first and last of each timeline always stay.
pub async fn thin(sql: &Client, name: &str) -> Result<u64, Error> {
    let delete = "DELETE FROM outboxd.checkpoint WHERE pipeline = $1 AND seq IN (
        SELECT seq FROM (
            SELECT seq, stored_at, max(seq) OVER (PARTITION BY system_id, timeline) AS last,
                min(seq) OVER (PARTITION BY system_id, timeline, date_trunc(CASE
                    WHEN stored_at > now() - interval '2 days' THEN 'minute'
                    WHEN stored_at > now() - interval '30 days' THEN 'hour'
                    ELSE 'day' END, stored_at)) AS first
            FROM outboxd.checkpoint WHERE pipeline = $1) aged
        WHERE stored_at < now() - interval '10 minutes' AND seq NOT IN (first, last))";
    sql.execute(delete, &[&name]).await
}

//! The rows that sweeps have placed in the log, kept in `outboxd.swept`.

use std::sync::Arc;

use jiff::Timestamp;
use outboxd_base::{Error, Result};
use outboxd_connect::Sql;
use outboxd_decoder::{Lsn, Origin};
use outboxd_engine::{Chunk, Chunks, Shapes};
use outboxd_router::Column;
use tokio_postgres::Client;
use tokio_postgres::types::{Json, PgLsn, Type};

use crate::{Lease, Store};

/// Reads the chunks of some outboxes.
pub struct Swept<S> {
    sql: Arc<Sql>,
    pipeline: String,
    outboxes: Vec<String>,
    shapes: S,
}

impl<S> Swept<S> {
    /// `outboxes` are all the names that they are stored under.
    pub async fn new(sql: Arc<Sql>, pipeline: &str, outboxes: Vec<String>, shapes: S) -> Result<Self> {
        // A command can run before a relay of this version has led.
        let is_upgraded = Store { sql: &sql, name: pipeline }.is_upgraded().await?;
        Ok(Self {
            sql,
            pipeline: pipeline.to_owned(),
            outboxes: if is_upgraded { outboxes } else { Vec::new() },
            shapes,
        })
    }
}

impl<S: Shapes> Chunks for Swept<S> {
    async fn first_from(&mut self, lsn: Lsn) -> Result<Option<Chunk>> {
        if self.outboxes.is_empty() {
            return Ok(None);
        }
        let query =
            "SELECT outbox, columns, tuples, timeline, lsn, xid::text::bigint, swept_at FROM outboxd.swept
            WHERE pipeline = $1 AND lsn >= $2 AND outbox = ANY ($3) ORDER BY lsn LIMIT 1";
        let mut rows =
            self.sql.query_cached(query, &[&self.pipeline, &PgLsn::from(lsn.0), &self.outboxes]).await?;
        let Some(row) = rows.pop() else { return Ok(None) };
        let Json::<Vec<Column>>(columns) = row.try_get(1)?;
        let shape = self.shapes.stored_shape(row.try_get(0)?, &columns).map_err(|why| {
            Error::Config(format!(
                "rows that became due cannot be sent: {why}; use the earlier mapping for them"
            ))
        })?;
        let origin = Origin {
            commit_lsn: row.try_get(4)?,
            ordinal: 0,
            xid: row.try_get::<_, i64>(5)? as u32,
            committed_at: row.try_get::<_, Timestamp>(6)?.as_microsecond(),
        };
        let tuples = lz4_flex::block::decompress_size_prepended(row.try_get(2)?).map_err(Error::damaged)?;
        Ok(Some(Chunk { shape, timeline: row.try_get::<_, i64>(3)? as u32, origin, tuples }))
    }
}

/// The steps of one transaction, in their order.
impl Lease {
    pub async fn begin_sweep(&self, sql: &Client) -> Result<()> {
        Ok(sql.batch_execute("BEGIN; SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = 0").await?)
    }

    /// `tuples` is pgoutput's TupleData, back to back.
    pub async fn add_chunk(
        &self,
        sql: &Client,
        outbox: &str,
        columns: &[Column],
        tuples: &[u8],
    ) -> Result<()> {
        let insert = "INSERT INTO outboxd.swept (pipeline, outbox, columns, tuples) VALUES ($1, $2, $3, $4)";
        self.store(sql)
            .execute(insert, &[&outbox, &Json(columns), &lz4_flex::block::compress_prepend_size(tuples)])
            .await
    }

    /// Fails unless the lease holds, and keeps it from ending before the commit.
    pub async fn lock(&self, sql: &Client) -> Result<()> {
        let lock = "SELECT FROM outboxd.pipeline WHERE name = $1 AND term = $2 FOR NO KEY UPDATE";
        let held = sql.query_typed_opt(lock, &[(&self.name, Type::TEXT), (&self.term, Type::INT8)]).await?;
        held.map(drop).ok_or_else(Error::lease_lost)
    }

    /// Gives the new chunks positions at the end of the log, two bytes apart. This update writes more log than that for
    /// each, so the commit lies past them all.
    pub async fn place_chunks(&self, sql: &Client) -> Result<()> {
        let place = "UPDATE outboxd.swept s SET timeline = $2, swept_at = (SELECT clock_timestamp()),
                lsn = (SELECT pg_current_wal_insert_lsn()) + (2 * n - 1)::numeric
            FROM (SELECT seq, row_number() OVER (ORDER BY seq) FROM outboxd.swept WHERE pipeline = $1 AND lsn IS NULL) new(seq, n)
            WHERE s.pipeline = $1 AND s.seq = new.seq";
        self.store(sql).execute(place, &[&i64::from(self.timeline)]).await
    }
}

impl Lease {
    /// Deletes the chunks that neither the leader nor a replay will read again. A replay that is under way has a
    /// temporary slot, and may be behind the window's start.
    pub async fn discard_swept(&self, sql: &Client, window_start: Option<Lsn>) -> Result<()> {
        let delete = "DELETE FROM outboxd.swept WHERE pipeline = $1 AND lsn < (
            SELECT least(lsn, $2, (SELECT min(restart_lsn) FROM pg_replication_slots WHERE temporary AND database = current_database()))
            FROM outboxd.pipeline WHERE name = $1 AND term = $3)";
        self.store(sql).execute(delete, &[&window_start.map(|lsn| PgLsn::from(lsn.0)), &self.term]).await
    }
}

impl Store<'_> {
    /// For a recovery, after which their positions mean nothing. The rows of unsent ones are still pending.
    pub async fn abandon_swept(self) -> Result<()> {
        self.execute("DELETE FROM outboxd.swept WHERE pipeline = $1", &[]).await
    }
}

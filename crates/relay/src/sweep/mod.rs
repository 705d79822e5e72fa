//! The tables' side of the engine's sweep: it finds the rows that have become due, and copies them to the store.

mod look;
mod queries;

use std::sync::Arc;
use std::time::Instant;

use outboxd_base::Result;
use outboxd_checkpoint::{Lease, Sample};
use outboxd_config::Config;
use outboxd_connect::Database;
use outboxd_decoder::{Lsn, tuple};
use outboxd_engine::alarms::Alarms;
use outboxd_engine::{Item, Look, Source, Sweeper};
use outboxd_source::{Outboxes, Rows};

use self::look::Tables;
use self::queries::Queries;
use crate::Deployment;

const CHUNK_BYTES: usize = 512 << 10;
/// The timeouts keep a sweep from delaying a migration, and free the locks of a frozen leader.
const SETTINGS: &str = "SET synchronous_commit = off; SET lock_timeout = '250ms'; SET jit = off;
    SET idle_in_transaction_session_timeout = '15s'; SET enable_seqscan = off; SET enable_bitmapscan = off";

pub struct Sweep {
    config: Arc<Config>,
    name: String,
    server: Database,
    lease: Lease,
    tables: Tables,
    /// A step takes these out while it works. So after a failure they are closed, which ends their transactions.
    reader: Option<Deployment>,
    writer: Option<Deployment>,
}

impl Sweep {
    /// `None` if no outbox is polled.
    pub(crate) fn new(
        deployment: &Deployment,
        lease: Lease,
        outboxes: &Outboxes,
        publication: &str,
        alarms: Alarms,
    ) -> Option<Self> {
        let tables = Some(Tables::new(outboxes, publication, alarms)).filter(|it| !it.watches.is_empty())?;
        let (config, name, server) =
            (deployment.config.clone(), deployment.name.clone(), deployment.sql.server().clone());
        Some(Self { config, name, server, lease, tables, reader: None, writer: None })
    }

    async fn connect(&self, known: Option<Deployment>) -> Result<Deployment> {
        if let Some(known) = known.filter(|known| !known.sql.is_closed()) {
            return Ok(known);
        }
        let sql = self.server.sql("outboxd-sweep").await?;
        sql.batch_execute(SETTINGS).await?;
        Ok(Deployment { config: self.config.clone(), name: self.name.clone(), sql })
    }

    /// Whether any of a table's noted rows is as it was. Usually the stream has sent them all.
    async fn remains(&self, reader: &Deployment, index: usize) -> Result<bool> {
        let watch = &self.tables.watches[index];
        let Some(queries) = watch.queries.as_ref().filter(|_| !watch.versions.is_empty()) else {
            return Ok(false);
        };
        Ok(reader.sql.query_typed_one(&queries.any_of(&watch.versions), &[]).await?.try_get(0)?)
    }

    /// Both connections are in a transaction. The reader's has one snapshot, so a row cannot slip from the parked
    /// events to the pending marks unseen. Returns the versions that it copied.
    async fn copy_table(&self, reader: &Deployment, writer: &Deployment, index: usize) -> Result<Vec<i64>> {
        let watch = &self.tables.watches[index];
        let (Some(known), Some(queries)) = (self.tables.outboxes.get(&watch.name), &watch.queries) else {
            return Ok(Vec::new());
        };
        // From here until the rows have their position, no migration can change what they mean.
        reader.sql.batch_execute(&format!("SELECT FROM ONLY {} LIMIT 0", queries.table)).await?;
        let outbox = known.resolve_again(&writer.sql).await?;
        let queries =
            Queries::new(&reader.sql, reader.store(), &outbox, &watch.name, &self.tables.publication).await?;
        queries.ensure_parked_are_known(reader.store(), known).await?;
        let unmarked = queries.unmarked(reader.store(), known).await?;
        let mut versions = Vec::new();
        for query in queries.locks(&unmarked, &watch.versions) {
            versions.extend(reader.sql.query_scalar::<i64, _>(&query, &[]).await?);
        }
        let (columns, mut rows) = (outbox.current_shape()?.columns.clone(), Rows::default());
        for query in queries.rows(&outbox.select_list(), &versions) {
            rows = rows.and(&reader.sql, &outbox, &query).await?;
        }
        let (mut tuples, mut has_more) = (Vec::new(), true);
        while has_more {
            has_more = rows.fill().await?;
            while tuples.len() < CHUNK_BYTES
                && let Some(item) = rows.next().await?
            {
                if let Item::Event(event) = item {
                    tuple::encode(event.row.iter().copied(), &mut tuples);
                }
            }
            if tuples.len() >= CHUNK_BYTES || !has_more && !tuples.is_empty() {
                self.lease
                    .add_chunk(&writer.sql, &watch.name, &columns, &std::mem::take(&mut tuples))
                    .await?;
            }
        }
        Ok(versions)
    }
}

impl Sweeper for Sweep {
    async fn look(&mut self, has_log_moved: bool) -> Result<Look> {
        let reader = self.reader.take();
        let reader = self.connect(reader).await?;
        let has_noted = self.tables.look(&reader, has_log_moved).await?;
        let seen_until = if has_noted { Some(Sample::take(&reader.sql).await?.lsn) } else { None };
        let again_in = self.tables.next_look().map(|at| at.saturating_duration_since(Instant::now()));
        self.reader = Some(reader);
        Ok(Look { seen_until, again_in })
    }

    async fn copy(&mut self) -> Result<bool> {
        let (reader, mut remaining) = (self.reader.take(), Vec::new());
        let reader = self.connect(reader).await?;
        for index in 0..self.tables.watches.len() {
            match self.remains(&reader, index).await {
                Ok(remains) => remaining.extend(remains.then_some(index)),
                Err(error) => self.tables.handle_outcome(&reader, index, Err(error))?,
            }
        }
        if remaining.is_empty() {
            self.reader = Some(reader);
            return Ok(false);
        }
        let (writer, mut copied) = (self.writer.take(), Vec::new());
        let writer = self.connect(writer).await?;
        reader.sql.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
        self.lease.begin_sweep(&writer.sql).await?;
        for index in remaining {
            let outcome = self.copy_table(&reader, &writer, index).await;
            self.tables.watches[index].versions.clear();
            self.tables.handle_outcome(&reader, index, outcome.clone().map(drop))?;
            // The failed table rests now, so the next sweep gets the others.
            copied.push((index, outcome?));
        }
        copied.retain(|(_, versions)| !versions.is_empty());
        let has_copied = !copied.is_empty();
        if has_copied {
            self.lease.lock(&writer.sql).await?;
            copied
                .into_iter()
                .for_each(|(index, versions)| self.tables.watches[index].handle_copied(versions));
        } else {
            reader.sql.batch_execute("ROLLBACK").await?;
            writer.sql.batch_execute("ROLLBACK").await?;
        }
        (self.reader, self.writer) = (Some(reader), Some(writer));
        Ok(has_copied)
    }

    async fn place(&mut self) -> Result<Lsn> {
        let (reader, writer) =
            self.reader.take().zip(self.writer.take()).ok_or_else(outboxd_base::Error::lease_lost)?;
        self.lease.place_chunks(&writer.sql).await?;
        // Marking would skip the rows while they are locked.
        reader.sql.batch_execute("COMMIT").await?;
        writer.sql.batch_execute("COMMIT").await?;
        let end = Sample::take(&writer.sql).await?.lsn;
        (self.reader, self.writer) = (Some(reader), Some(writer));
        Ok(end)
    }
}

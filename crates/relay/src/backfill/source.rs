use std::ops::Range;
use std::sync::Arc;

use outboxd_connect::Database;
use outboxd_decoder::tuple;
use outboxd_router::Column;
use tokio::sync::mpsc;
use tokio_postgres::Client;
use tokio_postgres::types::{Json, Type};
use tokio_util::task::AbortOnDropHandle;

use super::Reporter;
use crate::error::damaged;
use crate::{Deployment, Error, Event, Item, Outboxes, Place, Result, Shape, Source};

/// The staged rows as a source of events. The next chunk is fetched while this one is sent.
pub(crate) struct Backfill {
    chunks: mpsc::Receiver<Result<Chunk>>,
    chunk: Option<Chunk>,
    /// The rows still to give.
    rows: Range<u64>,
    reporter: Reporter,
    _fetcher: AbortOnDropHandle<()>,
}

struct Chunk {
    shape: Arc<Shape>,
    /// Its rows that have not been read, and where in `tuples` the first of them starts.
    rows: Range<u64>,
    offset: usize,
    tuples: Vec<u8>,
}

impl Backfill {
    pub(crate) fn new(deployment: &Deployment, outboxes: &Outboxes, rows: Range<u64>) -> Self {
        let (sender, chunks) = mpsc::channel(1);
        let (server, name, outboxes, wanted) =
            (deployment.sql.server().clone(), deployment.name.clone(), outboxes.clone(), rows.clone());
        let fetcher = tokio::spawn(async move {
            if let Err(error) = fetch_all(&server, &name, &outboxes, wanted, &sender).await {
                // Nobody listens once the session has ended.
                let _ = sender.send(Err(error)).await;
            }
        });
        Self {
            chunks,
            chunk: None,
            rows,
            reporter: Reporter::new(),
            _fetcher: AbortOnDropHandle::new(fetcher),
        }
    }
}

impl Source for Backfill {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        let Some(Chunk { shape, rows, offset, tuples }) = &mut self.chunk else { return Ok(None) };
        let Some(number) = rows.next() else { return Ok(None) };
        let mut rest = &tuples[*offset..];
        let row = tuple::decode(&mut rest).map_err(damaged)?;
        *offset = tuples.len() - rest.len();
        if !self.rows.contains(&number) {
            return Ok(Some(Item::Nothing));
        }
        self.rows.start = number + 1;
        Ok(Some(Item::Event(Event { shape, row, place: Place::Table { row: number } })))
    }

    async fn fill(&mut self) -> Result<bool> {
        if self.rows.is_empty() {
            return Ok(false);
        }
        if self.chunk.as_ref().is_none_or(|chunk| chunk.rows.is_empty()) {
            let chunk = self
                .chunks
                .recv()
                .await
                .ok_or_else(|| Error::Transient("the backfill's reader stopped".into()))?;
            self.chunk = Some(chunk?);
            if self.reporter.is_due() {
                tracing::info!(done = self.rows.start, total = self.rows.end, "backfilling");
            }
        }
        Ok(true)
    }

    fn is_behind(&self) -> bool {
        true
    }
}

async fn fetch_all(
    server: &Database,
    pipeline: &str,
    outboxes: &Outboxes,
    mut rows: Range<u64>,
    chunks: &mpsc::Sender<Result<Chunk>>,
) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let sql = server.sql("outboxd").await?;
    while !rows.is_empty()
        && let Ok(room) = chunks.reserve().await
    {
        let chunk = fetch(&sql, pipeline, outboxes, rows.start).await?;
        rows.start = chunk.rows.end;
        room.send(Ok(chunk));
    }
    Ok(())
}

async fn fetch(sql: &Client, pipeline: &str, outboxes: &Outboxes, row: u64) -> Result<Chunk> {
    let query = "SELECT first_row, end_row, outbox, columns, tuples FROM outboxd.backfill
        WHERE pipeline = $1 AND end_row > $2 ORDER BY end_row LIMIT 1";
    let found = sql.query_typed_opt(query, &[(&pipeline, Type::TEXT), (&(row as i64), Type::INT8)]).await?;
    let missing = || Error::gap(format!("row {row} of the backfill is missing from outboxd.backfill"));
    let found = found.ok_or_else(missing)?;
    let rows = found.try_get::<_, i64>(0)? as u64..found.try_get::<_, i64>(1)? as u64;
    if !rows.contains(&row) {
        return Err(missing());
    }
    let Json::<Vec<Column>>(columns) = found.try_get(3)?;
    let shape = outboxes.stored_shape(found.try_get(2)?, &columns).map_err(|why| {
        Error::Config(format!("the backfill cannot go on: {why}; restore its configuration until it is done"))
    })?;
    let tuples = lz4_flex::block::decompress_size_prepended(found.try_get(4)?).map_err(damaged)?;
    Ok(Chunk { shape, rows, offset: 0, tuples })
}

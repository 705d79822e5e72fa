use std::ops::Range;
use std::sync::Arc;

use outboxd_base::{Error, Result, Runtime, Task, Tokio};
use outboxd_connect::Database;
use outboxd_decoder::tuple;
use outboxd_engine::{Event, Item, Place, Shape, Shapes, Source};
use outboxd_router::Column;
use tokio::sync::mpsc;
use tokio_postgres::types::Json;

use super::Reporter;
use crate::Store;

/// The staged rows as a source of events. The next chunk is fetched while this one is sent.
pub struct Backfill {
    chunks: mpsc::Receiver<Result<Chunk>>,
    chunk: Option<Chunk>,
    /// The rows still to give.
    rows: Range<u64>,
    reporter: Reporter,
    _fetcher: Task<()>,
}

struct Chunk {
    shape: Arc<Shape>,
    /// Its rows that have not been read, and where in `tuples` the first of them starts.
    rows: Range<u64>,
    offset: usize,
    tuples: Vec<u8>,
}

impl Backfill {
    pub fn new(
        server: &Database,
        pipeline: &str,
        shapes: impl Shapes + Send + Sync + 'static,
        rows: Range<u64>,
    ) -> Self {
        let ((sender, chunks), server, name, mut wanted) =
            (mpsc::channel(1), server.clone(), pipeline.to_owned(), rows.clone());
        let fetch_all = async move {
            let mut sql = None;
            while !wanted.is_empty()
                && let Ok(room) = sender.reserve().await
            {
                let chunk = async {
                    let sql = match &mut sql {
                        Some(sql) => sql,
                        none => none.insert(server.sql("outboxd").await?),
                    };
                    fetch(Store { sql, name: &name }, &shapes, wanted.start).await
                };
                let chunk = chunk.await;
                wanted.start = chunk.as_ref().map_or(wanted.end, |chunk| chunk.rows.end);
                room.send(chunk);
            }
        };
        Self { chunks, chunk: None, rows, reporter: Reporter::new(), _fetcher: Tokio::spawn(fetch_all) }
    }
}

impl Source for Backfill {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        let Some(Chunk { shape, rows, offset, tuples }) = &mut self.chunk else { return Ok(None) };
        let Some(number) = rows.next() else { return Ok(None) };
        let mut rest = &tuples[*offset..];
        let row = tuple::decode(&mut rest).map_err(Error::damaged)?;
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
            let stopped = || Error::Transient("the backfill's reader stopped".into());
            let chunk = self.chunks.recv().await.ok_or_else(stopped)?;
            self.chunk = Some(chunk?);
            if self.reporter.is_due() {
                tracing::info!(done = self.rows.start, total = self.rows.end, "backfilling");
            }
        }
        Ok(true)
    }
}

async fn fetch(store: Store<'_>, shapes: &impl Shapes, row: u64) -> Result<Chunk> {
    let query = "SELECT first_row, end_row, outbox, columns, tuples FROM outboxd.backfill
        WHERE pipeline = $1 AND end_row > $2 AND first_row <= $2 ORDER BY end_row LIMIT 1";
    let missing = || Error::gap(format!("row {row} of the backfill is missing from outboxd.backfill"));
    let found = store.query(query, &[&(row as i64)]).await?.pop().ok_or_else(missing)?;
    let rows = found.try_get::<_, i64>(0)? as u64..found.try_get::<_, i64>(1)? as u64;
    let Json::<Vec<Column>>(columns) = found.try_get(3)?;
    let shape = shapes.stored_shape(found.try_get(2)?, &columns).map_err(|why| {
        Error::Config(format!("the backfill cannot go on: {why}; restore its configuration until it is done"))
    })?;
    let tuples = lz4_flex::block::decompress_size_prepended(found.try_get(4)?).map_err(Error::damaged)?;
    Ok(Chunk { shape, rows, offset: 0, tuples })
}

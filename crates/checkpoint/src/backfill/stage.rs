use std::sync::Arc;

use outboxd_base::Result;
use outboxd_decoder::tuple;
use outboxd_engine::{Event, Shape};
use tokio_postgres::types::Json;

use super::Reporter;
use crate::Store;

const CHUNK_BYTES: usize = 512 << 10;

/// Appends rows to a pipeline's backfill. They count once [`Stage::finish`] has run and the transaction has committed.
pub struct Stage<'a> {
    store: Store<'a>,
    shape: Option<Arc<Shape>>,
    tuples: Vec<u8>,
    start: i64,
    chunk_start: i64,
    next_row: i64,
    reporter: Reporter,
}

impl<'a> Stage<'a> {
    /// `store` has to be in a transaction.
    pub async fn begin(store: Store<'a>) -> Result<Self> {
        let start = store
            .scalar("SELECT backfill_total FROM outboxd.pipeline WHERE name = $1 FOR NO KEY UPDATE", &[])
            .await?;
        let (tuples, reporter) = (Vec::new(), Reporter::new());
        Ok(Self { store, shape: None, tuples, start, chunk_start: start, next_row: start, reporter })
    }

    pub async fn push(&mut self, Event { shape, row, .. }: &Event<'_>) -> Result<()> {
        if self.tuples.len() >= CHUNK_BYTES || !self.shape.as_ref().is_some_and(|it| Arc::ptr_eq(it, shape)) {
            self.write_chunk().await?;
            self.shape = Some(Arc::clone(shape));
        }
        tuple::encode(row.iter().copied(), &mut self.tuples);
        self.next_row += 1;
        Ok(())
    }

    /// Returns how many rows were added.
    pub async fn finish(mut self) -> Result<u64> {
        self.write_chunk().await?;
        self.store.update("backfill_total = $2", &[&self.next_row]).await?;
        Ok((self.next_row - self.start) as u64)
    }

    async fn write_chunk(&mut self) -> Result<()> {
        let Some(shape) = self.shape.take() else { return Ok(()) };
        let compressed = lz4_flex::block::compress_prepend_size(&self.tuples);
        self.tuples.clear();
        self.tuples.shrink_to(2 * CHUNK_BYTES);
        let insert = "INSERT INTO outboxd.backfill (pipeline, first_row, end_row, outbox, columns, tuples) VALUES ($1, $2, $3, $4, $5, $6)";
        let (outbox, columns) = (&*shape.outbox, Json(&shape.columns));
        self.store
            .execute(insert, &[&self.chunk_start, &self.next_row, &outbox, &columns, &compressed])
            .await?;
        self.chunk_start = self.next_row;
        if self.reporter.is_due() {
            tracing::info!(rows = self.next_row - self.start, "copying rows to publish");
        }
        Ok(())
    }
}

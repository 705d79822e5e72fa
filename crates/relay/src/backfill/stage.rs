use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use outboxd_connect::{Sql, quote_literal};
use outboxd_decoder::tuple;
use tokio_postgres::types::{Json, Type};
use tokio_postgres::{Client, Transaction};

use super::{Reporter, Streamed};
use crate::{Deployment, Outbox, Result, Shape};

const CHUNK_BYTES: usize = 512 << 10;

/// A connection that sees the database as of a slot's exported snapshot, until it is dropped.
pub(crate) async fn open_snapshot(deployment: &Deployment, snapshot: &str) -> Result<Sql> {
    let reader = deployment.duplicate().await?.sql;
    let begin = format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}; SET LOCAL work_mem = '64MB'",
        quote_literal(snapshot)
    );
    reader.batch_execute(&begin).await?;
    Ok(reader)
}

/// SQL for the rows that a first start publishes.
pub(crate) async fn pending_condition(sql: &Sql, outbox: &Outbox, publication: &str) -> Result<String> {
    Ok(format!("{} AND {}", crate::setup::pending(outbox), outbox.scope(sql, publication).await?))
}

/// Appends rows to a pipeline's backfill. They count once [`Stage::finish`] has run and the transaction has committed.
pub(crate) struct Stage<'a> {
    sql: &'a Client,
    pipeline: &'a str,
    shape: Option<Arc<Shape>>,
    tuples: Vec<u8>,
    start: i64,
    chunk_start: i64,
    next_row: i64,
    reporter: Reporter,
}

impl<'a> Stage<'a> {
    pub(crate) async fn begin(transaction: &'a Transaction<'_>, pipeline: &'a str) -> Result<Self> {
        let sql = transaction.client();
        let total = "SELECT backfill_total FROM outboxd.pipeline WHERE name = $1 FOR NO KEY UPDATE";
        let start = sql.query_one_scalar(total, &[&pipeline]).await?;
        let (tuples, reporter) = (Vec::new(), Reporter::new());
        Ok(Self { sql, pipeline, shape: None, tuples, start, chunk_start: start, next_row: start, reporter })
    }

    /// Copies the outbox's rows that meet `condition` and are not `streamed`, in `order_by` order.
    pub(crate) async fn copy(
        &mut self,
        reader: &Client,
        outbox: &Outbox,
        condition: &str,
        streamed: &mut Streamed,
    ) -> Result<()> {
        let shape = outbox.current_shape()?;
        let mut rows = pin!(outbox.rows(reader, &outbox.query(condition)).await?);
        while let Some(row) = rows.try_next().await? {
            let values = row.values()?;
            if !streamed.take(&shape, &values) {
                self.push(&shape, &values).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn push(&mut self, shape: &Arc<Shape>, row: &[Option<&[u8]>]) -> Result<()> {
        if self.tuples.len() >= CHUNK_BYTES
            || !self.shape.as_ref().is_some_and(|current| Arc::ptr_eq(current, shape))
        {
            self.write_chunk().await?;
            self.shape = Some(shape.clone());
        }
        tuple::encode(row.iter().copied(), &mut self.tuples);
        self.next_row += 1;
        Ok(())
    }

    /// Returns how many rows were added.
    pub(crate) async fn finish(mut self) -> Result<u64> {
        self.write_chunk().await?;
        let update = "UPDATE outboxd.pipeline SET backfill_total = $2 WHERE name = $1";
        self.sql.execute(update, &[&self.pipeline, &self.next_row]).await?;
        Ok((self.next_row - self.start) as u64)
    }

    async fn write_chunk(&mut self) -> Result<()> {
        let Some(shape) = self.shape.take() else { return Ok(()) };
        let compressed = lz4_flex::block::compress_prepend_size(&self.tuples);
        self.tuples.clear();
        self.tuples.shrink_to(2 * CHUNK_BYTES);
        self.sql
            .execute_typed(
                "INSERT INTO outboxd.backfill (pipeline, first_row, end_row, outbox, columns, tuples) VALUES ($1, $2, $3, $4, $5, $6)",
                &[
                    (&self.pipeline, Type::TEXT),
                    (&self.chunk_start, Type::INT8),
                    (&self.next_row, Type::INT8),
                    (&&*shape.outbox, Type::TEXT),
                    (&Json(&shape.columns), Type::JSONB),
                    (&compressed, Type::BYTEA),
                ],
            )
            .await?;
        self.chunk_start = self.next_row;
        if self.reporter.is_due() {
            tracing::info!(rows = self.next_row - self.start, "copying rows to publish");
        }
        Ok(())
    }
}

//! The rows of tables as a source of events. Values come in the same text form as from the log.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use outboxd_base::{Error, Result};
use outboxd_connect::{Sql, quote_literal};
use outboxd_decoder::Encoding;
use outboxd_engine::{Event, Item, Place, Shape, Source};
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::{Outbox, reading_error};

const ROWS_AT_ONCE: usize = 512;

/// Another connection, which sees the database as of an exported snapshot until it is dropped.
pub async fn open_snapshot(sql: &Sql, snapshot: &str) -> Result<Sql> {
    let reader = sql.server().sql("outboxd").await?;
    let begin = format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}; SET LOCAL work_mem = '64MB'",
        quote_literal(snapshot)
    );
    reader.batch_execute(&begin).await?;
    Ok(reader)
}

/// The results of some queries, one after the other. Their connection has to outlive it, and answers nothing
/// else meanwhile.
#[derive(Default)]
pub struct Rows {
    queries: VecDeque<Query>,
    batch: Vec<SimpleQueryMessage>,
    taken: usize,
    given: u64,
    /// The present row, in a database that is not UTF8.
    converted: Vec<Option<Vec<u8>>>,
}

struct Query {
    shape: Arc<Shape>,
    encoding: Option<Encoding>,
    batches: BoxStream<'static, Result<Vec<SimpleQueryMessage>>>,
}

impl Rows {
    /// Adds the rows of a query that selects the outbox's [`Outbox::select_list`].
    pub async fn and(mut self, sql: &Client, outbox: &Outbox, query: &str) -> Result<Self> {
        let (name, messages) = (outbox.name.clone(), sql.simple_query_raw(query).await?);
        let batches =
            messages.try_ready_chunks(ROWS_AT_ONCE).map_err(move |error| reading_error(&name, error.1));
        let (shape, encoding) = (outbox.current_shape()?, outbox.encoding.clone());
        self.queries.push_back(Query { shape, encoding, batches: batches.boxed() });
        Ok(self)
    }

    pub async fn of(sql: &Client, outbox: &Outbox, query: &str) -> Result<Self> {
        Self::default().and(sql, outbox, query).await
    }
}

impl Source for Rows {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        let Some((query, message)) = self.queries.front().zip(self.batch.get(self.taken)) else {
            return Ok(None);
        };
        self.taken += 1;
        let SimpleQueryMessage::Row(row) = message else { return Ok(Some(Item::Nothing)) };
        let values = (0..row.len()).map(|index| row.try_get(index));
        let row = match &query.encoding {
            None => values.map(|value| Ok(value?.map(str::as_bytes))).collect::<Result<_>>()?,
            Some(encoding) => {
                let not_hex =
                    |error| Error::Transient(format!("Postgres sent a value that is not hex: {error}"));
                let convert =
                    |hex: Option<&str>| hex.map(|hex| encoding.selected(hex).map_err(not_hex)).transpose();
                self.converted = values.map(|value| convert(value?)).collect::<Result<_>>()?;
                self.converted.iter().map(Option::as_deref).collect()
            }
        };
        self.given += 1;
        Ok(Some(Item::Event(Event { shape: &query.shape, row, place: Place::Table { row: self.given - 1 } })))
    }

    async fn fill(&mut self) -> Result<bool> {
        while self.taken == self.batch.len() {
            let Some(query) = self.queries.front_mut() else { return Ok(false) };
            match query.batches.try_next().await? {
                Some(batch) => (self.batch, self.taken) = (batch, 0),
                None => _ = self.queries.pop_front(),
            }
        }
        Ok(true)
    }
}

//! Stages the tables' rows and an old slot's events as one sequence, with each event once.
//!
//! The tables give rows in `order_by` order, and the log gives events in commit order. Either may have
//! some that the other lacks. An event that both have brings in the table's rows up to its own, and one
//! that only the log has goes in where it stands. Which rows the tables have is kept in Postgres, so
//! memory does not grow with the gap.

use std::collections::HashSet;
use std::pin::{Pin, pin};
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use outboxd_connect::Sql;
use outboxd_decoder::tuple;
use outboxd_router::{Column, Scratch};
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::types::{Json, Type};
use tokio_postgres::{Client, Transaction};

use super::log::Logged;
use crate::backfill::Stage;
use crate::error::damaged;
use crate::identity::{self, Identity};
use crate::outbox::TableRow;
use crate::{Error, Outbox, Outboxes, Result, Shape};

#[derive(Default)]
pub(super) struct Counts {
    pub(super) from_tables: u64,
    pub(super) from_log: u64,
    pub(super) left_out: u64,
}

pub(super) struct Merge<'a> {
    sql: &'a Client,
    stage: Stage<'a>,
    tables: Vec<Cursor>,
    has_ranks: bool,
    /// Events that are parked or were dropped.
    set_aside: HashSet<Identity>,
    scratch: Scratch,
    counts: Counts,
}

/// A table's missed rows, of which `taken` are staged.
struct Cursor {
    shape: Arc<Shape>,
    rows: Pin<Box<dyn Stream<Item = Result<TableRow>> + Send>>,
    taken: i64,
    _reader: Sql,
}

impl<'a> Merge<'a> {
    pub(super) async fn begin(
        transaction: &'a Transaction<'_>,
        pipeline: &'a str,
        outboxes: &Outboxes,
    ) -> Result<Self> {
        let (sql, stage) = (transaction.client(), Stage::begin(transaction, pipeline).await?);
        Ok(Self {
            sql,
            stage,
            tables: Vec::new(),
            has_ranks: false,
            set_aside: set_aside(sql, pipeline, outboxes).await?,
            scratch: Scratch::default(),
            counts: Counts::default(),
        })
    }

    /// Adds the rows that `reader` sees and that meet `condition`. `with_log` if logged events will follow.
    pub(super) async fn add_table(
        &mut self,
        outbox: &Outbox,
        reader: Sql,
        condition: &str,
        with_log: bool,
    ) -> Result<()> {
        let (shape, query) = (outbox.current_shape()?, outbox.query(condition));
        if with_log {
            self.store_ranks(outbox, &shape, outbox.rows(&reader, &query).await?).await?;
        }
        let rows = Box::pin(futures_util::StreamExt::fuse(outbox.rows(&reader, &query).await?));
        self.tables.push(Cursor { shape, rows, taken: 0, _reader: reader });
        Ok(())
    }

    pub(super) async fn add_logged(&mut self, events: Vec<Logged>, slot: &str) -> Result<()> {
        let ranks = self.ranks(&events).await?;
        for (event, rank) in events.into_iter().zip(ranks) {
            let table = self.tables.iter().position(|table| table.shape.outbox == event.shape.outbox);
            match (table.zip(rank), &event.lacks) {
                (Some((table, rank)), _) => self.take_rows(table, rank).await?,
                (None, None) => {
                    self.stage.push(&event.shape, &event.values()?).await?;
                    self.counts.from_log += 1;
                }
                (None, Some(column)) => {
                    return Err(Error::Config(format!(
                        "the log holds events of {} that are not in the table and lack column {column}. Recover \
                         with a mapping that fits them, or give them up with SELECT pg_drop_replication_slot('{slot}')",
                        event.shape.outbox
                    )));
                }
            }
        }
        Ok(())
    }

    pub(super) async fn finish(mut self) -> Result<Counts> {
        for table in 0..self.tables.len() {
            self.take_rows(table, i64::MAX).await?;
        }
        self.stage.finish().await?;
        Ok(self.counts)
    }

    async fn take_rows(&mut self, table: usize, through: i64) -> Result<()> {
        let Cursor { shape, rows, taken, .. } = &mut self.tables[table];
        while *taken < through
            && let Some(row) = rows.try_next().await?
        {
            *taken += 1;
            let values = row.values()?;
            if !self.set_aside.is_empty()
                && identity::of_event(shape, &values, &mut self.scratch)
                    .is_some_and(|it| self.set_aside.contains(&it))
            {
                self.counts.left_out += 1;
            } else {
                self.stage.push(shape, &values).await?;
                self.counts.from_tables += 1;
            }
        }
        Ok(())
    }

    /// Notes each row's place in its table's order, counting from one.
    async fn store_ranks(
        &mut self,
        outbox: &Outbox,
        shape: &Shape,
        rows: impl Stream<Item = Result<TableRow>>,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.has_ranks, true) {
            let create = "CREATE TEMPORARY TABLE outboxd_ranks (identity bytea, rank bigint, PRIMARY KEY (identity, rank))
                ON COMMIT DROP";
            self.sql.batch_execute(create).await?;
        }
        let sink = self.sql.copy_in("COPY pg_temp.outboxd_ranks FROM STDIN BINARY").await?;
        let mut writer = pin!(BinaryCopyInWriter::new(sink, &[Type::BYTEA, Type::INT8]));
        let (mut rows, mut rank) = (pin!(rows), 0_i64);
        while let Some(row) = rows.try_next().await? {
            rank += 1;
            let values = row.values()?;
            let by_key = identity::of_key(outbox, shape, &values);
            for identity in
                [identity::of_event(shape, &values, &mut self.scratch), by_key].into_iter().flatten()
            {
                writer.as_mut().write(&[&&identity[..], &rank]).await?;
            }
        }
        writer.finish().await?;
        Ok(())
    }

    async fn ranks(&self, events: &[Logged]) -> Result<Vec<Option<i64>>> {
        if !self.has_ranks {
            return Ok(vec![None; events.len()]);
        }
        let query = "SELECT (SELECT min(rank) FROM pg_temp.outboxd_ranks r WHERE r.identity = e.identity)
            FROM unnest($1::bytea[]) WITH ORDINALITY e(identity, n) ORDER BY n";
        let identities: Vec<_> =
            events.iter().map(|event| event.identity.as_ref().map(|it| &it[..])).collect();
        Ok(self.sql.query_scalar(query, &[&identities]).await?)
    }
}

/// Events parked past the stored position do not count: the next start forgets them.
async fn set_aside(sql: &Client, pipeline: &str, outboxes: &Outboxes) -> Result<HashSet<Identity>> {
    let query = "SELECT outbox, columns, tuple FROM outboxd.parked
            WHERE pipeline = $1 AND seq <= (SELECT parked_through FROM outboxd.pipeline WHERE name = $1)
        UNION ALL SELECT outbox, columns, tuple FROM outboxd.dropped WHERE pipeline = $1";
    let mut rows = pin!(sql.query_raw(query, [pipeline]).await?);
    let (mut identities, mut scratch) = (HashSet::new(), Scratch::default());
    while let Some(row) = rows.try_next().await? {
        let Json::<Vec<Column>>(columns) = row.try_get(1)?;
        if let Ok(shape) = outboxes.stored_shape(row.try_get(0)?, &columns) {
            let values = tuple::decode(&mut row.try_get(2)?).map_err(damaged)?;
            identities.extend(identity::of_event(&shape, &values, &mut scratch));
        }
    }
    Ok(identities)
}

//! Stages the tables' rows and an old slot's events as one sequence, with each event once.
//!
//! The tables give rows in `order_by` order, and the log gives events in commit order. Either may have
//! some that the other lacks. An event that both have brings in the table's rows up to its own, and one
//! that only the log has goes in where it stands. Which rows the tables have is kept in Postgres, so
//! memory does not grow with the gap.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use outboxd_base::{Error, Result};
use outboxd_checkpoint::{Stage, Store};
use outboxd_connect::Sql;
use outboxd_engine::Event;
use outboxd_router::Scratch;
use outboxd_source::identity::{self, Identity};
use outboxd_source::{Outbox, Outboxes, Rows, Visit};
use tokio_postgres::Client;
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::types::Type;

use super::log::Logged;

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
    outbox: Arc<str>,
    rows: Rows,
    taken: i64,
    _reader: Sql,
}

impl<'a> Merge<'a> {
    /// `store` is in a transaction. Events parked past `parked_through` do not count: the next start forgets them.
    pub(super) async fn begin(store: Store<'a>, parked_through: i64, outboxes: &Outboxes) -> Result<Self> {
        let (stage, mut set_aside, mut scratch) =
            (Stage::begin(store).await?, HashSet::new(), Scratch::default());
        let mut withheld = pin!(store.withheld(1..=parked_through, false).await?);
        while let Some(stored) = withheld.try_next().await? {
            if let Some(Ok(event)) = stored.row.map(|row| row.into_event(outboxes)) {
                set_aside.extend(identity::of_event(&event.event()?, &mut scratch));
            }
        }
        let (tables, counts) = Default::default();
        Ok(Self { sql: store.sql, stage, tables, has_ranks: false, set_aside, scratch, counts })
    }

    /// Adds the rows that `reader` sees and that meet `condition`. `with_log` if logged events will follow.
    pub(super) async fn add_table(
        &mut self,
        outbox: &Outbox,
        reader: Sql,
        condition: &str,
        with_log: bool,
    ) -> Result<()> {
        let query = outbox.query(condition);
        if with_log {
            self.store_ranks(outbox, Rows::of(&reader, outbox, &query).await?).await?;
        }
        let rows = Rows::of(&reader, outbox, &query).await?;
        self.tables.push(Cursor { outbox: outbox.name.clone(), rows, taken: 0, _reader: reader });
        Ok(())
    }

    pub(super) async fn add_logged(&mut self, events: Vec<Logged>, slot: &str) -> Result<()> {
        let ranks = self.ranks(&events).await?;
        for (Logged { event, lacks, .. }, rank) in events.into_iter().zip(ranks) {
            let table = self.tables.iter().position(|table| table.outbox == event.shape.outbox);
            match (table.zip(rank), lacks) {
                (Some((table, rank)), _) => self.take_rows(table, rank).await?,
                (None, None) => {
                    self.stage.push(&event.event()?).await?;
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
        let Cursor { rows, taken, .. } = &mut self.tables[table];
        if *taken >= through {
            return Ok(());
        }
        let take = async |row: Event<'_>| {
            if !self.set_aside.is_empty()
                && identity::of_event(&row, &mut self.scratch).is_some_and(|it| self.set_aside.contains(&it))
            {
                self.counts.left_out += 1;
            } else {
                self.stage.push(&row).await?;
                self.counts.from_tables += 1;
            }
            *taken += 1;
            Ok(if *taken < through { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        rows.try_for_each(take).await.map(drop)
    }

    /// Notes each row's place in its table's order, counting from one.
    async fn store_ranks(&mut self, outbox: &Outbox, mut rows: Rows) -> Result<()> {
        if !std::mem::replace(&mut self.has_ranks, true) {
            let create = "CREATE TEMPORARY TABLE outboxd_ranks (identity bytea, rank bigint, PRIMARY KEY (identity, rank))
                ON COMMIT DROP";
            self.sql.batch_execute(create).await?;
        }
        let sink = self.sql.copy_in("COPY pg_temp.outboxd_ranks FROM STDIN BINARY").await?;
        let mut writer = pin!(BinaryCopyInWriter::new(sink, &[Type::BYTEA, Type::INT8]));
        let mut rank = 0_i64;
        let note = async |row: Event<'_>| {
            rank += 1;
            for identity in
                identity::of_event(&row, &mut self.scratch).into_iter().chain(identity::of_key(outbox, &row))
            {
                writer.as_mut().write(&[&&identity[..], &rank]).await?;
            }
            Ok(())
        };
        rows.for_each(note).await?;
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

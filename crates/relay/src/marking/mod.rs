//! The `after_publish` step: sets the old poller's marker on delivered rows, or deletes them.
//!
//! A row is marked after its acknowledgement and before the checkpoint that covers it. One that cannot
//! be marked yet is recorded with that checkpoint and retried, so no mark is lost and none pins the log.

mod key;
pub(crate) mod moves;
pub(crate) mod owed;

use std::sync::Arc;

pub(crate) use key::RowKey;
use outboxd_config::AfterPublish;
use outboxd_connect::{Sql, describe, quote_ident};
use outboxd_decoder::tuple;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use crate::catalog::Table;
use crate::{Error, Event, Outbox, Outboxes, Result};

/// Rows changed by one statement, which bounds how long their locks are held.
const BATCH: usize = 2000;

/// A delivered row.
pub(crate) struct Mark {
    key: Arc<RowKey>,
    /// The key's values, as a tuple.
    values: Box<[u8]>,
    xid: Option<u32>,
}

impl Mark {
    /// `None` where rows are kept as they are.
    #[inline]
    pub(crate) fn of(event: &Event<'_>) -> Option<Self> {
        let key = event.shape.key.as_ref().filter(|_| event.shape.marks)?;
        let mut values = Vec::with_capacity(64);
        tuple::encode(key.values(&event.row), &mut values);
        Some(Self {
            key: key.clone(),
            values: values.into(),
            xid: event.place.origin().map(|origin| origin.xid),
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.values.len()
    }
}

/// Marks what can be marked at once, and returns the rest.
pub(crate) async fn apply<'a>(
    sql: &Client,
    outboxes: &Outboxes,
    marks: &'a mut [Mark],
) -> Result<Vec<&'a Mark>> {
    marks.sort_by_key(|mark| Arc::as_ptr(&mark.key));
    let mut left = Vec::new();
    for batch in marks.chunk_by(|a, b| Arc::ptr_eq(&a.key, &b.key)).flat_map(|marks| marks.chunks(BATCH)) {
        let key = &batch[0].key;
        let Some(marker) = Marker::new(outboxes.get(&key.outbox), &key.columns) else { continue };
        let rows: Vec<_> = batch.iter().map(|mark| &*mark.values).collect();
        match marker.mark(sql, &rows).await? {
            Ok(missed) => left.extend(missed.into_iter().map(|index| &batch[index])),
            Err(error) => {
                tracing::warn!(
                    table = &*key.outbox,
                    error = describe(&error),
                    "cannot mark rows yet, will retry"
                );
                left.extend(batch);
            }
        }
    }
    Ok(left)
}

/// Whether each of these rows exists, and is pending.
pub(crate) async fn are_pending(sql: &Client, outboxes: &Outboxes, marks: &mut [Mark]) -> Result<bool> {
    marks.sort_by_key(|mark| Arc::as_ptr(&mark.key));
    for batch in marks.chunk_by(|a, b| Arc::ptr_eq(&a.key, &b.key)) {
        let outbox = outboxes.get(&batch[0].key.outbox);
        let Some((outbox, marker)) = outbox.zip(Marker::new(outbox, &batch[0].key.columns)) else {
            return Ok(false);
        };
        let rows: Vec<_> = batch.iter().map(|mark| &*mark.values).collect();
        // `pending` may name its table, so it cannot be read under an alias.
        let (table, pending) = (&marker.table.name, crate::setup::pending(outbox));
        let is_pending = format!(
            "EXISTS (SELECT FROM {table} WHERE ctid = t.ctid AND tableoid = t.tableoid AND {pending})"
        );
        if marker.find(sql, &rows, &is_pending).await??.len() < rows.len() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Runs an outbox's statement on no rows, so that a mistake or a missing right shows at start-up.
pub(crate) async fn ensure_possible(sql: &Client, outbox: &Outbox) -> Result<()> {
    let shape = outbox.current_shape()?;
    let Some(marker) = shape.key.as_ref().and_then(|key| Marker::new(Some(outbox), &key.columns)) else {
        return Ok(());
    };
    if marker.table.key.is_empty() {
        tracing::warn!(
            table = &*outbox.name,
            "no index serves after_publish, so each batch scans the table; add a primary key or unique index"
        );
    }
    // Planned but not run, so that no statement trigger fires.
    let explained = marker.run(sql, &format!("EXPLAIN {}", marker.statement()), &[]).await?;
    match explained.map_err(Error::from) {
        Err(error @ Error::Config(_)) => {
            Err(error.context(format!("after_publish cannot work on {}", outbox.name)))
        }
        _ => Ok(()),
    }
}

/// One outbox's statements, for rows identified by `columns`.
struct Marker<'a> {
    table: &'a Table,
    after_publish: &'a AfterPublish,
    columns: &'a [String],
    moves_rows: bool,
}

/// The inner error is the statement's, and leaves the connection usable.
type Attempt<T> = Result<Result<T, tokio_postgres::Error>>;

impl<'a> Marker<'a> {
    /// `None` if the outbox does not mark, or no longer does.
    fn new(outbox: Option<&'a Outbox>, columns: &'a [String]) -> Option<Self> {
        let outbox = outbox.filter(|outbox| !matches!(outbox.config.after_publish, AfterPublish::Keep))?;
        Some(Self {
            table: outbox.table.as_ref()?,
            after_publish: &outbox.config.after_publish,
            columns,
            moves_rows: outbox.marking_moves_rows,
        })
    }

    /// Returns the indexes of the rows that are locked, not visible or gone.
    async fn mark(&self, sql: &Client, rows: &[&[u8]]) -> Attempt<Vec<usize>> {
        Ok(self.run(sql, &self.statement(), rows).await?.and_then(|found| indexes(&found)))
    }

    /// Returns the indexes of the rows that exist and meet `condition`.
    async fn find(&self, sql: &Client, rows: &[&[u8]], condition: &str) -> Attempt<Vec<usize>> {
        let query = format!(
            "WITH {} SELECT DISTINCT outboxd_n FROM {} WHERE {condition}",
            self.wanted(),
            self.joined()
        );
        Ok(self.run(sql, &query, rows).await?.and_then(|found| indexes(&found)))
    }

    /// Whether a key column has been renamed or dropped. Our `table` may be older than that change.
    async fn has_lost_its_key(&self, sql: &Sql) -> Result<bool> {
        let now = Table::find(sql, &self.table.name).await?;
        Ok(now.is_some_and(|now| self.columns.iter().any(|name| now.column(name).is_none())))
    }

    /// Skips locked rows rather than wait while holding others. `NO KEY` passes foreign-key locks.
    fn statement(&self) -> String {
        let name = &self.table.name;
        let [opening, each_row, closing] = match self.moves_rows {
            true => {
                [moves::opening(), moves::each_row(self.table, "outboxd_table"), moves::closing("changed")]
            }
            false => ["true", "true", "true"].map(str::to_owned),
        };
        let (lock, change) = match self.after_publish {
            AfterPublish::Set(assignments) => {
                ("NO KEY UPDATE", format!("UPDATE {name} SET {assignments}\nFROM"))
            }
            _ => ("UPDATE", format!("DELETE FROM {name} USING")),
        };
        format!(
            "WITH {}, locked AS (
                SELECT t.tableoid AS outboxd_table, t.ctid AS outboxd_row, outboxd_n FROM {}
                WHERE {opening} FOR {lock} OF t SKIP LOCKED),
             changed AS ({change} locked WHERE {name}.ctid = outboxd_row AND {name}.tableoid = outboxd_table RETURNING outboxd_n, {each_row})
             SELECT outboxd_n FROM wanted WHERE {closing} EXCEPT SELECT outboxd_n FROM changed",
            self.wanted(),
            self.joined(),
        )
    }

    fn wanted(&self) -> String {
        let list =
            |item: fn(usize) -> String| (1..=self.columns.len()).map(item).collect::<Vec<_>>().join(", ");
        let (arrays, names) = (list(|n| format!("${n}")), list(|n| format!("outboxd_{n}")));
        format!("wanted AS (SELECT * FROM unnest({arrays}) WITH ORDINALITY w({names}, outboxd_n))")
    }

    /// On every key column. If one has gone the statement fails, since the rest could match other rows.
    fn joined(&self) -> String {
        let conditions = (1..).zip(self.columns).map(|(n, name)| {
            let column = quote_ident(name);
            match self.table.column(name).filter(|_| self.columns == self.table.key) {
                Some(key) => format!("t.{column} = outboxd_{n}::{}", key.type_name),
                // As text, since not every type has an equality, and in a form that can be hashed.
                None => format!("concat(t.{column}) = concat(outboxd_{n}) AND num_nulls(t.{column}) = num_nulls(outboxd_{n})"),
            }
        });
        format!("{} t JOIN wanted ON {}", self.table.name, conditions.collect::<Vec<_>>().join(" AND "))
    }

    /// Passes one text array for each key column.
    async fn run(&self, sql: &Client, statement: &str, rows: &[&[u8]]) -> Attempt<Vec<tokio_postgres::Row>> {
        let mut arrays = vec![Vec::with_capacity(rows.len()); self.columns.len()];
        for mut row in rows.iter().copied() {
            let values = tuple::decode(&mut row).map_err(crate::error::damaged)?;
            for (array, value) in arrays.iter_mut().zip(values) {
                array.push(value.map(String::from_utf8_lossy));
            }
        }
        let params: Vec<_> =
            arrays.iter().map(|array| (array as &(dyn ToSql + Sync), Type::TEXT_ARRAY)).collect();
        match sql.query_typed(statement, &params).await {
            Err(error) if error.as_db_error().is_none() => Err(error.into()),
            outcome => Ok(outcome),
        }
    }
}

fn indexes(rows: &[tokio_postgres::Row]) -> Result<Vec<usize>, tokio_postgres::Error> {
    rows.iter().map(|row| Ok(row.try_get::<_, i64>(0)? as usize - 1)).collect()
}

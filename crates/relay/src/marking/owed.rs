//! Marks that could not be made at once, kept in `outboxd.unmarked` until they can.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use outboxd_connect::{Sql, describe, quote_literal};
use outboxd_decoder::Lsn;
use outboxd_router::Column;
use tokio_postgres::types::{Json, PgLsn, Type};
use tokio_postgres::{Client, Row};

use super::attempt::{self, Effort, Failure, Outcome};
use super::{BATCH, Mark, RowKey};
use crate::alarms::{Alarms, Cause};
use crate::error::damaged;
use crate::{Outbox, Outboxes, Result};

/// How long one round of retries may keep a checkpoint waiting.
const ROUND: Duration = Duration::from_millis(300);
/// The `error` of an entry whose row cannot be told from others.
const AMBIGUOUS: &str = "ambiguous";

/// Call within the checkpoint's transaction.
pub(crate) async fn record(sql: &Client, pipeline: &str, marks: &[&Mark]) -> Result<()> {
    // The log gives 32 bits of the transaction id. The full one is the nearest to the present.
    let insert = "INSERT INTO outboxd.unmarked (pipeline, outbox, key_columns, key_is_unique, columns, key_values, xid, lsn)
        SELECT $1, $2, $3, $4, $5, key_values, (soon - ((soon - xid) & 4294967295))::text::xid8, lsn
        FROM unnest($6::bytea[], $7::bigint[], $8::pg_lsn[]) m(key_values, xid, lsn),
             (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint + 1000000000) s(soon)";
    for marks in marks.chunk_by(|a, b| Arc::ptr_eq(&a.key, &b.key)) {
        let RowKey { outbox, columns, is_unique, layout, .. } = &*marks[0].key;
        let (values, xids, lsns): (Vec<_>, Vec<_>, Vec<_>) = marks
            .iter()
            .map(|it| (&*it.values, it.xid.map(i64::from), PgLsn::from(it.commit_lsn.0)))
            .collect();
        sql.execute(
            insert,
            &[&pipeline, &&**outbox, columns, is_unique, &Json(layout), &values, &xids, &lsns],
        )
        .await?;
    }
    Ok(())
}

/// For recovery, after which ids and positions may be another cluster's. All of this one's transactions
/// that they could name have ended, and an entry's `lsn` counts only while it has an `xid`.
pub(crate) async fn forget_transactions(sql: &Client, pipeline: &str) -> Result<()> {
    sql.execute("UPDATE outboxd.unmarked SET xid = NULL WHERE pipeline = $1", &[&pipeline]).await?;
    Ok(())
}

struct Owed {
    /// Entries that agree in this can be tried together.
    kind: Kind,
    commit_lsn: Lsn,
    seq: i64,
    ctid: String,
    values: Vec<u8>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    outbox: String,
    key_columns: Vec<String>,
    is_unique: Option<bool>,
    /// As JSON. Version 0.1 stored none, and only the key's values.
    layout: Option<String>,
    /// The transaction was visible before we looked, so if the row is absent it has been deleted.
    is_visible: bool,
}

impl Owed {
    fn read(row: &Row) -> Result<Self> {
        let kind = Kind {
            outbox: row.try_get("outbox")?,
            key_columns: row.try_get("key_columns")?,
            is_unique: row.try_get("key_is_unique")?,
            layout: row.try_get("columns")?,
            is_visible: row.try_get("is_visible")?,
        };
        let commit_lsn = Lsn(row.try_get::<_, PgLsn>("lsn")?.into());
        let (seq, ctid, values) = (row.try_get("seq")?, row.try_get("ctid")?, row.try_get("key_values")?);
        Ok(Self { kind, commit_lsn, seq, ctid, values })
    }
}

impl Kind {
    fn key(&self, outbox: &Outbox) -> Result<RowKey> {
        let layout: Vec<Column> = match &self.layout {
            Some(json) => serde_json::from_str(json).map_err(damaged)?,
            None => self.key_columns.iter().map(|name| Column { name: name.clone(), type_oid: 0 }).collect(),
        };
        let index_of = |name: &String| layout.iter().position(|column| column.name == *name);
        let has_key = outbox.table.as_ref().is_some_and(|table| !table.key.is_empty());
        Ok(RowKey {
            outbox: outbox.name.clone(),
            indexes: self.key_columns.iter().filter_map(index_of).collect(),
            columns: self.key_columns.clone(),
            is_unique: self.is_unique.unwrap_or(has_key),
            layout: layout.into(),
        })
    }
}

/// Tries the marks that are due, or with `all` every one, and sets the alarm of each outbox.
pub(crate) async fn retry(
    sql: &Sql,
    pipeline: &str,
    outboxes: &Outboxes,
    all: bool,
    alarms: &Alarms,
) -> Result<()> {
    let mut stuck = Vec::new();
    for outbox in outboxes.iter().filter(|outbox| outbox.marks()) {
        if !can_mark(sql, outbox, alarms).await? {
            stuck.extend(outbox.stored_names());
        }
    }
    let due = "SELECT seq, ctid::text, outbox, key_columns, key_is_unique, columns::text, key_values,
            CASE WHEN xid IS NULL THEN '0/0' ELSE coalesce(lsn, '0/0') END AS lsn,
            coalesce(pg_visible_in_snapshot(xid, pg_current_snapshot()), true) AS is_visible
        FROM outboxd.unmarked WHERE pipeline = $1 AND (due_at <= now() OR $2) AND outbox <> ALL ($3)
        ORDER BY due_at LIMIT $4";
    if outboxes.iter().any(|outbox| !outbox.marks() || outbox.can_mark.load(Relaxed)) {
        let limit = 4 * BATCH as i64;
        let parameters = [
            (&pipeline as _, Type::TEXT),
            (&all as _, Type::BOOL),
            (&stuck as _, Type::TEXT_ARRAY),
            (&limit as _, Type::INT8),
        ];
        let owed = sql.query_typed(due, &parameters).await?.iter().map(Owed::read).collect::<Result<_>>()?;
        try_all(sql, outboxes, owed).await?;
    }
    for outbox in outboxes.iter().filter(|outbox| outbox.can_mark.load(Relaxed)) {
        alarms.set(Cause::Marking, &outbox.name, trouble_with_rows(sql, pipeline, outbox).await?);
    }
    Ok(())
}

/// Whether the outbox's statement works at all. That is checked when a leader starts, and again after a failure.
async fn can_mark(sql: &Sql, outbox: &Outbox, alarms: &Alarms) -> Result<bool> {
    if !outbox.can_mark.load(Relaxed) {
        match (attempt::probe(sql, outbox).await, outbox.definition()) {
            (Ok(()), _) => outbox.can_mark.store(true, Relaxed),
            (Err(Failure::Refused(error)), Some(definition)) => {
                let message = format!(
                    "cannot mark the delivered rows of {}, so their marks wait in outboxd.unmarked: {}",
                    definition.table.name,
                    attempt::advice(sql, &definition, &error).await?
                );
                alarms.set(Cause::Marking, &outbox.name, Some(message));
            }
            (Err(Failure::Fatal(error)), _) => return Err(error),
            (Err(_), _) => {}
        }
    }
    Ok(outbox.can_mark.load(Relaxed))
}

async fn try_all(sql: &Sql, outboxes: &Outboxes, mut owed: Vec<Owed>) -> Result<()> {
    let deadline = Instant::now() + ROUND;
    owed.sort_by(|a, b| (&a.kind, a.commit_lsn, a.seq).cmp(&(&b.kind, b.commit_lsn, b.seq)));
    let mut batches: Vec<_> =
        owed.chunk_by(|a, b| a.kind == b.kind).flat_map(|kind| kind.chunks(BATCH)).collect();
    let (mut done, mut later) = (Vec::new(), Vec::new());
    while let Some(batch) = batches.pop() {
        let kind = &batch[0].kind;
        let Some(outbox) = outboxes.stored(&kind.outbox).filter(|outbox| outbox.marks()) else {
            done.extend(batch);
            continue;
        };
        let rows: Vec<_> = batch.iter().map(|owed| (&*owed.values, owed.commit_lsn)).collect();
        let effort = if kind.is_visible { Effort::Thorough } else { Effort::Quick };
        match attempt::mark(sql, outbox, &kind.key(outbox)?, &rows, effort).await {
            Ok(outcomes) => {
                for (owed, outcome) in batch.iter().zip(outcomes) {
                    match outcome {
                        Outcome::Marked => done.push(owed),
                        Outcome::NotFound if kind.is_visible => done.push(owed),
                        Outcome::NotFound | Outcome::Locked => later.push((owed, None)),
                        Outcome::Ambiguous => later.push((owed, Some(AMBIGUOUS.to_owned()))),
                    }
                }
            }
            Err(Failure::Busy) => outbox.can_mark.store(false, Relaxed),
            Err(Failure::Refused(_)) if attempt::probe(sql, outbox).await.is_err() => {
                outbox.can_mark.store(false, Relaxed);
            }
            // One row's trigger may be failing the rest.
            Err(Failure::Refused(_)) if batch.len() > 1 => {
                batches.extend(batch.chunks(batch.len().div_ceil(2)));
                continue;
            }
            Err(Failure::Refused(error)) => later.push((&batch[0], Some(describe(&error)))),
            Err(Failure::Fatal(error)) => return Err(error),
        }
        if Instant::now() > deadline {
            break;
        }
    }
    for entries in later.chunk_by(|a, b| a.1 == b.1) {
        let error = entries[0].1.as_deref();
        // Looking for an ambiguous row scans the table, and waiting seldom helps.
        let longest = if error == Some(AMBIGUOUS) { 2400 } else { 60 };
        let postpone = format!(
            "UPDATE outboxd.unmarked SET attempts = attempts + 1, error = {},
                due_at = now() + least(2 ^ least(attempts, 12), {longest}) * interval '0.25 s'",
            error.map_or("NULL".to_owned(), quote_literal)
        );
        change(sql, &postpone, &Vec::from_iter(entries.iter().map(|(owed, _)| *owed))).await?;
    }
    change(sql, "DELETE FROM outboxd.unmarked", &done).await
}

/// Goes by `ctid`, and `+ 0` leaves the planner no index: until it has statistics, it would read every
/// entry of the pipeline through the wrong one. `seq` guards against a `ctid` that has been reused.
async fn change(sql: &Client, statement: &str, entries: &[&Owed]) -> Result<()> {
    if !entries.is_empty() {
        let (ctids, seqs): (Vec<_>, Vec<_>) = entries.iter().map(|owed| (&owed.ctid, owed.seq)).unzip();
        let statement = format!("{statement} WHERE ctid = ANY ($1::tid[]) AND seq + 0 = ANY ($2)");
        sql.execute_typed(&statement, &[(&ctids, Type::TEXT_ARRAY), (&seqs, Type::INT8_ARRAY)]).await?;
    }
    Ok(())
}

/// Why some of the outbox's rows cannot be marked although the others can.
async fn trouble_with_rows(sql: &Sql, pipeline: &str, outbox: &Outbox) -> Result<Option<String>> {
    let query =
        "SELECT error FROM outboxd.unmarked WHERE pipeline = $1 AND outbox = ANY ($2) AND error IS NOT NULL
        ORDER BY seq LIMIT 1";
    let names = Vec::from_iter(outbox.stored_names());
    let Some(row) = sql.query_cached(query, &[&pipeline, &names]).await?.pop() else { return Ok(None) };
    let why = match row.try_get(0)? {
        AMBIGUOUS => format!(
            "a migration has changed the columns that identified them, and they cannot be told from other rows. \
             Mark them by hand, then run DELETE FROM outboxd.unmarked WHERE pipeline = {} AND error = '{AMBIGUOUS}'",
            quote_literal(pipeline)
        ),
        error => format!(
            "{error}. Their marks wait in outboxd.unmarked; change the trigger or constraint that refuses them"
        ),
    };
    Ok(Some(format!("cannot mark some delivered rows of {}: {why}", outbox.name)))
}

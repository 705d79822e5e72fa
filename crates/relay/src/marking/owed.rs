//! Marks that could not be made at once, kept in `outboxd.unmarked` until they can.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_connect::{Sql, describe};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::{BATCH, Mark, Marker};
use crate::{Outboxes, Result};

/// How long one round of retries may keep a checkpoint waiting.
const ROUND: Duration = Duration::from_millis(300);

/// Call within the checkpoint's transaction.
pub(crate) async fn record(sql: &Client, pipeline: &str, marks: &[&Mark]) -> Result<()> {
    // The log gives 32 bits of the transaction id. The full one is the nearest to the present.
    let insert = "INSERT INTO outboxd.unmarked (pipeline, outbox, key_columns, key_values, xid)
        SELECT $1, $2, $3, key_values, (soon - ((soon - xid) & 4294967295))::text::xid8
        FROM unnest($4::bytea[], $5::bigint[]) m(key_values, xid),
             (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint + 1000000000) s(soon)";
    for marks in marks.chunk_by(|a, b| Arc::ptr_eq(&a.key, &b.key)) {
        let key = &marks[0].key;
        let (values, xids): (Vec<_>, Vec<_>) =
            marks.iter().map(|mark| (&*mark.values, mark.xid.map(i64::from))).unzip();
        sql.execute(insert, &[&pipeline, &&*key.outbox, &key.columns, &values, &xids]).await?;
    }
    Ok(())
}

/// For recovery, after which the ids may be another cluster's. All of this one's that they could name have ended.
pub(crate) async fn forget_transactions(sql: &Client, pipeline: &str) -> Result<()> {
    sql.execute("UPDATE outboxd.unmarked SET xid = NULL WHERE pipeline = $1", &[&pipeline]).await?;
    Ok(())
}

struct Owed {
    seq: i64,
    ctid: String,
    outbox: String,
    columns: Vec<String>,
    values: Vec<u8>,
    /// Its transaction was visible before we looked, so if the row is absent it has been deleted.
    visible: bool,
}

/// Tries the marks that are due, or with `all` every one.
pub(crate) async fn retry(sql: &Sql, pipeline: &str, outboxes: &Outboxes, all: bool) -> Result<()> {
    let deadline = Instant::now() + ROUND;
    let due = "SELECT seq, ctid::text, outbox, key_columns, key_values,
            coalesce(pg_visible_in_snapshot(xid, pg_current_snapshot()), true)
        FROM outboxd.unmarked WHERE pipeline = $1 AND (due_at <= now() OR $2) ORDER BY due_at LIMIT $3";
    let limit = 4 * BATCH as i64;
    let mut owed = Vec::new();
    for row in
        sql.query_typed(due, &[(&pipeline, Type::TEXT), (&all, Type::BOOL), (&limit, Type::INT8)]).await?
    {
        let (seq, ctid, outbox, columns) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
        owed.push(Owed { seq, ctid, outbox, columns, values: row.try_get(4)?, visible: row.try_get(5)? });
    }
    owed.sort_by(|a, b| (&a.outbox, &a.columns).cmp(&(&b.outbox, &b.columns)));
    let groups = owed.chunk_by(|a, b| (&a.outbox, &a.columns) == (&b.outbox, &b.columns));
    let mut batches: Vec<_> = groups.flat_map(|group| group.chunks(BATCH)).collect();

    let (mut tried, mut failed, mut last_error) = (Vec::new(), HashSet::new(), None);
    while let Some(batch) = batches.pop() {
        match attempt(sql, outboxes, batch).await? {
            Ok(still_owed) => failed.extend(still_owed),
            // One row's trigger may be failing the rest.
            Err(_) if batch.len() > 1 => {
                batches.extend(batch.chunks(batch.len().div_ceil(2)));
                continue;
            }
            Err(error) => {
                failed.insert(batch[0].seq);
                last_error = Some(error);
            }
        }
        tried.extend(batch);
        if Instant::now() > deadline {
            break;
        }
    }
    if let Some(error) = last_error {
        tracing::warn!(rows = failed.len(), error = describe(&error), "still cannot mark rows, will retry");
    }
    let (later, done): (Vec<_>, Vec<_>) =
        tried.into_iter().partition(|owed: &&Owed| failed.contains(&owed.seq));
    let postpone = "UPDATE outboxd.unmarked
        SET attempts = attempts + 1, due_at = now() + least(2 ^ least(attempts, 9), 60) * interval '0.25 s'";
    change(sql, postpone, &later).await?;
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

/// Returns the entries that are still owed.
async fn attempt(sql: &Sql, outboxes: &Outboxes, batch: &[Owed]) -> super::Attempt<Vec<i64>> {
    let Some(marker) = Marker::new(outboxes.get(&batch[0].outbox), &batch[0].columns) else {
        return Ok(Ok(Vec::new()));
    };
    let rows: Vec<_> = batch.iter().map(|owed| &*owed.values).collect();
    let missed: Vec<_> = match marker.mark(sql, &rows).await? {
        Ok(missed) => missed.into_iter().map(|index| &batch[index]).collect(),
        // No later attempt could tell which rows were meant.
        Err(error)
            if error.code() == Some(&SqlState::UNDEFINED_COLUMN) && marker.has_lost_its_key(sql).await? =>
        {
            tracing::warn!(
                table = batch[0].outbox,
                rows = batch.len(),
                error = describe(&error),
                "these rows are delivered but stay unmarked, since a column that identified them has been renamed \
                 or dropped; mark them by hand"
            );
            return Ok(Ok(Vec::new()));
        }
        Err(error) => return Ok(Err(error)),
    };
    let rows: Vec<_> = missed.iter().map(|owed| &*owed.values).collect();
    Ok(marker.find(sql, &rows, "true").await?.map(|present| {
        let locked = present.into_iter().map(|index| &missed[index]);
        locked.chain(missed.iter().filter(|owed| !owed.visible)).map(|owed| owed.seq).collect()
    }))
}

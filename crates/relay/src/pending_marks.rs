//! Tries again the marks that could not be made at once, and raises the alarm over those that keep failing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use outboxd_base::{Error, Result};
use outboxd_checkpoint::{Lease, MarkKind, PendingMark};
use outboxd_connect::{Sql, describe};
use outboxd_engine::RowKey;
use outboxd_engine::alarms::{Alarms, Cause};
use outboxd_router::Column;
use outboxd_source::marking::{self, BATCH, Effort, Failure, Outcome};
use outboxd_source::{Outbox, Outboxes};

use crate::Deployment;

/// How long one round of retries may keep a checkpoint waiting.
const ROUND: Duration = Duration::from_millis(300);
/// The `error` of an entry whose row cannot be told from others.
const AMBIGUOUS: &str = "ambiguous";

const STILL_PENDING: &str = "they still meet `pending` after `after_publish` has changed them";

pub(crate) fn is_ambiguous(mark: &PendingMark) -> bool {
    mark.error.as_deref() == Some(AMBIGUOUS)
}

pub(crate) fn row_key(kind: &MarkKind, outbox: &Outbox) -> Result<RowKey> {
    let layout: Vec<Column> = match &kind.layout {
        Some(json) => serde_json::from_str(json).map_err(Error::damaged)?,
        None => kind.key_columns.iter().map(|name| Column { name: name.clone(), type_oid: 0 }).collect(),
    };
    let index_of = |name: &String| layout.iter().position(|column| column.name == *name);
    let indexes = kind.key_columns.iter().filter_map(index_of).collect();
    let is_unique =
        kind.is_unique.unwrap_or(outbox.table.as_ref().is_some_and(|table| !table.key.is_empty()));
    Ok(RowKey { outbox: outbox.name.clone(), layout: layout.into(), indexes, is_unique })
}

/// Tries the marks that are due, or with `all` every one, and sets the alarm of each outbox.
pub(crate) async fn retry(
    deployment: &Deployment,
    lease: &Lease,
    outboxes: &Outboxes,
    all: bool,
    alarms: &Alarms,
) -> Result<()> {
    let (sql, store) = (&deployment.sql, deployment.store());
    let mut stuck = Vec::new();
    for outbox in outboxes.iter().filter(|outbox| outbox.marks()) {
        if !can_mark(sql, outbox, alarms).await? {
            stuck.extend(outbox.stored_names());
        }
    }
    if outboxes.iter().any(|outbox| !outbox.marks() || outbox.can_mark.load(Relaxed)) {
        try_all(sql, lease, outboxes, &store.due_marks(all, &stuck, 4 * BATCH as i64).await?).await?;
    }
    let errors =
        if outboxes.iter().any(Outbox::marks) { lease.mark_errors(sql).await? } else { Default::default() };
    for outbox in outboxes.iter().filter(|outbox| outbox.can_mark.load(Relaxed)) {
        let error = outbox.stored_names().find_map(|name| errors.get(name));
        let why = error.map(|error| match error.as_str() {
            AMBIGUOUS => format!(
                "a migration has changed the columns that identified them, and they cannot be told from other rows. \
                 Mark them by hand, then run {}",
                store.mark_removal(AMBIGUOUS)
            ),
            STILL_PENDING => format!(
                "{error}. Their marks wait in outboxd.unmarked, which keeps them from being sent again; correct those \
                 two settings, or the trigger that undoes the change"
            ),
            _ => format!("{error}. Their marks wait in outboxd.unmarked; change the trigger or constraint that refuses them"),
        });
        let message = why.map(|why| format!("cannot mark some delivered rows of {}: {why}", outbox.name));
        alarms.set(Cause::Marking, &outbox.name, message);
    }
    Ok(())
}

/// Whether the outbox's statement works at all. That is checked when a leader starts, and again after a failure.
async fn can_mark(sql: &Sql, outbox: &Outbox, alarms: &Alarms) -> Result<bool> {
    if !outbox.can_mark.load(Relaxed) {
        match (marking::probe(sql, outbox).await, outbox.definition()) {
            (Ok(()), _) => outbox.can_mark.store(true, Relaxed),
            (Err(Failure::Refused(error)), Some(definition)) => {
                let message = format!(
                    "cannot mark the delivered rows of {}, so their marks wait in outboxd.unmarked: {}",
                    definition.table.name,
                    marking::advice(sql, &definition, &error).await?
                );
                alarms.set(Cause::Marking, &outbox.name, Some(message));
            }
            (Err(Failure::Fatal(error)), _) => return Err(error),
            (Err(_), _) => {}
        }
    }
    Ok(outbox.can_mark.load(Relaxed))
}

async fn try_all(sql: &Sql, lease: &Lease, outboxes: &Outboxes, marks: &[PendingMark]) -> Result<()> {
    let deadline = Instant::now() + ROUND;
    let mut batches: Vec<_> =
        marks.chunk_by(|a, b| a.kind == b.kind).flat_map(|kind| kind.chunks(BATCH)).collect();
    let (mut done, mut later) = (Vec::new(), Vec::new());
    while let Some(batch) = batches.pop() {
        let kind = &batch[0].kind;
        let Some(outbox) = outboxes.stored(&kind.outbox).filter(|outbox| outbox.marks()) else {
            done.extend(batch);
            continue;
        };
        let rows: Vec<_> = batch.iter().map(|mark| (&*mark.values, mark.commit_lsn)).collect();
        let effort = if kind.is_visible { Effort::Thorough } else { Effort::Quick };
        match marking::mark(sql, outbox, &row_key(kind, outbox)?, &rows, effort).await {
            Ok(outcomes) => {
                for (mark, outcome) in batch.iter().zip(outcomes) {
                    match outcome {
                        Outcome::Marked => done.push(mark),
                        Outcome::NotFound if kind.is_visible => done.push(mark),
                        Outcome::NotFound | Outcome::Locked => later.push((mark, None)),
                        Outcome::StillPending => later.push((mark, Some(STILL_PENDING.to_owned()))),
                        Outcome::Ambiguous => later.push((mark, Some(AMBIGUOUS.to_owned()))),
                    }
                }
            }
            Err(Failure::Busy) => outbox.can_mark.store(false, Relaxed),
            Err(Failure::Refused(_)) if marking::probe(sql, outbox).await.is_err() => {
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
        let longest = if error == Some(AMBIGUOUS) { 600 } else { 15 };
        lease
            .postpone_marks(sql, &Vec::from_iter(entries.iter().map(|(mark, _)| *mark)), error, longest)
            .await?;
    }
    lease.remove_marks(sql, &done).await
}

//! The `after_publish` step: sets the old poller's marker on delivered rows, or deletes them.
//!
//! A row is marked after its acknowledgement and before the checkpoint that covers it. One that cannot
//! be marked yet is recorded with that checkpoint and retried, so no mark is lost and none pins the log.

mod attempt;
mod key;
pub(crate) mod moves;
pub(crate) mod owed;
mod plan;
mod statement;

use std::sync::Arc;

pub(crate) use key::RowKey;
use outboxd_connect::Sql;
use outboxd_decoder::Lsn;
use tokio_postgres::Client;

use self::attempt::{Effort, Failure, Outcome, Remembered};
use self::statement::Statements;
use crate::{Error, Event, Outbox, Outboxes, Result};

/// Rows changed by one statement, which bounds how long their locks are held.
const BATCH: usize = 2000;

/// A delivered row.
pub(crate) struct Mark {
    key: Arc<RowKey>,
    /// See [`RowKey::remember`].
    values: Box<[u8]>,
    xid: Option<u32>,
    /// Zero for a row that was read from the table.
    commit_lsn: Lsn,
}

impl Mark {
    /// `None` where rows are kept as they are.
    #[inline]
    pub(crate) fn of(event: &Event<'_>) -> Option<Self> {
        let key = event.shape.key.as_ref().filter(|_| event.shape.marks)?;
        let origin = event.place.origin();
        Some(Self {
            key: key.clone(),
            values: key.remember(&event.row),
            xid: origin.map(|origin| origin.xid),
            commit_lsn: origin.map_or(Lsn(0), |origin| origin.commit_lsn),
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.values.len()
    }
}

/// Marks what can be marked at once, and returns the rest. Their retry finds and reports the cause.
pub(crate) async fn apply<'a>(
    sql: &Sql,
    outboxes: &Outboxes,
    marks: &'a mut [Mark],
) -> Result<Vec<&'a Mark>> {
    let mut left = Vec::new();
    for (outbox, marks) in by_shape(outboxes, marks) {
        let Some(outbox) = outbox else { continue };
        for (number, batch) in marks.chunks(BATCH).enumerate() {
            match attempt::mark(sql, outbox, &batch[0].key, &remembered(batch), Effort::Quick).await {
                Ok(outcomes) => {
                    let missed =
                        batch.iter().zip(outcomes).filter(|(_, outcome)| *outcome != Outcome::Marked);
                    left.extend(missed.map(|(mark, _)| mark));
                }
                Err(Failure::Refused(_)) => left.extend(batch),
                Err(Failure::Busy) => {
                    left.extend(&marks[number * BATCH..]);
                    break;
                }
                Err(Failure::Fatal(error)) => return Err(error),
            }
        }
    }
    Ok(left)
}

/// Whether each of these rows exists, and is pending.
pub(crate) async fn are_pending(sql: &Sql, outboxes: &Outboxes, marks: &mut [Mark]) -> Result<bool> {
    for (outbox, marks) in by_shape(outboxes, marks) {
        let Some(outbox) = outbox else { return Ok(false) };
        match attempt::are_pending(sql, outbox, &marks[0].key, &remembered(marks)).await {
            Ok(true) => {}
            Ok(false) | Err(Failure::Busy) => return Ok(false),
            Err(Failure::Refused(error)) => return Err(error.into()),
            Err(Failure::Fatal(error)) => return Err(error),
        }
    }
    Ok(true)
}

/// Plans an outbox's statement, so that a mistake or a missing right shows before the first start.
pub(crate) async fn ensure_possible(sql: &Client, outbox: &Outbox) -> Result<()> {
    let Some(definition) = outbox.definition().filter(|_| outbox.marks()) else { return Ok(()) };
    if definition.table.key.is_empty() {
        tracing::warn!(
            table = &*outbox.name,
            "no index serves after_publish, so each batch scans the table; add a primary key or unique index"
        );
    }
    let Err(error) = Statements::new(sql, &definition).await?.explain().await else { return Ok(()) };
    let advice = attempt::advice(sql, &definition, &error).await?;
    match Error::from(error) {
        Error::Config(_) => {
            Err(Error::Config(format!("after_publish cannot work on {}: {advice}", outbox.name)))
        }
        _ => Ok(()),
    }
}

/// Groups the marks of rows with the same columns, each with its outbox if that marks rows.
fn by_shape<'o, 'm>(outboxes: &'o Outboxes, marks: &'m mut [Mark]) -> Vec<(Option<&'o Outbox>, &'m [Mark])> {
    marks.sort_by_key(|mark| (Arc::as_ptr(&mark.key), mark.commit_lsn));
    let outbox = |mark: &Mark| outboxes.stored(&mark.key.outbox).filter(|outbox| outbox.marks());
    marks.chunk_by(|a, b| Arc::ptr_eq(&a.key, &b.key)).map(|marks| (outbox(&marks[0]), marks)).collect()
}

fn remembered(marks: &[Mark]) -> Vec<Remembered<'_>> {
    marks.iter().map(|mark| (&*mark.values, mark.commit_lsn)).collect()
}

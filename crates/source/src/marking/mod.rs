//! The `after_publish` step: sets the old poller's marker on delivered rows, or deletes them.
//!
//! A row is marked after its acknowledgement and before the checkpoint that covers it. One that cannot
//! be marked yet is recorded with that checkpoint and retried, so no mark is lost and none pins the log.

mod attempt;
pub(crate) mod moves;
mod partitions;
mod plan;
mod statement;

use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_connect::Sql;
use outboxd_engine::Mark;
use tokio_postgres::Client;

pub use self::attempt::{Effort, Failure, Outcome, Remembered, advice, mark, probe};
use self::statement::Statements;
use crate::{Outbox, Outboxes};

/// Rows changed by one statement, which bounds how long their locks are held.
pub const BATCH: usize = 2000;

/// Marks what can be marked at once, and returns the rest. Their retry finds and reports the cause.
pub async fn apply(sql: &Sql, outboxes: &Outboxes, marks: &mut [Mark]) -> Result<Vec<Mark>> {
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
    Ok(left.into_iter().cloned().collect())
}

/// Whether each of these rows exists, and is pending.
pub async fn are_pending(sql: &Sql, outboxes: &Outboxes, marks: &mut [Mark]) -> Result<bool> {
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
    let Err(error) = Statements::new(sql, outbox, &definition).await?.explain().await else { return Ok(()) };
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

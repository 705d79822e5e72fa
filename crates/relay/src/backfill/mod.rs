//! Publishes rows that the slot does not hold.
//!
//! ```text
//! table at the slot's snapshot --Stage--> outboxd.backfill --Backfill--> pipeline
//! ```
//!
//! The rows are first copied, whole and compressed, in the transaction that makes the pipeline ready.
//! So no snapshot stays open while Kafka is slow, a row deleted meanwhile is still sent, and a crash
//! resumes at the row that the checkpoint names.

mod source;
mod stage;
mod streamed;

pub(crate) use source::Backfill;
pub(crate) use stage::{Stage, open_snapshot, pending_condition};
pub(crate) use streamed::Streamed;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::Result;

/// Deletes the rows that are done, except those of a recovery that `verify` still compares. Call this within the
/// checkpoint's transaction.
pub(crate) async fn discard(sql: &Client, pipeline: &str, done: u64) -> Result<()> {
    let delete = "DELETE FROM outboxd.backfill WHERE pipeline = $1 AND end_row <= least($2,
        (SELECT (recovery -> 'kept' ->> 'start')::bigint FROM outboxd.pipeline WHERE name = $1))";
    sql.execute_typed(delete, &[(&pipeline, Type::TEXT), (&(done as i64), Type::INT8)]).await?;
    Ok(())
}

/// Lets one log line through every few seconds.
struct Reporter(std::time::Instant);

impl Reporter {
    fn new() -> Self {
        Self(std::time::Instant::now())
    }

    fn is_due(&mut self) -> bool {
        let due = self.0.elapsed().as_secs() >= 3;
        if due {
            *self = Self::new();
        }
        due
    }
}

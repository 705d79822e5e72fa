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

use outboxd_base::Result;
use outboxd_engine::State;
pub use source::Backfill;
pub use stage::Stage;
use tokio_postgres::types::Type;

use crate::Store;

impl Store<'_> {
    /// Whether every row that is still to be sent is there.
    pub async fn backfill_is_whole(self, state: &State) -> Result<bool> {
        let query = "SELECT coalesce(sum(end_row - greatest(first_row, $2)), 0)::bigint FROM outboxd.backfill
            WHERE pipeline = $1 AND end_row > $2";
        Ok(self.scalar::<i64>(query, &[&(state.progress.backfill as i64)]).await? as u64
            >= state.backfill_left())
    }

    /// Gives up the rows that are still to be sent.
    pub async fn abandon_backfill(self) -> Result<()> {
        self.execute("DELETE FROM outboxd.backfill WHERE pipeline = $1", &[]).await?;
        self.update("backfill_done = backfill_total", &[]).await
    }

    /// Deletes the rows that are done, except those of a recovery that `verify` still compares.
    pub(crate) async fn discard_backfill(self, done: u64) -> Result<()> {
        let delete = "DELETE FROM outboxd.backfill WHERE pipeline = $1 AND end_row <= least($2,
            (SELECT (recovery -> 'kept' ->> 'start')::bigint FROM outboxd.pipeline WHERE name = $1))";
        self.sql.execute_typed(delete, &[(&self.name, Type::TEXT), (&(done as i64), Type::INT8)]).await?;
        Ok(())
    }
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

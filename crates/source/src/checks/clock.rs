//! Finds out whether `pending` depends on the clock.
//!
//! The relay evaluates `pending` when a row is written. It would not notice a row that comes to meet it with time.

use outboxd_base::{Error, Result};
use tokio_postgres::Client;

use crate::{Outbox, reading_error, volatility};

/// What makes `pending` change with time, if anything does.
pub async fn find(sql: &Client, outbox: &Outbox) -> Result<Option<String>> {
    let (Some(table), Some(written)) = (&outbox.table, &outbox.config.pending) else { return Ok(None) };
    volatility::culprit(sql, &outbox.pending(), &table.name, written)
        .await
        .map_err(|error| reading_error(&table.name, error))
}

/// The fault and its remedy.
pub fn explain(outbox: &Outbox, culprit: &str) -> String {
    format!(
        "`pending` of {} uses {culprit}, so it can change with the clock, and a row that is not due at once would \
         never be sent. Take that test out of `pending`, and name the time's column in `deliver_at`; or, to leave \
         out old rows, compare with a fixed time",
        outbox.name
    )
}

pub async fn ensure_pending_ignores_clock(sql: &Client, outbox: &Outbox) -> Result<()> {
    find(sql, outbox).await?.map_or(Ok(()), |culprit| Err(Error::Config(explain(outbox, &culprit))))
}

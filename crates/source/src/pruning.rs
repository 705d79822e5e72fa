//! The statement that deletes old rows.

use outboxd_base::{Error, Result};
use outboxd_config::Prune;
use outboxd_connect::quote_ident;
use tokio_postgres::Client;

use crate::Outbox;
use crate::catalog::Table;

/// Rows deleted by one statement, which bounds how long their locks are held.
pub const BATCH_ROWS: u64 = 5000;

/// Plans the statement without running it, so that a mistake or a missing right shows at start-up.
pub async fn ensure_possible(sql: &Client, outbox: &Outbox) -> Result<()> {
    let (Some(table), Some(prune)) = (&outbox.table, &outbox.config.prune) else { return Ok(()) };
    outbox.ensure_time_column("prune.column", &prune.column)?;
    let condition = format!("{} AND {}", is_old(prune), outbox.pending());
    let explain = format!("EXPLAIN {}", delete(table, "true", &condition));
    match sql.query_typed(&explain, &[]).await.map_err(Error::from) {
        Err(error @ Error::Config(_)) => Err(error.context(format!("prune cannot work on {}", table.name))),
        _ => Ok(()),
    }
}

/// Deletes a batch of the rows within `pages` that meet `condition` and are not locked.
pub fn delete(table: &Table, pages: &str, condition: &str) -> String {
    let name = &table.name;
    format!(
        "WITH doomed AS MATERIALIZED (
            SELECT tableoid AS outboxd_table, ctid AS outboxd_row FROM {name}
            WHERE {pages} AND {condition} LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED)
         DELETE FROM {name} USING doomed WHERE {name}.ctid = outboxd_row AND {name}.tableoid = outboxd_table"
    )
}

pub fn is_old(Prune { column, after }: &Prune) -> String {
    format!("{} < now() - interval '{} milliseconds'", quote_ident(column), after.as_millis())
}

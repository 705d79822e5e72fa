//! What must hold of the database and of an outbox before anything is created. No check changes anything.

pub mod clock;
mod large_objects;

use outboxd_base::{Error, Result};
use outboxd_router::{Content, Template};
use tokio_postgres::Client;

pub use self::clock::ensure_pending_ignores_clock;
pub use self::large_objects::ensure_payload_is_inline;
use crate::{Outbox, marking, pruning, reading_error};

pub async fn ensure_logical(sql: &Client) -> Result<()> {
    let level: String = sql.query_one_scalar("SELECT current_setting('wal_level')", &[]).await?;
    if level == "logical" {
        return Ok(());
    }
    Err(Error::Config(format!(
        "wal_level is {level}; run ALTER SYSTEM SET wal_level = logical and restart Postgres \
         (RDS and Aurora: rds.logical_replication = 1; Cloud SQL: cloudsql.logical_decoding = on)"
    )))
}

/// Whether a new pipeline's outbox is as it was meant to be, and can work.
pub async fn ensure_fit(sql: &Client, outbox: &Outbox) -> Result<()> {
    ensure_columns_are_in_braces(outbox)?;
    ensure_statements_work(sql, outbox).await?;
    ensure_pending_ignores_clock(sql, outbox).await?;
    ensure_payload_is_inline(sql, outbox).await
}

/// `value = "payload"` is a valid template, and would send that word in place of every event.
fn ensure_columns_are_in_braces(outbox: &Outbox) -> Result<()> {
    let (mapping, shape) = (&outbox.config.mapping, outbox.current_shape()?);
    for (key, content) in [("key", mapping.key.as_ref()), ("value", Some(&mapping.value))] {
        if let Some(Content::Template(template)) = content
            && let Some(column) = shape.columns.iter().find(|column| column.name == template.as_str())
        {
            return Err(Error::Config(format!(
                "outbox {}: `{key}` is the same text for every event; put the column in braces: {}",
                outbox.name,
                Template::column(&column.name).as_str()
            )));
        }
    }
    Ok(())
}

/// Tries `pending`, `order_by` and `after_publish` on no rows.
async fn ensure_statements_work(sql: &Client, outbox: &Outbox) -> Result<()> {
    if outbox.table.is_some() {
        let query = format!("{} LIMIT 0", outbox.query(&outbox.pending()));
        sql.query_typed(&query, &[]).await.map_err(|error| match error.code().map(|code| code.code()) {
            Some("42501") => reading_error(&outbox.name, error),
            _ => Error::from(error).context(format!("pending or order_by does not fit {}", outbox.name)),
        })?;
    }
    marking::ensure_possible(sql, outbox).await?;
    pruning::ensure_possible(sql, outbox).await
}

/// For a table that is new to the pipeline. Either guess about existing rows would resend history or drop events.
pub async fn ensure_pending_is_known(sql: &Client, outbox: &Outbox) -> Result<()> {
    ensure_pending_ignores_clock(sql, outbox).await?;
    if outbox.config.pending.is_some() || !has_rows(sql, outbox).await? {
        return Ok(());
    }
    Err(Error::Config(format!(
        "{} already holds rows; say in its [[outbox]] which of them to publish: \
         pending = \"published_at IS NULL\" or another condition, \"true\" for all, or \"false\" for none",
        outbox.name
    )))
}

pub async fn has_rows(sql: &Client, outbox: &Outbox) -> Result<bool> {
    let Some(table) = &outbox.table else { return Ok(false) };
    let query = format!("SELECT EXISTS (SELECT FROM {})", table.name);
    sql.query_one_scalar(&query, &[]).await.map_err(|error| reading_error(&table.name, error))
}

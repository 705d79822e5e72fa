//! What must hold before anything is created. Each check changes nothing.

use outboxd_checkpoint::migrations;
use outboxd_router::{Content, Template};
use tokio_postgres::Client;

pub use super::clock::ensure_pending_ignores_clock;
pub use super::large_objects::ensure_payload_is_inline;
use super::{pending, planned_publication, planned_slot, publication};
use crate::guard::Fingerprint;
use crate::outbox::reading_error;
use crate::slot::Slot;
use crate::{Deployment, Error, Outbox, Outboxes, Result, ids, marking};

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
pub(crate) async fn ensure_fit(sql: &Client, outbox: &Outbox) -> Result<()> {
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
        let query = format!("{} LIMIT 0", outbox.query(&pending(outbox)));
        sql.query_typed(&query, &[]).await.map_err(|error| match error.code().map(|code| code.code()) {
            Some("42501") => reading_error(&outbox.name, error),
            _ => Error::from(error).context(format!("pending or order_by does not fit {}", outbox.name)),
        })?;
    }
    marking::ensure_possible(sql, outbox).await?;
    crate::pruning::ensure_possible(sql, outbox).await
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

/// Whether a first start can create, or adopt, its slot and publication. `slot` is the planned one.
pub async fn ensure_startable(
    deployment: &Deployment,
    outboxes: &Outboxes,
    slot: Option<&Slot>,
) -> Result<()> {
    let (name, publication) = (planned_slot(deployment), planned_publication(deployment));
    let named = deployment.config.postgres.slot.is_some();
    ensure_not_moved(deployment).await?;
    ids::ensure_no_clash(&deployment.sql, outboxes, &Fingerprint::default()).await?;
    let has_publication = publication::exists(&deployment.sql, publication).await?;
    let fault = match slot {
        Some(Slot { usable_here: false, .. }) => Some(format!(
            "replication slot {name} belongs to another database, or does not use pgoutput; choose another name"
        )),
        Some(Slot { lost: Some(why), .. }) => Some(format!(
            "Postgres has invalidated replication slot {name} ({why}); drop it, and set pending"
        )),
        Some(Slot { two_phase: true, .. }) => Some(format!(
            "replication slot {name} has two_phase set, so it sends transactions before they commit. A copy holds \
             the same events without that: stop the slot's reader, run SELECT pg_copy_logical_replication_slot('{name}', \
             'outboxd_adopted'); SELECT pg_drop_replication_slot('{name}'), and set postgres.slot = \"outboxd_adopted\""
        )),
        Some(_) if !has_publication => Some(format!(
            "replication slot {name} exists and publication {publication} does not. One created now could not serve \
             what the slot holds: set postgres.publication to the one it was read with, or drop the slot"
        )),
        None if named && outboxes.tables().any(|(outbox, _)| outbox.config.pending.is_none()) => {
            Some(format!(
                "there is no replication slot {name} to adopt; mend postgres.slot, or set pending to start with a new slot"
            ))
        }
        _ => None,
    };
    if let Some(fault) = fault {
        return Err(Error::Config(fault));
    }
    if slot.is_none() || !named {
        for outbox in outboxes.iter() {
            ensure_pending_is_known(&deployment.sql, outbox).await?;
        }
    }
    if has_publication {
        publication::ensure_complete(deployment, publication).await?;
    }
    ensure_state_is_private(deployment).await
}

/// The default name follows the database's. So in a renamed or restored database the relay would
/// overlook its own state, and start afresh past a gap.
pub(crate) async fn ensure_not_moved(deployment: &Deployment) -> Result<()> {
    if deployment.config.name.is_some() || migrations::version(&deployment.sql).await? == 0 {
        return Ok(());
    }
    let outboxes = Outboxes::resolve(&deployment.sql, &deployment.config).await?;
    let tables: Vec<_> = outboxes.tables().map(|(_, table)| &table.name).collect();
    let query = "SELECT min(name) FROM outboxd.pipeline WHERE name <> $1 AND fingerprint -> 'tables' ?| $2";
    match deployment.sql.query_one_scalar::<Option<String>, _>(query, &[&deployment.name, &tables]).await? {
        None => Ok(()),
        Some(other) => Err(Error::Config(format!(
            "pipeline {other} already relays these tables, perhaps from when the database had another name; \
             set name = \"{other}\" to go on with it, or any other name to start a second one"
        ))),
    }
}

/// A subscriber that lacks our tables would stop at our first write.
pub async fn ensure_state_is_private(deployment: &Deployment) -> Result<()> {
    if deployment.config.postgres.share_state || migrations::version(&deployment.sql).await? > 0 {
        return Ok(());
    }
    let others = "SELECT string_agg(quote_ident(pubname), ', ') FROM pg_publication WHERE puballtables AND pubname <> $1";
    match deployment
        .sql
        .query_one_scalar::<Option<String>, _>(others, &[&planned_publication(deployment)])
        .await?
    {
        None => Ok(()),
        Some(others) => Err(Error::Config(format!(
            "publication {others} is FOR ALL TABLES, so it would carry the relay's tables in schema outboxd, and a \
             subscriber without them would stop. Create them on each subscriber (`outboxd init --print-sql` shows them), \
             then set postgres.share_state = true"
        ))),
    }
}

pub(super) async fn has_rows(sql: &Client, outbox: &Outbox) -> Result<bool> {
    let Some(table) = &outbox.table else { return Ok(false) };
    let query = format!("SELECT EXISTS (SELECT FROM {})", table.name);
    sql.query_one_scalar(&query, &[]).await.map_err(|error| reading_error(&table.name, error))
}

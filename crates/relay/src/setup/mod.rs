//! The first start: state, then publication, then slot, then the copy of the pending rows.
//!
//! The pipeline counts as ready only once the last step has committed, and nothing is published before
//! that. So after a crash at any step, the next start can go through them again.

pub mod checks;
pub(crate) mod clock;
mod large_objects;
pub(crate) mod privileges;
pub mod publication;
mod script;
mod slots;
pub mod tables;

use std::time::Duration;

use outboxd_checkpoint::history::{self, Sample};
use outboxd_checkpoint::{State, migrations};
use outboxd_decoder::{Lsn, System};
use tokio_postgres::Transaction;
use tokio_postgres::types::{Json, PgLsn};

pub use self::script::script;
pub use self::slots::{create_slot, temporary_slot};
use crate::backfill::{Stage, Streamed, open_snapshot, pending_condition};
use crate::guard::Fingerprint;
use crate::slot::{self, Slot};
use crate::{Deployment, Outbox, Outboxes, Result};

/// Keeps other processes from setting up, recovering or leading this pipeline until [`unlock`] or the
/// end of the connection. `false` if one of them is at it.
pub async fn try_lock(deployment: &Deployment) -> Result<bool> {
    let lock = "SELECT pg_try_advisory_lock(hashtext('outboxd'), hashtext($1))";
    Ok(deployment.sql.query_one_scalar(lock, &[&deployment.name]).await?)
}

pub async fn unlock(deployment: &Deployment) -> Result<()> {
    deployment
        .sql
        .execute("SELECT pg_advisory_unlock(hashtext('outboxd'), hashtext($1))", &[&deployment.name])
        .await?;
    Ok(())
}

/// Has Postgres end a session that holds the lock and says nothing for this long, or with `None` never. A
/// process that froze or lost its link while holding the lock would otherwise keep every other from leading.
pub(crate) async fn limit_silence(deployment: &Deployment, limit: Option<Duration>) -> Result<()> {
    let millis = limit.map_or(0, |limit| limit.as_millis());
    Ok(deployment.sql.batch_execute(&format!("SET idle_session_timeout = {millis}")).await?)
}

/// The slot that a first start will create or adopt.
pub fn planned_slot(deployment: &Deployment) -> &str {
    deployment.config.postgres.slot.as_ref().unwrap_or(&deployment.name)
}

/// The publication that a first start will create or adopt.
pub fn planned_publication(deployment: &Deployment) -> &str {
    deployment.config.postgres.publication.as_ref().unwrap_or(&deployment.name)
}

/// `interrupted` is what an earlier attempt left. The caller holds the lock.
pub(crate) async fn first_start(
    deployment: &mut Deployment,
    interrupted: Option<State>,
    id: &str,
) -> Result<()> {
    let outboxes = Outboxes::resolve(&deployment.sql, &deployment.config).await?;
    checks::ensure_logical(&deployment.sql).await?;
    for outbox in outboxes.iter() {
        checks::ensure_fit(&deployment.sql, outbox).await?;
    }
    let mut connection = deployment.replication().await?;
    let (slot_name, publication) =
        (planned_slot(deployment).to_owned(), planned_publication(deployment).to_owned());
    let mut existing = Slot::find(&deployment.sql, &slot_name).await?;
    let ours = interrupted.is_some_and(|state| state.slot == slot_name && !state.slot_adopted);
    if !ours || existing.is_none() {
        checks::ensure_startable(deployment, &outboxes, existing.as_ref()).await?;
        let has_publication = publication::exists(&deployment.sql, &publication).await?;
        privileges::ensure_may_create(deployment, has_publication).await?;
        migrations::apply(&mut deployment.sql).await?;
        register(deployment, &outboxes, id, existing.is_some()).await?;
    } else if backfill_covers_slot(deployment, &outboxes).await? {
        // A new slot splits the rows exactly between backfill and stream, and frees the log that this one holds.
        slot::drop(&deployment.sql, &slot_name).await?;
        existing = None;
    }
    slot::make_failover(deployment, &slot_name).await?;
    let fingerprint = publication::ensure_complete(deployment, &publication).await?;
    let sample = Sample::take(&deployment.sql).await?;

    // Whoever read an adopted slot before us has sent the rows up to its position.
    let taking_over = existing.is_some() && !ours && deployment.config.postgres.slot.is_some();
    let to_copy: Vec<_> = outboxes.iter().filter(|outbox| !taking_over && may_have_pending(outbox)).collect();
    let mut streamed = Streamed::default();
    let (start, snapshot) = match existing.and_then(|slot| slot.confirmed) {
        Some(start) if to_copy.is_empty() => (start, None),
        Some(start) => {
            let created = temporary_slot(deployment, &mut connection).await?;
            let reader = deployment.replication().await?;
            let feed = deployment
                .read_log(reader, &slot_name, &publication, start.into(), &outboxes, fingerprint.clone())
                .await?;
            streamed = Streamed::read(feed, created.consistent_point, &to_copy).await?;
            (start, Some(created.snapshot))
        }
        None => {
            let created = create_slot(deployment, &mut connection, &slot_name).await?;
            (created.consistent_point, Some(created.snapshot))
        }
    };

    let mut writer = deployment.duplicate().await?;
    let transaction = writer.sql.transaction().await?;
    let rows = match snapshot {
        Some(snapshot) => {
            stage_pending(deployment, &transaction, &snapshot, &to_copy, &publication, streamed).await?
        }
        None => 0,
    };
    restart_at(&transaction, &deployment.name, connection.system(), start, &fingerprint, sample).await?;
    transaction.commit().await?;
    tracing::info!(slot = slot_name, publication, position = %start, pending_rows = rows, "set up");
    Ok(())
}

/// Makes the pipeline ready to stream from `start`, which is where its slot stands, and ends any lease.
/// Take `fingerprint` and `sample` before creating the slot.
pub async fn restart_at(
    transaction: &Transaction<'_>,
    name: &str,
    system: &System,
    start: Lsn,
    fingerprint: &Fingerprint,
    sample: Sample,
) -> Result<()> {
    let update = "UPDATE outboxd.pipeline SET ready = true, system_id = $2, timeline = $3, lsn = $4, ordinal = 0,
        fingerprint = $5, stored_at = now(), stored_by = 0, term = 0, gap = NULL, trouble = NULL WHERE name = $1";
    let timeline = i64::from(system.history.current());
    transaction
        .execute(update, &[&name, &system.id, &timeline, &PgLsn::from(start.0), &Json(fingerprint)])
        .await?;
    Ok(history::append(transaction.client(), name, sample).await?)
}

/// Records the intent to set up, and creates the publication unless there is one to adopt.
async fn register(
    deployment: &mut Deployment,
    outboxes: &Outboxes,
    id: &str,
    slot_adopted: bool,
) -> Result<()> {
    let (slot, publication) =
        (planned_slot(deployment).to_owned(), planned_publication(deployment).to_owned());
    let adopted = publication::exists(&deployment.sql, &publication).await?;
    let transaction = deployment.sql.transaction().await?;
    let insert = "INSERT INTO outboxd.pipeline AS p (name, id, slot, slot_adopted, publication, publication_adopted, table_starts)
        VALUES ($1, $2, $3, $4, $5, $6, '[]') ON CONFLICT (name) DO UPDATE SET slot = $3, slot_adopted = $4, publication = $5,
            publication_adopted = $6 AND (p.publication_adopted OR p.publication <> $5)";
    transaction
        .execute(insert, &[&deployment.name, &id, &slot, &slot_adopted, &publication, &adopted])
        .await?;
    if !adopted {
        publication::create(transaction.client(), &publication, outboxes).await?;
    }
    Ok(transaction.commit().await?)
}

/// SQL for the rows to publish from a table that is new to the pipeline. Without `pending` the table
/// was empty a moment ago, so any row is new.
pub(crate) fn pending(outbox: &Outbox) -> String {
    format!("({}\n)", outbox.config.pending.as_deref().unwrap_or("true"))
}

fn may_have_pending(outbox: &Outbox) -> bool {
    outbox.table.is_some() && !outbox.config.has_nothing_pending()
}

/// Whether the rows in an interrupted start's slot are all still pending in their tables. An empty
/// table may be one whose application deletes each row at once, so then the slot stays.
async fn backfill_covers_slot(deployment: &Deployment, outboxes: &Outboxes) -> Result<bool> {
    for outbox in outboxes.iter() {
        if !may_have_pending(outbox) || !checks::has_rows(&deployment.sql, outbox).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

async fn stage_pending(
    deployment: &Deployment,
    transaction: &Transaction<'_>,
    snapshot: &str,
    outboxes: &[&Outbox],
    publication: &str,
    mut streamed: Streamed,
) -> Result<u64> {
    transaction.batch_execute("SET LOCAL synchronous_commit = on").await?;
    let reader = open_snapshot(deployment, snapshot).await?;
    let mut stage = Stage::begin(transaction, &deployment.name).await?;
    for outbox in outboxes {
        stage
            .copy(&reader, outbox, &pending_condition(&reader, outbox, publication).await?, &mut streamed)
            .await?;
    }
    stage.finish().await
}

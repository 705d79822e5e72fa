//! The first start: state, then publication, then slot, then the copy of the pending rows.
//!
//! The pipeline counts as ready only once the last step has committed, and nothing is published before
//! that. So after a crash at any step, the next start can go through them again.

pub mod checks;
pub mod privileges;
mod script;
pub mod tables;

use outboxd_base::Result;
use outboxd_checkpoint::{Sample, Stage, Store, migrations};
use outboxd_engine::{Event, State};
use outboxd_source::checks::{ensure_fit, ensure_logical, has_rows};
use outboxd_source::{Feed, Outbox, Outboxes, Rows, Streamed, Visit, open_snapshot, publication, slot};

pub use self::script::script;
use crate::Deployment;

/// `interrupted` is what an earlier attempt left. The caller holds the lock.
pub(crate) async fn first_start(
    deployment: &mut Deployment,
    interrupted: Option<State>,
    id: &str,
) -> Result<()> {
    let outboxes = deployment.outboxes().await?;
    ensure_logical(&deployment.sql).await?;
    for outbox in outboxes.iter() {
        ensure_fit(&deployment.sql, outbox).await?;
    }
    let mut connection = deployment.replication().await?;
    let (slot_name, publication) =
        (deployment.planned_slot().to_owned(), deployment.planned_publication().to_owned());
    let mut existing = slot::find(&deployment.sql, &slot_name).await?;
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
    slot::make_failover(&deployment.sql, &slot_name, &deployment.application_name()).await?;
    let fingerprint = deployment.ensure_published(&publication).await?;
    let sample = Sample::take(&deployment.sql).await?;

    // Whoever read an adopted slot before us has sent the rows up to its position.
    let taking_over = existing.is_some() && !ours && deployment.config.postgres.slot.is_some();
    let to_copy: Vec<_> = outboxes.iter().filter(|outbox| !taking_over && may_have_pending(outbox)).collect();
    let mut streamed = Streamed::default();
    let (start, snapshot) = match existing.and_then(|slot| slot.confirmed) {
        Some(start) if to_copy.is_empty() => (start, None),
        Some(start) => {
            let created = slot::create_temporary(&deployment.sql, &mut connection).await?;
            let reader = deployment.replication().await?;
            let feed = Feed::open(
                &deployment.sql,
                reader,
                (&slot_name, &publication),
                start.into(),
                &outboxes,
                fingerprint.clone(),
            )
            .await?;
            streamed = Streamed::read(feed.until(created.consistent_point), &to_copy).await?;
            (start, Some(created.snapshot))
        }
        None => {
            let created = slot::create(&deployment.sql, &mut connection, &slot_name).await?;
            (created.consistent_point, Some(created.snapshot))
        }
    };

    let mut writer = deployment.duplicate().await?;
    let transaction = writer.sql.transaction().await?;
    let (store, mut rows) = (Store { sql: transaction.client(), ..deployment.store() }, 0);
    if let Some(snapshot) = snapshot {
        rows = stage_pending(deployment, store, &snapshot, &to_copy, &publication, streamed).await?;
    }
    store.restart_at(connection.system(), start, &fingerprint.json(), sample).await?;
    transaction.commit().await?;
    tracing::info!(slot = slot_name, publication, position = %start, pending_rows = rows, "set up");
    Ok(())
}

/// Records the intent to set up, and creates the publication unless there is one to adopt.
async fn register(
    deployment: &mut Deployment,
    outboxes: &Outboxes,
    id: &str,
    slot_adopted: bool,
) -> Result<()> {
    let (slot, publication) =
        (deployment.planned_slot().to_owned(), deployment.planned_publication().to_owned());
    let adopted = publication::exists(&deployment.sql, &publication).await?;
    let transaction = deployment.sql.transaction().await?;
    let store = Store { sql: transaction.client(), name: &deployment.name };
    store.register(id, (&slot, slot_adopted), (&publication, adopted)).await?;
    if !adopted {
        publication::create(transaction.client(), &publication, outboxes).await?;
    }
    Ok(transaction.commit().await?)
}

fn may_have_pending(outbox: &Outbox) -> bool {
    outbox.table.is_some() && !outbox.config.has_nothing_pending()
}

/// Whether the rows in an interrupted start's slot are all still pending in their tables. An empty
/// table may be one whose application deletes each row at once, so then the slot stays.
async fn backfill_covers_slot(deployment: &Deployment, outboxes: &Outboxes) -> Result<bool> {
    for outbox in outboxes.iter() {
        if !may_have_pending(outbox) || !has_rows(&deployment.sql, outbox).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Copies the rows that are pending in `snapshot` and not `streamed`. `store` is in a transaction.
async fn stage_pending(
    deployment: &Deployment,
    store: Store<'_>,
    snapshot: &str,
    outboxes: &[&Outbox],
    publication: &str,
    mut streamed: Streamed,
) -> Result<u64> {
    store.sql.batch_execute("SET LOCAL synchronous_commit = on").await?;
    let (reader, mut stage) = (open_snapshot(&deployment.sql, snapshot).await?, Stage::begin(store).await?);
    for outbox in outboxes {
        let copy = async |row: Event<'_>| if streamed.take(&row) { Ok(()) } else { stage.push(&row).await };
        Rows::of(&reader, outbox, &outbox.pending_rows(&reader, publication).await?)
            .await?
            .for_each(copy)
            .await?;
    }
    stage.finish().await
}

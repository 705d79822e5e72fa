//! What must hold of a pipeline as a whole before its first start. No check changes anything.

use outboxd_base::{Error, Result};
use outboxd_checkpoint::migrations;
use outboxd_engine::{Slot, State};
use outboxd_source::checks::ensure_pending_is_known;
use outboxd_source::guard::Fingerprint;
use outboxd_source::{Outboxes, ids, publication};

use crate::Deployment;

/// Whether a first start can create, or adopt, its slot and publication. `slot` is the planned one.
pub async fn ensure_startable(
    deployment: &Deployment,
    outboxes: &Outboxes,
    slot: Option<&Slot>,
) -> Result<()> {
    let (name, publication) = (deployment.planned_slot(), deployment.planned_publication());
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
        deployment.ensure_published(publication).await?;
    }
    ensure_state_is_private(deployment).await
}

/// The default name follows the database's. So in a renamed or restored database the relay would
/// overlook its own state, and start afresh past a gap.
pub async fn ensure_not_moved(deployment: &Deployment) -> Result<()> {
    if deployment.config.name.is_some() || migrations::version(&deployment.sql).await? == 0 {
        return Ok(());
    }
    let outboxes = deployment.outboxes().await?;
    let shares_a_table =
        |other: &State| outboxes.tables().any(|(_, it)| other.fingerprint["tables"].get(&it.name).is_some());
    match deployment.store().others().await?.into_iter().find(shares_a_table).map(|other| other.name) {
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
    let ours = deployment.planned_publication();
    match deployment.sql.query_one_scalar::<Option<String>, _>(others, &[&ours]).await? {
        None => Ok(()),
        Some(others) => Err(Error::Config(format!(
            "publication {others} is FOR ALL TABLES, so it would carry the relay's tables in schema outboxd, and a \
             subscriber without them would stop. Create them on each subscriber (`outboxd init --print-sql` shows them), \
             then set postgres.share_state = true"
        ))),
    }
}

//! Moves a pipeline from an adopted publication to one of its own.

use outboxd_base::{Error, Result};
use outboxd_engine::NextPublication;
use outboxd_relay::{Deployment, window};
use outboxd_source::{publication, slot};

/// Creates an insert-only publication of just the outbox tables, and asks the leader to move to it.
pub async fn narrow(deployment: &Deployment) -> Result<NextPublication> {
    let (sql, name, state) = (&deployment.sql, &deployment.name, deployment.store().ready_state().await?);
    if state.publication == *name {
        return Err(Error::Failed(format!("the relay already reads its own publication, {name}")));
    }
    if window::holds(deployment).await?.iter().any(|hold| hold.start().is_some()) {
        return Err(Error::Failed(
            "a replay holds topics and needs the replay window, which the move would start afresh; complete that \
             replay first, as `outboxd status` says"
                .into(),
        ));
    }
    let outboxes = deployment.outboxes().await?;
    if !publication::exists(sql, name).await? {
        publication::create(sql, name, &outboxes).await?;
    }
    for outbox in outboxes.iter() {
        if outbox.scope(sql, &state.publication).await? != outbox.scope(sql, name).await? {
            return Err(Error::Failed(format!(
                "publications {} and {name} filter the rows of {} differently; give {name} the same filter, and try again",
                state.publication, outbox.name
            )));
        }
    }
    let fingerprint = deployment.ensure_published(name).await?.json();
    let at = slot::create_temporary(sql, &mut deployment.replication().await?).await?.consistent_point;
    let next = NextPublication { name: name.clone(), at, fingerprint };
    deployment.store().set_next_publication(&next).await.map(|()| next)
}

//! Looks at a pipeline without disturbing a leader: whether it has a gap, and which events it has yet to send.

use std::ops::ControlFlow;

use jiff::Timestamp;
use outboxd_base::{Error, Result};
use outboxd_decoder::System;
use outboxd_engine::{Event, Log, Scratch, Slot, State};
use outboxd_relay::Deployment;
use outboxd_source::guard::Fingerprint;
use outboxd_source::slot::{self, SlotCopy};
use outboxd_source::{Feed, Outboxes, Visit};

/// The pipeline's slot, state and cluster, read in the order that [`State::ensure_continuous`] needs.
pub(crate) async fn read(deployment: &Deployment) -> Result<(Option<Slot>, State, System)> {
    let slot = slot::find(&deployment.sql, &deployment.store().ready_state().await?.slot).await?;
    Ok((slot, deployment.store().ready_state().await?, deployment.system().await?))
}

/// Whether the slot continues from the stored position.
pub(crate) async fn ensure_no_gap(deployment: &Deployment) -> Result<()> {
    let (slot, state, system) = read(deployment).await?;
    Ok(state.ensure_continuous(slot.as_ref(), &system)?)
}

/// Checks the guards, and does not record a breach.
pub(crate) async fn ensure_intact(deployment: &Deployment, state: &State) -> Result<Fingerprint> {
    let outcome =
        Fingerprint::stored(state)?.verify(&deployment.sql, &deployment.config, &state.publication).await?;
    outcome.map_err(|breach| Error::gap(breach.reason()))
}

/// Shows the events past the stored position, each with its commit time, until `visit` breaks. That takes as long
/// as decoding the log does.
pub(crate) async fn unsent<B>(
    deployment: &Deployment,
    state: &State,
    outboxes: &Outboxes,
    mut visit: impl AsyncFnMut(&Event<'_>, Timestamp) -> Result<ControlFlow<B>>,
) -> Result<Option<B>> {
    let (sql, from, end) = (&deployment.sql, state.progress.position, slot::log_end(&deployment.sql).await?);
    if from.lsn >= end {
        return Ok(None);
    }
    let SlotCopy { name, connection, .. } = SlotCopy::take(sql, &state.slot).await?;
    let feed =
        Feed::open(sql, connection, (&name, &state.publication), from, outboxes, Fingerprint::stored(state)?)
            .await?;
    let (mut feed, mut scratch) = (feed.until(end), Scratch::default());
    let visit_routed = async |event: Event<'_>| match (event.route(&mut scratch), event.place.origin()) {
        (Ok(None), _) | (_, None) => Ok(ControlFlow::Continue(())),
        (_, Some(origin)) => {
            visit(&event, Timestamp::from_microsecond(origin.committed_at).unwrap_or_default()).await
        }
    };
    let outcome = feed.try_for_each(visit_routed).await;
    feed.close().await;
    outcome
}

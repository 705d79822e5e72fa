//! Finds the first event past the stored position by reading a temporary copy of the slot.

use jiff::Timestamp;
use outboxd_checkpoint::State;
use outboxd_connect::quote_literal;

use crate::guard::Fingerprint;
use crate::{Deployment, Feed, Item, Outboxes, Result, Scratch, Source};

/// When the oldest unsent event committed. Takes as long as decoding the log up to it does.
pub(crate) async fn oldest(deployment: &Deployment, state: &State) -> Result<Option<Timestamp>> {
    let outboxes = Outboxes::resolve(&deployment.sql, &deployment.config).await?;
    let mut connection = deployment.replication().await?;
    let (system, from) = (connection.system().clone(), state.progress.position);
    if from.lsn >= system.flushed {
        return Ok(None);
    }
    let copy = format!("outboxd_temporary_{}", connection.pid());
    let names = [&state.slot, &copy].map(|name| quote_literal(name)).join(", ");
    connection.query(&format!("SELECT pg_copy_logical_replication_slot({names}, true)")).await?;
    let stream = connection.start(&copy, &state.publication, from.lsn).await?;
    let catalog = deployment.duplicate().await?.sql;
    let mut feed = Feed::new(stream, system.history, from, catalog, &outboxes, Fingerprint::stored(state)?)?;

    let mut scratch = Scratch::default();
    let committed_at = loop {
        feed.fill().await?;
        match feed.next().await? {
            Some(Item::Event(event)) if !matches!(event.route(&mut scratch), Ok(None)) => {
                break event.place.origin().map(|origin| origin.committed_at);
            }
            Some(Item::Reached(lsn)) if lsn >= system.flushed => break None,
            // A log that is always at hand must not keep timers from firing.
            _ => tokio::task::consume_budget().await,
        }
    };
    feed.close().await;
    Ok(committed_at.map(|micros| Timestamp::from_microsecond(micros).unwrap_or_default()))
}

//! Whether the events that the relay has not sent would outlive its slot.
//!
//! They do where `after_publish` keeps the table's account of what is sent, and each still has its row: a
//! poller, or the next first start, then finds it pending. A row that is not pending may never have been, so it
//! does not count as sent.

use std::ops::ControlFlow;

use outboxd_base::Result;
use outboxd_engine::{Event, State};
use outboxd_relay::Deployment;
use outboxd_source::marking;

use crate::survey;

/// Bytes of keys that are looked up together. Postgres may scan the table for each batch, so they are few.
const BATCH_SIZE: usize = 1 << 20;

pub(super) enum Unsent {
    /// The tables hold every unsent event, of which there are so many.
    InTables(u64),
    /// Why some would be lost.
    Lost(String),
}

pub(super) async fn fate(deployment: &Deployment, state: &State) -> Result<Unsent> {
    let outboxes = deployment.outboxes().await?;
    let (mut batch, mut size, mut total) = (Vec::new(), 0, 0);
    let not_pending = || {
        let why = "events are unsent, and their rows are deleted or not pending, so they are lost unless a poller has sent them";
        Unsent::Lost(why.into())
    };
    let look_up = async |event: &Event<'_>, at| {
        let Some(mark) = event.mark() else {
            return Ok(ControlFlow::Break(Unsent::Lost(format!(
                "events are unsent, among them one from {at:.0}"
            ))));
        };
        (size, total) = (size + mark.values.len(), total + 1);
        batch.push(mark);
        if size >= BATCH_SIZE {
            size = 0;
            if !marking::are_pending(&deployment.sql, &outboxes, &mut std::mem::take(&mut batch)).await? {
                return Ok(ControlFlow::Break(not_pending()));
            }
        }
        Ok(ControlFlow::Continue(()))
    };
    Ok(match survey::unsent(deployment, state, &outboxes, look_up).await? {
        Some(fate) => fate,
        None if marking::are_pending(&deployment.sql, &outboxes, &mut batch).await? => {
            Unsent::InTables(total)
        }
        None => not_pending(),
    })
}

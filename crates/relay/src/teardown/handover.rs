//! Whether the events that the relay has not sent would outlive its slot.
//!
//! They do where `after_publish` keeps the table's account of what is sent, and each still has its row: a
//! poller, or the next first start, then finds it pending. A row that is not pending may never have been, so it
//! does not count as sent.

use outboxd_checkpoint::State;

use crate::marking::{self, Mark};
use crate::status::unsent::{Unsent, committed_at};
use crate::{Deployment, Outboxes, Result};

/// Bytes of keys that are looked up together. Postgres may scan the table for each batch, so they are few.
const BATCH_SIZE: usize = 1 << 20;

pub(super) enum Fate {
    /// The tables hold every unsent event, of which there are so many.
    InTables(u64),
    /// Why some would be lost.
    Lost(String),
}

pub(super) async fn fate(deployment: &Deployment, state: &State) -> Result<Fate> {
    let outboxes = Outboxes::resolve(&deployment.sql, &deployment.config).await?;
    let Some(mut unsent) = Unsent::open(deployment, state, &outboxes).await? else {
        return Ok(Fate::InTables(0));
    };
    let fate = look_up(deployment, &outboxes, &mut unsent).await;
    unsent.close().await;
    fate
}

async fn look_up(deployment: &Deployment, outboxes: &Outboxes, unsent: &mut Unsent) -> Result<Fate> {
    let (mut batch, mut size, mut total) = (Vec::new(), 0, 0);
    loop {
        let next = unsent.next(|event| Mark::of(event).ok_or_else(|| committed_at(event))).await?;
        let is_last = next.is_none();
        match next {
            Some(Ok(mark)) => {
                size += mark.size();
                total += 1;
                batch.push(mark);
            }
            Some(Err(at)) => {
                return Ok(Fate::Lost(format!("events are unsent, among them one from {at:.0}")));
            }
            None => {}
        }
        if is_last || size >= BATCH_SIZE {
            if !marking::are_pending(&deployment.sql, outboxes, &mut batch).await? {
                return Ok(Fate::Lost(
                    "events are unsent, and their rows are deleted or not pending, so they are lost unless a \
                     poller has sent them"
                        .into(),
                ));
            }
            batch.clear();
            size = 0;
        }
        if is_last {
            return Ok(Fate::InTables(total));
        }
    }
}

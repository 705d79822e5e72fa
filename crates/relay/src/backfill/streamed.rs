//! Keeps a row out of the backfill if the slot will send it anyway.
//!
//! A new slot and its snapshot split a table's rows exactly. A slot that already exists is older than any
//! snapshot that can still be taken, so the rows written in between are in both.

use foldhash::HashMap;
use outboxd_decoder::Lsn;
use outboxd_router::Scratch;

use crate::identity::{self, Identity};
use crate::{Feed, Outbox, Result, Shape};

/// How often the slot holds each event.
#[derive(Default)]
pub(crate) struct Streamed {
    counts: HashMap<Identity, u32>,
    scratch: Scratch,
}

impl Streamed {
    /// The events of `outboxes` that `feed` gives before a snapshot's position.
    pub(crate) async fn read(feed: Feed, snapshot: Lsn, outboxes: &[&Outbox]) -> Result<Self> {
        let mut streamed = Self::default();
        feed.read_until(snapshot, |event| {
            if outboxes.iter().any(|outbox| outbox.name == event.shape.outbox)
                && let Some(identity) = identity::of_event(event.shape, &event.row, &mut streamed.scratch)
            {
                *streamed.counts.entry(identity).or_default() += 1;
            }
        })
        .await?;
        Ok(streamed)
    }

    /// Whether the slot holds this row. Each of its events stands for one row only.
    pub(super) fn take(&mut self, shape: &Shape, row: &[Option<&[u8]>]) -> bool {
        if self.counts.is_empty() {
            return false;
        }
        let identity = identity::of_event(shape, row, &mut self.scratch);
        let count = identity.and_then(|identity| self.counts.get_mut(&identity)).filter(|count| **count > 0);
        count.map(|count| *count -= 1).is_some()
    }
}

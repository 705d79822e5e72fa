//! Keeps a row out of the backfill if the slot will send it anyway.
//!
//! A new slot and its snapshot split a table's rows exactly. A slot that already exists is older than any
//! snapshot that can still be taken, so the rows written in between are in both.

use foldhash::HashMap;
use outboxd_base::Result;
use outboxd_engine::{Event, Log};
use outboxd_router::Scratch;

use crate::identity::{self, Identity};
use crate::{Feed, Outbox, Visit};

/// How often the slot holds each event.
#[derive(Default)]
pub struct Streamed {
    counts: HashMap<Identity, u32>,
    scratch: Scratch,
}

impl Streamed {
    /// The events of `outboxes` in a feed that ends at the snapshot's position.
    pub async fn read(mut feed: Feed, outboxes: &[&Outbox]) -> Result<Self> {
        let mut streamed = Self::default();
        let count = async |event: Event<'_>| {
            if outboxes.iter().any(|outbox| outbox.name == event.shape.outbox)
                && let Some(identity) = identity::of_event(&event, &mut streamed.scratch)
            {
                *streamed.counts.entry(identity).or_default() += 1;
            }
            Ok(())
        };
        feed.for_each(count).await?;
        feed.close().await;
        Ok(streamed)
    }

    /// Whether the slot holds this row. Each of its events stands for one row only.
    pub fn take(&mut self, row: &Event<'_>) -> bool {
        let identity =
            (!self.counts.is_empty()).then(|| identity::of_event(row, &mut self.scratch)).flatten();
        let count = identity.and_then(|identity| self.counts.get_mut(&identity)).filter(|count| **count > 0);
        count.map(|count| *count -= 1).is_some()
    }
}

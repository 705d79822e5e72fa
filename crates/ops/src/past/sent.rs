//! What the relay has sent: everything before its stored position, less what it parked or dropped.
//!
//! An event that was parked from the stream is known by its position. One that was parked from a backfill or a
//! recovery has none, although the log may hold it, and neither has a row that is read from its table. Those are
//! known by their id and also by their content, since either can change: the id with the mapping, and the
//! content with an update of the row.

use std::hash::BuildHasher;
use std::pin::pin;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use futures_util::TryStreamExt;
use outboxd_base::{Error, Result, poll_while_moving};
use outboxd_engine::{Event, Position, Scratch, State};
use outboxd_relay::Deployment;
use outboxd_source::{Outboxes, slot};

use super::range::Range;
use super::request::{Routed, id_of};

/// How long a running relay may stand still before those who wait for it give up.
pub(crate) const PATIENCE: Duration = Duration::from_secs(45);
/// How long a relay takes to come back after losing a connection.
pub(crate) const RECONNECTING: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Withheld {
    Parked,
    Dropped,
}

/// The ways in which a parked or dropped event is recognised.
#[derive(Hash)]
enum Feature<'a> {
    Position(&'a [u8]),
    Id { outbox: &'a str, id: &'a [u8] },
    Content { outbox: &'a str, id: Option<&'a [u8]>, key: Option<&'a [u8]>, value: Option<&'a [u8]> },
}

impl<'a> Feature<'a> {
    /// Leaves out the topic, which `--to-topic` replaces.
    fn content(outbox: &'a str, routed: &'a Routed<'_>) -> Self {
        let (key, value) =
            routed.as_ref().map_or_else(|it| (it.key.as_deref(), None), |it| (it.key, it.value));
        Self::Content { outbox, id: id_of(routed), key, value }
    }

    fn digest(&self) -> u64 {
        FixedState::default().hash_one(self)
    }
}

pub(crate) struct Sent {
    pub(crate) state: State,
    /// By the digests of their features.
    withheld: HashMap<u64, Withheld>,
    outboxes: Outboxes,
    /// The one through which the log is being read. `None` for the rows of a table.
    publication: Option<String>,
}

impl Sent {
    /// Loads what is needed to judge the events of `range`.
    pub(crate) async fn load(deployment: &Deployment, range: &Range) -> Result<Self> {
        let mut sent = Self {
            state: deployment.store().ready_state().await?,
            withheld: HashMap::default(),
            outboxes: range.outboxes.clone(),
            publication: range.publication().map(str::to_owned),
        };
        sent.read_withheld(deployment, 0).await?;
        Ok(sent)
    }

    /// The relay has dealt with every event before this position. A recovery stores a position past the events
    /// that it has staged, so no position counts while the backfill lasts.
    pub(crate) fn until(&self) -> Position {
        if self.state.backfill_left() > 0 { Position::default() } else { self.state.progress.position }
    }

    #[inline]
    pub(crate) fn withheld(&self, event: &Event<'_>, routed: &Routed<'_>) -> Option<Withheld> {
        if self.withheld.is_empty() {
            return None;
        }
        let (outbox, position) = (&*event.shape.outbox, event.place.position().map(|it| it.encode()));
        let features = [
            position.as_ref().map(|position| Feature::Position(position)),
            id_of(routed).map(|id| Feature::Id { outbox, id }),
            Some(Feature::content(outbox, routed)),
        ];
        features.iter().flatten().find_map(|it| self.withheld.get(&it.digest())).copied()
    }

    /// Waits until the relay has dealt with the event at `position`.
    pub(crate) async fn await_past(&mut self, deployment: &Deployment, position: Position) -> Result<()> {
        let (known, mut running) = (self.state.progress.parked, true);
        let look = async || {
            running = is_running(deployment, &self.state).await?;
            self.state = deployment.store().ready_state().await?;
            let patience = if running { PATIENCE } else { RECONNECTING };
            Ok((self.until() <= position).then_some((self.state.progress, patience)))
        };
        if !poll_while_moving(look).await? {
            return Err(Error::Failed(format!(
                "the relay {}, and has yet to confirm the events from {} on; a replay does not overtake it",
                if running { "is not advancing" } else { "is not running" },
                position.lsn
            )));
        }
        self.read_withheld(deployment, known).await
    }

    async fn read_withheld(&mut self, deployment: &Deployment, after: i64) -> Result<()> {
        // A position counts the events of its transaction, and another publication may count them differently.
        let by_position = self.publication.as_ref() == Some(&self.state.publication);
        let numbers = after + 1..=self.state.progress.parked;
        let (mut events, mut scratch) =
            (pin!(deployment.store().withheld(numbers, by_position).await?), Scratch::default());
        while let Some(stored) = events.try_next().await? {
            let fate = if stored.is_dropped { Withheld::Dropped } else { Withheld::Parked };
            let mut withhold = |known_by: Feature<'_>| _ = self.withheld.insert(known_by.digest(), fate);
            let Some(row) = stored.row else {
                withhold(Feature::Position(stored.position.unwrap_or_default().as_bytes()));
                continue;
            };
            let outbox = row.outbox.clone();
            stored.id.inspect(|id| withhold(Feature::Id { outbox: &outbox, id }));
            if let Ok(event) = row.into_event(&self.outboxes)
                && let Some(routed) = event.event()?.route(&mut scratch).transpose()
            {
                withhold(Feature::content(&outbox, &routed));
            }
        }
        Ok(())
    }
}

pub(crate) async fn is_running(deployment: &Deployment, state: &State) -> Result<bool> {
    Ok(slot::holder(&deployment.sql, &state.slot).await?.is_some())
}

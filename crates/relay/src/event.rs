//! What every source of rows gives, and the one way from there to a record.

use std::sync::Arc;

use outboxd_checkpoint::{EventPosition, Position, Progress};
use outboxd_decoder::{Lsn, Origin};
use outboxd_router::{Record, Row, Unroutable};

use crate::{Result, Shape};

/// A source of events. Take [`next`](Self::next) until it gives `None`, then [`fill`](Self::fill).
pub trait Source {
    /// The next item that is at hand.
    fn next(&mut self) -> impl Future<Output = Result<Option<Item<'_>>>>;

    /// Waits for more. `false` once there is no more. Cancel safe.
    fn fill(&mut self) -> impl Future<Output = Result<bool>>;

    /// Whether more is known to be waiting, so that throughput matters more than latency.
    fn is_behind(&self) -> bool;
}

#[expect(clippy::large_enum_variant, reason = "events are the common case and must not allocate")]
pub enum Item<'a> {
    Event(Event<'a>),
    /// Every transaction that committed below this has been given.
    Reached(Lsn),
    /// Something in the source that is none of ours.
    Nothing,
}

pub struct Event<'a> {
    pub shape: &'a Arc<Shape>,
    pub row: Row<'a>,
    pub place: Place,
}

/// Where an event came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Log {
        timeline: u32,
        origin: Origin,
    },
    /// Read from the table, as this row of the backfill.
    Table {
        row: u64,
    },
}

impl Place {
    pub fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Log { origin, .. } => Some(origin),
            Self::Table { .. } => None,
        }
    }

    #[inline]
    pub fn position(&self) -> Option<EventPosition> {
        let Self::Log { timeline, origin: Origin { commit_lsn, ordinal, .. } } = *self else { return None };
        Some(EventPosition { timeline, commit_lsn, ordinal })
    }

    /// Moves `progress` past this event.
    #[inline]
    pub(crate) fn pass(&self, progress: Progress) -> Progress {
        match self {
            Self::Log { origin, .. } => Progress { position: Position::after(origin), ..progress },
            Self::Table { row } => Progress { backfill: row + 1, ..progress },
        }
    }
}

/// Holds what a record cannot borrow from its row. Reuse it between events.
#[derive(Default)]
pub struct Scratch {
    router: outboxd_router::Scratch,
    position: Option<[u8; EventPosition::LENGTH]>,
    /// A message's content in UTF-8.
    content: String,
}

impl Event<'_> {
    /// `None` if the mapping's filter leaves the row out.
    #[inline]
    pub fn route<'a>(&'a self, scratch: &'a mut Scratch) -> Result<Option<Record<'a>>, Unroutable> {
        let mut routed = match &self.shape.conversion {
            None => self.shape.router.route(&self.row, &mut scratch.router),
            Some(conversion) => {
                conversion.route(self.shape, &self.row, &mut scratch.router, &mut scratch.content)
            }
        };
        if let (Ok(Some(record)), Some(position)) = (&mut routed, self.place.position()) {
            record.headers.push((EventPosition::HEADER, Some(scratch.position.insert(position.encode()))));
        }
        routed
    }
}

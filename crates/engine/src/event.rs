//! What every source of rows gives, and the one way from there to a record.

use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_decoder::{Lsn, Origin, tuple};
use outboxd_router::{Column, Record, Router, Row, Unroutable};

use crate::{Conversion, EventPosition, Mark, Position, Progress, RowKey};

/// A source of events. Take [`next`](Self::next) until it gives `None`, then [`fill`](Self::fill).
pub trait Source {
    /// The next item that is at hand.
    async fn next(&mut self) -> Result<Option<Item<'_>>>;

    /// Waits for more. `false` once there is no more. Cancel safe.
    async fn fill(&mut self) -> Result<bool>;

    /// Whether more is known to be waiting, so that throughput matters more than latency.
    fn is_behind(&self) -> bool {
        true
    }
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

/// An event that holds its own copy of the row.
#[derive(Clone)]
pub struct OwnedEvent {
    pub shape: Arc<Shape>,
    /// The row as pgoutput's TupleData.
    pub tuple: Vec<u8>,
    pub place: Place,
}

impl OwnedEvent {
    pub fn event(&self) -> Result<Event<'_>> {
        let row = tuple::decode(&mut &self.tuple[..]).map_err(Error::damaged)?;
        Ok(Event { shape: &self.shape, row, place: self.place })
    }
}

/// An outbox's columns at one time, and the router compiled for them.
pub struct Shape {
    /// The table's full name, or `messages:` and the prefix.
    pub outbox: Arc<str>,
    pub columns: Arc<[Column]>,
    pub router: Router,
    /// `None` for messages, which have no row.
    pub key: Option<Arc<RowKey>>,
    /// Rows are changed or deleted after publishing.
    pub marks: bool,
    /// `None` in a UTF8 database.
    pub conversion: Option<Conversion>,
}

pub trait Shapes {
    /// The shape of a row that was stored with its outbox's name and columns, or why it has none now.
    fn stored_shape(&self, outbox: &str, columns: &[Column]) -> Result<Arc<Shape>, String>;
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
    pub fn to_owned(&self) -> OwnedEvent {
        let size = self.row.iter().map(|value| value.map_or(1, |value| 5 + value.len())).sum::<usize>();
        let mut tuple = Vec::with_capacity(2 + size);
        tuple::encode(self.row.iter().copied(), &mut tuple);
        OwnedEvent { shape: self.shape.clone(), tuple, place: self.place }
    }

    /// What it takes to mark this event's row. `None` where rows are kept as they are.
    #[inline]
    pub fn mark(&self) -> Option<Mark> {
        let key = self.shape.key.as_ref().filter(|_| self.shape.marks)?;
        Some(Mark::new(key, &self.row, self.place.origin()))
    }

    /// `None` if the mapping's filter leaves the row out.
    #[inline]
    pub fn route<'a>(&'a self, scratch: &'a mut Scratch) -> Result<Option<Record<'a>>, Unroutable> {
        let Shape { router, columns, conversion, .. } = &**self.shape;
        let mut routed = match conversion {
            None => router.route(&self.row, &mut scratch.router),
            Some(conversion) => {
                conversion.route(router, columns, &self.row, &mut scratch.router, &mut scratch.content)
            }
        };
        if let (Ok(Some(record)), Some(position)) = (&mut routed, self.place.position()) {
            record.headers.push((EventPosition::HEADER, Some(scratch.position.insert(position.encode()))));
        }
        routed
    }
}

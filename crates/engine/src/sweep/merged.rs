//! The log, with the rows that sweeps have placed in it.

use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_decoder::{Lsn, Origin, tuple};

use crate::{Event, Item, OwnedEvent, Place, Position, Shape, Source};

/// Rows that count as one transaction. Its commit LSN is odd, which that of a real one never is.
pub struct Chunk {
    pub shape: Arc<Shape>,
    pub timeline: u32,
    /// That of its first row.
    pub origin: Origin,
    /// pgoutput's TupleData, back to back.
    pub tuples: Vec<u8>,
}

pub trait Chunks {
    /// The first chunk at or after `lsn`.
    async fn first_from(&mut self, lsn: Lsn) -> Result<Option<Chunk>>;
}

/// Gives each chunk's rows just before the first item of the log that lies past them.
pub struct Merged<S, C> {
    pub log: S,
    /// No row of a chunk at or past this position is given.
    pub end: Position,
    chunks: C,
    from: Position,
    upcoming: Upcoming,
    /// The item that waits for the chunks before it.
    held: Option<Held>,
    /// The last event that was held, which borrows from here.
    released: Option<OwnedEvent>,
}

enum Upcoming {
    Unknown,
    Nothing,
    /// Its `origin` moves on from row to row, and so does this offset in its `tuples`.
    Chunk(Chunk, usize),
}

enum Held {
    Event(OwnedEvent),
    Reached(Lsn),
}

impl<S: Source, C: Chunks> Merged<S, C> {
    /// `log` has to begin at `from`.
    pub fn new(log: S, chunks: C, from: Position) -> Self {
        let end = Lsn(u64::MAX).into();
        Self { log, end, chunks, from, upcoming: Upcoming::Unknown, held: None, released: None }
    }

    /// Call it when a chunk may have been added.
    pub fn expect_more(&mut self) {
        if let Upcoming::Nothing = self.upcoming {
            self.upcoming = Upcoming::Unknown;
        }
    }

    /// For a log that has been read up to `end`, and so gives no item past the last chunks. `false` once none is left.
    pub fn flush(&mut self) -> bool {
        match self.next_row() {
            Some(row) if row < self.end => self.held = Some(Held::Reached(Lsn(row.lsn.0 + 1))),
            _ => return matches!(self.upcoming, Upcoming::Unknown),
        }
        true
    }

    #[inline]
    fn next_row(&self) -> Option<Position> {
        let Upcoming::Chunk(chunk, _) = &self.upcoming else { return None };
        Some(Position::before(&chunk.origin))
    }

    /// The next row, if it comes before the item that is held.
    fn due_row(&self) -> Option<Position> {
        let held_at = match self.held.as_ref()? {
            Held::Event(event) => event.place.origin()?.commit_lsn,
            Held::Reached(lsn) => *lsn,
        };
        self.next_row().filter(|row| row.lsn < held_at)
    }

    fn give_row(&mut self, at: Position) -> Result<Item<'_>> {
        if matches!(&self.upcoming, Upcoming::Chunk(chunk, offset) if *offset == chunk.tuples.len()) {
            (self.from, self.upcoming) = (Lsn(at.lsn.0 + 1).into(), Upcoming::Unknown);
            return Ok(Item::Reached(self.from.lsn));
        }
        let Upcoming::Chunk(Chunk { shape, timeline, origin, tuples }, offset) = &mut self.upcoming else {
            return Ok(Item::Nothing);
        };
        let (mut rest, place) = (&tuples[*offset..], Place::Log { timeline: *timeline, origin: *origin });
        let row = tuple::decode(&mut rest).map_err(Error::damaged)?;
        (*offset, origin.ordinal) = (tuples.len() - rest.len(), origin.ordinal + 1);
        Ok(if at < self.from { Item::Nothing } else { Item::Event(Event { shape, row, place }) })
    }

    fn release(&mut self) -> Result<Option<Item<'_>>> {
        Ok(match self.held.take() {
            Some(Held::Event(event)) => Some(Item::Event(self.released.insert(event).event()?)),
            Some(Held::Reached(lsn)) => Some(Item::Reached(lsn)),
            None => None,
        })
    }
}

impl<S: Source, C: Chunks> Source for Merged<S, C> {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        if let Upcoming::Unknown = self.upcoming {
            let chunk = Box::pin(self.chunks.first_from(self.from.lsn)).await?;
            self.upcoming = chunk.map_or(Upcoming::Nothing, |chunk| Upcoming::Chunk(chunk, 0));
        }
        if self.held.is_some() {
            return match self.due_row() {
                Some(row) if row >= self.end => Ok(None),
                Some(row) => self.give_row(row).map(Some),
                None => self.release(),
            };
        }
        let Some(Position { lsn: chunk_at, .. }) = self.next_row() else { return self.log.next().await };
        self.held = Some(match self.log.next().await? {
            Some(Item::Event(event)) if event.place.origin().is_some_and(|it| it.commit_lsn > chunk_at) => {
                Held::Event(event.to_owned())
            }
            Some(Item::Reached(lsn)) if lsn > chunk_at => Held::Reached(lsn),
            item => return Ok(item),
        });
        Ok(Some(Item::Nothing))
    }

    async fn fill(&mut self) -> Result<bool> {
        if self.held.is_some() {
            Ok(self.due_row().is_none_or(|row| row < self.end))
        } else {
            self.log.fill().await
        }
    }

    fn is_behind(&self) -> bool {
        self.held.is_some() || self.log.is_behind()
    }
}

//! Picks our rows and messages out of a slot's changes.

use std::sync::Arc;

use foldhash::HashMap;
use outboxd_base::{Error, Result};
use outboxd_decoder::pgoutput::Relation;
use outboxd_decoder::{Change, History, Lsn, Origin};
use outboxd_engine::{Event, Item, OwnedEvent, Place, Position, Shape, Source};

use super::changes::Changes;
use super::resolver::{Prefixes, Resolver};
use crate::marking::moves::{self, Moves, Notice};

pub(super) struct Picker {
    pub(super) changes: Changes,
    history: History,
    /// No event before this position is given, or given again.
    pub(super) from: Position,
    /// No event at or past this position is given.
    pub(super) end: Position,
    /// Every event before this position has been given.
    pub(super) reached: Position,
    pub(super) resolver: Resolver,
    relations: HashMap<u32, Described>,
    prefixes: Prefixes,
    held: Held,
}

/// What it takes to leave out the rows that marking has only moved to another partition.
#[derive(Default)]
struct Held {
    moves: Option<Moves>,
    /// A row that is held back until the next change shows whether marking has moved it.
    candidate: Option<OwnedEvent>,
    /// The last candidate that proved to be an event, which borrows from it.
    released: Option<OwnedEvent>,
    /// The end of a transaction, to be given after the candidate that it released.
    deferred: Option<Lsn>,
}

impl Held {
    /// Gives the candidate as an event, and holds `next` in its place.
    fn release(&mut self, next: Option<OwnedEvent>) -> Result<Option<Item<'_>>> {
        self.released = std::mem::replace(&mut self.candidate, next);
        Ok(Some(
            self.released.as_ref().map(OwnedEvent::event).transpose()?.map_or(Item::Nothing, Item::Event),
        ))
    }
}

struct Described {
    relation: Relation,
    /// Worked out at the first row, since the stream also describes tables that it sends no row of.
    /// `Some(None)` is a table that is not ours.
    shape: Option<Option<Arc<Shape>>>,
}

impl Picker {
    pub(super) fn new(changes: Changes, from: Position, resolver: Resolver) -> Result<Self> {
        let (history, prefixes) =
            (changes.subscription.system.history.clone(), Prefixes::new(&resolver.outboxes)?);
        let (end, (relations, held)) = (Lsn(u64::MAX).into(), Default::default());
        Ok(Self { changes, history, from, end, reached: from, resolver, relations, prefixes, held })
    }
}

impl Source for Picker {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        if let Some(lsn) = self.held.deferred.take() {
            self.reached = self.reached.max(lsn.into());
            return Ok(Some(Item::Reached(lsn)));
        } else if self.reached >= self.end {
            return Ok(None);
        }
        let is_new = |origin: &Origin| Position::before(origin) >= self.from;
        let (shape, row, origin) = match self.changes.poll(Lsn(self.end.lsn.0.saturating_add(1)))? {
            None => return Ok(None),
            Some(Change::Insert { origin, .. } | Change::Message { origin, .. })
                if Position::before(&origin) >= self.end =>
            {
                self.reached = self.end;
                return self.held.release(None);
            }
            Some(Change::Insert { relation, tuple, origin }) if is_new(&origin) => {
                let known =
                    self.relations.get_mut(&relation).filter(|it| it.relation.columns.len() == tuple.len());
                let unknown =
                    || Error::Transient("Postgres sent a row that fits no table it described".into());
                let known = known.ok_or_else(unknown)?;
                if known.shape.is_none() {
                    known.shape = Some(Box::pin(self.resolver.shape(&known.relation, &origin)).await?);
                }
                (known.shape.as_ref().and_then(Option::as_ref), tuple, origin)
            }
            Some(Change::Message { prefix, content, origin }) if prefix == moves::NOTICE.as_bytes() => {
                let (notice, commit_lsn) = (Notice::parse(content), origin.commit_lsn);
                let Held { moves, candidate, .. } = &mut self.held;
                match notice {
                    Notice::Opening => *moves = Some(Moves { commit_lsn, whole_outbox: None }),
                    Notice::Table(table) => {
                        let outbox = self.resolver.outbox_named(table);
                        *moves = outbox.map(|outbox| Moves { commit_lsn, whole_outbox: Some(outbox) });
                    }
                    Notice::Row(digests) => {
                        if candidate.as_ref().map_or(Ok(false), |row| moves::is_among(row, digests))? {
                            *candidate = None;
                        }
                    }
                    Notice::Closing => *moves = None,
                }
                return self.held.release(None);
            }
            Some(Change::Message { prefix, content, origin }) if is_new(&origin) => {
                (self.prefixes.shape(prefix), [Some(prefix), Some(content)].into_iter().collect(), origin)
            }
            Some(Change::Reached(lsn)) if self.held.candidate.is_some() => {
                self.held.deferred = Some(lsn);
                return self.held.release(None);
            }
            Some(Change::Reached(lsn)) => {
                self.reached = self.reached.max(lsn.into());
                return Ok(Some(Item::Reached(lsn)));
            }
            Some(Change::Relation(relation)) => {
                self.relations.insert(relation.oid, Described { relation, shape: None });
                return Ok(Some(Item::Nothing));
            }
            Some(_) => return Ok(Some(Item::Nothing)),
        };
        let place = Place::Log { timeline: self.history.timeline_at(origin.commit_lsn), origin };
        let Some(shape) = shape else { return Ok(Some(Item::Nothing)) };
        let event = Event { shape, row, place };
        match self.held.moves.as_ref().filter(|moves| moves.commit_lsn == origin.commit_lsn) {
            None => {
                self.from = Position::after(&origin);
                Ok(Some(Item::Event(event)))
            }
            Some(Moves { whole_outbox: None, .. }) => self.held.release(Some(event.to_owned())),
            Some(Moves { whole_outbox: Some(outbox), .. }) => {
                Ok(Some(if *outbox == shape.outbox { Item::Nothing } else { Item::Event(event) }))
            }
        }
    }

    async fn fill(&mut self) -> Result<bool> {
        Ok(self.reached < self.end && (self.held.deferred.is_some() || self.changes.fill().await?))
    }

    fn is_behind(&self) -> bool {
        self.changes.is_behind()
    }
}

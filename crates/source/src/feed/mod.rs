//! The log as a source of events: picks our rows and messages out of a replication stream.

mod catch_up;
mod changes;
mod resolver;

use std::sync::Arc;

use foldhash::HashMap;
use outboxd_base::{Error, Result};
use outboxd_connect::{Link, Sql, server_encoding};
use outboxd_decoder::pgoutput::Relation;
use outboxd_decoder::{Change, History, Lsn, Origin};
use outboxd_engine::{Event, Item, Log, OwnedEvent, Place, Position, Shape, Source, State};
use outboxd_replication::{Connection, Feedback};

use self::catch_up::Subscription;
pub use self::catch_up::Workers;
use self::changes::Changes;
pub use self::resolver::Guard;
use self::resolver::{Prefixes, Resolver};
use crate::Outboxes;
use crate::guard::Fingerprint;
use crate::marking::moves::{self, Moves, Notice};
use crate::slot::{self, SlotCopy};

pub struct Feed {
    changes: Changes,
    history: History,
    /// For the leader, until it may use them.
    workers: Option<Workers>,
    from: Position,
    /// No event at or past this position is given.
    pub end: Position,
    /// Every event before this position has been given.
    pub reached: Position,
    resolver: Resolver,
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

impl Feed {
    /// Gives the events of `slot` after `from`. A temporary slot has to be `connection`'s. `fingerprint` knows the
    /// partitions that have since been dropped.
    pub async fn open(
        sql: &Sql,
        connection: Connection,
        (slot, publication): (&str, &str),
        from: Position,
        outboxes: &Outboxes,
        fingerprint: Fingerprint,
    ) -> Result<Self> {
        slot::ensure_asynchronous(sql, connection.application_name()).await?;
        let (server, system) = (sql.server().clone(), connection.system().clone());
        let (catalog, encoding) = (server.sql("outboxd").await?, server_encoding(sql).await?);
        let stream = connection.start(slot, publication, from.lsn, encoding.clone()).await?;
        let history = system.history.clone();
        let subscription =
            Subscription { server, system, slot: slot.into(), publication: publication.into(), encoding };
        let (resolver, prefixes) = (Resolver::new(catalog, outboxes, fingerprint), Prefixes::new(outboxes)?);
        let (changes, end) = (Changes::new(stream, subscription), Lsn(u64::MAX).into());
        let (workers, relations, held) = Default::default();
        Ok(Self { changes, history, workers, from, end, reached: from, resolver, relations, prefixes, held })
    }

    /// Reads a long backlog in slices. The feed can then be [cut short](Self::is_cut_short).
    pub fn with_workers(mut self, workers: Workers) -> Self {
        self.changes.workers = Some(workers);
        self
    }

    /// Whether the slices have ended before the feed's end, so that it takes another stream to go on.
    pub fn is_cut_short(&self) -> bool {
        self.changes.has_ended() && self.reached < self.end
    }

    /// The same feed on a new copy of its slot, after the events before `from`.
    pub async fn reopen(&self, from: Position) -> Result<Self> {
        let (Subscription { slot, publication, .. }, from) =
            (&self.changes.subscription, from.max(self.reached));
        let Resolver { sql, outboxes, fingerprint, .. } = &self.resolver;
        let mut copy = SlotCopy::take(sql, slot).await?;
        copy.advance(from.lsn).await?;
        let feed =
            Self::open(sql, copy.connection, (&copy.name, publication), from, outboxes, fingerprint.clone());
        let mut feed = feed.await?.until(self.end);
        feed.changes.workers.clone_from(&self.changes.workers);
        Ok(feed)
    }

    /// Ends before this position.
    pub fn until(self, end: impl Into<Position>) -> Self {
        Self { end: end.into(), ..self }
    }

    /// For the leader: goes on from `state`, as it stood once the lease was claimed. The feed stops at a breach of
    /// the guards before giving any row from after it, which would overtake the missed ones.
    pub fn lead(&mut self, state: &State, guard: Guard, workers: Workers) -> Result<()> {
        (self.from, self.workers) = (state.progress.position, Some(workers));
        (self.resolver.fingerprint, self.resolver.guard) = (Fingerprint::stored(state)?, Some(guard));
        Ok(())
    }

    /// For recovery: takes a likely partition for one, and gives a row that lacks mapped columns with a
    /// shape that is wider than the row.
    pub fn lenient(mut self) -> Self {
        self.resolver.is_lenient = true;
        self
    }

    pub fn feedback(&self) -> Feedback {
        self.changes.stream.feedback()
    }

    /// The connection that serves look-ups in the catalog.
    pub fn catalog(&self) -> Link {
        self.resolver.sql.link().clone()
    }

    /// Reads on until the stream fails, and says why it did.
    pub async fn into_failure(mut self) -> Error {
        let stream = &mut self.changes.stream;
        loop {
            if let Err(error) = stream.fill().await.and_then(|()| stream.poll_change().map(drop)) {
                return error.into();
            }
        }
    }
}

impl Log for Feed {
    fn allow_slices(&mut self) {
        self.changes.workers = self.workers.take();
    }

    async fn close(self) {
        self.changes.close().await;
    }
}

impl Source for Feed {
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
            None => Ok(Some(Item::Event(event))),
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

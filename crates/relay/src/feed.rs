//! The log as a source of events: picks our rows and messages out of a replication stream.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use outboxd_checkpoint::{Lease, Position};
use outboxd_connect::Sql;
use outboxd_decoder::pgoutput::Relation;
use outboxd_decoder::{Change, Feedback, History, Lsn, Origin, Stream};

use crate::guard::Fingerprint;
use crate::marking::moves::{self, Candidate, Moves, Notice};
use crate::resolver::{Prefixes, Resolver, unknown_relation};
use crate::{Deployment, Event, Item, Outboxes, Place, Result, Shape, Source};

pub struct Feed {
    stream: Stream,
    history: History,
    from: Position,
    resolver: Resolver,
    relations: HashMap<u32, Known>,
    prefixes: Prefixes,
    moves: Option<Moves>,
    candidate: Option<Candidate>,
    /// The last candidate that proved to be an event, which borrows from it.
    released: Option<Candidate>,
    /// The end of a transaction, to be given after the candidate that it released.
    reached: Option<Lsn>,
}

struct Known {
    relation: Relation,
    /// Worked out at the first row, since the stream also describes tables that it sends no row of.
    /// `Some(None)` is a table that is not ours.
    shape: Option<Option<Arc<Shape>>>,
}

impl Feed {
    /// Gives the events after `from`. `sql` serves catalog look-ups, and `fingerprint` knows
    /// partitions that have since been dropped.
    pub fn new(
        stream: Stream,
        history: History,
        from: Position,
        sql: Sql,
        outboxes: &Outboxes,
        fingerprint: Fingerprint,
    ) -> Result<Self> {
        let (resolver, prefixes) = (Resolver::new(sql, outboxes, fingerprint), Prefixes::new(outboxes)?);
        Ok(Self {
            stream,
            history,
            from,
            resolver,
            relations: HashMap::new(),
            prefixes,
            moves: None,
            candidate: None,
            released: None,
            reached: None,
        })
    }

    /// Stops at a breach of the guards before giving any row from after it, which would overtake the missed ones.
    pub(crate) fn guarded(mut self, deployment: &Deployment, lease: &Lease, publication: &str) -> Self {
        self.resolver.guard(deployment.config.clone(), lease.clone(), publication);
        self
    }

    /// For recovery: takes a likely partition for one, and gives a row that lacks mapped columns with a
    /// shape that is wider than the row.
    pub(crate) fn lenient(mut self) -> Self {
        self.resolver.is_lenient = true;
        self
    }

    pub fn feedback(&self) -> Feedback {
        self.stream.feedback()
    }

    /// Shows each event that committed before `end`, and then frees the slot.
    pub(crate) async fn read_until(mut self, end: Lsn, mut show: impl FnMut(&Event<'_>)) -> Result<()> {
        let read = async {
            loop {
                while let Some(item) = self.next().await? {
                    match item {
                        Item::Event(event) if event.place.origin().is_some_and(|it| it.commit_lsn < end) => {
                            show(&event)
                        }
                        Item::Reached(lsn) if lsn < end => {}
                        Item::Event(_) | Item::Reached(_) => return Ok(()),
                        Item::Nothing => {}
                    }
                }
                self.stream.fill().await?;
            }
        };
        let outcome = read.await;
        self.close().await;
        outcome
    }

    pub async fn close(self) {
        self.stream.close().await;
    }
}

impl Source for Feed {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        if let Some(lsn) = self.reached.take() {
            return Ok(Some(Item::Reached(lsn)));
        }
        let is_new = |origin: &Origin| Position::before(origin) >= self.from;
        let (shape, row, origin) = match self.stream.poll_change()? {
            None => return Ok(None),
            Some(Change::Insert { relation, tuple, origin }) if is_new(&origin) => {
                let known = self
                    .relations
                    .get_mut(&relation)
                    .filter(|known| known.relation.columns.len() == tuple.len());
                let known = known.ok_or_else(unknown_relation)?;
                if known.shape.is_none() {
                    known.shape = Some(Box::pin(self.resolver.shape(&known.relation, &origin)).await?);
                }
                (known.shape.as_ref().and_then(Option::as_ref), tuple, origin)
            }
            Some(Change::Message { prefix, content, origin }) if prefix == moves::NOTICE.as_bytes() => {
                let (notice, commit_lsn) = (Notice::parse(content), origin.commit_lsn);
                let mut candidate = self.candidate.take();
                match notice {
                    Notice::Opening => self.moves = Some(Moves { commit_lsn, whole_outbox: None }),
                    Notice::Table(table) => {
                        let outbox = self.resolver.outbox_named(table);
                        self.moves = outbox.map(|outbox| Moves { commit_lsn, whole_outbox: Some(outbox) });
                    }
                    Notice::Row(digests) => {
                        if candidate.as_ref().map_or(Ok(false), |row| row.is_among(digests))? {
                            candidate = None;
                        }
                    }
                    Notice::Closing => self.moves = None,
                }
                return release(candidate, &mut self.released);
            }
            Some(Change::Message { prefix, content, origin }) if is_new(&origin) => {
                (self.prefixes.shape(prefix), [Some(prefix), Some(content)].into_iter().collect(), origin)
            }
            Some(Change::Reached(lsn)) if self.candidate.is_some() => {
                self.reached = Some(lsn);
                return release(self.candidate.take(), &mut self.released);
            }
            Some(Change::Reached(lsn)) => return Ok(Some(Item::Reached(lsn))),
            Some(Change::Relation(relation)) => {
                self.relations.insert(relation.oid, Known { relation, shape: None });
                return Ok(Some(Item::Nothing));
            }
            Some(_) => return Ok(Some(Item::Nothing)),
        };
        let place = Place::Log { timeline: self.history.timeline_at(origin.commit_lsn), origin };
        let Some(shape) = shape else { return Ok(Some(Item::Nothing)) };
        let event = Event { shape, row, place };
        match self.moves.as_ref().filter(|moves| moves.commit_lsn == origin.commit_lsn) {
            None => Ok(Some(Item::Event(event))),
            Some(Moves { whole_outbox: None, .. }) => {
                release(self.candidate.replace(Candidate::new(&event)), &mut self.released)
            }
            Some(Moves { whole_outbox: Some(outbox), .. }) => {
                Ok(Some(if *outbox == shape.outbox { Item::Nothing } else { Item::Event(event) }))
            }
        }
    }

    async fn fill(&mut self) -> Result<bool> {
        self.stream.fill().await?;
        Ok(true)
    }

    fn is_behind(&self) -> bool {
        self.stream.is_behind()
    }
}

/// Gives a candidate as an event, and keeps it in `keep` for as long as the event is in use.
fn release(candidate: Option<Candidate>, keep: &mut Option<Candidate>) -> Result<Option<Item<'_>>> {
    *keep = candidate;
    Ok(Some(keep.as_ref().map(Candidate::event).transpose()?.map_or(Item::Nothing, Item::Event)))
}

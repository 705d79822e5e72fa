//! The log as a source of events: picks our rows and messages out of a replication stream.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use outboxd_checkpoint::Position;
use outboxd_connect::Sql;
use outboxd_decoder::pgoutput::Relation;
use outboxd_decoder::{Change, Feedback, History, Lsn, Origin, Stream};

use crate::guard::Fingerprint;
use crate::marking::moves;
use crate::resolver::{Prefixes, Resolver, unknown_relation};
use crate::{Deployment, Event, Item, Outboxes, Place, Result, Shape, Source};

pub struct Feed {
    stream: Stream,
    history: History,
    from: Position,
    resolver: Resolver,
    relations: HashMap<u32, Known>,
    prefixes: Prefixes,
    /// The last transaction in which marking moved rows, and their outbox.
    moving: Option<(Lsn, Vec<u8>)>,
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
        Ok(Self { stream, history, from, resolver, relations: HashMap::new(), prefixes, moving: None })
    }

    /// Stops at a breach of the guards before giving any row from after it, which would overtake the missed ones.
    pub(crate) fn guarded(mut self, deployment: &Deployment, publication: &str) -> Self {
        self.resolver.guard(deployment, publication);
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

    pub async fn close(self) {
        self.stream.close().await;
    }
}

impl Source for Feed {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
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
                let moving = self.moving.as_ref().filter(|(commit_lsn, _)| *commit_lsn == origin.commit_lsn);
                let is_event =
                    |shape: &&Arc<Shape>| moving.is_none_or(|(_, outbox)| outbox != shape.outbox.as_bytes());
                (known.shape.as_ref().and_then(Option::as_ref).filter(is_event), tuple, origin)
            }
            Some(Change::Message { prefix, content, origin }) if prefix == moves::NOTICE.as_bytes() => {
                self.moving = Some((origin.commit_lsn, self.resolver.moving(content)));
                return Ok(Some(Item::Nothing));
            }
            Some(Change::Message { prefix, content, origin }) if is_new(&origin) => {
                (self.prefixes.shape(prefix), [Some(prefix), Some(content)].into_iter().collect(), origin)
            }
            Some(Change::Reached(lsn)) => return Ok(Some(Item::Reached(lsn))),
            Some(Change::Relation(relation)) => {
                self.relations.insert(relation.oid, Known { relation, shape: None });
                return Ok(Some(Item::Nothing));
            }
            Some(_) => return Ok(Some(Item::Nothing)),
        };
        let place = Place::Log { timeline: self.history.timeline_at(origin.commit_lsn), origin };
        Ok(Some(shape.map_or(Item::Nothing, |shape| Item::Event(Event { shape, row, place }))))
    }

    async fn fill(&mut self) -> Result<bool> {
        self.stream.fill().await?;
        Ok(true)
    }

    fn is_behind(&self) -> bool {
        self.stream.is_behind()
    }
}

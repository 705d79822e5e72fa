//! The log as a source of events: picks our rows and messages out of a replication stream.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use outboxd_checkpoint::Position;
use outboxd_config as config;
use outboxd_connect::Sql;
use outboxd_decoder::pgoutput::Relation;
use outboxd_decoder::{Change, Feedback, History, Origin, Stream};

use crate::catalog;
use crate::guard::Fingerprint;
use crate::{Error, Event, Item, Outbox, Outboxes, Place, Result, Shape, Source};

pub struct Feed {
    stream: Stream,
    history: History,
    from: Position,
    resolver: Resolver,
    relations: HashMap<u32, Known>,
    prefixes: Vec<(String, Arc<Shape>)>,
}

struct Known {
    relation: Relation,
    /// Worked out at the first row, since the stream also describes tables that it sends no row of.
    /// `Some(None)` is a table that is not ours.
    shape: Option<Option<Arc<Shape>>>,
}

struct Resolver {
    sql: Sql,
    outboxes: Outboxes,
    fingerprint: Fingerprint,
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
        let mut prefixes = Vec::new();
        for outbox in outboxes.iter() {
            if let config::Source::Messages(prefix) = &outbox.config.source {
                prefixes.push((prefix.clone(), outbox.current_shape()?));
            }
        }
        let resolver = Resolver { sql, outboxes: outboxes.clone(), fingerprint };
        Ok(Self { stream, history, from, resolver, relations: HashMap::new(), prefixes })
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
                let known = known.ok_or_else(|| {
                    Error::Transient("Postgres sent a row that fits no table it described".into())
                })?;
                if known.shape.is_none() {
                    known.shape = Some(Box::pin(self.resolver.shape(&known.relation)).await?);
                }
                (known.shape.as_ref().and_then(Option::as_ref), tuple, origin)
            }
            Some(Change::Message { prefix, content, origin }) if is_new(&origin) => {
                let named = |prefix: &[u8]| self.prefixes.iter().find(|(ours, _)| ours.as_bytes() == prefix);
                let shape = named(prefix)
                    .or_else(|| named(config::Source::ANY_PREFIX.as_bytes()))
                    .map(|(_, shape)| shape);
                (shape, [Some(prefix), Some(content)].into_iter().collect(), origin)
            }
            Some(Change::Reached(lsn)) => return Ok(Some(Item::Reached(lsn))),
            Some(Change::Relation(relation)) => {
                if self.relations.get(&relation.oid).is_none_or(|known| known.relation != relation) {
                    self.relations.insert(relation.oid, Known { relation, shape: None });
                }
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

impl Resolver {
    async fn shape(&self, relation: &Relation) -> Result<Option<Arc<Shape>>> {
        let Some(outbox) = self.owner(relation).await? else { return Ok(None) };
        let columns = catalog::resolve_domains(&self.sql, &relation.columns).await?;
        let shape = outbox.shape(&columns);
        shape.map(Some).map_err(|error| {
            Error::gap(format!("rows of {} in the log do not fit the mapping: {error}", outbox.name))
        })
    }

    /// An adopted publication may send partitions under their own names, and other tables too.
    async fn owner(&self, relation: &Relation) -> Result<Option<&Outbox>> {
        let by_oid = |oid: u32| {
            let ours = |(_, table): &(_, &catalog::Table)| {
                table.oid == oid || self.fingerprint.has_leaf(&table.name, oid)
            };
            self.outboxes.tables().find(ours).map(|(outbox, _)| outbox)
        };
        if let Some(outbox) = by_oid(relation.oid) {
            return Ok(Some(outbox));
        }
        let lineage = catalog::lineage(&self.sql, relation.oid).await?;
        let alike = |(_, table): &(_, &catalog::Table)| {
            table.partitioned
                && table.columns.len() == relation.columns.len()
                && relation.columns.iter().all(|(name, _)| table.column(name).is_some())
        };
        match self.outboxes.tables().find(alike) {
            Some((outbox, _)) if lineage.is_empty() => Err(Error::gap(format!(
                "the log holds rows of {}.{}, which has been dropped and may have been a partition of {}",
                relation.schema, relation.name, outbox.name
            ))),
            _ => Ok(lineage.into_iter().find_map(by_oid)),
        }
    }
}

//! Reads what an old slot still holds. Only there are messages and deleted rows to be had.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use outboxd_checkpoint::{Position, State};
use outboxd_decoder::pgoutput::Relation;
use outboxd_decoder::{Change, Error as StreamError, Lsn, Stream, System, tuple};
use outboxd_router::Scratch;

use super::Recovery;
use super::identity::{self, Identity};
use crate::guard::Fingerprint;
use crate::resolver::{Prefixes, Resolver, unknown_relation};
use crate::slot::Slot;
use crate::{Deployment, Outboxes, Result, Shape};

const BATCH_EVENTS: usize = 5000;
const BATCH_BYTES: usize = 4 << 20;

pub(super) struct OldSlot {
    pub(super) name: String,
    from: Position,
    /// It holds everything after the stored position.
    pub(super) reaches_back: bool,
}

impl OldSlot {
    /// The relay's slot or the replay window's, whichever reaches further back.
    pub(super) async fn choose(
        deployment: &Deployment,
        state: &State,
        system: &System,
    ) -> Result<Option<Self>> {
        let stored = state.progress.position;
        let is_same_log = system.id == state.system_id
            && system.history.shared_until(state.timeline).is_some_and(|until| stored.lsn <= until);
        let mut readable = Vec::new();
        for name in [state.slot.clone(), deployment.replay_slot()] {
            let slot = Slot::find(&deployment.sql, &name).await?.filter(|slot| is_readable(slot, system));
            if let Some(confirmed) = slot.and_then(|slot| slot.confirmed) {
                let reaches_back = is_same_log && confirmed <= stored.lsn;
                readable.push(Self {
                    name,
                    from: if reaches_back { stored } else { confirmed.into() },
                    reaches_back,
                });
            }
        }
        Ok(readable.into_iter().min_by_key(|slot| slot.from))
    }
}

/// Postgres lets a slot be confirmed past the end of the log, and it then drops events still to come.
pub(super) fn is_readable(slot: &Slot, system: &System) -> bool {
    slot.usable_here && slot.lost.is_none() && slot.confirmed.is_some_and(|at| at <= system.flushed)
}

/// An event of the log.
pub(super) struct Logged {
    pub(super) outbox: Arc<str>,
    pub(super) identity: Option<Identity>,
    /// Or why its row does not fit the mapping.
    pub(super) shape: Result<Arc<Shape>, String>,
    pub(super) tuple: Vec<u8>,
}

type Owner = (Arc<str>, Result<Arc<Shape>, String>);

pub(super) struct Log {
    stream: Stream,
    /// `None` once it has been read as far as it can be.
    range: Option<(Position, Lsn)>,
    is_whole: bool,
    /// From Postgres 18 on, a missing publication costs the rows but does not end the stream.
    outlasts_publication: bool,
    outboxes: Outboxes,
    resolver: Resolver,
    prefixes: Prefixes,
    /// The owner is worked out at the first row, and is `Some(None)` for a table that is not ours.
    relations: HashMap<u32, (Relation, Option<Option<Owner>>)>,
    scratch: Scratch,
}

impl Log {
    /// Gives the transactions that committed before `until`. The slot stays where it is.
    pub(super) async fn open(recovery: &Recovery, slot: &OldSlot, until: Lsn) -> Result<Self> {
        let Recovery { deployment, state, system, outboxes, known, .. } = recovery;
        // Another cluster's OIDs mean nothing here.
        let known =
            if system.id == state.system_id { known.fingerprint.clone() } else { Fingerprint::default() };
        let connection = deployment.replication().await?;
        Ok(Self {
            stream: connection.start(&slot.name, &state.publication, slot.from.lsn).await?,
            range: Some((slot.from, until)),
            is_whole: true,
            outlasts_publication: deployment.sql.version() >= 180000,
            outboxes: outboxes.clone(),
            resolver: Resolver::new(deployment.duplicate().await?.sql, outboxes, known),
            prefixes: Prefixes::new(outboxes)?,
            relations: HashMap::new(),
            scratch: Scratch::default(),
        })
    }

    pub(super) async fn next_batch(&mut self) -> Result<Option<Vec<Logged>>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_EVENTS
            && bytes < BATCH_BYTES
            && let Some((from, until)) = self.range
        {
            if let Some(event) = self.step(from, until).await? {
                bytes += event.tuple.len();
                batch.push(event);
            }
        }
        Ok(Some(batch).filter(|batch| !batch.is_empty()))
    }

    /// Frees the slot, and says whether all of it could be read.
    pub(super) async fn close(self) -> bool {
        self.stream.close().await;
        self.is_whole
    }

    async fn step(&mut self, from: Position, until: Lsn) -> Result<Option<Logged>> {
        self.stream.fill().await?;
        let change = match self.stream.poll_change() {
            Ok(Some(change)) => change,
            Ok(None) => return Ok(None),
            Err(StreamError::PublicationMissing(_)) => {
                self.is_whole = false;
                self.range.take_if(|_| !self.outlasts_publication);
                return Ok(None);
            }
            Err(error) => return Err(error.into()),
        };
        let (owner, relation, row) = match change {
            Change::Reached(lsn) if lsn < until => return Ok(None),
            Change::Insert { origin, .. } | Change::Message { origin, .. }
                if Position::before(&origin) < from =>
            {
                return Ok(None);
            }
            Change::Insert { relation, tuple, origin } if origin.commit_lsn < until => {
                let (relation, owner) = self.relations.get_mut(&relation).ok_or_else(unknown_relation)?;
                if owner.is_none() {
                    let resolved = self.resolver.resolve(relation, &origin).await?;
                    *owner = Some(
                        resolved.map(|it| (it.outbox.name.clone(), it.shape.map_err(|why| why.to_string()))),
                    );
                }
                (owner.clone().flatten(), Some(&*relation), tuple)
            }
            Change::Message { prefix, content, origin } if origin.commit_lsn < until => {
                let owner =
                    self.prefixes.shape(prefix).map(|shape| (shape.outbox.clone(), Ok(shape.clone())));
                (owner, None, [Some(prefix), Some(content)].into_iter().collect())
            }
            Change::Relation(relation) => {
                self.relations.insert(relation.oid, (relation, None));
                return Ok(None);
            }
            Change::Nothing => return Ok(None),
            Change::Reached(_) | Change::Insert { .. } | Change::Message { .. } => {
                self.range = None;
                return Ok(None);
            }
        };
        let Some((outbox, shape)) = owner else { return Ok(None) };
        let identity = match &shape {
            Ok(shape) => identity::of_event(shape, &row, &mut self.scratch),
            Err(_) => self.outboxes.get(&outbox).zip(relation).and_then(|(outbox, relation)| {
                identity::of_key(outbox, relation.columns.iter().map(|(name, _)| name), &row)
            }),
        };
        let mut tuple = Vec::new();
        tuple::encode(row.iter().copied(), &mut tuple);
        let is_filtered_out = shape.is_ok() && identity.is_none();
        Ok((!is_filtered_out).then_some(Logged { outbox, identity, shape, tuple }))
    }
}

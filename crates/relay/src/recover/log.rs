//! Reads what an old slot still holds. Only there are messages and deleted rows to be had.

use std::sync::Arc;

use outboxd_checkpoint::{Position, State};
use outboxd_decoder::tuple::{self, Tuple};
use outboxd_decoder::{Lsn, System};
use outboxd_router::Scratch;

use super::Recovery;
use crate::error::damaged;
use crate::guard::Fingerprint;
use crate::identity::{self, Identity};
use crate::slot::Slot;
use crate::{Deployment, Error, Event, Feed, Item, Outboxes, Result, Shape, Source};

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
    pub(super) shape: Arc<Shape>,
    pub(super) identity: Option<Identity>,
    /// A column that the mapping needs, and that the table lacked when the row was written.
    pub(super) lacks: Option<String>,
    tuple: Vec<u8>,
}

pub(super) struct Log {
    feed: Feed,
    /// `None` once it has been read as far as it can be.
    until: Option<Lsn>,
    is_whole: bool,
    /// No row so far has lacked a column that the mapping needs.
    pub(super) fits_mapping: bool,
    /// From Postgres 18 on, a missing publication costs the rows but does not end the stream.
    outlasts_publication: bool,
    outboxes: Outboxes,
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
        let feed = deployment
            .read_log(connection, &slot.name, &state.publication, slot.from, outboxes, known)
            .await?;
        Ok(Self {
            feed: feed.lenient(),
            until: Some(until),
            is_whole: true,
            fits_mapping: true,
            outlasts_publication: deployment.sql.version() >= 180000,
            outboxes: outboxes.clone(),
            scratch: Scratch::default(),
        })
    }

    pub(super) async fn next_batch(&mut self) -> Result<Option<Vec<Logged>>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_EVENTS
            && bytes < BATCH_BYTES
            && let Some(until) = self.until
        {
            self.feed.fill().await?;
            match self.feed.next().await {
                Ok(Some(Item::Event(event)))
                    if event.place.origin().is_some_and(|it| it.commit_lsn < until) =>
                {
                    self.fits_mapping &= event.row.len() == event.shape.columns.len();
                    let logged = Logged::new(event, &self.outboxes, &mut self.scratch);
                    bytes += logged.as_ref().map_or(0, |logged| logged.tuple.len());
                    batch.extend(logged);
                }
                Ok(Some(Item::Reached(lsn))) if lsn < until => {}
                Ok(Some(Item::Event(_) | Item::Reached(_))) => self.until = None,
                Ok(Some(Item::Nothing) | None) => {}
                // The only gaps that a lenient feed knows are a missing publication and malformed data.
                Err(Error::Gap(_)) => {
                    self.is_whole = false;
                    self.until.take_if(|_| !self.outlasts_publication);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Some(batch).filter(|batch| !batch.is_empty()))
    }

    /// Frees the slot, and says whether all of it could be read.
    pub(super) async fn close(self) -> bool {
        self.feed.close().await;
        self.is_whole
    }
}

impl Logged {
    pub(super) fn values(&self) -> Result<Tuple<'_>> {
        tuple::decode(&mut &self.tuple[..]).map_err(damaged)
    }

    /// `None` if the mapping's filter leaves the row out.
    fn new(
        Event { shape, mut row, .. }: Event<'_>,
        outboxes: &Outboxes,
        scratch: &mut Scratch,
    ) -> Option<Self> {
        let lacks = shape.columns.get(row.len()).map(|column| column.name.clone());
        row.resize(shape.columns.len(), None);
        let mut identity = Some(identity::of_event(shape, &row, scratch)?);
        if lacks.is_some() {
            identity = outboxes.get(&shape.outbox).and_then(|outbox| identity::of_key(outbox, shape, &row));
        }
        let mut tuple = Vec::new();
        tuple::encode(row.iter().copied(), &mut tuple);
        Some(Self { shape: shape.clone(), identity, lacks, tuple })
    }
}

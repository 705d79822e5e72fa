//! Reads what an old slot still holds. Only there are messages and deleted rows to be had.

use std::ops::ControlFlow;

use outboxd_base::{Error, Result};
use outboxd_decoder::{Lsn, System};
use outboxd_engine::{Event, Log as _, OwnedEvent, Position, Slot, State};
use outboxd_relay::Deployment;
use outboxd_router::Scratch;
use outboxd_source::guard::Fingerprint;
use outboxd_source::identity::{self, Identity};
use outboxd_source::{Feed, Outboxes, Visit, slot};

use super::Recovery;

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
        let is_same_log = system.holds(&state.system_id, state.timeline, stored.lsn);
        let mut readable = Vec::new();
        for name in [state.slot.clone(), deployment.replay_slot()] {
            let slot = slot::find(&deployment.sql, &name).await?.filter(|slot| is_readable(slot, system));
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
    pub(super) event: OwnedEvent,
    pub(super) identity: Option<Identity>,
    /// A column that the mapping needs, and that the table lacked when the row was written.
    pub(super) lacks: Option<String>,
}

pub(super) struct OldLog {
    feed: Feed,
    is_whole: bool,
    /// No row so far has lacked a column that the mapping needs.
    pub(super) fits_mapping: bool,
    /// From Postgres 18 on, a missing publication costs the rows but does not end the stream.
    outlasts_publication: bool,
    outboxes: Outboxes,
    scratch: Scratch,
}

impl OldLog {
    /// Gives the transactions that committed before `until`. The slot stays where it is.
    pub(super) async fn open(recovery: &Recovery, slot: &OldSlot, until: Lsn) -> Result<Self> {
        let Recovery { deployment, state, system, outboxes, known, .. } = recovery;
        // Another cluster's OIDs mean nothing here.
        let known =
            if system.id == state.system_id { known.fingerprint.clone() } else { Fingerprint::default() };
        let connection = deployment.replication().await?;
        let names = (&*slot.name, &*state.publication);
        let feed = Feed::open(&deployment.sql, connection, names, slot.from, outboxes, known).await?;
        Ok(Self {
            feed: feed.lenient().until(until),
            is_whole: true,
            fits_mapping: true,
            outlasts_publication: deployment.sql.version() >= 180000,
            outboxes: outboxes.clone(),
            scratch: Scratch::default(),
        })
    }

    pub(super) async fn next_batch(&mut self) -> Result<Option<Vec<Logged>>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        let mut gather = async |event: Event<'_>| {
            self.fits_mapping &= event.row.len() == event.shape.columns.len();
            let logged = Logged::new(event, &self.outboxes, &mut self.scratch);
            batch.extend(logged.inspect(|logged| bytes += logged.event.tuple.len()));
            Ok(if batch.len() < BATCH_EVENTS && bytes < BATCH_BYTES {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            })
        };
        while self.is_whole || self.outlasts_publication {
            match self.feed.try_for_each(&mut gather).await {
                // The only gaps that a lenient feed knows are a missing publication and malformed data.
                Err(Error::Gap(_)) => self.is_whole = false,
                Err(error) => return Err(error),
                Ok(_) => break,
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
    /// `None` if the mapping's filter leaves the row out.
    fn new(mut event: Event<'_>, outboxes: &Outboxes, scratch: &mut Scratch) -> Option<Self> {
        let lacks = event.shape.columns.get(event.row.len()).map(|column| column.name.clone());
        event.row.resize(event.shape.columns.len(), None);
        let mut identity = Some(identity::of_event(&event, scratch)?);
        if lacks.is_some() {
            identity = outboxes.get(&event.shape.outbox).and_then(|outbox| identity::of_key(outbox, &event));
        }
        Some(Self { event: event.to_owned(), identity, lacks })
    }
}

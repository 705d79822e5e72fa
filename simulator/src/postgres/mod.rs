//! A relay's connections to the model of Postgres.

mod sources;
mod store;
mod sweep;

use std::sync::Arc;

use outboxd_base::{Error, Result, Runtime};
use outboxd_decoder::System;
use outboxd_engine::{Slot, State};

pub(crate) use self::sources::{Backfill, Links, Log};
pub(crate) use self::store::Store;
pub(crate) use self::sweep::{Chunks, Sweeper};
use crate::faults::Fault;
use crate::network::{Kind, request};
use crate::runtime::{self, Virtual};
use crate::trace::trace;
use crate::world::{World, strikes, world};

/// Dropping it closes the connection.
pub(crate) struct Session(usize);

/// All that a leader holds.
pub(crate) type Taken = (State, Slot, System, Store, Arc<Links>, Log, Backfill, Chunks, Sweeper);

impl Session {
    pub(crate) async fn open() -> Result<Self> {
        let session = Self(world(|world| world.postgres.connect(runtime::current())));
        session.call("connecting", Kind::Bounded, |_| Ok(())).await.map(|()| session)
    }

    pub(crate) fn is_closed(&self) -> bool {
        world(|world| world.postgres.connections[self.0].is_closed)
    }

    pub(crate) async fn call<T: 'static>(
        &self,
        what: &'static str,
        kind: Kind,
        effect: impl FnOnce(&mut World) -> Result<T> + 'static,
    ) -> Result<T> {
        let lost = || Error::Transient(format!("the connection was lost in {what}"));
        if self.is_closed() {
            return Err(lost());
        } else if strikes(Fault::Refusal, if kind == Kind::Change { 8.0 } else { 0.5 }) {
            return Err(Error::Transient(format!("Postgres refused {what}")));
        }
        world(|world| world.postgres.connections[self.0].waiting_since = Some(Virtual::now()));
        let reply = request(what, kind, effect).await;
        world(|world| {
            world.postgres.connections[self.0].waiting_since = None;
            if reply.is_none() {
                world.postgres.close(self.0);
            }
        });
        reply.ok_or_else(lost)?
    }

    pub(crate) async fn try_lock(&self) -> Result<bool> {
        let connection = self.0;
        self.call("taking the lock", Kind::Unbounded, move |World { postgres, .. }| {
            Ok(!postgres.connections[connection].is_closed
                && *postgres.lock_holder.get_or_insert(connection) == connection)
        })
        .await
    }

    /// The same steps as against a real server, each of which can fail by itself.
    pub(crate) async fn take_over(self, expected: &State, term: i64) -> Result<Option<Taken>> {
        let (chunks, stream, process) =
            (Chunks(Self::open().await?), Self::open().await?, runtime::current());
        let (connection, walsender) = (self.0, stream.0);
        let start = stream.call("starting the stream", Kind::Unbounded, move |World { postgres, .. }| {
            let is_open = !postgres.connections[walsender].is_closed;
            Ok((is_open && *postgres.slot_holder.get_or_insert(walsender) == walsender)
                .then_some(postgres.confirmed))
        });
        let Some(confirmed) = start.await? else { return Ok(None) };
        let unlock = move |world: &mut World| Ok(world.postgres.lock_holder.take_if(|it| *it == connection));
        self.call("giving up the lock", Kind::Unbounded, unlock).await?;
        let (slot, system) = self
            .call("reading the slot", Kind::Unbounded, |world| {
                Ok((world.postgres.slot(), world.postgres.system()))
            })
            .await?;
        let claim = self.call("claiming the lease", Kind::Change, move |World { postgres, .. }| {
            if postgres.slot_holder != Some(walsender) {
                return Err(Error::Transient("the stream has ended".into()));
            }
            trace!("relay {} claims the lease at {:?}", process.unwrap_or_default(), postgres.state.progress);
            (postgres.state.term, postgres.leader) = (term, process);
            Ok(postgres.state.clone())
        });
        let state = claim.await?;
        // Postgres starts at the slot's own position if that is later, and does not say so.
        let log = Log::new(stream, expected.progress.position.lsn.max(confirmed), state.progress.position);
        let (links, backfill) =
            (Arc::new(Links { store: connection, log: walsender }), Backfill::new(&state));
        Ok(Some((
            state,
            slot,
            system,
            Store { session: self, term },
            links,
            log,
            backfill,
            chunks,
            Sweeper::new(term),
        )))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        world(|world| world.postgres.close(self.0));
    }
}

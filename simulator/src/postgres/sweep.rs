//! The tables' side of a sweep, and the chunks that it leaves.

use std::time::Duration;

use outboxd_base::{Error, Result, Runtime};
use outboxd_decoder::{Lsn, Origin};
use outboxd_engine::{Chunk, Look, Place};

use super::Session;
use crate::events::Id;
use crate::network::Kind;
use crate::runtime::{self, Virtual, pick};
use crate::trace::trace;
use crate::world::World;

pub(crate) struct Sweeper {
    session: Option<Session>,
    term: i64,
    rows: Vec<Id>,
}

impl Sweeper {
    pub(super) fn new(term: i64) -> Self {
        Self { session: None, term, rows: Vec::new() }
    }

    async fn call<T: 'static>(
        &mut self,
        what: &'static str,
        effect: impl FnOnce(&mut World) -> Result<T> + 'static,
    ) -> Result<T> {
        let known = self.session.take().filter(|session| !session.is_closed());
        let session = if let Some(session) = known { session } else { Session::open().await? };
        // The connection notices by itself when its link has died.
        self.session.insert(session).call(what, Kind::Bounded, effect).await
    }
}

/// Like the real query, it cannot tell a row that was scheduled from one that is on its way through the stream.
fn is_to_be_sent(World { postgres, rows, .. }: &World, id: Id) -> bool {
    let is_withheld = postgres.dropped.contains(&id) || postgres.parked.values().any(|row| row.id == id);
    let is_sent = postgres.marked.contains(&id) || postgres.pending_marks.contains(&id);
    !rows[id].is_filtered && postgres.is_due(id) && !is_withheld && !is_sent
}

impl outboxd_engine::Sweeper for Sweeper {
    async fn look(&mut self, _: bool) -> Result<Look> {
        let look = self.call("looking for due rows", |world| {
            let due = (0..world.postgres.committed()).filter(|id| is_to_be_sent(world, *id));
            let rows: Vec<_> = due.take(pick(&[1, 4, 100])).collect();
            let waits =
                world.postgres.due_at.values().flatten().filter_map(|at| at.checked_sub(runtime::elapsed()));
            let again_in = waits.filter(|wait| *wait > Duration::ZERO).min();
            Ok((Look { seen_until: (!rows.is_empty()).then_some(world.postgres.log_end), again_in }, rows))
        });
        look.await.map(|(look, rows)| {
            self.rows = rows;
            look
        })
    }

    async fn copy(&mut self) -> Result<bool> {
        let mut rows = std::mem::take(&mut self.rows);
        let copy = move |world: &mut World| {
            rows.retain(|id| is_to_be_sent(world, *id));
            Ok(rows)
        };
        self.rows = self.call("copying due rows", copy).await?;
        Ok(!self.rows.is_empty())
    }

    async fn place(&mut self) -> Result<Lsn> {
        let (rows, term) = (std::mem::take(&mut self.rows), self.term);
        let place = move |World { postgres, .. }: &mut World| {
            if postgres.state.term != term {
                return Err(Error::lease_lost());
            }
            for rows in rows.chunks(pick(&[1, 3, 100])) {
                let commit_lsn = Lsn(postgres.log_end.0 + 1);
                trace!("events {rows:?} are placed at {commit_lsn}");
                let origin = Origin { commit_lsn, ordinal: 0, xid: 0, committed_at: Virtual::unix_micros() };
                postgres.chunks.insert(commit_lsn, (origin, rows.to_vec()));
                postgres.write_log(8);
            }
            Ok(postgres.log_end)
        };
        self.session.as_ref().expect("it has copied").call("placing due rows", Kind::Change, place).await
    }
}

pub(crate) struct Chunks(pub(super) Session);

impl outboxd_engine::Chunks for Chunks {
    async fn first_from(&mut self, lsn: Lsn) -> Result<Option<Chunk>> {
        let first = move |World { postgres, rows, shape, .. }: &mut World| {
            Ok(postgres.chunks.range(lsn..).next().map(|(_, (origin, ids))| {
                let tuples = ids
                    .iter()
                    .flat_map(|id| rows[*id].event(shape, Place::Table { row: 0 }).to_owned().tuple);
                Chunk { shape: shape.clone(), timeline: 1, origin: *origin, tuples: tuples.collect() }
            }))
        };
        self.0.call("reading a chunk", Kind::Bounded, first).await
    }
}

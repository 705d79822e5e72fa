//! The leader's connection. Each write is checked against the promises at the moment when it commits.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_decoder::{Lsn, System, tuple};
use outboxd_engine::alarms::Alarms;
use outboxd_engine::parking::{Cause, Disposition, Parked, ParkedIndex, StoredEvent};
use outboxd_engine::{KnownTopic, LeaderStore, Mark, Metrics, Place, Requests, State, Write};

use super::Session;
use crate::events::{Id, parse_id};
use crate::faults::Fault;
use crate::network::Kind;
use crate::runtime::pick;
use crate::trace::trace;
use crate::world::{ParkedRow, Postgres, Request, World};

pub(crate) struct Store {
    pub(super) session: Session,
    pub(super) term: i64,
}

impl Store {
    async fn read<T: 'static>(
        &self,
        what: &'static str,
        query: impl FnOnce(&Postgres) -> T + 'static,
    ) -> Result<T> {
        self.session.call(what, Kind::Unbounded, |world| Ok(query(&world.postgres))).await
    }

    /// Runs `effect` only while the lease holds.
    async fn fenced<T: 'static>(
        &self,
        what: &'static str,
        kind: Kind,
        effect: impl FnOnce(&mut World) -> Result<T> + 'static,
    ) -> Result<T> {
        let term = self.term;
        let fenced = move |world: &mut World| {
            if world.postgres.state.term == term { effect(world) } else { Err(Error::lease_lost()) }
        };
        self.session.call(what, kind, fenced).await
    }
}

impl LeaderStore for Store {
    async fn start_chores(&mut self, _: &State, _: &System, _: &Arc<Metrics>) -> Result<()> {
        self.read("starting the chores", |_| ()).await
    }

    async fn ensure_leading(&self) -> Result<()> {
        self.fenced("checking the lease", Kind::Unbounded, |_| Ok(())).await
    }

    async fn check_guards(&mut self, _: &Alarms) -> Result<()> {
        self.read("checking the guards", |_| ()).await
    }

    async fn mark(&self, mut marks: Vec<Mark>) -> Result<Vec<Mark>> {
        if marks.is_empty() {
            return Ok(marks);
        }
        let mark = |world: &mut World| {
            marks.retain(|mark| !try_mark(world, id_of(mark)));
            Ok(marks)
        };
        self.session.call("marking", Kind::Change, mark).await
    }

    async fn retry_marks(&self, _: bool, _: &Alarms) -> Result<()> {
        self.fenced("retrying marks", Kind::Unbounded, |world| {
            let mut pending = std::mem::take(&mut world.postgres.pending_marks);
            pending.retain(|id| !try_mark(world, *id));
            world.postgres.pending_marks = pending;
            Ok(())
        })
        .await
    }

    async fn write(&mut self, write: Write) -> Result<()> {
        self.fenced("a write", Kind::Change, |world| commit(world, write)).await
    }

    async fn exchange(&self, _: Option<String>) -> Result<Requests> {
        self.fenced("reading the requests", Kind::Unbounded, |World { postgres, .. }| {
            Ok(Requests {
                on_parked: postgres.parked.values().any(|row| row.request.is_some()),
                topic_holds: postgres.holds.clone(),
                next_publication_at: postgres.state.next_publication.as_ref().map(|next| next.at),
                topic_faults: Vec::new(),
            })
        })
        .await
    }

    async fn parked_index(&self) -> Result<ParkedIndex> {
        self.read("counting the parked events", |postgres| {
            let mut index = ParkedIndex::default();
            index.topic_holds = postgres.holds.clone();
            postgres
                .parked
                .values()
                .for_each(|row| index.add(&row.parked.obstacle.address, row.parked.event.tuple.len()));
            index
        })
        .await
    }

    async fn parked_page(&self, after: i64, every_row: bool) -> Result<Vec<StoredEvent>> {
        let stored = move |ParkedRow { parked: Parked { seq, obstacle, event }, request, .. }: &ParkedRow| {
            StoredEvent {
                seq: *seq,
                address: obstacle.address.clone(),
                size: event.tuple.len(),
                reason: obstacle.reason.clone(),
                retry_requested: request.is_some_and(|it| it != Request::Drop),
                drop_requested: *request == Some(Request::Drop),
                event: (every_row
                    || request.map_or(obstacle.cause != Cause::Refused, |it| it != Request::Drop))
                .then(|| Ok(event.clone())),
            }
        };
        let page = move |postgres: &Postgres| {
            postgres.parked.range(after + 1..).take(pick(&[2, 5, 50])).map(|(_, row)| stored(row)).collect()
        };
        self.read("reading parked events", page).await
    }

    async fn parked_places(&self, numbers: RangeInclusive<i64>) -> Result<Vec<Place>> {
        self.read("reading parked places", move |postgres| {
            postgres
                .parked
                .values()
                .filter(|row| numbers.contains(&row.parked.seq))
                .map(|row| row.parked.event.place)
                .collect()
        })
        .await
    }

    async fn topics(&self, _: Option<Vec<String>>) -> Result<HashMap<String, KnownTopic>> {
        self.read("reading the topics", |postgres| postgres.topics.clone()).await
    }

    async fn log_end(&self) -> Result<Lsn> {
        self.read("finding the end of the log", |postgres| postgres.log_end).await
    }
}

fn id_of(mark: &Mark) -> Id {
    tuple::decode(&mut &*mark.values).ok().and_then(|row| parse_id(row[0])).expect("a mark has its row's key")
}

fn try_mark(world: &mut World, id: Id) -> bool {
    world.check(world.may_mark(id));
    let is_free = !world.faults.strikes(Fault::LockedRow, 1.0);
    world.postgres.marked.extend(is_free.then_some(id));
    is_free
}

fn commit(world: &mut World, write: Write) -> Result<()> {
    match write {
        Write::Checkpoint { progress, parked, dispositions, pending_marks } => {
            let before = world.postgres.state.progress;
            if progress.position < before.position
                || progress.backfill < before.backfill
                || progress.parked < before.parked
            {
                world.violate(format!("the stored progress went back from {before:?} to {progress:?}"));
            }
            park(world, parked);
            dispositions.into_iter().for_each(|(seq, disposition)| dispose(world, seq, disposition));
            let Postgres { state, pending_marks: pending, .. } = &mut world.postgres;
            pending.extend(pending_marks.iter().map(id_of));
            (state.progress, state.stored_by) = (progress, state.term);
            trace!(
                "stored {}+{}, {} backfill rows, parked through {}",
                progress.position.lsn, progress.position.ordinal, progress.backfill, progress.parked
            );
        }
        Write::Park(parked) => park(world, parked),
        Write::ForgetParkedAfter(seq) => {
            for row in world.postgres.parked.split_off(&(seq + 1)).values() {
                trace!("forgot parked event {}", row.id);
            }
        }
        Write::AcknowledgeHolds(seqs, at) => {
            if at != world.postgres.position() {
                world.violate(format!("a hold was answered with {at:?}, which is not the stored position"));
            }
            world.postgres.holds.iter_mut().for_each(|hold| hold.acknowledged |= seqs.contains(&hold.seq));
        }
        Write::TransactionalId(id) => world.postgres.state.transactional_id = id,
        Write::Topics(topics) => world.postgres.topics.extend(topics),
        Write::SwitchPublication => {
            let (next, at) = (world.postgres.state.next_publication.take(), world.postgres.position());
            if at.ordinal > 0 || next.is_none_or(|next| at.lsn < next.at) {
                world.violate(format!("the publication was switched at {at:?}"));
            }
            (world.postgres.state.term, world.postgres.state.stored_by) = (0, 0);
        }
    }
    world.postgres.write_log(200);
    world.check(world.nothing_is_lost().and(world.parking_is_bounded()));
    Ok(())
}

fn park(world: &mut World, events: Vec<Parked>) {
    for parked in events {
        let (id, seq) = (world.postgres.at(parked.event.place), parked.seq);
        trace!("parked event {id} as number {seq}: {}", parked.obstacle.reason);
        if parked.obstacle.cause == Cause::Queued {
            world.check(world.may_queue(id));
        }
        if world.postgres.parked.insert(seq, ParkedRow { id, parked, request: None }).is_some() {
            world.violate(format!("two events were parked as number {seq}"));
        }
    }
}

fn dispose(world: &mut World, seq: i64, disposition: Disposition) {
    let Some(mut row) = world.postgres.parked.remove(&seq) else { return };
    let id = row.id;
    match disposition {
        Disposition::Released => trace!("released event {id}"),
        Disposition::Dropped if row.request == Some(Request::Drop) => {
            trace!("dropped event {id}");
            world.postgres.dropped.insert(id);
        }
        Disposition::Dropped => world.violate(format!("event {id} was dropped, and nobody asked for that")),
        Disposition::Kept(obstacle) => {
            trace!("kept event {id}: {}", obstacle.reason);
            if obstacle.cause == Cause::Refused && row.request == Some(Request::RetryMended) {
                world.violate(format!(
                    "event {id} was retried after its cause was mended, and stays: {}",
                    obstacle.reason
                ));
            }
            (row.parked.obstacle, row.request) = (*obstacle, row.request.filter(|it| *it == Request::Drop));
            world.postgres.parked.insert(seq, row);
        }
    }
}

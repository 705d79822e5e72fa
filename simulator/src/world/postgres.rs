//! What Postgres holds: the log, the slot, the relay's state and the marks on the application's rows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_base::Runtime;
use outboxd_decoder::{History, Lsn, Origin, System};
use outboxd_engine::parking::{Parked, TopicHold};
use outboxd_engine::{KnownTopic, Place, Position, Progress, Slot, State};
use tokio::sync::Notify;

use crate::events::Id;
use crate::runtime::{self, Process, Virtual};

#[derive(Default)]
pub(crate) struct Postgres {
    pub(crate) log: Vec<Commit>,
    pub(crate) log_end: Lsn,
    pub(crate) log_grew: Arc<Notify>,
    pub(crate) confirmed: Lsn,
    pub(crate) connections: Vec<Connection>,
    /// These two are connections.
    pub(crate) slot_holder: Option<usize>,
    pub(crate) lock_holder: Option<usize>,
    /// The process that claimed the last lease.
    pub(crate) leader: Option<Process>,

    pub(crate) state: State,
    pub(crate) parked: BTreeMap<i64, ParkedRow>,
    pub(crate) dropped: BTreeSet<Id>,
    pub(crate) holds: Vec<TopicHold>,
    pub(crate) topics: HashMap<String, KnownTopic>,
    pub(crate) pending_marks: BTreeSet<Id>,
    pub(crate) marked: BTreeSet<Id>,
    /// For each scheduled row that has committed, its time. `None` once it is cancelled.
    pub(crate) due_at: BTreeMap<Id, Option<Duration>>,
    pub(crate) chunks: BTreeMap<Lsn, (Origin, Vec<Id>)>,
}

pub(crate) struct Commit {
    /// That of its first event.
    pub(crate) origin: Origin,
    pub(crate) events: Range<Id>,
    pub(crate) end: Lsn,
}

#[derive(Default)]
pub(crate) struct Connection {
    pub(crate) process: Option<Process>,
    pub(crate) is_closed: bool,
    /// Its process was frozen for longer than the walsender waits.
    pub(crate) was_suspended: bool,
    pub(crate) waiting_since: Option<Instant>,
}

pub(crate) struct ParkedRow {
    pub(crate) id: Id,
    pub(crate) parked: Parked,
    pub(crate) request: Option<Request>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Request {
    Retry,
    /// A retry that was asked for after the cause was mended, and therefore has to work.
    RetryMended,
    Drop,
}

impl Postgres {
    pub(crate) const SYSTEM_ID: &str = "model";

    pub(crate) fn commit(&mut self, events: Range<Id>) {
        let (commit_lsn, xid) = (self.log_end, self.log.len() as u32 + 1);
        self.write_log(8);
        let origin = Origin { commit_lsn, ordinal: 0, xid, committed_at: Virtual::unix_micros() };
        self.log.push(Commit { origin, events, end: self.log_end });
    }

    pub(crate) fn write_log(&mut self, bytes: u64) {
        self.log_end.0 += bytes;
        self.log_grew.notify_waiters();
    }

    /// How many rows have been committed.
    pub(crate) fn committed(&self) -> Id {
        self.log.last().map_or(self.state.backfill_total as Id, |commit| commit.events.end)
    }

    pub(crate) fn is_due(&self, id: Id) -> bool {
        self.due_at.get(&id).is_none_or(|time| time.is_some_and(|time| time <= runtime::elapsed()))
    }

    /// The events that lie before this progress.
    pub(crate) fn before(&self, Progress { position, backfill, .. }: Progress) -> impl Iterator<Item = Id> {
        let end = match self.log.get(self.log.partition_point(|it| it.origin.commit_lsn < position.lsn)) {
            Some(next) if next.origin.commit_lsn == position.lsn => {
                next.events.start + position.ordinal as Id
            }
            Some(next) => next.events.start,
            None => self.committed(),
        };
        let streamed = (self.state.backfill_total as Id..end).filter(|id| !self.due_at.contains_key(id));
        let swept = self.chunks.range(..=position.lsn).flat_map(move |(lsn, (_, ids))| {
            ids.iter().copied().take(if *lsn == position.lsn {
                position.ordinal as usize
            } else {
                usize::MAX
            })
        });
        (0..backfill as Id).chain(streamed).chain(swept)
    }

    /// The event that stands at this place.
    pub(crate) fn at(&self, place: Place) -> Id {
        match place {
            Place::Table { row } => row as Id,
            Place::Log { origin, .. } if let Some((_, ids)) = self.chunks.get(&origin.commit_lsn) => {
                ids[origin.ordinal as usize]
            }
            Place::Log { origin, .. } => {
                self.log[origin.xid as usize - 1].events.start + origin.ordinal as Id
            }
        }
    }

    pub(crate) fn position(&self) -> Position {
        self.state.progress.position
    }

    pub(crate) fn slot(&self) -> Slot {
        let active_pid = self.slot_holder.map(|connection| connection as i32);
        Slot { usable_here: true, active_pid, confirmed: Some(self.confirmed), ..Slot::default() }
    }

    pub(crate) fn system(&self) -> System {
        let history = History::parse(1, "").expect("an empty history is valid");
        System { id: Self::SYSTEM_ID.into(), history, flushed: self.log_end }
    }

    pub(crate) fn connect(&mut self, process: Option<Process>) -> usize {
        self.connections.push(Connection { process, ..Connection::default() });
        self.connections.len() - 1
    }

    pub(crate) fn close(&mut self, connection: usize) {
        self.connections[connection].is_closed = true;
        self.slot_holder.take_if(|holder| *holder == connection);
        self.lock_holder.take_if(|holder| *holder == connection);
        self.log_grew.notify_waiters();
    }

    /// Ends the sessions through which a silent process holds the slot or the set-up lock.
    pub(crate) fn time_out(&mut self, process: Process) {
        for connection in [self.slot_holder, self.lock_holder].into_iter().flatten() {
            if self.connections[connection].process == Some(process) {
                self.close(connection);
            }
        }
        let theirs = self.connections.iter_mut().filter(|it| it.process == Some(process));
        theirs.for_each(|connection| connection.was_suspended = true);
    }
}

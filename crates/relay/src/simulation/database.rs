//! Postgres: the log, the slot and the relay's state. Each method is one transaction.

use std::collections::{BTreeMap, BTreeSet};

use outboxd_checkpoint::{Position, Progress};
use outboxd_decoder::{Lsn, Origin};

use crate::Place;
use crate::parking::store::Waiting;
use crate::parking::{Cause, Obstacle, StoredRow, Verdict};

/// Events in each transaction, so that positions also fall inside one.
const TRANSACTION: usize = 3;
const PAGE: usize = 3;

#[derive(Debug, Clone, Copy)]
pub(super) struct Event {
    pub(super) topic: Option<usize>,
    pub(super) key: Option<u8>,
    pub(super) is_large: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Request {
    Retry,
    Drop,
}

pub(super) struct Row {
    pub(super) event: usize,
    pub(super) obstacle: Obstacle,
    pub(super) request: Option<Request>,
}

pub(super) enum Effect {
    Mark(usize),
    Park(i64, Row),
    Verdict(i64, Verdict),
}

/// Events go by their index in `log`.
#[derive(Default)]
pub(super) struct Database {
    pub(super) log: Vec<Event>,
    pub(super) stored: Progress,
    pub(super) confirmed: Position,
    pub(super) parked: BTreeMap<i64, Row>,
    pub(super) dropped: BTreeSet<usize>,
    pub(super) marked: BTreeSet<usize>,
}

pub(super) fn place(event: usize) -> Place {
    let (commit_lsn, ordinal) = (Lsn((event / TRANSACTION) as u64), (event % TRANSACTION) as u32);
    Place::Log { timeline: 1, origin: Origin { commit_lsn, ordinal, xid: 0, committed_at: 0 } }
}

pub(super) fn events_before(position: Position) -> usize {
    position.lsn.0 as usize * TRANSACTION + position.ordinal as usize
}

impl Database {
    pub(super) fn stored_events(&self) -> usize {
        events_before(self.stored.position)
    }

    pub(super) fn request(&mut self, seq: i64, request: Request) {
        if let Some(row) = self.parked.get_mut(&seq).filter(|row| row.request != Some(Request::Drop)) {
            row.request = Some(request);
        }
    }

    pub(super) fn has_requests(&self) -> bool {
        self.parked.values().any(|row| row.request.is_some())
    }

    pub(super) fn mark(&mut self, effects: &[Effect]) {
        for effect in effects {
            if let Effect::Mark(event) = effect {
                self.marked.insert(*event);
            }
        }
    }

    pub(super) fn store(&mut self, progress: Progress, effects: Vec<Effect>) {
        self.stored = progress;
        for effect in effects {
            match effect {
                Effect::Mark(_) => {}
                Effect::Park(seq, row) => assert!(self.parked.insert(seq, row).is_none()),
                Effect::Verdict(seq, Verdict::Released) => drop(self.parked.remove(&seq).unwrap()),
                Effect::Verdict(seq, Verdict::Dropped) => {
                    self.dropped.insert(self.parked.remove(&seq).unwrap().event);
                }
                Effect::Verdict(seq, Verdict::Kept(obstacle)) => {
                    let row = self.parked.get_mut(&seq).unwrap();
                    row.obstacle = *obstacle;
                    row.request.take_if(|request| *request == Request::Retry);
                }
            }
        }
    }

    pub(super) fn page(&self, after: i64) -> Vec<Waiting> {
        let waiting = |(seq, Row { event, obstacle, request }): (&i64, &Row)| Waiting {
            seq: *seq,
            address: obstacle.address.clone(),
            size: 1,
            reason: obstacle.reason.clone(),
            retry_requested: *request == Some(Request::Retry),
            drop_requested: *request == Some(Request::Drop),
            row: request.map_or(obstacle.cause != Cause::Refused, |request| request == Request::Retry).then(
                || StoredRow {
                    outbox: String::new(),
                    place: place(*event),
                    columns: Vec::new(),
                    tuple: Vec::new(),
                },
            ),
        };
        self.parked.range(after + 1..).take(PAGE).map(waiting).collect()
    }
}

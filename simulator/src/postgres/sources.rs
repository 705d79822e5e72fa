//! The log and the backfill as sources of events, and the way back to the slot.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_base::{Activity, Error, Result, Runtime};
use outboxd_decoder::{Lsn, Origin};
use outboxd_engine::alarms::Alarm;
use outboxd_engine::{Item, Link, Place, Position, Shape, Source, State};

use super::Session;
use crate::events::{Id, Row};
use crate::faults::Fault;
use crate::runtime::{Virtual, millis, number, pick, sleep};
use crate::trace::trace;
use crate::world::{World, strikes, world};

const KEEPALIVE: Duration = Duration::from_secs(1);
/// Below this size no run holds enough events for the check of memory to be worth its time.
const LARGE: usize = 100_000;

/// Gives rows as events, and checks that the leader does not take more than it may hold.
struct Reader {
    rows: Arc<[Row]>,
    shape: Arc<Shape>,
    first: Option<Id>,
}

impl Reader {
    fn new() -> Self {
        world(|world| Self { rows: world.rows.clone(), shape: world.shape.clone(), first: None })
    }

    fn give(&mut self, id: Id, place: Place) -> Item<'_> {
        let first = *self.first.get_or_insert(id);
        if self.rows[id].size > LARGE {
            world(|world| world.check(world.memory_is_bounded(first..id)));
        }
        Item::Event(self.rows[id].event(&self.shape, place))
    }
}

enum Message {
    Row(Id, Origin),
    Reached(Lsn),
}

pub(crate) struct Log {
    session: Session,
    reader: Reader,
    from: Position,
    /// Every transaction that committed below this is in `sent`, or has been given.
    decoded: Lsn,
    sent: VecDeque<Message>,
    /// How many of the messages that were sent have arrived.
    arrived: usize,
    allows_slices: bool,
    /// While the log comes from slices, how many more bursts of messages they give.
    slices_left: Option<usize>,
}

impl Log {
    pub(super) fn new(session: Session, start: Lsn, from: Position) -> Self {
        let (sent, arrived, allows_slices, slices_left) = Default::default();
        Self {
            session,
            reader: Reader::new(),
            from,
            decoded: start,
            sent,
            arrived,
            allows_slices,
            slices_left,
        }
    }

    /// A walsender that has lost the slot sends nothing more. Slices have slots of their own, and go on.
    fn decode(&mut self, World { postgres, .. }: &mut World) {
        let can_decode = self.slices_left.is_some() || postgres.slot_holder == Some(self.session.0);
        if !can_decode || postgres.log_end <= self.decoded {
            return;
        }
        for commit in &postgres.log[postgres.log.partition_point(|it| it.origin.commit_lsn < self.decoded)..]
        {
            let rows = (0..).zip(commit.events.clone());
            self.sent.extend(rows.map(|(ordinal, id)| Message::Row(id, Origin { ordinal, ..commit.origin })));
            self.sent.push_back(Message::Reached(commit.end));
        }
        self.decoded = postgres.log_end;
        self.sent.push_back(Message::Reached(self.decoded));
    }
}

impl Source for Log {
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        let Some(message) = self.sent.pop_front_if(|_| self.arrived > 0) else { return Ok(None) };
        self.arrived -= 1;
        Ok(Some(match message {
            Message::Row(_, origin) if Position::before(&origin) < self.from => Item::Nothing,
            Message::Row(id, _) if self.reader.rows[id].is_scheduled => Item::Nothing,
            Message::Row(id, origin) => self.reader.give(id, Place::Log { timeline: 1, origin }),
            Message::Reached(lsn) => Item::Reached(lsn),
        }))
    }

    async fn fill(&mut self) -> Result<bool> {
        while self.arrived == 0 {
            match &mut self.slices_left {
                Some(0) => return Ok(false),
                Some(left) => *left -= 1,
                None if self.allows_slices && strikes(Fault::Slices, 1.0) => {
                    trace!("catches up in slices");
                    self.slices_left = Some(number(0..10));
                }
                None => {}
            }
            world(|world| self.decode(world));
            if !self.sent.is_empty() {
                sleep(millis(0..1)).await;
                self.arrived = self.sent.len().min(number(1..pick(&[3, 30, 300])));
            } else if self.session.is_closed() {
                return Err(Error::Transient("Postgres closed the replication connection".into()));
            } else {
                Virtual::timeout(KEEPALIVE, world(|world| world.postgres.log_grew.clone()).notified()).await;
            }
        }
        Ok(true)
    }

    fn is_behind(&self) -> bool {
        self.sent.len() > 10
    }
}

impl outboxd_engine::Log for Log {
    fn allow_slices(&mut self) {
        self.allows_slices = true;
    }

    async fn close(self) {
        sleep(millis(0..2)).await;
    }
}

pub(crate) struct Backfill {
    reader: Reader,
    left: Range<u64>,
    /// The end of the chunk that has been fetched.
    fetched: u64,
}

impl Backfill {
    pub(super) fn new(state: &State) -> Self {
        Self { reader: Reader::new(), left: state.progress.backfill..state.backfill_total, fetched: 0 }
    }
}

impl Source for Backfill {
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        let row = if self.left.start < self.fetched { self.left.next() } else { None };
        Ok(row.map(|row| self.reader.give(row as Id, Place::Table { row })))
    }

    async fn fill(&mut self) -> Result<bool> {
        if !self.left.is_empty() && self.left.start >= self.fetched {
            sleep(millis(0..pick(&[2, 200]))).await;
            self.fetched = self.left.start + number(1..20) as u64;
        }
        Ok(!self.left.is_empty())
    }
}

/// These two are connections.
pub(crate) struct Links {
    pub(super) store: usize,
    pub(super) log: usize,
}

impl outboxd_engine::Links for Links {
    fn confirm(&self, lsn: Lsn) {
        world(|world| {
            world.check(world.may_confirm(lsn));
            if world.postgres.slot_holder == Some(self.log) && lsn > world.postgres.confirmed {
                trace!("confirms {lsn}");
                world.postgres.confirmed = lsn;
            }
        });
    }

    fn ensure_held(&self) -> Result<()> {
        match world(|world| world.postgres.connections[self.log].was_suspended) {
            true => Err(Error::Transient("this process was suspended".into())),
            false => Ok(()),
        }
    }

    fn silent_since(&self, link: Link) -> Option<Instant> {
        world(|world| world.postgres.connections[self.store].waiting_since).filter(|_| link == Link::Store)
    }

    async fn activity(&self, _: Link) -> Activity {
        Activity::Working
    }

    async fn ensure_asynchronous(&self) -> Result<()> {
        Ok(())
    }

    async fn store_alarms(&self, _: &[Alarm]) -> Result<bool> {
        Ok(true)
    }
}

//! A stretch of the log, decoded by several backends side by side and read in order.
//!
//! ```text
//! log        |-- 1 --|---- 2 ----|-------- 3 --------|-------- 4 --------|
//! worker A    decodes   skips       decodes
//! worker B    skips     decodes     skips               decodes
//! ```
//!
//! The SQL functions give the same messages as the walsender, and skipping is many times cheaper than decoding.
//! A transaction belongs to the slice in which its commit record begins, wherever its rows were written. A cut can
//! fall anywhere, and a call then runs on to the end of a record. So two slices can hold the same transaction, and
//! the reader gives it once.

mod plan;
mod worker;

use std::collections::VecDeque;
use std::ops::Range;

use outboxd_decoder::{Change, Encoding, Lsn, Malformed, Sequencer, Transcoder};
use postgres_protocol::message::backend::COPY_DATA_TAG;
use tokio::sync::mpsc::{Receiver, channel};
use tokio_util::task::AbortOnDropHandle;

pub use self::plan::Plan;
pub use self::worker::{LONGEST_REREAD, Worker};
use crate::Error;
use crate::frames::Frames;
use crate::stream::parse;

/// The signature, the flags and the empty extension with which a binary COPY begins.
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";

/// Call [`Slices::poll_change`] until it gives `None`, then [`Slices::fill`]. Dropping it closes the workers.
pub struct Slices {
    plan: Plan,
    /// One for each worker, in the order of the log.
    under_way: VecDeque<Slice>,
    frames: Frames,
    transcoder: Option<Transcoder>,
    sequencer: Sequencer,
    /// Every transaction that committed below this has been given.
    given: Lsn,
    /// The end of the slice that has just been read, until it has been reported.
    ended_at: Option<Lsn>,
}

struct Slice {
    range: Range<Lsn>,
    rows: Receiver<Frames>,
    bytes: u64,
    worker: AbortOnDropHandle<Result<Worker, Error>>,
}

impl Slices {
    /// With the database's `encoding`, text is converted here, and the workers have to keep it as it is stored.
    pub fn start(workers: Vec<Worker>, plan: Plan, encoding: Option<Encoding>) -> Self {
        let mut slices = Self {
            given: plan.left().start,
            plan,
            under_way: VecDeque::new(),
            frames: Frames::default(),
            transcoder: encoding.map(Transcoder::new),
            sequencer: Sequencer::default(),
            ended_at: None,
        };
        let sharing = workers.len();
        workers.into_iter().for_each(|worker| slices.assign(worker, sharing));
        slices
    }

    /// What is still to be given.
    pub fn left(&self) -> Range<Lsn> {
        self.given..self.plan.left().end
    }

    /// Leaves out the transactions that committed below `lsn`. Call it between transactions.
    pub fn skip_to(&mut self, lsn: Lsn) {
        self.given = self.given.max(lsn);
    }

    /// The next change that is already in the buffer.
    #[inline]
    pub fn poll_change(&mut self) -> Result<Option<Change<'_>>, Error> {
        let change = match self.frames.next()? {
            Some(frame) if frame.tag == COPY_DATA_TAG => match only_field(self.frames.body(&frame))? {
                Some(data) => self.sequencer.handle_message(parse(&mut self.transcoder, data)?)?,
                None => Change::Nothing,
            },
            Some(_) => Change::Nothing,
            None => match self.ended_at.take() {
                Some(end) => self.sequencer.handle_keepalive(end),
                None => return Ok(None),
            },
        };
        Ok(Some(match change {
            Change::Insert { origin, .. } | Change::Message { origin, .. }
                if origin.commit_lsn < self.given =>
            {
                Change::Nothing
            }
            Change::Reached(lsn) => {
                self.given = self.given.max(lsn);
                Change::Reached(self.given)
            }
            change => change,
        }))
    }

    /// Waits until there is more to poll. `false` after the last slice. Cancel safe.
    pub async fn fill(&mut self) -> Result<bool, Error> {
        if self.frames.has_next()? || self.ended_at.is_some() {
            return Ok(true);
        }
        let Some(slice) = self.under_way.front_mut() else { return Ok(false) };
        if let Some(frames) = slice.rows.recv().await {
            slice.bytes += frames.len() as u64;
            self.frames = frames;
            return Ok(true);
        }
        let outcome = (&mut slice.worker).await.unwrap_or(Err(Error::Closed));
        // The later slices must never be given without this one.
        let Ok(worker) = outcome else {
            self.under_way.clear();
            return outcome.map(|_| false);
        };
        self.plan.handle_result(&slice.range, slice.bytes);
        self.ended_at = Some(slice.range.end);
        let sharing = self.under_way.len();
        self.under_way.pop_front();
        self.assign(worker, sharing);
        Ok(true)
    }

    fn assign(&mut self, worker: Worker, sharing: usize) {
        let Some(range) = self.plan.next_slice(sharing) else { return };
        let (sender, rows) = channel(1);
        let worker = AbortOnDropHandle::new(tokio::spawn(worker.decode(range.clone(), sender)));
        self.under_way.push_back(Slice { range, rows, bytes: 0, worker });
    }
}

/// The value in a row of a binary COPY of one column. `None` for the trailer.
#[inline]
fn only_field(row: &[u8]) -> Result<Option<&[u8]>, Malformed> {
    match row.strip_prefix(COPY_HEADER).unwrap_or(row) {
        [0, 1, _, _, _, _, value @ ..] => Ok(Some(value)),
        [0xff, 0xff] => Ok(None),
        _ => Err(Malformed("COPY row")),
    }
}

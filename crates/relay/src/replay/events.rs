//! Past events, from a copy of a slot or from the tables.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use outboxd_checkpoint::{Position, State};
use outboxd_connect::Sql;
use outboxd_decoder::Lsn;

use crate::backfill::{Backfill, open_snapshot};
use crate::guard::Fingerprint;
use crate::outbox::TableRow;
use crate::slot::SlotCopy;
use crate::{Deployment, Error, Event, Feed, Item, Outboxes, Place, Result, Shape, Source};

/// A copy lets go of the log behind it in steps of this size.
const CONFIRM_BYTES: u64 = 16 << 20;
const ROWS_AT_ONCE: usize = 512;

/// While [`fill`](Self::fill) gives `true`, take [`next`](Self::next) until it gives `None`.
pub(crate) enum Events {
    Log(Box<Log>),
    Table(Box<Rows>),
}

impl Events {
    #[inline]
    pub(crate) async fn next(&mut self) -> Result<Option<Item<'_>>> {
        match self {
            Self::Log(log) => log.next().await,
            Self::Table(rows) => rows.next(),
        }
    }

    pub(crate) async fn fill(&mut self) -> Result<bool> {
        // The source may never be pending, and the caller may be waiting for a signal beside us.
        tokio::task::yield_now().await;
        match self {
            Self::Log(log) => log.fill().await,
            Self::Table(rows) => rows.fill().await,
        }
    }

    /// Reads the log at least up to `end`.
    #[inline]
    pub(super) fn extend_to(&mut self, end: Position) {
        if let Self::Log(log) = self {
            log.limits.end = log.limits.end.max(end);
        }
    }
}

/// Commit times are not quite in log order, so a time only picks the event to start or stop at.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) from: Position,
    pub(crate) since: Option<Timestamp>,
    pub(crate) end: Position,
    pub(crate) until: Option<Timestamp>,
}

pub(crate) struct Log {
    /// Events that a recovery staged. They come before those of the feed.
    pub(super) recovered: Option<Backfill>,
    feed: Feed,
    limits: Limits,
    reached: Position,
    confirmed: Lsn,
    /// Closes when Postgres begins to shut down, which then waits for this stream.
    sentinel: Sql,
}

impl Log {
    pub(crate) async fn open(
        deployment: &Deployment,
        state: &State,
        outboxes: &Outboxes,
        copy: SlotCopy,
        limits: Limits,
    ) -> Result<Self> {
        let from = limits.from;
        if from.lsn < copy.from {
            return Err(Error::Failed(format!(
                "the replay window has just moved past {}, and now starts at {}",
                from.lsn, copy.from
            )));
        }
        let (sentinel, fingerprint) = (deployment.duplicate().await?.sql, Fingerprint::stored(state)?);
        let SlotCopy { name, connection, .. } = copy;
        let feed =
            deployment.read_log(connection, &name, &state.publication, from, outboxes, fingerprint).await?;
        Ok(Self { recovered: None, feed, limits, reached: from, confirmed: from.lsn, sentinel })
    }

    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        if let Some(recovered) = &mut self.recovered {
            return recovered.next().await;
        }
        let limits = &mut self.limits;
        if self.reached >= limits.end {
            return Ok(None);
        }
        let item = self.feed.next().await.map_err(unreadable)?;
        let origin = match &item {
            Some(Item::Event(Event { place: Place::Log { origin, .. }, .. })) => origin,
            Some(Item::Reached(lsn)) => {
                self.reached = self.reached.max((*lsn).into());
                return Ok(item);
            }
            _ => return Ok(item),
        };
        self.reached = Position::before(origin);
        if limits.until.is_some_and(|until| origin.committed_at > until.as_microsecond()) {
            limits.end = self.reached;
        }
        limits.since.take_if(|since| origin.committed_at >= since.as_microsecond());
        Ok(if self.reached >= limits.end || limits.since.is_some() { Some(Item::Nothing) } else { item })
    }

    async fn fill(&mut self) -> Result<bool> {
        if self.sentinel.is_closed() {
            return Err(Error::Transient("Postgres closed the connection".into()));
        }
        if let Some(recovered) = &mut self.recovered
            && recovered.fill().await.map_err(no_longer_kept)?
        {
            return Ok(true);
        }
        self.recovered = None;
        if self.reached.lsn.since(self.confirmed) >= CONFIRM_BYTES {
            self.confirmed = self.reached.lsn;
            self.feed.feedback().confirm(self.confirmed);
        }
        Ok(self.reached < self.limits.end && self.feed.fill().await.map_err(unreadable)?)
    }
}

/// What would be a gap ahead of the relay is only a limit behind it.
fn unreadable(error: Error) -> Error {
    match error {
        Error::Gap(gap) => Error::Failed(format!(
            "this part of the log cannot be read again: {}. Start later, or use --from-table",
            gap.reason
        )),
        other => other,
    }
}

fn no_longer_kept(error: Error) -> Error {
    match error {
        Error::Gap(_) => Error::Failed("the replay window has just moved past the recovered events; try again".into()),
        Error::Config(_) => Error::Failed(
            "the recovered events do not fit this configuration; give a start with --from-lsn, or use --from-table".into(),
        ),
        other => other,
    }
}

type Batches = Pin<Box<dyn Stream<Item = Vec<Result<TableRow>>>>>;

pub(crate) struct Rows {
    sql: Sql,
    outboxes: Outboxes,
    /// Outbox names and their queries, still to run.
    queries: VecDeque<(Arc<str>, String)>,
    running: Option<(Arc<Shape>, Batches)>,
    batch: Vec<TableRow>,
    taken: usize,
    given: u64,
}

impl Rows {
    pub(super) async fn open(
        deployment: &Deployment,
        outboxes: &Outboxes,
        queries: VecDeque<(Arc<str>, String)>,
        snapshot: Option<&str>,
    ) -> Result<Self> {
        let sql = match snapshot {
            Some(snapshot) => open_snapshot(deployment, snapshot).await?,
            None => deployment.duplicate().await?.sql,
        };
        Ok(Self {
            sql,
            outboxes: outboxes.clone(),
            queries,
            running: None,
            batch: Vec::new(),
            taken: 0,
            given: 0,
        })
    }

    #[inline]
    fn next(&mut self) -> Result<Option<Item<'_>>> {
        let (Some((shape, _)), Some(row)) = (&self.running, self.batch.get(self.taken)) else {
            return Ok(None);
        };
        let row = row.values()?;
        let place = Place::Table { row: self.given };
        self.taken += 1;
        self.given += 1;
        Ok(Some(Item::Event(Event { shape, row, place })))
    }

    async fn fill(&mut self) -> Result<bool> {
        loop {
            if let Some((_, batches)) = &mut self.running
                && let Some(batch) = batches.next().await
            {
                (self.batch, self.taken) = (batch.into_iter().collect::<Result<_>>()?, 0);
                return Ok(true);
            }
            self.running = None;
            let Some((name, query)) = self.queries.pop_front() else { return Ok(false) };
            if let Some(outbox) = self.outboxes.get(&name) {
                let rows = outbox.rows(&self.sql, &query).await?;
                self.running = Some((outbox.current_shape()?, Box::pin(rows.ready_chunks(ROWS_AT_ONCE))));
            }
        }
    }
}

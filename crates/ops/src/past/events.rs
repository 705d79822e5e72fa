//! Past events, from a copy of a slot or from the tables.

use jiff::Timestamp;
use outboxd_base::{Error, Result};
use outboxd_checkpoint::{Backfill, Start, Swept};
use outboxd_connect::Sql;
use outboxd_decoder::Lsn;
use outboxd_engine::{Event, Item, Merged, Place, Position, Source, State};
use outboxd_relay::Deployment;
use outboxd_source::guard::Fingerprint;
use outboxd_source::slot::SlotCopy;
use outboxd_source::{Feed, Outboxes, Rows, Workers};

/// A copy lets go of the log behind it in steps of this size.
const CONFIRM_BYTES: u64 = 16 << 20;

/// Commit times are not quite in log order, so a time only picks the event to start or stop at.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) start: Start,
    pub(crate) end: Position,
    pub(crate) until: Option<Timestamp>,
}

pub(crate) struct Events {
    /// The events that a recovery staged, which come before the others.
    pub(crate) recovered: Option<Backfill>,
    pub(crate) reader: Reader,
    /// It carries a table's rows. Beside the log, it closes when Postgres begins to shut down, which would
    /// otherwise wait for the stream.
    pub(crate) sql: Sql,
}

pub(crate) enum Reader {
    Log { merged: Box<Merged<Feed, Swept<Outboxes>>>, limits: Limits, confirmed: Lsn },
    Table(Rows),
}

impl Events {
    pub(crate) async fn of_log(
        deployment: &Deployment,
        state: &State,
        outboxes: &Outboxes,
        copy: SlotCopy,
        limits: Limits,
    ) -> Result<Self> {
        let from = limits.start.position;
        if from.lsn < copy.from {
            return Err(Error::Failed(format!(
                "the replay window has just moved past {}, and now starts at {}",
                from.lsn, copy.from
            )));
        }
        let (sql, names) = (deployment.duplicate().await?.sql, (&*copy.name, &*state.publication));
        let feed =
            Feed::open(&sql, copy.connection, names, from, outboxes, Fingerprint::stored(state)?).await?;
        let feed =
            feed.until(limits.end).with_workers(Workers::new(deployment.config.postgres.catch_up_workers));
        let chunks =
            Swept::new(feed.catalog().clone(), &state.name, outboxes.stored_names(), outboxes.clone())
                .await?;
        let mut merged = Box::new(Merged::new(feed, chunks, from));
        merged.end = limits.end;
        let reader = Reader::Log { merged, limits, confirmed: from.lsn };
        Ok(Self { recovered: None, reader, sql })
    }

    /// Reads the log at least up to `end`.
    #[inline]
    pub(crate) fn extend_to(&mut self, end: Position) {
        if let Reader::Log { merged, .. } = &mut self.reader
            && end > merged.end
        {
            set_end(merged, end);
            merged.expect_more();
        }
    }
}

fn set_end(merged: &mut Merged<Feed, Swept<Outboxes>>, end: Position) {
    merged.end = end;
    merged.log.set_end(end);
}

impl Source for Events {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        let (merged, Limits { start, end, until }) = match (&mut self.recovered, &mut self.reader) {
            (Some(recovered), _) => return recovered.next().await,
            (None, Reader::Table(rows)) => return rows.next().await,
            (None, Reader::Log { merged, limits, .. }) => (merged, limits),
        };
        // It is done here because `fill` may be cancelled.
        if merged.log.is_cut_short() {
            merged.log = Box::pin(merged.log.reopen()).await?;
        }
        let item = merged.next().await.map_err(unreadable)?;
        let Some(Item::Event(Event { place: Place::Log { origin, .. }, .. })) = &item else {
            return Ok(item);
        };
        let position = Position::before(origin);
        if until.is_some_and(|until| origin.committed_at > until.as_microsecond()) {
            *end = position.min(*end);
        }
        start.since.take_if(|since| origin.committed_at >= since.as_microsecond());
        Ok(if until.is_some() && position >= *end {
            None
        } else if start.since.is_some() {
            Some(Item::Nothing)
        } else {
            item
        })
    }

    async fn fill(&mut self) -> Result<bool> {
        if let Some(recovered) = &mut self.recovered
            && recovered.fill().await.map_err(no_longer_kept)?
        {
            return Ok(true);
        }
        self.recovered = None;
        match &mut self.reader {
            Reader::Table(rows) => rows.fill().await,
            _ if self.sql.is_closed() => Err(Error::Transient("Postgres closed the connection".into())),
            Reader::Log { merged, limits, confirmed } => {
                let feed = &merged.log;
                if feed.reached().lsn.since(*confirmed) >= CONFIRM_BYTES {
                    *confirmed = feed.reached().lsn;
                    feed.feedback().confirm(*confirmed);
                }
                if limits.until.is_some() {
                    set_end(merged, limits.end);
                }
                Ok(merged.fill().await.map_err(unreadable)? || merged.log.is_cut_short() || merged.flush())
            }
        }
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

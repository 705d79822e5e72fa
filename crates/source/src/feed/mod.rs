//! The log as a source of events.
//!
//! ```text
//! stream or slices --> Changes --> Picker: our rows --> Screen: those that are pending and due
//! ```

mod catch_up;
mod changes;
mod picker;
mod resolver;
mod screen;

use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_connect::{Sql, server_encoding};
use outboxd_engine::{Item, Log, Position, Source, State};
use outboxd_replication::{Connection, Feedback};

use self::catch_up::Subscription;
pub use self::catch_up::Workers;
use self::changes::Changes;
use self::picker::Picker;
pub use self::resolver::Guard;
use self::resolver::Resolver;
use self::screen::Screen;
use crate::Outboxes;
use crate::guard::Fingerprint;
use crate::slot::{self, SlotCopy};

pub struct Feed {
    picker: Picker,
    screen: Screen,
    /// For the leader, until it may use them.
    workers: Option<Workers>,
}

impl Feed {
    /// Gives the events of `slot` after `from`. A temporary slot has to be `connection`'s. `fingerprint` knows the
    /// partitions that have since been dropped.
    pub async fn open(
        sql: &Sql,
        connection: Connection,
        (slot, publication): (&str, &str),
        from: Position,
        outboxes: &Outboxes,
        fingerprint: Fingerprint,
    ) -> Result<Self> {
        slot::ensure_asynchronous(sql, connection.application_name()).await?;
        let (server, system) = (sql.server().clone(), connection.system().clone());
        let (catalog, encoding) = (Arc::new(server.sql("outboxd").await?), server_encoding(sql).await?);
        let stream = connection.start(slot, publication, from.lsn, encoding.clone()).await?;
        let subscription =
            Subscription { server, system, slot: slot.into(), publication: publication.into(), encoding };
        let (screen, resolver) =
            (Screen::new(catalog.clone(), outboxes), Resolver::new(catalog, outboxes, fingerprint));
        Ok(Self {
            picker: Picker::new(Changes::new(stream, subscription), from, resolver)?,
            screen,
            workers: None,
        })
    }

    /// Reads a long backlog in slices. The feed can then be [cut short](Self::is_cut_short).
    pub fn with_workers(mut self, workers: Workers) -> Self {
        self.picker.changes.workers = Some(workers);
        self
    }

    /// Whether the slices have ended before the feed's end, so that it takes another stream to go on.
    pub fn is_cut_short(&self) -> bool {
        self.picker.changes.has_ended() && self.picker.reached < self.picker.end && self.screen.is_empty()
    }

    /// The same feed on a new copy of its slot, after the events that it has given.
    pub async fn reopen(&self) -> Result<Self> {
        let Picker {
            changes, resolver: Resolver { sql, outboxes, fingerprint, .. }, from, reached, end, ..
        } = &self.picker;
        let (Subscription { slot, publication, .. }, from) = (&changes.subscription, *from.max(reached));
        let mut copy = SlotCopy::take(sql, slot).await?;
        copy.advance(from.lsn).await?;
        let feed =
            Self::open(sql, copy.connection, (&copy.name, publication), from, outboxes, fingerprint.clone());
        let mut feed = feed.await?.until(*end);
        feed.picker.changes.workers.clone_from(&changes.workers);
        Ok(feed)
    }

    /// Ends before this position.
    pub fn until(mut self, end: impl Into<Position>) -> Self {
        self.set_end(end.into());
        self
    }

    pub fn set_end(&mut self, end: Position) {
        self.picker.end = end;
    }

    /// How far the log has been read.
    pub fn reached(&self) -> Position {
        self.picker.reached
    }

    /// For the leader: goes on from `state`, as it stood once the lease was claimed. The feed stops at a breach of
    /// the guards before giving any row from after it, which would overtake the missed ones.
    pub fn lead(&mut self, state: &State, guard: Guard, workers: Workers) -> Result<()> {
        let Picker { from, resolver, .. } = &mut self.picker;
        (*from, self.workers) = (state.progress.position, Some(workers));
        (resolver.fingerprint, resolver.guard) = (Fingerprint::stored(state)?, Some(guard));
        Ok(())
    }

    /// For recovery: takes a likely partition for one, and gives a row that lacks mapped columns with a
    /// shape that is wider than the row.
    pub fn lenient(mut self) -> Self {
        self.picker.resolver.is_lenient = true;
        self
    }

    pub fn feedback(&self) -> Feedback {
        self.picker.changes.stream.feedback()
    }

    /// The connection that serves look-ups in the catalog.
    pub fn catalog(&self) -> &Arc<Sql> {
        &self.picker.resolver.sql
    }

    /// Reads on until the stream fails, and says why it did.
    pub async fn into_failure(mut self) -> Error {
        let stream = &mut self.picker.changes.stream;
        loop {
            if let Err(error) = stream.fill().await.and_then(|()| stream.poll_change().map(drop)) {
                return error.into();
            }
        }
    }
}

impl Log for Feed {
    fn allow_slices(&mut self) {
        self.picker.changes.workers = self.workers.take();
    }

    async fn close(self) {
        self.picker.changes.close().await;
    }
}

impl Source for Feed {
    #[inline]
    async fn next(&mut self) -> Result<Option<Item<'_>>> {
        if self.screen.has_room()
            && let Some(item) = self.picker.next().await?
        {
            return Ok(Some(self.screen.admit(item)));
        }
        if self.screen.is_empty() { Ok(None) } else { Box::pin(self.screen.release()).await }
    }

    async fn fill(&mut self) -> Result<bool> {
        Ok(!self.screen.is_empty() || self.picker.fill().await?)
    }

    fn is_behind(&self) -> bool {
        self.picker.is_behind()
    }
}

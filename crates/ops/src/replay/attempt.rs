//! One go at a replay, with one publisher and one reading of the range.

use foldhash::HashMap;
use outboxd_base::{Error, Result};
use outboxd_engine::{Event, Item, Position, Scratch, Source};
use outboxd_relay::Deployment;
use outboxd_router::{Record, printable};
use outboxd_source::slot;

use super::{Summary, count};
use crate::past::hold::{self, Holds};
use crate::past::range::Range;
use crate::past::request::{Cursor, Prefix, Request, Routed};
use crate::past::sender::Resender;
use crate::past::sent::Sent;
use crate::verify::topics::Inspector;
use crate::verify::{self};

pub(super) struct Attempt<'a> {
    pub(super) deployment: &'a Deployment,
    pub(super) request: &'a mut Request,
    pub(super) summary: &'a mut Summary,
    pub(super) holds: &'a mut Holds,
    pub(super) sender: &'a mut Resender<Cursor>,
    pub(super) has_sent: &'a mut bool,
    pub(super) progress: &'a dyn Fn(u64),
}

struct Progress<'a> {
    range: &'a Range,
    sent: Sent,
    /// The topics written to so far, and the position at which each ends.
    ends: HashMap<String, Option<Position>>,
    prefix: Prefix,
    /// Sent by an earlier attempt.
    done: Prefix,
}

impl Attempt<'_> {
    pub(super) async fn run(mut self) -> Result<()> {
        let deployment = self.deployment;
        let mut range = Range::plan(deployment, &self.request.span).await?;
        self.holds.renew(deployment).await?;
        let compacted = self.compacted_in_advance(&range).await?;
        let topics =
            if self.request.rewind { self.request.selection.targets() } else { Some(compacted.clone()) };
        self.holds.take(deployment, topics).await?;
        if range.is_table() {
            range.pin(deployment).await?;
            hold::await_relay(deployment, slot::log_end(&deployment.sql).await?).await?;
            self.ensure_rows_are_newest(&range, &compacted).await?;
        }
        while !self.send_all(&range).await? {
            tracing::warn!("the table has changed since the replay was interrupted, so it starts over");
            self.request.sent = None;
        }
        self.sender.settle().await?;
        self.holds.renew(deployment).await
    }

    /// The compacted topics of a replay that cannot deal with them as it meets them. One that stops
    /// short has to be refused before it sends, and a table has to be read after the hold.
    async fn compacted_in_advance(&self, range: &Range) -> Result<Vec<String>> {
        if !self.request.stops_short() && !range.is_table() {
            return Ok(Vec::new());
        }
        let targets = match self.request.selection.targets() {
            Some(targets) => targets,
            None => {
                count(self.deployment, range, &self.request.selection).await?.topics.into_keys().collect()
            }
        };
        let (inspector, mut compacted) = (Inspector::connect(self.deployment).await?, Vec::new());
        for topic in targets {
            if inspector.describe(&topic).await?.may_be_compacted() {
                compacted.push(topic);
            }
        }
        match compacted.first().filter(|_| self.request.stops_short()) {
            Some(topic) => Err(would_go_stale(topic)),
            None => Ok(compacted),
        }
    }

    /// A table lacks the rows that were deleted, and knows their order only roughly.
    async fn ensure_rows_are_newest(&self, range: &Range, compacted: &[String]) -> Result<()> {
        if compacted.is_empty() {
            return Ok(());
        }
        match verify::keys_in_doubt(self.deployment, range, &self.request.selection, compacted).await? {
            0 => Ok(()),
            keys => Err(Error::Failed(format!(
                "compacted topic {} would be left with stale values: for {keys} of its keys, the last record is not \
                 the table's last row. Replay from the log, or into an empty topic",
                compacted.join(" or ")
            ))),
        }
    }

    /// `false`, having sent nothing, if the rows said to be sent are not the table's first any more.
    async fn send_all(&mut self, range: &Range) -> Result<bool> {
        let (selection, done) = (self.request.selection.clone(), self.request.sent.unwrap_or_default());
        let sent = Sent::load(self.deployment, range).await?;
        let mut so_far = Progress { range, sent, ends: HashMap::default(), prefix: Prefix::default(), done };
        let (mut events, mut scratch) = (range.read(self.deployment).await?, Scratch::default());
        events.extend_to(self.holds.last_position());
        while events.fill().await? {
            loop {
                events.extend_to(self.holds.last_position());
                let Some(item) = events.next().await? else { break };
                if let Item::Event(event) = &item
                    && let Some(routed) = selection.route(event, &mut scratch)
                {
                    self.send(event, routed, &mut so_far).await?;
                    if so_far.prefix.rows == done.rows && so_far.prefix != done {
                        return Ok(false);
                    }
                }
            }
            self.sender.collect()?;
            self.sender.count_into(&mut self.summary.topics);
            (self.progress)(self.summary.events());
            // A backlog is never pending, and the caller is waiting for a signal beside us.
            tokio::task::yield_now().await;
        }
        Ok(so_far.prefix.rows >= done.rows)
    }

    #[inline]
    async fn send(&mut self, event: &Event<'_>, routed: Routed<'_>, so_far: &mut Progress<'_>) -> Result<()> {
        let position = event.place.origin().map(Position::before);
        let topic = routed.as_ref().map_or_else(|it| it.topic.as_deref(), |record| Some(record.topic));
        let known_end = topic.and_then(|topic| so_far.ends.get(topic).copied());
        let end = known_end.unwrap_or_else(|| self.end_for(topic, so_far.range));
        if let Some(position) = position {
            if end.is_some_and(|end| position >= end) {
                return Ok(());
            } else if position >= so_far.sent.until() {
                Box::pin(so_far.sent.await_past(self.deployment, position)).await?;
            }
        }
        if let Some(withheld) = so_far.sent.withheld(event, &routed) {
            self.summary.count_withheld(withheld);
            return Ok(());
        }
        let record = match routed {
            Ok(record) => record,
            Err(unroutable) => return self.pass_over(event, unroutable.id.as_deref(), &unroutable.reason),
        };
        if known_end.is_none() {
            Box::pin(self.meet(&record, so_far)).await?;
        }
        so_far.prefix.push(record.id);
        if so_far.prefix.rows <= so_far.done.rows {
            return Ok(());
        }
        let (id, cursor) =
            (record.id, event.place.position().map_or(Cursor::Table(so_far.prefix), Cursor::Log));
        *self.has_sent = true;
        match self.sender.send(record, cursor).await? {
            Some(reason) => self.pass_over(event, Some(id), &reason),
            None => Ok(()),
        }
    }

    /// Holds a topic before its first record, if it has to be.
    async fn meet(&mut self, record: &Record<'_>, so_far: &mut Progress<'_>) -> Result<()> {
        let topic = record.topic;
        if self.sender.may_be_compacted(record).await? {
            if self.request.stops_short() {
                return Err(would_go_stale(topic));
            }
            if self.holds.position(topic).is_none() {
                self.holds.take(self.deployment, Some(vec![topic.to_owned()])).await?;
                if so_far.range.is_table() {
                    return Err(Error::Transient(format!(
                        "the table has to be read again now that {topic} is held"
                    )));
                }
                // What was parked may have been sent since.
                so_far.sent = Sent::load(self.deployment, so_far.range).await?;
            }
        }
        so_far.ends.insert(topic.to_owned(), self.end_for(Some(topic), so_far.range));
        Ok(())
    }

    /// A held topic's replay ends where its parked events begin.
    fn end_for(&self, topic: Option<&str>, range: &Range) -> Option<Position> {
        topic.and_then(|topic| self.holds.position(topic)).or(range.end())
    }

    fn pass_over(&mut self, event: &Event<'_>, id: Option<&[u8]>, reason: &str) -> Result<()> {
        let (id, reason) = (printable(id.unwrap_or(b"without an id")), printable(&reason));
        if !self.request.skip_unsendable {
            return Err(Error::Failed(format!(
                "event {id} of {} cannot be sent: {reason}. Mend that, or add --skip-unsendable",
                event.shape.outbox
            )));
        }
        tracing::warn!(id, reason, "skipped an event");
        self.summary.unsendable += 1;
        Ok(())
    }
}

fn would_go_stale(topic: &str) -> Error {
    Error::Failed(format!(
        "topic {topic} is compacted, or its settings may not be read, and a replay with --id or an end would leave \
         old values last. Select by --key and give no end, or use --to-topic"
    ))
}

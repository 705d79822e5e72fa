//! Publishes past events again, beside the relay and without moving its position.
//!
//! ```text
//! copy of the window's slot, or the table --Event--> selection --Record--> Sender --> Kafka
//! ```
//!
//! Three rules keep it from doing harm. It never overtakes the relay. It leaves out what the relay
//! parked or dropped. And it writes to a compacted topic only under a hold, up to the hold's
//! position, so that the last value of each key is the newest again when live events resume.

mod attempt;

use std::collections::BTreeMap;
use std::time::Duration;

use outboxd_base::{Error, Result};
use outboxd_checkpoint::{Claim, Start};
use outboxd_engine::{Event, Scratch};
use outboxd_publisher::Precautions;
use outboxd_relay::{Deployment, window};
use outboxd_source::Visit;
use tokio_util::sync::CancellationToken;

use self::attempt::Attempt;
use crate::past::hold::Holds;
use crate::past::range::Range;
use crate::past::request::{Bound, Request, Selection};
use crate::past::sender::Resender;
use crate::past::sent::{Sent, Withheld};

/// How often in a row a replay tries again without getting any further.
const RETRIES: u32 = 4;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Summary {
    /// Records that each topic has acknowledged, or in a count would get.
    pub topics: BTreeMap<String, u64>,
    pub parked: u64,
    pub dropped: u64,
    pub unsendable: u64,
}

impl Summary {
    pub fn events(&self) -> u64 {
        self.topics.values().sum()
    }

    fn count_withheld(&mut self, withheld: Withheld) {
        match withheld {
            Withheld::Parked => self.parked += 1,
            Withheld::Dropped => self.dropped += 1,
        }
    }
}

/// A replay that ended before its range did.
#[derive(Debug)]
pub struct Unfinished {
    /// `None` if it was told to stop.
    pub error: Option<Error>,
    /// The command that sends the rest.
    pub resume: String,
    /// The relay goes on holding topics until then.
    pub holding: bool,
}

pub struct Replay {
    deployment: Deployment,
    request: Request,
    start: Start,
    pub summary: Summary,
}

/// Reads the range and sends nothing.
async fn count(deployment: &Deployment, range: &Range, selection: &Selection) -> Result<Summary> {
    let sent = Sent::load(deployment, range).await?;
    let (mut scratch, mut summary) = (Scratch::default(), Summary::default());
    let count = async |event: Event<'_>| {
        let Some(routed) = selection.route(&event, &mut scratch) else { return Ok(()) };
        match (sent.withheld(&event, &routed), routed) {
            (Some(withheld), _) => summary.count_withheld(withheld),
            (None, Err(_)) => summary.unsendable += 1,
            (None, Ok(record)) => *summary.topics.entry(record.topic.to_owned()).or_default() += 1,
        }
        Ok(())
    };
    range.read(deployment).await?.for_each(count).await?;
    Ok(summary)
}

impl Replay {
    /// Refuses a range that cannot be served whole. Changes nothing.
    pub async fn plan(deployment: Deployment, request: Request) -> Result<Self> {
        if let Some(topic) =
            request.selection.to_topic.as_ref().filter(|it| !outboxd_router::is_legal_topic(it.as_bytes()))
        {
            return Err(Error::Config(format!("{topic:?} is not a legal name for a Kafka topic")));
        }
        deployment.store().ready_state().await?;
        let start = Range::plan(&deployment, &request.span).await?.start;
        Ok(Self { deployment, request, start, summary: Summary::default() })
    }

    /// Fills the summary with what [`Self::run`] would send.
    pub async fn count(&mut self) -> Result<()> {
        let range = Range::plan(&self.deployment, &self.request.span).await?;
        self.summary = count(&self.deployment, &range, &self.request.selection).await?;
        Ok(())
    }

    /// Takes a rewind's hold and leaves it standing. Returns the command that runs the rewind.
    pub async fn prepare(&mut self) -> Result<String> {
        let mut holds = self.claim_holds().await?;
        let is_new = holds.is_empty();
        let take = async {
            holds.take(&self.deployment, self.request.selection.targets()).await?;
            self.ensure_start_is_kept().await
        };
        let taken = take.await;
        if taken.is_err() && is_new {
            holds.release(&self.deployment).await?;
        }
        taken.map(|()| self.request.command())
    }

    /// `progress` is told the number of records acknowledged so far.
    pub async fn run(
        &mut self,
        stop: &CancellationToken,
        progress: &dyn Fn(u64),
    ) -> Result<Option<Unfinished>> {
        let mut holds = self.claim_holds().await?;
        let (mut precautions, mut failures) = (Precautions::default(), 0);
        // Records that were never acknowledged may have arrived all the same.
        let mut has_sent = !holds.is_empty();
        let error = loop {
            let before = self.request.command();
            let outcome = self.attempt(&mut holds, &mut precautions, &mut has_sent, stop, progress).await;
            failures = if self.request.command() == before { failures + 1 } else { 0 };
            match outcome {
                Ok(true) => return holds.finish(&self.deployment).await.map(|()| None),
                Ok(false) => break None,
                Err(Error::Transient(error)) if failures <= RETRIES && !stop.is_cancelled() => {
                    tracing::warn!(error, "going on from the last acknowledged record");
                    tokio::time::sleep(RETRY_PAUSE * (1 << failures)).await;
                }
                Err(error) => break Some(error),
            }
        };
        if let Some(error) = error.clone().filter(|_| !has_sent) {
            return holds.release(&self.deployment).await.and(Err(error));
        }
        let at = self.request.span.from.filter(|_| !self.request.span.from_table).and_then(Bound::first);
        let left = match has_sent {
            true => holds.leave(&self.deployment, at.map(Start::at), self.reason()).await,
            false => holds.release(&self.deployment).await,
        };
        if let Err(error) = left {
            tracing::warn!(%error, "cannot record how far the replay has got");
        }
        Ok(Some(Unfinished { error, resume: self.request.command(), holding: !holds.is_empty() }))
    }

    /// `false` if it was told to stop. Moves the request past what was acknowledged.
    async fn attempt(
        &mut self,
        holds: &mut Holds,
        precautions: &mut Precautions,
        has_sent: &mut bool,
        stop: &CancellationToken,
        progress: &dyn Fn(u64),
    ) -> Result<bool> {
        if self.deployment.sql.is_closed() {
            self.deployment = Deployment::connect(self.deployment.config.clone()).await?;
        }
        let mut sender =
            Resender::connect(&self.deployment, "replay", self.request.rate, std::mem::take(precautions))
                .await?;
        let Self { deployment, request, summary, .. } = self;
        let attempt =
            Attempt { deployment, request, summary, holds, sender: &mut sender, has_sent, progress };
        let outcome = stop.run_until_cancelled(attempt.run()).await;
        *precautions = sender.stop().await;
        sender.count_into(&mut self.summary.topics);
        if let Some(cursor) = sender.safe {
            self.request.resume_after(cursor);
        }
        outcome.transpose().map(|finished| finished.is_some())
    }

    /// The caller is about to empty the topics, so the rewind must be certain to run. From now on the hold keeps
    /// the window from moving, but it may have moved since the plan was made.
    async fn ensure_start_is_kept(&self) -> Result<()> {
        let (deployment, span) = (&self.deployment, &self.request.span);
        if span.from_table {
            return Ok(());
        }
        if deployment.store().ready_state().await?.next_publication.is_some() {
            return Err(Error::Failed(
                "the relay is about to move to its own publication, which starts the replay window afresh; \
                 try again once `outboxd status` shows that it has moved"
                    .into(),
            ));
        }
        window::await_rest(deployment).await?;
        Range::plan(deployment, span).await.map(drop)
    }

    async fn claim_holds(&self) -> Result<Holds> {
        let Request { selection, span, .. } = &self.request;
        if span.to.is_some() {
            // It takes no hold, and completes no other replay.
            return Ok(Holds::unclaimed(""));
        }
        let claim = Claim {
            selection: serde_json::json!(selection),
            from_table: span.from_table,
            starts: vec![self.start],
        };
        Holds::claim(&self.deployment, claim, self.reason()).await
    }

    fn reason(&self) -> String {
        format!("a replay, which this command completes: {}", self.request.command())
    }
}

//! How a pipeline stands, read from Postgres alone, so that it works whether or not a relay is up.

mod diagnosis;

use std::ops::ControlFlow;
use std::time::Duration;

use jiff::Timestamp;
use outboxd_base::{Error, Result};
use outboxd_decoder::Lsn;
use outboxd_engine::State;
use outboxd_engine::alarms::Alarm;
use outboxd_relay::window::{self, Window};
use outboxd_relay::{Deployment, Vitals};
use outboxd_source::Scheduled;
use serde::Serialize;
use tokio::time::timeout;

use crate::past::hold;
use crate::survey;

const SEARCH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    NotSetUp,
    /// No relay holds the slot.
    Stopped,
    Backfilling,
    Streaming,
    /// Stopped until `outboxd recover` has run.
    Gap,
}

#[derive(Debug, Clone, Serialize)]
pub struct Status {
    pub pipeline: String,
    pub state: Phase,
    /// By the database's clock, as all the times here are.
    pub at: Timestamp,
    /// What is wrong or slow and what to do about it, the gravest first.
    pub problems: Vec<String>,
    /// Absent before the first start has completed.
    #[serde(flatten)]
    pub details: Option<Details>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Details {
    /// The leader's host and process id, while it holds the slot.
    pub leader: Option<String>,
    pub slot: String,
    pub publication: String,
    /// The publication that the relay is about to move to.
    pub next_publication: Option<String>,
    pub position: Lsn,
    pub stored_at: Timestamp,
    #[serde(flatten)]
    pub vitals: Vitals,
    /// When it committed.
    pub oldest_unsent_at: Option<Timestamp>,
    /// Why the log could not be searched for unsent events.
    pub oldest_unsent_unknown: Option<String>,
    pub replay_window: Window,
    pub backfill_done: u64,
    pub backfill_total: u64,
    pub parked: u64,
    /// Delivered rows whose `after_publish` step is still to come.
    pub unmarked: u64,
    /// Absent without `deliver_at`, and while a table cannot be read.
    pub scheduled: Option<Scheduled>,
    /// Why a replay holds topics.
    pub holds: Vec<String>,
    pub gap: Option<String>,
    /// What the leader knows to be wrong or, with none running, what the last one knew.
    pub alarms: Vec<Alarm>,
    /// Why the relay last had to stop or reconnect.
    pub trouble: Option<String>,
    pub trouble_at: Option<Timestamp>,
}

impl Status {
    pub async fn read(deployment: &Deployment) -> Result<Self> {
        let details = match deployment.store().state_if_ready().await? {
            Some(state) => {
                let mut details = Details::read(deployment, &state).await?;
                // A leader that keeps up spares a busy database the search.
                let keeps_up =
                    details.leader.is_some() && deployment.store().keeps_up(details.position).await?;
                if details.gap.is_none() && !keeps_up {
                    details.find_oldest_unsent(deployment, &state).await;
                }
                if deployment.config.outboxes.iter().any(|outbox| outbox.deliver_at.is_some()) {
                    let count =
                        async { Scheduled::count(&deployment.sql, &deployment.outboxes().await?).await };
                    details.scheduled = count.await.ok().flatten();
                }
                Some(details)
            }
            None => None,
        };
        let at = deployment.now().await?;
        let (state, problems) = diagnosis::diagnose(details.as_ref(), at);
        Ok(Self { pipeline: deployment.name.clone(), state, at, problems, details })
    }
}

impl Details {
    /// Leaves out the oldest unsent event, which takes a search.
    pub(crate) async fn read(deployment: &Deployment, state: &State) -> Result<Self> {
        let vitals = Vitals::read(&deployment.sql, state).await?;
        let is_led = vitals.reader.as_ref() == Some(&deployment.application_name());
        let outcomes = [
            survey::ensure_no_gap(deployment).await,
            survey::ensure_intact(deployment, state).await.map(drop),
        ];
        let found_gap = outcomes.into_iter().find_map(|outcome| match outcome {
            Err(Error::Gap(gap)) => Some(gap.reason),
            // What keeps us from looking also keeps us from searching the log, and is reported there.
            _ => None,
        });
        Ok(Self {
            leader: state.leader.clone().filter(|_| is_led),
            slot: state.slot.clone(),
            publication: state.publication.clone(),
            next_publication: state.next_publication.as_ref().map(|next| next.name.clone()),
            position: state.progress.position.lsn,
            stored_at: state.stored_at,
            vitals,
            oldest_unsent_at: None,
            oldest_unsent_unknown: None,
            replay_window: window::status(deployment, state).await?,
            backfill_done: state.progress.backfill,
            backfill_total: state.backfill_total,
            parked: deployment.store().count_parked(None).await?,
            unmarked: deployment.store().count_marks(None).await?,
            scheduled: None,
            holds: hold::standing(deployment).await?.into_iter().map(|hold| hold.reason).collect(),
            gap: state.gap.clone().or(found_gap),
            alarms: Alarm::stored(state),
            trouble: state.trouble.clone(),
            trouble_at: state.trouble_at.filter(|_| state.trouble.is_some()),
        })
    }

    /// Rows of the backfill that are still to be sent.
    pub fn backfill_left(&self) -> u64 {
        self.backfill_total.saturating_sub(self.backfill_done)
    }

    async fn find_oldest_unsent(&mut self, deployment: &Deployment, state: &State) {
        let search = async {
            let outboxes = deployment.outboxes().await?;
            survey::unsent(deployment, state, &outboxes, async |_, at| Ok(ControlFlow::Break(at))).await
        };
        match timeout(SEARCH_TIMEOUT, search).await {
            Ok(Ok(oldest)) => self.oldest_unsent_at = oldest,
            Ok(Err(error)) => self.oldest_unsent_unknown = Some(error.to_string()),
            Err(_) => self.oldest_unsent_unknown = Some(format!("none found within {SEARCH_TIMEOUT:?}")),
        }
    }
}

//! How a pipeline stands, read from Postgres alone, so that it works whether or not a relay is up.

mod diagnosis;
pub(crate) mod unsent;
mod vitals;

use std::time::Duration;

use jiff::Timestamp;
use outboxd_checkpoint::State;
use outboxd_decoder::Lsn;
use serde::Serialize;
use tokio::time::timeout;
use tokio_postgres::types::PgLsn;

pub use self::vitals::Vitals;
use crate::alarms::Alarm;
use crate::window::{self, Window};
use crate::{Deployment, Error, Result, check, replay};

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
    /// Delivered rows whose `after_publish` step is still owed.
    pub unmarked: u64,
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
        let details = match deployment.state().await?.filter(|state| state.ready) {
            Some(state) => {
                let mut details = Details::read(deployment, &state).await?;
                if details.gap.is_none()
                    && !(details.leader.is_some() && keeps_up(deployment, &state).await?)
                {
                    details.find_oldest_unsent(deployment, &state).await;
                }
                Some(details)
            }
            None => None,
        };
        let at = deployment.sql.query_one_scalar("SELECT now()", &[]).await?;
        let (state, problems) = diagnosis::diagnose(details.as_ref(), at);
        Ok(Self { pipeline: deployment.name.clone(), state, at, problems, details })
    }
}

impl Details {
    /// Leaves out the oldest unsent event, which takes a search.
    pub(crate) async fn read(deployment: &Deployment, state: &State) -> Result<Self> {
        let query = "SELECT (SELECT count(*) FROM outboxd.parked WHERE pipeline = $1),
            (SELECT count(*) FROM outboxd.unmarked WHERE pipeline = $1)";
        let row = deployment.sql.query_one(query, &[&deployment.name]).await?;
        let vitals = Vitals::read(deployment, state).await?;
        let is_led = vitals.reader.as_ref() == Some(&deployment.application_name());
        let verdicts = [
            check::ensure_no_gap(deployment, &state.slot).await,
            check::ensure_intact(deployment, state).await.map(drop),
        ];
        let found_gap = verdicts.into_iter().find_map(|verdict| match verdict {
            Err(Error::Gap(gap)) => Some(gap.reason),
            // What keeps us from looking also keeps us from searching the log, and is reported there.
            _ => None,
        });
        let (trouble_at, trouble) = state.trouble.clone().unzip();
        Ok(Self {
            leader: state.leader.clone().filter(|_| is_led),
            slot: state.slot.clone(),
            publication: state.publication.clone(),
            next_publication: state
                .next_publication
                .as_ref()
                .and_then(|next| Some(next["name"].as_str()?.into())),
            position: state.progress.position.lsn,
            stored_at: state.stored_at,
            vitals,
            oldest_unsent_at: None,
            oldest_unsent_unknown: None,
            replay_window: window::status(deployment, state).await?,
            backfill_done: state.progress.backfill,
            backfill_total: state.backfill_total,
            parked: row.try_get::<_, i64>(0)? as u64,
            unmarked: row.try_get::<_, i64>(1)? as u64,
            holds: replay::standing(deployment).await?.into_iter().map(|hold| hold.reason).collect(),
            gap: state.gap.clone().or(found_gap),
            alarms: Alarm::stored(state),
            trouble,
            trouble_at,
        })
    }

    /// Rows of the backfill that are still to be sent.
    pub fn backfill_left(&self) -> u64 {
        self.backfill_total.saturating_sub(self.backfill_done)
    }

    async fn find_oldest_unsent(&mut self, deployment: &Deployment, state: &State) {
        match timeout(SEARCH_TIMEOUT, unsent::oldest(deployment, state)).await {
            Ok(Ok(oldest)) => self.oldest_unsent_at = oldest,
            Ok(Err(error)) => self.oldest_unsent_unknown = Some(error.to_string()),
            Err(_) => self.oldest_unsent_unknown = Some(format!("none found within {SEARCH_TIMEOUT:?}")),
        }
    }
}

/// Whether the position has passed what was the end of the log a moment ago. That spares a busy database the search.
async fn keeps_up(deployment: &Deployment, state: &State) -> Result<bool> {
    let query = "SELECT EXISTS (SELECT FROM outboxd.checkpoint
        WHERE pipeline = $1 AND stored_at > now() - interval '2s' AND sample_lsn <= $2)";
    let position = PgLsn::from(state.progress.position.lsn.0);
    Ok(deployment.sql.query_one_scalar(query, &[&deployment.name, &position]).await?)
}

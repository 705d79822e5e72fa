//! Removes what the relay made for one pipeline, and nothing else.

mod handover;

use std::time::Duration;

use outboxd_base::{Error, Result, poll_until};
use outboxd_checkpoint::{Store, migrations};
use outboxd_config::Delivery;
use outboxd_connect::{describe, quote_ident, quote_literal};
use outboxd_engine::State;
use outboxd_kafka::Producer;
use outboxd_publisher::{Transport, Unavailable};
use outboxd_relay::window::{self, Closed};
use outboxd_relay::{Deployment, Vitals};
use outboxd_source::{publication, slot};
use serde::Serialize;
use tokio_postgres::error::SqlState;

use self::handover::Unsent;
use crate::status::Details;

/// Postgres frees a slot a moment after its reader has gone.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// Stands as the pipeline's gap from the moment that its slot is gone.
const HALF_DONE: &str =
    "a teardown has removed the slot and did not finish; run `outboxd teardown` again to finish it";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, derive_more::Display)]
#[serde(tag = "kind", content = "name", rename_all = "snake_case")]
pub enum Object {
    #[display("replication slot {_0}")]
    Slot(String),
    #[display("publication {_0}")]
    Publication(String),
    #[display("Kafka topic {_0}")]
    Topic(String),
    #[display("the checkpoints and parked events of {_0}")]
    State(String),
    #[display("schema {_0}")]
    Schema(String),
}

impl Object {
    /// The SQL that removes it.
    fn removal(&self) -> Option<String> {
        Some(match self {
            Self::Slot(name) => format!("SELECT pg_drop_replication_slot({})", quote_literal(name)),
            Self::Publication(name) => format!("DROP PUBLICATION IF EXISTS {}", quote_ident(name)),
            Self::Topic(_) => return None,
            Self::State(name) => Store::removal(name),
            Self::Schema(_) => migrations::removal(),
        })
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Left {
    #[serde(flatten)]
    pub object: Object,
    pub reason: String,
    /// For what could not be removed, the SQL with which its owner can.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sql: Option<String>,
}

/// What is to happen, and afterwards what has.
#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub removed: Vec<Object>,
    pub kept: Vec<Left>,
    pub failed: Vec<Left>,
    /// Events that the relay has not sent, and whose rows are still pending.
    pub left_in_tables: u64,
}

/// Holds the set-up lock, so no relay starts while it exists.
pub struct Teardown {
    deployment: Deployment,
    state: State,
    drops_slot: bool,
    pub plan: Plan,
}

impl Teardown {
    /// Fails while a relay is running. Changes nothing.
    pub async fn prepare(deployment: Deployment, state: State, drop_adopted_slot: bool) -> Result<Self> {
        let drops_slot = drop_adopted_slot || !state.slot_adopted;
        take_over(&deployment, &state, drops_slot).await?;
        let state = deployment.store().state().await?.unwrap_or(state);
        let mut this = Self { deployment, state, drops_slot, plan: Plan::default() };
        this.list_objects().await?;
        Ok(this)
    }

    /// What would be lost. Also counts, in the plan, the unsent events that would not be.
    pub async fn objections(&mut self) -> Result<Vec<String>> {
        if !self.state.ready || self.state.gap.as_deref() == Some(HALF_DONE) {
            return Ok(Vec::new());
        }
        let details = Details::read(&self.deployment, &self.state).await?;
        let counts = [
            (details.parked, "events are parked"),
            (details.backfill_left(), "pending rows are unsent"),
            (details.unmarked, "delivered rows are still to be marked"),
        ];
        let counted = counts.into_iter().filter(|(count, _)| *count > 0);
        let mut objections: Vec<_> = counted.map(|(count, what)| format!("{what} ({count})")).collect();
        // A slot that stays keeps its events for its next reader.
        if self.drops_slot {
            objections.extend(match details.gap {
                Some(reason) => Some(format!("events may be unsent, since {reason}")),
                None => match handover::fate(&self.deployment, &self.state).await {
                    Ok(Unsent::InTables(events)) => {
                        self.plan.left_in_tables = events;
                        None
                    }
                    Ok(Unsent::Lost(why)) => Some(why),
                    Err(error) => {
                        Some(format!("events may be unsent, and the log cannot be searched: {error}"))
                    }
                },
            });
        }
        Ok(objections)
    }

    /// Goes on past whatever cannot be removed, except a slot: that needs the rest in order to be read, or to be
    /// found by the next teardown.
    pub async fn execute(mut self) -> Result<Plan> {
        let mut plan = std::mem::take(&mut self.plan);
        self.deployment.sql.batch_execute("SET lock_timeout = '10s'").await?;
        for object in std::mem::take(&mut plan.removed) {
            let has_failed =
                |is_kind: fn(&Object) -> bool| plan.failed.iter().any(|left| is_kind(&left.object));
            let outcome = match &object {
                _ if has_failed(|it| matches!(it, Object::Slot(_))) => {
                    Ok(Some("a slot is left; run `outboxd teardown` again once it can be dropped".to_owned()))
                }
                Object::Schema(_) if has_failed(|it| matches!(it, Object::State(_))) => {
                    Ok(Some("it still holds this pipeline's state".to_owned()))
                }
                _ => self.remove(&object).await,
            };
            match outcome {
                Ok(None) => plan.removed.push(object),
                Ok(Some(reason)) => plan.kept.push(Left { object, reason, sql: None }),
                Err(error) => {
                    plan.failed.push(Left { sql: object.removal(), object, reason: error.to_string() })
                }
            }
        }
        Ok(plan)
    }

    /// `Some` is a good reason for the object to stay.
    async fn remove(&mut self, object: &Object) -> Result<Option<String>> {
        let statement = object.removal().unwrap_or_default();
        match object {
            Object::Slot(name) => self.drop_slot(name).await?,
            Object::Topic(name) => {
                Producer::inspect(&self.deployment.config.kafka).await?.delete_topic(name).await?
            }
            Object::Publication(_) | Object::State(_) => {
                self.deployment.sql.batch_execute(&statement).await?
            }
            Object::Schema(_) => return self.drop_schema(&statement).await,
        }
        Ok(None)
    }

    async fn drop_slot(&self, slot: &str) -> Result<()> {
        let sql = &self.deployment.sql;
        // A relay that has just stopped may have left a move of the replay window running.
        poll_until(RELEASE_TIMEOUT, async || Ok(slot::holder(sql, slot).await?.is_none().then_some(())))
            .await?;
        slot::drop(sql, slot).await?;
        if slot == self.state.slot {
            // Without this note a second teardown would object to the missing slot, which is all that failing costs.
            let _ = self.deployment.store().set_gap(Some(HALF_DONE)).await;
        }
        Ok(())
    }

    async fn drop_schema(&mut self, statement: &str) -> Result<Option<String>> {
        let transaction = self.deployment.sql.transaction().await?;
        if migrations::lock_and_check_use(&transaction).await? {
            return Ok(Some(IN_USE.to_owned()));
        }
        match transaction.batch_execute(statement).await {
            Err(error) if error.code() == Some(&SqlState::DEPENDENT_OBJECTS_STILL_EXIST) => {
                Ok(Some(describe(&error)))
            }
            outcome => Ok(outcome.and(transaction.commit().await).map(|()| None)?),
        }
    }

    /// In the order of removal. The slots go first, because they fill the disk and must not depend on a right to
    /// remove anything else. The state goes last, so that an interrupted teardown can be run again.
    async fn list_objects(&mut self) -> Result<()> {
        let (Deployment { sql, name, config }, state, plan) = (&self.deployment, &self.state, &mut self.plan);
        let mut list = |object, reason_to_keep: Option<&str>| match reason_to_keep {
            Some(reason) => plan.kept.push(Left { object, reason: reason.to_owned(), sql: None }),
            None => plan.removed.push(object),
        };
        let others = self.deployment.store().others().await?;

        let adopted = format!(
            "it was adopted. It holds WAL until something reads it, or you run SELECT pg_drop_replication_slot('{}')",
            state.slot
        );
        let replay = self.deployment.replay_slot();
        let is_ours =
            !matches!(window::trailing_slot(&self.deployment).await?, Err(Closed::NameTaken { .. }));
        if is_ours && slot::find(sql, &replay).await?.is_some() {
            list(Object::Slot(replay), None);
        }
        if slot::find(sql, &state.slot).await?.is_some_and(|slot| slot.usable_here) {
            list(Object::Slot(state.slot.clone()), (!self.drops_slot).then_some(&adopted));
        }
        let next = state.next_publication.as_ref().map(|_| (name, false));
        for (publication, adopted) in
            [(&state.publication, state.publication_adopted)].into_iter().chain(next)
        {
            if publication::exists(sql, publication).await? {
                let shared = others
                    .iter()
                    .any(|other| other.publication == *publication)
                    .then_some("another pipeline reads it");
                list(
                    Object::Publication(publication.clone()),
                    adopted.then_some("it was adopted").or(shared),
                );
            }
        }
        // The pipeline may have delivered exactly once in the past.
        let topic = state.kafka_name();
        let exists = async { Producer::inspect(&config.kafka).await?.describe(&topic).await };
        let is_there = match exists.await {
            Ok(Ok(_)) => true,
            Ok(Err(Unavailable::Missing)) => false,
            _ => config.delivery == Delivery::ExactlyOnce,
        };
        if is_there {
            list(Object::Topic(topic), None);
        }
        list(Object::State(name.clone()), None);
        list(Object::Schema("outboxd".into()), (!others.is_empty()).then_some(IN_USE));
        Ok(())
    }
}

const IN_USE: &str = "other pipelines use it";

async fn take_over(deployment: &Deployment, state: &State, drops_slot: bool) -> Result<()> {
    let mut obstacle = String::new();
    let is_ours = async || {
        let is_locked = deployment.store().try_lock().await?;
        obstacle = match Vitals::read(&deployment.sql, state).await?.reader {
            Some(reader) if reader == deployment.application_name() => {
                "a relay is running; stop it and its standbys first".to_owned()
            }
            Some(reader) if drops_slot => format!("{reader} is reading slot {}; stop it first", state.slot),
            _ if is_locked => return Ok(Some(())),
            _ => "another outboxd is setting up or recovering this pipeline; stop it first".to_owned(),
        };
        Ok(None)
    };
    poll_until(RELEASE_TIMEOUT, is_ours).await?.ok_or(Error::Failed(obstacle))
}

//! Removes what the relay made for one pipeline, and nothing else.

mod handover;

use std::fmt;
use std::time::{Duration, Instant};

use outboxd_checkpoint::{State, migrations};
use outboxd_config::Delivery;
use outboxd_connect::{describe, quote_ident};
use outboxd_publisher::{Producer, Unavailable};
use serde::Serialize;
use tokio_postgres::Transaction;

use self::handover::Fate;
use crate::slot::{self, Slot};
use crate::status::{Details, Vitals};
use crate::window::{self, Closed};
use crate::{Deployment, Error, Result, kafka_name, setup};

/// Postgres frees a slot a moment after its reader has gone.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "name", rename_all = "snake_case")]
pub enum Object {
    Slot(String),
    Publication(String),
    Topic(String),
    State(String),
    Schema(String),
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slot(name) => write!(f, "replication slot {name}"),
            Self::Publication(name) => write!(f, "publication {name}"),
            Self::Topic(name) => write!(f, "Kafka topic {name}"),
            Self::State(name) => write!(f, "the checkpoints and parked events of {name}"),
            Self::Schema(name) => write!(f, "schema {name}"),
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Left {
    #[serde(flatten)]
    pub object: Object,
    pub reason: String,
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
        let state = deployment.state().await?.unwrap_or(state);
        let mut this = Self { deployment, state, drops_slot, plan: Plan::default() };
        this.list_objects().await?;
        Ok(this)
    }

    /// What would be lost. Also counts, in the plan, the unsent events that would not be.
    pub async fn objections(&mut self) -> Result<Vec<String>> {
        if !self.state.ready {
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
                    Ok(Fate::InTables(events)) => {
                        self.plan.left_in_tables = events;
                        None
                    }
                    Ok(Fate::Lost(why)) => Some(why),
                    Err(error) => {
                        Some(format!("events may be unsent, and the log cannot be searched: {error}"))
                    }
                },
            });
        }
        Ok(objections)
    }

    /// The state goes last, so that an interrupted teardown can be run again.
    pub async fn execute(mut self) -> Result<Plan> {
        let mut plan = Plan { removed: Vec::new(), ..self.plan };
        let config = self.deployment.config.clone();
        let mut transaction = self.deployment.sql.transaction().await?;
        for object in self.plan.removed {
            let mut left = None;
            match &object {
                Object::Publication(name) => {
                    transaction.batch_execute(&format!("DROP PUBLICATION {}", quote_ident(name))).await?;
                }
                Object::Slot(name) => slot::drop(transaction.client(), name).await?,
                // A dead Kafka must not keep anyone from freeing the database's disk.
                Object::Topic(name) => {
                    let delete = async { Producer::inspect(&config.kafka).await?.delete_topic(name).await };
                    left = delete.await.err().map(|error| (&mut plan.failed, error.to_string()));
                }
                Object::State(name) => {
                    transaction.execute("DELETE FROM outboxd.pipeline WHERE name = $1", &[name]).await?;
                }
                Object::Schema(_) => {
                    left = drop_schema(&mut transaction).await?.map(|reason| (&mut plan.kept, reason));
                }
            }
            match left {
                Some((list, reason)) => list.push(Left { object, reason }),
                None => plan.removed.push(object),
            }
        }
        transaction.commit().await?;
        Ok(plan)
    }

    /// In the order of removal. What can be rolled back comes first, so a missing right changes nothing.
    async fn list_objects(&mut self) -> Result<()> {
        let (Deployment { sql, name, config }, state, plan) = (&self.deployment, &self.state, &mut self.plan);
        let mut list = |object, reason_to_keep: Option<&str>| match reason_to_keep {
            Some(reason) => plan.kept.push(Left { object, reason: reason.to_owned() }),
            None => plan.removed.push(object),
        };
        let query = "SELECT publication FROM outboxd.pipeline WHERE name <> $1";
        let others: Vec<String> = sql.query_scalar(query, &[name]).await?;

        let next = state.next_publication.as_ref().map(|_| (name, false));
        for (publication, adopted) in
            [(&state.publication, state.publication_adopted)].into_iter().chain(next)
        {
            if setup::publication::exists(sql, publication).await? {
                let shared = others.contains(publication).then_some("another pipeline reads it");
                list(
                    Object::Publication(publication.clone()),
                    adopted.then_some("it was adopted").or(shared),
                );
            }
        }
        let adopted = format!(
            "it was adopted. It holds WAL until something reads it, or you run SELECT pg_drop_replication_slot('{}')",
            state.slot
        );
        let replay = self.deployment.replay_slot();
        let is_ours =
            !matches!(window::trailing_slot(&self.deployment).await?, Err(Closed::NameTaken { .. }));
        if is_ours && Slot::find(sql, &replay).await?.is_some() {
            list(Object::Slot(replay), None);
        }
        if Slot::find(sql, &state.slot).await?.is_some_and(|slot| slot.usable_here) {
            list(Object::Slot(state.slot.clone()), (!self.drops_slot).then_some(&adopted));
        }
        // The pipeline may have delivered exactly once in the past.
        let topic = kafka_name(name, &state.id);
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
    let started = Instant::now();
    loop {
        let locked = setup::try_lock(deployment).await?;
        let reader = Vitals::read(deployment, state).await?.reader;
        let obstacle = match reader {
            Some(reader) if reader == deployment.application_name() => {
                "a relay is running; stop it and its standbys first".to_owned()
            }
            Some(reader) if drops_slot => format!("{reader} is reading slot {}; stop it first", state.slot),
            _ if locked => return Ok(()),
            _ => "another outboxd is setting up or recovering this pipeline; stop it first".to_owned(),
        };
        if started.elapsed() > RELEASE_TIMEOUT {
            return Err(Error::Failed(obstacle));
        }
        tokio::time::sleep(RELEASE_TIMEOUT / 20).await;
    }
}

/// Returns why the schema stays. Nothing cascades, so whatever others have built in or on it survives.
async fn drop_schema(transaction: &mut Transaction<'_>) -> Result<Option<String>> {
    let attempt = transaction.savepoint("attempt").await?;
    attempt
        .batch_execute("SELECT pg_advisory_xact_lock(hashtext('outboxd'), 0); LOCK outboxd.pipeline")
        .await?;
    if attempt.client().query_one_scalar("SELECT EXISTS (SELECT FROM outboxd.pipeline)", &[]).await? {
        return Ok(Some(IN_USE.to_owned()));
    }
    let tables: Vec<_> = migrations::tables().map(|table| format!("outboxd.{table}")).collect();
    match attempt
        .batch_execute(&format!("DROP TABLE IF EXISTS {}; DROP SCHEMA outboxd", tables.join(", ")))
        .await
    {
        Ok(()) => Ok(attempt.commit().await.map(|()| None)?),
        Err(error) => Ok(attempt.rollback().await.map(|()| Some(describe(&error)))?),
    }
}

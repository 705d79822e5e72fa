//! Watches the leader from outside its loop. It names what a late leader is waiting for, stores the
//! alarms, and ends the session of a leader that has stopped making progress.
//!
//! Each connection notices by itself when its link has died. The watchdog is for a peer that is alive and slow.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_base::{Activity, Error, Runtime};

use crate::alarms::{Alarm, Alarms, Cause, WAITS_FOR_STANDBY};
use crate::waits::{Snapshot, Step, Waits};
use crate::{Host, Link, Links};

const TICK: Duration = Duration::from_millis(500);
/// A little less than what `status` calls late, so that the cause is stored by then.
const LATE: Duration = Duration::from_secs(4);
const LOOK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Wait {
    Acknowledgement(String, i32),
    Store(Step),
    Catalog,
    Log,
    /// The loop stands still, and nothing in Postgres explains it.
    KafkaRequest,
}

pub(crate) struct Watchdog<H: Host> {
    pub(crate) waits: Waits,
    pub(crate) alarms: Alarms,
    pub(crate) links: Arc<H::Links>,
    /// How long one request may take.
    pub(crate) patience: Duration,
}

/// Why the watchdog ends a session.
pub(crate) enum Abort {
    NoProgress(String),
    Failed(Error),
}

impl<H: Host> Watchdog<H> {
    /// `stored` is what the state holds of the alarms.
    pub(crate) async fn run(self, stored: Vec<Alarm>) -> Abort {
        tokio::select! {
            biased;
            abort = self.watch() => abort,
            never = self.keep_alarms_stored(stored) => match never {},
        }
    }

    async fn watch(&self) -> Abort {
        loop {
            H::Runtime::sleep(TICK).await;
            let (snapshot, now) = (self.waits.state.lock().clone(), H::Runtime::now());
            let silent_since = |link| self.links.silent_since(link);
            let longest = longest_wait(&snapshot, silent_since(Link::Catalog), silent_since(Link::Log), now);
            let Some((wait, since)) = longest else {
                self.alarms.set(Cause::Waiting, "", None);
                continue;
            };
            let (link, activity) = match wait {
                Wait::Store(_) => (Some(Link::Store), self.links.activity(Link::Store).await),
                Wait::Catalog => (Some(Link::Catalog), self.links.activity(Link::Catalog).await),
                _ => (None, Activity::Unknown),
            };
            let message = describe(&wait, &activity);
            self.alarms.set(Cause::Waiting, "", Some(message.clone()));
            // Work of many statements is progress, however slow. And another leader would meet the same
            // lock, the same standby and the same large transaction.
            let request_began = match (&activity, link) {
                (Activity::Blocked(_) | Activity::Replicating, _) => None,
                (_, Some(link)) => silent_since(link),
                (_, None) => (wait == Wait::KafkaRequest).then_some(since),
            };
            if request_began.is_some_and(|began| H::Runtime::now() - began > self.patience) {
                return Abort::NoProgress(message);
            }
            // The standby that a commit waits for may be the relay itself.
            if activity == Activity::Replicating
                && let Err(error @ Error::Config(_)) = self.links.ensure_asynchronous().await
            {
                return Abort::Failed(error);
            }
            if link.is_some() {
                H::Runtime::sleep(LOOK_INTERVAL).await;
            }
        }
    }

    async fn keep_alarms_stored(&self, mut stored: Vec<Alarm>) -> Infallible {
        loop {
            let alarms = self.alarms.list();
            if alarms != stored {
                match self.links.store_alarms(&alarms).await {
                    Ok(true) => stored = alarms,
                    Ok(false) => {}
                    Err(error) => tracing::debug!(%error, "cannot store the alarms"),
                }
            }
            H::Runtime::sleep(TICK / 2).await;
        }
    }
}

/// The wait that best explains a late leader, and when it began.
fn longest_wait(
    snapshot: &Snapshot,
    catalog: Option<Instant>,
    log: Option<Instant>,
    now: Instant,
) -> Option<(Wait, Instant)> {
    // While the loop stands still it takes in no acknowledgement and reads no log, so those prove nothing.
    let is_turning = now - snapshot.turned_at < LATE;
    let record = snapshot.oldest_record.clone().filter(|_| is_turning);
    let waits = [
        snapshot.step.map(|(step, since)| (Wait::Store(step), since)),
        catalog.map(|since| (Wait::Catalog, since)),
        record.map(|(topic, partition, since)| (Wait::Acknowledgement(topic, partition), since)),
        log.filter(|_| is_turning).map(|since| (Wait::Log, since)),
        (snapshot.step.is_none() && catalog.is_none()).then_some((Wait::KafkaRequest, snapshot.turned_at)),
    ];
    waits.into_iter().flatten().find(|(_, since)| now - *since >= LATE)
}

fn describe(wait: &Wait, activity: &Activity) -> String {
    let work = match wait {
        Wait::Acknowledgement(topic, partition) => {
            return format!("Kafka is not acknowledging records for partition {partition} of topic {topic}; see `outboxd check`, and the brokers");
        }
        Wait::KafkaRequest => return "the relay is waiting for Kafka to answer about a topic or a transaction; see `outboxd check`, and the brokers".into(),
        Wait::Log => {
            return "Postgres is sending nothing on the replication connection. The relay waits while Postgres works through a \
                    large transaction, such as the refresh of a materialized view, and reconnects otherwise".into();
        }
        Wait::Store(Step::Guards) | Wait::Catalog => "looking at the outbox's tables",
        Wait::Store(Step::Marking) => "after_publish",
        Wait::Store(Step::Storing) => "storing a checkpoint",
        Wait::Store(Step::ReadingParked) => "reading the parked events",
    };
    match activity {
        Activity::Replicating => WAITS_FOR_STANDBY.into(),
        Activity::Blocked(holders) => {
            format!(
                "{work} waits for a lock that Postgres process {holders:?} holds; let it finish, or end it with pg_terminate_backend"
            )
        }
        _ if *wait == Wait::Store(Step::Marking) && *activity != Activity::Idle => {
            "after_publish is slow, and events wait for it; look at the table's triggers and indexes".into()
        }
        Activity::Idle => format!(
            "Postgres does not answer on the connection for {work}; unless it does in a moment, the relay reconnects"
        ),
        _ => format!("{work} is slow; look at the database's load"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_that_waits_for_postgres_does_not_blame_kafka() {
        let (long_ago, now) = (Instant::now(), Instant::now() + 2 * LATE);
        let record = Some(("t".to_owned(), 3, long_ago));
        let wait = |turned_at, step, catalog| {
            longest_wait(&Snapshot { turned_at, step, oldest_record: record.clone() }, catalog, None, now)
                .map(|(wait, _)| wait)
        };
        assert_eq!(wait(now, None, None), Some(Wait::Acknowledgement("t".into(), 3)));
        assert_eq!(wait(long_ago, None, Some(long_ago)), Some(Wait::Catalog));
        assert_eq!(wait(long_ago, Some((Step::Marking, long_ago)), None), Some(Wait::Store(Step::Marking)));
        assert_eq!(wait(long_ago, Some((Step::Storing, now)), None), None);
        assert_eq!(wait(long_ago, None, None), Some(Wait::KafkaRequest));
    }
}

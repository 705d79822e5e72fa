//! What `/metrics` and `/readyz` say. A thread reads the pipeline's figures from Postgres, so that a scrape never
//! waits for the database. It takes no part in relaying, so it serves a standby as well as a leader.

mod exposition;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use outboxd_base::{Error, Result};
use outboxd_config::Config;
use outboxd_engine::{Metrics, Progress, Role};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::rest::Rest;
use crate::window::{self, Closed};
use crate::{Deployment, Vitals};

const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(10);
const STUCK_AFTER: Duration = Duration::from_secs(10);
/// More log than an idle relay lets pass without a checkpoint.
const IDLE_LAG: u64 = 1 << 20;

pub struct Monitor {
    metrics: Arc<Metrics>,
    seen: Mutex<Seen>,
}

#[derive(Clone, Default)]
struct Seen {
    pipeline: String,
    /// `None` where Postgres cannot be asked, or holds no state yet.
    reading: Option<Reading>,
    /// Since when there has been work to do and no progress stored.
    waiting_since: Option<Instant>,
}

/// What Postgres says of the pipeline.
#[derive(Clone, Default)]
struct Reading {
    vitals: Vitals,
    /// `None` if the replay window is turned off.
    window_is_open: Option<bool>,
    progress: Progress,
    backfill_left: u64,
}

impl Seen {
    fn handle_reading(&mut self, reading: Option<Reading>, role: Role, has_unsent: bool, now: Instant) {
        let is_waiting = reading.as_ref().zip(self.reading.as_ref()).is_some_and(|(new, old)| {
            let is_behind = new.vitals.lag_bytes > IDLE_LAG || new.vitals.reader_waits_for_standby;
            (has_unsent || is_behind || new.backfill_left > 0)
                && new.progress == old.progress
                && role != Role::Standby
        });
        (self.reading, self.waiting_since) = (reading, is_waiting.then(|| self.waiting_since.unwrap_or(now)));
    }
}

impl Monitor {
    /// Starts a thread that lasts as long as the process. On the relay's own thread, the figures would be
    /// slowest to come during a backlog, when they matter most.
    pub fn start(config: Arc<Config>, metrics: Arc<Metrics>) -> io::Result<Arc<Self>> {
        let seen = Seen { pipeline: config.name.clone().unwrap_or_default(), ..Seen::default() };
        let monitor = Arc::new(Self { metrics, seen: Mutex::new(seen) });
        let (this, runtime) =
            (monitor.clone(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        thread::Builder::new().name("monitor".into()).spawn(move || runtime.block_on(this.run(config)))?;
        Ok(monitor)
    }

    /// Fails, with the reason, while this process is starting or stuck. An idle leader and a standby are ready.
    pub fn readiness(&self) -> Result<Role, String> {
        let fault = self.metrics.alarms.list().into_iter().find(|alarm| alarm.cause.is_fault());
        let waited = self.seen.lock().waiting_since.map_or(Duration::ZERO, |since| since.elapsed());
        match (fault.map(|alarm| alarm.message).or(self.metrics.trouble()), self.metrics.role()) {
            (Some(reason), _) => Err(reason),
            (None, Role::Connecting) => Err("starting".to_owned()),
            (None, Role::Leader) if waited > STUCK_AFTER => Err(format!(
                "there is work to do, and no progress for {}s; see `outboxd status`",
                waited.as_secs()
            )),
            (None, role) => Ok(role),
        }
    }

    async fn run(&self, config: Arc<Config>) {
        loop {
            // The relay's own connections meet the same failure, and report it.
            let Err(error) = self.watch(&config).await;
            tracing::debug!(%error, "cannot read the slot's figures");
            self.seen.lock().handle_reading(None, self.metrics.role(), false, Instant::now());
            sleep(2 * INTERVAL).await;
        }
    }

    async fn watch(&self, config: &Arc<Config>) -> Result<Infallible> {
        let deployment = Deployment::connect(config.clone()).await?;
        self.seen.lock().pipeline.clone_from(&deployment.name);
        let mut rest = Rest::default();
        loop {
            let silent = |_| Error::Transient(format!("Postgres did not answer within {TIMEOUT:?}"));
            let reading = timeout(TIMEOUT, read(&deployment)).await.map_err(silent)??;
            let has_unsent = self.metrics.oldest_unsent().is_some();
            self.seen.lock().handle_reading(reading, self.metrics.role(), has_unsent, Instant::now());
            rest.take(&self.metrics, INTERVAL, LONGEST_INTERVAL).await;
        }
    }
}

async fn read(deployment: &Deployment) -> Result<Option<Reading>> {
    let Some(state) = deployment.store().state_if_ready().await? else { return Ok(None) };
    let window_is_open = match window::trailing_slot(deployment).await? {
        Err(Closed::Off) => None,
        slot => Some(slot.is_ok()),
    };
    let vitals = Vitals::read(&deployment.sql, &state).await?;
    Ok(Some(Reading {
        vitals,
        window_is_open,
        progress: state.progress,
        backfill_left: state.backfill_left(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_leader_with_work_and_no_progress_is_waiting() {
        let is_waiting = |role, has_unsent, step: i64| {
            let mut seen = Seen::default();
            for round in 0..3 {
                let progress = Progress { parked: round * step, ..Progress::default() };
                seen.handle_reading(
                    Some(Reading { progress, ..Reading::default() }),
                    role,
                    has_unsent,
                    Instant::now(),
                );
            }
            seen.waiting_since.is_some()
        };
        assert!(is_waiting(Role::Leader, true, 0));
        assert!(!is_waiting(Role::Leader, true, 1), "a backlog that moves");
        assert!(!is_waiting(Role::Leader, false, 0), "idle");
        assert!(!is_waiting(Role::Standby, true, 0));
    }
}

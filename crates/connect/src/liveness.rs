//! Tells a slow server from a dead link.
//!
//! From inside a connection the two look the same: no bytes arrive. So after some silence we ask the
//! server, on a new connection, what the backend is doing. A backend that is working is waited for, however
//! long it takes. A backend that waits for us while we wait for it will never answer.

use std::sync::Arc;
use std::time::Duration;

use outboxd_base::Activity;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::types::Type;

use crate::exchange::Exchange;
use crate::{Database, Error, Failure, handover};

/// How long a request may go unanswered before its backend is looked at, and the pause between two looks.
const SILENCE: Duration = Duration::from_secs(4);
const LOOK_TIMEOUT: Duration = Duration::from_secs(10);
/// A backend that has just answered is idle too, so its answer gets this long to arrive.
const IN_TRANSIT: Duration = Duration::from_secs(2);

/// One server process.
#[derive(Debug, Clone)]
pub struct Backend {
    pub(crate) server: Database,
    pub(crate) pid: i32,
}

impl Backend {
    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn server(&self) -> &Database {
        &self.server
    }

    pub async fn activity(&self) -> Activity {
        timeout(LOOK_TIMEOUT, self.look()).await.unwrap_or(Activity::Idle)
    }

    /// Ask this while an answer is overdue. If it is true and the answer has still not come, it never will.
    pub async fn has_fallen_silent(&self) -> bool {
        let is_idle = self.activity().await == Activity::Idle;
        if is_idle {
            sleep(IN_TRANSIT).await;
        }
        is_idle
    }

    async fn look(&self) -> Activity {
        let connect = async {
            let (socket, ..) = self.server.find_primary("outboxd-watchdog", None).await?;
            handover::adopt(socket, Arc::default()).await
        };
        let (sql, _driver) = match connect.await {
            Ok(connected) => connected,
            Err(error) if is_unreachable(&error) => return Activity::Idle,
            Err(_) => return Activity::Unknown,
        };
        let query = "SELECT wait_event_type, wait_event, CASE WHEN wait_event_type = 'Lock' THEN pg_blocking_pids(pid) END
            FROM pg_stat_activity WHERE pid = $1";
        match sql.query_typed_opt(query, &[(&self.pid, Type::INT4)]).await {
            Ok(None) => Activity::Idle,
            Ok(Some(row)) => match (row.try_get(0), row.try_get(1), row.try_get(2)) {
                (Ok("Client"), ..) => Activity::Idle,
                (_, Ok("SyncRep"), _) => Activity::Replicating,
                (.., Ok(holders)) => Activity::Blocked(holders),
                _ => Activity::Working,
            },
            Err(_) => Activity::Unknown,
        }
    }
}

fn is_unreachable(error: &Error) -> bool {
    let is_silent =
        |failure: &Failure| matches!(failure, Failure::Io(_) | Failure::Timeout(_) | Failure::Standby);
    matches!(error, Error::Connect(failures) if failures.iter().all(|(_, failure)| is_silent(failure)))
}

/// A view of an SQL connection from outside. It does not keep the connection open.
#[derive(Debug, Clone)]
pub struct Link {
    pub backend: Backend,
    pub(crate) exchange: Arc<Mutex<Exchange>>,
}

impl Link {
    /// Since when the connection has been waiting for the server, with no byte moving either way.
    pub fn silent_since(&self) -> Option<Instant> {
        self.exchange.lock().silent_since()
    }

    /// Ends the task that drives the connection, once the link is known to be dead.
    pub(crate) async fn close_when_dead(self, driver: AbortHandle) {
        loop {
            sleep(SILENCE / 2).await;
            if let Some(since) = self.silent_since().filter(|since| since.elapsed() >= SILENCE) {
                if self.backend.has_fallen_silent().await && self.silent_since() == Some(since) {
                    let backend = self.backend.pid;
                    tracing::warn!(
                        backend,
                        "a connection to Postgres has stopped answering, so it is dropped"
                    );
                    return driver.abort();
                }
                sleep(SILENCE / 2).await;
            }
        }
    }
}

//! Starts one session after another, and decides which failures end the relay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use outboxd_config::Config;
use outboxd_publisher::Cluster;
use outboxd_router::Record;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::metrics::{Metrics, Role};
use crate::session::{Memory, Session};
use crate::{Deployment, Error, Result, keeper, recover};

/// How long a stopping relay waits for Kafka and Postgres.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(3);
/// A leader that failed after this long may have a fault of its own, such as its way to Kafka.
const SETTLED: Duration = Duration::from_secs(10);
/// So it gives standbys this long to take the slot first.
const HEAD_START: Duration = Duration::from_millis(600);

/// Starts a span for a record about to be sent. It is dropped when Kafka acknowledges the record.
pub trait Tracer: Send + Sync {
    fn begin(&self, record: &Record<'_>) -> Option<Box<dyn Send>>;
}

pub struct Relay {
    pub config: Arc<Config>,
    pub metrics: Arc<Metrics>,
    pub tracer: Option<Arc<dyn Tracer>>,
    /// Cancel it to have the relay finish what is in flight, and return.
    pub stop: CancellationToken,
}

impl Relay {
    /// Relays until stopped, or until a person is needed.
    pub async fn run(&self) -> Result<()> {
        let cluster = Cluster::new(&self.config.kafka)?;
        let policy = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(LONGEST_BACKOFF)
            .with_jitter()
            .without_max_times();
        let (mut memory, mut delays) = (Memory::default(), policy.build());
        while !self.stop.is_cancelled() {
            let started = Instant::now();
            let outcome = self.session(&cluster, &mut memory).await;
            let had_settled = self.metrics.role() == Role::Leader && started.elapsed() > SETTLED;
            self.metrics.set_role(Role::Connecting);
            let outcome = match outcome {
                Err(Error::Gap(gap)) if gap.failover && self.config.postgres.auto_recover => {
                    tracing::warn!(
                        reason = gap.reason,
                        "recovering unattended, since postgres.auto_recover is set"
                    );
                    self.stop
                        .run_until_cancelled(recover::after_failover(self.config.clone()))
                        .await
                        .unwrap_or(Ok(()))
                }
                outcome => outcome,
            };
            let Err(error) = outcome else { continue };
            self.record(&error, memory.term).await;
            match error {
                Error::Transient(_) => {}
                // Once it has worked, a refused password or a lost privilege may well come back.
                Error::Config(_) if memory.has_worked => {}
                _ => return Err(error),
            }
            if had_settled {
                delays = policy.build();
            }
            let delay = if had_settled { HEAD_START } else { delays.next().unwrap_or(LONGEST_BACKOFF) };
            tracing::warn!(%error, retry_in = ?Duration::from_millis(delay.as_millis() as u64), "reconnecting");
            self.stop.run_until_cancelled(sleep(delay)).await;
        }
        Ok(())
    }

    async fn session(&self, cluster: &Cluster, memory: &mut Memory) -> Result<()> {
        let acquired = self.stop.run_until_cancelled(Session::acquire(self, cluster, memory)).await;
        let Some(session) = acquired.transpose()?.flatten() else { return Ok(()) };
        let give_up = async {
            self.stop.cancelled().await;
            sleep(DRAIN_TIMEOUT).await;
            tracing::warn!("stopping with events unacknowledged; the next start sends them again");
            Ok(())
        };
        tokio::select! {
            outcome = session.lead(self, cluster, memory) => outcome,
            outcome = give_up => outcome,
        }
    }

    /// Shows the failure in the metrics and, if Postgres can be reached, in `outboxd status`.
    async fn record(&self, error: &Error, term: Option<i64>) {
        self.metrics.errors.inc();
        let trouble = error.to_string();
        if self.metrics.set_trouble(Some(trouble.clone())) {
            let leave_word = async {
                let deployment = Deployment::connect(self.config.clone()).await?;
                deployment.sql.batch_execute("SET synchronous_commit = off").await?;
                keeper::record_trouble(&deployment.sql, &deployment.name, term, Some(&trouble)).await
            };
            // The failure may be that Postgres cannot be reached, or that there is no state yet.
            let _ = timeout(Duration::from_secs(1), leave_word).await;
        }
    }
}

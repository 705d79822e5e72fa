//! Starts one session after another, and decides which failures end the relay. In a session the process waits
//! for the slot, takes it, publishes, and lets go.

mod acquire;
mod lead;

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use outboxd_base::{Error, Result, Runtime};
use outboxd_decoder::Lsn;
use outboxd_publisher::Precautions;
use tokio_util::sync::CancellationToken;

use crate::pipeline::Receipts;
use crate::{Host, Metrics, Role, Settings, Term, Tracer};

/// How long a stopping relay waits for Kafka and Postgres.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(3);
/// A leader that fails after this long may have a fault of its own, such as its way to Kafka.
const ESTABLISHED: Duration = Duration::from_secs(10);
/// Such a leader gives the standbys this long to take the slot first.
const HEAD_START: Duration = Duration::from_millis(600);

/// One relay process.
pub struct Engine<H> {
    pub host: H,
    pub settings: Settings,
    pub metrics: Arc<Metrics>,
    pub tracer: Option<Arc<dyn Tracer>>,
    /// Cancel it to have the engine finish what is in flight, and return.
    pub stop: CancellationToken,
}

/// A session that holds the slot and the lease.
struct Session<H: Host> {
    term: Term<H>,
    producer: H::Producer,
    /// The last leader was this process.
    follows_itself: bool,
    receipts: Receipts,
}

/// Keeps the lead for this process from one session to the next, after slices, or after a failure that a standby
/// would only have to discover again. The connection holds the set-up lock, so while it lives no other process has led.
type Reservation<H> = (<H as Host>::Database, Receipts);

/// What one session passes to the next.
#[derive(Default)]
struct Carryover {
    /// A session has led or stood by, so the configuration has worked.
    has_worked: bool,
    /// The term in which this process last led.
    term: Option<i64>,
    precautions: Precautions,
    fence_failures: u32,
    /// How often a request has outlasted the watchdog's patience. That doubles each time, so that slow work
    /// does finish in the end.
    overruns: u32,
    /// The term whose position in Kafka proved not to belong to this log.
    distrusted_term: Option<i64>,
    /// The timeline and position that the last session's events reached.
    sent: Option<(u32, Lsn)>,
}

impl<H: Host> Engine<H> {
    /// Relays until stopped, or until a person is needed.
    pub async fn run(&self) -> Result<()> {
        let backoff = || {
            let policy = ExponentialBuilder::new()
                .with_min_delay(Duration::from_millis(50))
                .with_max_delay(LONGEST_BACKOFF);
            policy.with_jitter().with_jitter_seed(H::Runtime::random()).without_max_times().build()
        };
        let (mut carryover, mut reservation, mut delays) = (Carryover::default(), None, backoff());
        while !self.stop.is_cancelled() {
            let started = H::Runtime::now();
            let mut outcome = self.session(&mut carryover, &mut reservation).await;
            let was_established =
                self.metrics.role() == Role::Leader && H::Runtime::now() - started > ESTABLISHED;
            if outcome.is_err() || reservation.is_none() {
                self.metrics.set_role(Role::Connecting);
            }
            if let Err(Error::Gap(gap)) = &outcome
                && gap.failover
                && self.settings.auto_recover
            {
                tracing::warn!(
                    reason = gap.reason,
                    "recovering unattended, since postgres.auto_recover is set"
                );
                outcome =
                    self.stop.run_until_cancelled(self.host.recover_after_failover()).await.unwrap_or(Ok(()));
            }
            let Err(error) = outcome else { continue };
            self.metrics.errors.inc();
            if self.metrics.set_trouble(Some(error.to_string())) {
                // The failure may be that Postgres cannot be reached, or that there is no state yet.
                H::Runtime::timeout(
                    Duration::from_secs(1),
                    self.host.record_trouble(carryover.term, &error.to_string()),
                )
                .await;
            }
            match error {
                Error::Transient(_) => {}
                // Once it has worked, a refused password or a lost privilege may well come back.
                Error::Config(_) if carryover.has_worked => {}
                _ => return Err(error),
            }
            if was_established {
                delays = backoff();
            }
            let delay = if was_established { HEAD_START } else { delays.next().unwrap_or(LONGEST_BACKOFF) };
            tracing::warn!(%error, retry_in = ?Duration::from_millis(delay.as_millis() as u64), "reconnecting");
            self.stop.run_until_cancelled(H::Runtime::sleep(delay)).await;
        }
        Ok(())
    }

    async fn session(
        &self,
        carryover: &mut Carryover,
        reservation: &mut Option<Reservation<H>>,
    ) -> Result<()> {
        let acquired = self.stop.run_until_cancelled(self.acquire(carryover, reservation.take())).await;
        let Some(session) = acquired.transpose()?.flatten() else { return Ok(()) };
        let give_up = async {
            self.stop.cancelled().await;
            H::Runtime::sleep(DRAIN_TIMEOUT).await;
            tracing::warn!("stopping with events unacknowledged; the next start sends them again");
            Ok(())
        };
        tokio::select! {
            biased;
            outcome = give_up => outcome,
            outcome = self.lead(session, carryover, reservation) => outcome,
        }
    }
}

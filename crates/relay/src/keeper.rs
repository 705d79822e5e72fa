//! The leader's side of the state: checks the guards, marks rows, and stores checkpoints.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use outboxd_checkpoint::{Lease, Position, Progress, State};
use outboxd_connect::Database;
use outboxd_decoder::Lsn;
use tokio::time::{sleep, timeout};
use tokio_postgres::types::Json;
use tokio_postgres::{Client, Transaction};

use crate::guard::{self, Fingerprint};
use crate::marking::{self, Mark};
use crate::metrics::Metrics;
use crate::parking::{self, Parked, TopicHold, Verdict};
use crate::setup::publication::NextPublication;
use crate::{Deployment, Error, Outboxes, Result, backfill, slot};

const WATCH_INTERVAL: Duration = Duration::from_secs(8);

/// What has to be written together with the next checkpoint.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) marks: Vec<Mark>,
    pub(crate) parked: Vec<Parked>,
    pub(crate) verdicts: Vec<(i64, Verdict)>,
    pub(crate) events: u64,
    /// Roughly the memory that it takes.
    pub(crate) weight: usize,
}

/// What operators and other commands have asked of the leader.
pub(crate) struct Orders {
    pub(crate) parked_requests: bool,
    pub(crate) topic_holds: Vec<TopicHold>,
    pub(crate) next_publication_at: Option<Lsn>,
}

pub(crate) struct Keeper {
    pub(crate) deployment: Deployment,
    lease: Lease,
    outboxes: Outboxes,
    publication: String,
    fingerprint: Fingerprint,
    stored_fingerprint: Fingerprint,
    metrics: Arc<Metrics>,
    pid: i32,
    /// A round has begun and not succeeded. Its batch is gone, so no later position may be stored.
    spoiled: bool,
}

impl Keeper {
    /// Sets up a connection for the leader, and returns its process id. Only checkpoints wait for the
    /// disk, which flushes the marks before them too. The timeout frees the locks of a frozen leader.
    /// Plain index scans keep each batch small on tables that have grown faster than their statistics.
    pub(crate) async fn configure(sql: &Client) -> Result<i32> {
        let settings = "SET synchronous_commit = off; SET lock_timeout = '250ms'; SET jit = off;
            SET idle_in_transaction_session_timeout = '15s'; SET enable_seqscan = off; SET enable_bitmapscan = off";
        sql.batch_execute(settings).await?;
        Ok(sql.query_typed_one("SELECT pg_backend_pid()", &[]).await?.try_get(0)?)
    }

    pub(crate) fn new(
        deployment: Deployment,
        pid: i32,
        lease: Lease,
        outboxes: Outboxes,
        state: &State,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let (publication, fingerprint) = (state.publication.clone(), Fingerprint::stored(state)?);
        let stored_fingerprint = fingerprint.clone();
        Ok(Self {
            deployment,
            lease,
            outboxes,
            publication,
            fingerprint,
            stored_fingerprint,
            metrics,
            pid,
            spoiled: false,
        })
    }

    /// Checks the guards, stores the checkpoint if there is one, and reads the orders. Once this has
    /// returned, the checkpoint is durable and may be confirmed.
    pub(crate) async fn round(
        &mut self,
        checkpoint: Option<(Progress, Batch)>,
        is_last: bool,
    ) -> Result<Orders> {
        if std::mem::replace(&mut self.spoiled, true) {
            return Err(Error::Transient("an earlier checkpoint was not stored".into()));
        }
        let orders = watched(self.watchdog(), async {
            self.check_guards().await?;
            if let Some((progress, batch)) = checkpoint {
                self.store(progress, batch).await?;
            }
            marking::owed::retry(&self.deployment.sql, &self.lease.name, &self.outboxes, is_last).await?;
            self.read_orders().await
        })
        .await?;
        self.spoiled = false;
        Ok(orders)
    }

    /// Stores parked events ahead of their checkpoint.
    pub(crate) async fn park(&mut self, events: Vec<Parked>) -> Result<()> {
        watched(self.watchdog(), async {
            let transaction = begin(&self.lease, &mut self.deployment.sql).await?;
            parking::store::insert(transaction.client(), &self.lease.name, events).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    pub(crate) async fn acknowledge_holds(&mut self, seqs: &[i64], at: Position) -> Result<()> {
        watched(self.watchdog(), async {
            let transaction = begin(&self.lease, &mut self.deployment.sql).await?;
            parking::store::acknowledge_holds(transaction.client(), &self.lease.name, seqs, at).await?;
            Ok(transaction.commit().await?)
        })
        .await
    }

    /// The stored position must lie between transactions, since ordinals differ between publications.
    pub(crate) async fn switch_publication(&mut self) -> Result<()> {
        // The window's older log cannot be read with the new publication.
        slot::drop(&self.deployment.sql, &self.deployment.replay_slot()).await?;
        let transaction = begin(&self.lease, &mut self.deployment.sql).await?;
        let update = "UPDATE outboxd.pipeline SET publication = next_publication ->> 'name', publication_adopted = false,
            fingerprint = next_publication -> 'fingerprint', next_publication = NULL, stored_by = 0, term = 0,
            window_floor = lsn WHERE name = $1 AND next_publication IS NOT NULL";
        transaction.execute(update, &[&self.lease.name]).await?;
        Ok(transaction.commit().await?)
    }

    fn watchdog(&self) -> impl Future<Output = Result<Infallible>> + use<> {
        let Self { deployment, pid, metrics, .. } = self;
        watch(deployment.sql.server().clone(), *pid, deployment.application_name(), metrics.clone())
    }

    async fn check_guards(&mut self) -> Result<()> {
        let Deployment { sql, config, name } = &self.deployment;
        slot::ensure_asynchronous(sql, &self.deployment.application_name()).await?;
        self.fingerprint = guard::enforce(&self.fingerprint, sql, config, name, &self.publication).await?;
        Ok(())
    }

    async fn store(&mut self, progress: Progress, mut batch: Batch) -> Result<()> {
        let name = &self.lease.name;
        let unmarked = marking::apply(&self.deployment.sql, &self.outboxes, &mut batch.marks).await?;
        let transaction = begin(&self.lease, &mut self.deployment.sql).await?;
        let sql = transaction.client();
        marking::owed::record(sql, name, &unmarked).await?;
        parking::store::insert(sql, name, batch.parked).await?;
        parking::store::record(sql, name, &batch.verdicts).await?;
        backfill::discard(sql, name, progress.backfill).await?;
        if self.fingerprint != self.stored_fingerprint {
            sql.execute(
                "UPDATE outboxd.pipeline SET fingerprint = $2 WHERE name = $1",
                &[name, &Json(&self.fingerprint)],
            )
            .await?;
            self.stored_fingerprint = self.fingerprint.clone();
        }
        self.lease.store(&transaction, progress).await?;
        Ok(transaction.commit().await?)
    }

    async fn read_orders(&self) -> Result<Orders> {
        let (sql, name) = (&self.deployment.sql, &self.lease.name);
        let query =
            "SELECT next_publication, trouble, alarms FROM outboxd.pipeline WHERE name = $1 AND term = $2";
        let row = sql.query_cached(query, &[name, &self.lease.term]).await?.pop().ok_or_else(replaced)?;
        let trouble = self.metrics.trouble();
        if row.try_get::<_, Option<String>>(1)? != trouble {
            record_trouble(sql, name, trouble.as_deref()).await?;
        }
        let alarms = serde_json::json!(self.metrics.alarms.list());
        if row.try_get::<_, serde_json::Value>(2)? != alarms {
            let update = "UPDATE outboxd.pipeline SET alarms = $3 WHERE name = (
        SELECT name FROM outboxd.pipeline WHERE name = $1 AND term = $2 FOR NO KEY UPDATE SKIP LOCKED)";
            sql.execute(update, &[name, &self.lease.term, &alarms]).await?;
        }
        Ok(Orders {
            parked_requests: parking::store::has_requests(sql, name).await?,
            topic_holds: parking::store::topic_holds(sql, name).await?,
            next_publication_at: row.try_get::<_, Option<Json<NextPublication>>>(0)?.map(|next| next.0.at),
        })
    }
}

/// Leaves word for `outboxd status`. Never waits for the row.
pub(crate) async fn record_trouble(sql: &Client, pipeline: &str, trouble: Option<&str>) -> Result<()> {
    let update = "UPDATE outboxd.pipeline SET trouble = $2, trouble_at = now()
        WHERE name = (SELECT name FROM outboxd.pipeline WHERE name = $1 FOR NO KEY UPDATE SKIP LOCKED)";
    sql.execute(update, &[&pipeline, &trouble]).await?;
    Ok(())
}

async fn begin<'a>(lease: &Lease, sql: &'a mut Client) -> Result<Transaction<'a>> {
    lease.begin(sql).await?.ok_or_else(replaced)
}

fn replaced() -> Error {
    Error::Transient("another process has taken over the pipeline".into())
}

async fn watched<T>(
    watchdog: impl Future<Output = Result<Infallible>>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        outcome = work => outcome,
        Err(error) = watchdog => Err(error),
    }
}

/// Looks at a slow round from another connection. A commit that waits for a synchronous standby
/// looks just like a dead link from inside, and only the latter is a reason to stop publishing.
async fn watch(
    server: Database,
    pid: i32,
    application_name: String,
    metrics: Arc<Metrics>,
) -> Result<Infallible> {
    let query = "SELECT wait_event IS NOT DISTINCT FROM 'SyncRep' FROM pg_stat_activity
        WHERE pid = $1 AND NOT (wait_event_type IS NOT DISTINCT FROM 'Client' AND state_change < now() - interval '6s')";
    let dead =
        || Error::Transient("Postgres does not answer on the connection that stores checkpoints".into());
    loop {
        sleep(WATCH_INTERVAL).await;
        let look = async {
            let sql = server.sql("outboxd").await?;
            // The standby that the commit waits for may be the relay itself.
            slot::ensure_asynchronous(&sql, &application_name).await?;
            Ok::<_, Error>(sql.query_opt_scalar(query, &[&pid]).await?)
        };
        if timeout(WATCH_INTERVAL, look).await.map_err(|_| dead())??.ok_or_else(dead)? {
            let trouble = "checkpoints wait for a synchronous standby, so the slot cannot advance; bring the standby back";
            if metrics.set_trouble(Some(trouble.to_owned())) {
                tracing::error!("{trouble}");
            }
        }
    }
}

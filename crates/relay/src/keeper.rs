//! The leader's side of the state: checks the guards, marks rows, and stores checkpoints.
//!
//! Each write to the state is made under the lease, so a leader that has been replaced changes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use outboxd_checkpoint::{Lease, Position, Progress, State, migrations};
use outboxd_decoder::Lsn;
use outboxd_publisher::Sighting;
use tokio_postgres::types::Json;
use tokio_postgres::{Client, Transaction};

use crate::alarms::Cause;
use crate::deployment::newer_state;
use crate::error::replaced;
use crate::guard::{self, Fingerprint};
use crate::marking::{self, Mark};
use crate::metrics::Metrics;
use crate::parking::store::Waiting;
use crate::parking::{self, Lot, Parked, TopicHold, Verdict};
use crate::setup::publication::NextPublication;
use crate::waits::{Step, Waits, Work};
use crate::{Deployment, Error, Outboxes, Result, backfill, slot, topics};

/// What has to be written together with the next checkpoint.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) marks: Vec<Mark>,
    pub(crate) parked: Vec<Parked>,
    pub(crate) verdicts: Vec<(i64, Verdict)>,
    /// Some of its parked events have been stored ahead of it, and are no longer in `parked`.
    pub(crate) has_parked_ahead: bool,
    pub(crate) events: u64,
    /// Roughly the memory that it takes.
    pub(crate) weight: usize,
}

/// What operators and other commands have asked of the leader.
pub(crate) struct Orders {
    pub(crate) parked_requests: bool,
    pub(crate) topic_holds: Vec<TopicHold>,
    pub(crate) next_publication_at: Option<Lsn>,
    /// For each topic that was sighted, whether the broker must not be asked to create it.
    pub(crate) protected_topics: Vec<(String, bool)>,
}

pub(crate) struct Keeper {
    deployment: Deployment,
    lease: Lease,
    outboxes: Outboxes,
    publication: String,
    fingerprint: Fingerprint,
    stored_fingerprint: Fingerprint,
    metrics: Arc<Metrics>,
    waits: Waits,
    /// A round has begun and not succeeded. Its batch is gone, so no later position may be stored.
    spoiled: bool,
}

impl Keeper {
    /// Sets up a connection for the leader. Only checkpoints wait for the
    /// disk, which flushes the marks before them too. The timeout frees the locks of a frozen leader.
    /// Plain index scans keep each batch small on tables that have grown faster than their statistics.
    pub(crate) async fn configure(sql: &Client) -> Result<()> {
        let settings = "SET synchronous_commit = off; SET lock_timeout = '250ms'; SET jit = off;
            SET idle_in_transaction_session_timeout = '15s'; SET enable_seqscan = off; SET enable_bitmapscan = off";
        Ok(sql.batch_execute(settings).await?)
    }

    pub(crate) fn new(
        deployment: Deployment,
        waits: Waits,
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
            waits,
            spoiled: false,
        })
    }

    /// Forgets the events that were parked past `through`, since they will be read again, and counts the rest.
    pub(crate) async fn load_parked(&mut self, through: i64) -> Result<Lot> {
        let _work = self.waits.begin(Step::ReadingParked);
        let transaction = begin_lightly(&self.lease, &mut self.deployment.sql).await?;
        parking::store::forget_after(transaction.client(), &self.lease.name, through).await?;
        transaction.commit().await?;
        parking::store::load(&self.deployment.sql, &self.lease.name).await
    }

    pub(crate) async fn parked_page(&self, after: i64) -> Result<Vec<Waiting>> {
        let _work = self.waits.begin(Step::ReadingParked);
        parking::store::page(&self.deployment.sql, &self.lease.name, after).await
    }

    /// Checks the guards, stores the checkpoint if there is one, and reads the orders. Once this has
    /// returned, the checkpoint is durable and may be confirmed.
    pub(crate) async fn round(
        &mut self,
        checkpoint: Option<(Progress, Batch)>,
        sightings: Vec<Sighting>,
        is_last: bool,
    ) -> Result<Orders> {
        if std::mem::replace(&mut self.spoiled, true) {
            return Err(Error::Transient("an earlier checkpoint was not stored".into()));
        }
        let work = self.waits.begin(Step::Guards);
        // Marks are made outside the lease's transaction, so a replaced leader has to stop before them.
        self.ensure_leading().await?;
        self.check_guards().await?;
        let protected_topics = self.review_topics(sightings).await?;
        if let Some((progress, batch)) = checkpoint {
            self.store(progress, batch, &work).await?;
        }
        work.go_on_to(Step::Marking);
        marking::owed::retry(
            &self.deployment.sql,
            &self.lease.name,
            &self.outboxes,
            is_last,
            &self.metrics.alarms,
        )
        .await?;
        work.go_on_to(Step::Storing);
        let orders = self.read_orders(protected_topics).await?;
        self.spoiled = false;
        Ok(orders)
    }

    /// Stores parked events ahead of their checkpoint.
    pub(crate) async fn park(&mut self, events: Vec<Parked>) -> Result<()> {
        let _work = self.waits.begin(Step::Storing);
        let transaction = begin(&self.lease, &mut self.deployment.sql).await?;
        parking::store::insert(transaction.client(), &self.lease.name, events).await?;
        Ok(transaction.commit().await?)
    }

    pub(crate) async fn acknowledge_holds(&mut self, seqs: &[i64], at: Position) -> Result<()> {
        let _work = self.waits.begin(Step::Storing);
        let transaction = begin(&self.lease, &mut self.deployment.sql).await?;
        parking::store::acknowledge_holds(transaction.client(), &self.lease.name, seqs, at).await?;
        Ok(transaction.commit().await?)
    }

    /// Tells the next leader which producer to fence.
    pub(crate) async fn store_transactional_id(&mut self, id: Option<&str>) -> Result<()> {
        let _work = self.waits.begin(Step::Storing);
        let transaction = begin(&self.lease, &mut self.deployment.sql).await?;
        let update = "UPDATE outboxd.pipeline SET transactional_id = $2 WHERE name = $1";
        transaction.execute(update, &[&self.lease.name, &id]).await?;
        Ok(transaction.commit().await?)
    }

    /// The stored position must lie between transactions, since ordinals differ between publications.
    pub(crate) async fn switch_publication(&mut self) -> Result<()> {
        let (_work, window) = (self.waits.begin(Step::Storing), self.deployment.replay_slot());
        let transaction = begin(&self.lease, &mut self.deployment.sql).await?;
        // The window's older log cannot be read with the new publication.
        slot::drop(transaction.client(), &window).await?;
        let update = "UPDATE outboxd.pipeline SET publication = next_publication ->> 'name', publication_adopted = false,
            fingerprint = next_publication -> 'fingerprint', next_publication = NULL, stored_by = 0, term = 0,
            window_floor = lsn WHERE name = $1 AND next_publication IS NOT NULL";
        transaction.execute(update, &[&self.lease.name]).await?;
        Ok(transaction.commit().await?)
    }

    /// Also fails once a newer relay, perhaps another pipeline's, has upgraded the state.
    async fn ensure_leading(&self) -> Result<()> {
        let query = "SELECT (SELECT max(version) FROM outboxd.migration) FROM outboxd.pipeline WHERE name = $1 AND term = $2";
        let mut rows = self.deployment.sql.query_cached(query, &[&self.lease.name, &self.lease.term]).await?;
        match rows.pop().ok_or_else(replaced)?.try_get::<_, i32>(0)? as usize {
            version if version > migrations::LATEST => Err(newer_state(version)),
            _ => Ok(()),
        }
    }

    async fn review_topics(&mut self, sightings: Vec<Sighting>) -> Result<Vec<(String, bool)>> {
        let review = topics::review(&self.deployment.sql, &self.lease.name, sightings).await?;
        if !review.changed.is_empty() {
            let transaction = begin_lightly(&self.lease, &mut self.deployment.sql).await?;
            topics::store(transaction.client(), &self.lease.name, &review.changed).await?;
            transaction.commit().await?;
        }
        Ok(review.protected)
    }

    async fn check_guards(&mut self) -> Result<()> {
        let Deployment { sql, config, .. } = &self.deployment;
        slot::ensure_asynchronous(sql, &self.deployment.application_name()).await?;
        self.fingerprint =
            guard::enforce(&self.fingerprint, sql, config, &self.lease, &self.publication).await?;
        self.fingerprint.set_alarms(&self.metrics.alarms);
        Ok(())
    }

    async fn store(&mut self, progress: Progress, mut batch: Batch, work: &Work) -> Result<()> {
        let name = &self.lease.name;
        work.go_on_to(Step::Marking);
        let unmarked = marking::apply(&self.deployment.sql, &self.outboxes, &mut batch.marks).await?;
        work.go_on_to(Step::Storing);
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

    async fn read_orders(&self, protected_topics: Vec<(String, bool)>) -> Result<Orders> {
        let (sql, name) = (&self.deployment.sql, &self.lease.name);
        let query = "SELECT next_publication, trouble,
                (SELECT json_object_agg(name, fault) FROM outboxd.topic WHERE pipeline = $1 AND fault IS NOT NULL)
            FROM outboxd.pipeline WHERE name = $1 AND term = $2";
        let row = sql.query_cached(query, &[name, &self.lease.term]).await?.pop().ok_or_else(replaced)?;
        let trouble = self.metrics.trouble();
        if row.try_get::<_, Option<String>>(1)? != trouble {
            record_trouble(sql, name, Some(self.lease.term), trouble.as_deref()).await?;
        }
        let faults = row.try_get::<_, Option<Json<BTreeMap<String, String>>>>(2)?;
        self.metrics.alarms.set_all(Cause::Topic, faults.into_iter().flat_map(|Json(faults)| faults));
        Ok(Orders {
            parked_requests: parking::store::has_requests(sql, name).await?,
            topic_holds: parking::store::topic_holds(sql, name).await?,
            next_publication_at: row.try_get::<_, Option<Json<NextPublication>>>(0)?.map(|next| next.0.at),
            protected_topics,
        })
    }
}

/// Leaves word for `outboxd status`, unless a process with another `term` is leading. Never waits for the row.
pub(crate) async fn record_trouble(
    sql: &Client,
    pipeline: &str,
    term: Option<i64>,
    trouble: Option<&str>,
) -> Result<()> {
    let update = "UPDATE outboxd.pipeline SET trouble = $3, trouble_at = now() WHERE name = (
        SELECT name FROM outboxd.pipeline p WHERE name = $1 AND (term = $2 OR NOT EXISTS (
            SELECT FROM pg_replication_slots JOIN pg_stat_activity ON pid = p.leader_pid WHERE slot_name = p.slot AND active))
        FOR NO KEY UPDATE SKIP LOCKED)";
    sql.execute(update, &[&pipeline, &term, &trouble]).await?;
    Ok(())
}

async fn begin<'a>(lease: &Lease, sql: &'a mut Client) -> Result<Transaction<'a>> {
    lease.begin(sql).await?.ok_or_else(replaced)
}

/// For a write that nothing is confirmed on, so that its commit need not wait for a synchronous standby.
async fn begin_lightly<'a>(lease: &Lease, sql: &'a mut Client) -> Result<Transaction<'a>> {
    let transaction = begin(lease, sql).await?;
    transaction.batch_execute("SET LOCAL synchronous_commit = off").await?;
    Ok(transaction)
}

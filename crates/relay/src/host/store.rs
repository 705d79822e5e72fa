//! The leader's connection: it joins the store with the user's tables.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_checkpoint::Lease;
use outboxd_config::Config;
use outboxd_connect::Sql;
use outboxd_decoder::{Lsn, System};
use outboxd_engine::alarms::Alarms;
use outboxd_engine::parking::{ParkedIndex, StoredEvent};
use outboxd_engine::{KnownTopic, LeaderStore, Mark, Metrics, Place, Requests, State, Write};
use outboxd_source::guard::{Breach, CatalogVersion, Fingerprint};
use outboxd_source::{Outboxes, marking, slot};
use tokio_util::task::AbortOnDropHandle;

use crate::delivered::Context;
use crate::{Deployment, chores, pending_marks};

/// What it takes to check a fingerprint and to act on a breach.
#[derive(Clone)]
pub(super) struct Guards {
    config: Arc<Config>,
    lease: Lease,
    publication: String,
}

impl Guards {
    pub(super) fn new(deployment: &Deployment, lease: Lease, state: &State) -> Self {
        Self { config: deployment.config.clone(), lease, publication: state.publication.clone() }
    }

    /// Returns the fingerprint with the harmless changes taken in. A silent breach stands until `recover`.
    pub(super) async fn enforce(&self, sql: &Sql, known: &Fingerprint) -> Result<Fingerprint> {
        let outcome = known.verify(sql, &self.config, &self.publication).await?;
        if let Err(Breach::Silent(reason)) = &outcome {
            self.lease.record_gap(sql, reason).await?;
        }
        outcome.map_err(|breach| Error::gap(breach.reason()))
    }
}

pub struct Leader {
    deployment: Deployment,
    guards: Guards,
    outboxes: Outboxes,
    fingerprint: Fingerprint,
    /// The fingerprint that the state holds.
    stored: Fingerprint,
    /// The catalog as the fingerprint was last verified against it.
    verified: Option<CatalogVersion>,
    chores: Option<AbortOnDropHandle<()>>,
}

impl Leader {
    /// Only checkpoints wait for the disk, which flushes the marks before them too. The timeout frees the locks
    /// of a frozen leader. Plain index scans keep each batch small on tables that have outgrown their statistics.
    pub(super) async fn configure(sql: &Sql) -> Result<()> {
        let settings = "SET synchronous_commit = off; SET lock_timeout = '250ms'; SET jit = off;
            SET idle_in_transaction_session_timeout = '15s'; SET enable_seqscan = off; SET enable_bitmapscan = off";
        Ok(sql.batch_execute(settings).await?)
    }

    pub(super) fn new(
        deployment: Deployment,
        guards: Guards,
        outboxes: Outboxes,
        stored: Fingerprint,
    ) -> Self {
        Self {
            deployment,
            guards,
            outboxes,
            fingerprint: stored.clone(),
            stored,
            verified: None,
            chores: None,
        }
    }
}

impl LeaderStore for Leader {
    async fn start_chores(&mut self, state: &State, system: &System, metrics: &Arc<Metrics>) -> Result<()> {
        let (deployment, lease) = (self.deployment.duplicate().await?, self.guards.lease.clone());
        let context = Context::new(deployment, self.outboxes.clone(), lease, system.clone(), metrics.clone());
        self.chores = Some(chores::start(context, &state.slot).await);
        Ok(())
    }

    async fn ensure_leading(&self) -> Result<()> {
        self.guards.lease.ensure_held(&self.deployment.sql).await
    }

    async fn check_guards(&mut self, alarms: &Alarms) -> Result<()> {
        let (sql, Guards { config, publication, .. }) = (&self.deployment.sql, &self.guards);
        slot::ensure_asynchronous(sql, &self.deployment.application_name()).await?;
        let version = self.fingerprint.catalog_version(sql, config, publication).await?;
        if version.is_none() || version != self.verified {
            self.fingerprint = self.guards.enforce(sql, &self.fingerprint).await?;
            self.fingerprint.set_alarms(alarms);
            self.verified = version.filter(|_| self.fingerprint.is_complete());
        }
        Ok(())
    }

    async fn mark(&self, mut marks: Vec<Mark>) -> Result<Vec<Mark>> {
        marking::apply(&self.deployment.sql, &self.outboxes, &mut marks).await
    }

    async fn retry_marks(&self, all: bool, alarms: &Alarms) -> Result<()> {
        pending_marks::retry(&self.deployment, &self.guards.lease, &self.outboxes, all, alarms).await
    }

    async fn write(&mut self, write: Write) -> Result<()> {
        // Nothing is confirmed on these two, so their commits need not wait for a synchronous standby.
        let is_durable = !matches!(write, Write::ForgetParkedAfter(_) | Write::Topics(_));
        let window = self.deployment.replay_slot();
        let leased = self.guards.lease.begin(&mut self.deployment.sql, is_durable).await?;
        match write {
            Write::Checkpoint { .. } if self.fingerprint != self.stored => {
                leased.store_fingerprint(&self.fingerprint.json()).await?;
                self.stored = self.fingerprint.clone();
            }
            Write::SwitchPublication => {
                // The window's older log cannot be read with the new publication, and the chores would reopen it.
                if let Some(chores) = self.chores.take() {
                    chores.abort();
                    let _ = chores.await;
                }
                slot::drop(leased.transaction.client(), &window).await?;
            }
            _ => {}
        }
        leased.write(write).await
    }

    async fn exchange(&self, trouble: Option<String>) -> Result<Requests> {
        self.guards.lease.exchange(&self.deployment.sql, trouble.as_deref()).await
    }

    async fn parked_index(&self) -> Result<ParkedIndex> {
        self.deployment.store().parked_index().await
    }

    async fn parked_page(&self, after: i64, every_row: bool) -> Result<Vec<StoredEvent>> {
        let Self { deployment, outboxes, .. } = self;
        deployment.store().parked_page(after, every_row, deployment.sql.server(), outboxes).await
    }

    async fn parked_places(&self, numbers: RangeInclusive<i64>) -> Result<Vec<Place>> {
        self.deployment.store().parked_places(numbers).await
    }

    async fn topics(&self, names: Option<Vec<String>>) -> Result<HashMap<String, KnownTopic>> {
        self.deployment.store().topics(names.as_deref()).await
    }

    async fn log_end(&self) -> Result<Lsn> {
        slot::log_end(&self.deployment.sql).await
    }
}

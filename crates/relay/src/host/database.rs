//! The connection of a process that stands by, sets up or takes over.

use std::sync::Arc;

use futures_util::FutureExt;
use outboxd_base::{Error, Result};
use outboxd_checkpoint::{Backfill, Lease, Swept, migrations};
use outboxd_decoder::System;
use outboxd_engine::alarms::Alarms;
use outboxd_engine::{Database, Slot, State, Term};
use outboxd_source::guard::Fingerprint;
use outboxd_source::{Feed, Guard, Workers, pruning, slot};

use super::Servers;
use super::links::Connections;
use super::store::{Guards, Leader};
use crate::setup::{self, tables};
use crate::sweep::Sweep;
use crate::{Deployment, delivered};

/// How many milliseconds a process may hold the set-up lock without a word, unless it is setting something up.
/// One that froze or lost its link would otherwise keep every other from leading.
const LOCK_SILENCE: u32 = 15_000;
const NO_LIMIT: u32 = 0;

pub struct Candidate {
    pub(super) deployment: Deployment,
    pub(super) workers: Workers,
}

impl Candidate {
    async fn limit_silence(&self, millis: u32) -> Result<()> {
        Ok(self.deployment.sql.batch_execute(&format!("SET idle_session_timeout = {millis}")).await?)
    }
}

impl Database<Servers> for Candidate {
    fn is_closed(&self) -> bool {
        self.deployment.sql.is_closed()
    }

    fn planned_slot(&self) -> &str {
        self.deployment.planned_slot()
    }

    async fn state(&self) -> Result<Option<State>> {
        self.deployment.store().state().await
    }

    async fn slot(&self, name: &str) -> Result<Option<Slot>> {
        slot::find(&self.deployment.sql, name).await
    }

    async fn system(&self) -> Result<System> {
        self.deployment.system().await
    }

    async fn try_lock(&self) -> Result<bool> {
        self.limit_silence(LOCK_SILENCE).await?;
        self.deployment.store().try_lock().await
    }

    async fn ensure_could_lead(&self) -> Result<()> {
        let outboxes = self.deployment.outboxes().await?;
        let Some(state) = self.deployment.store().state_if_ready().await? else { return Ok(()) };
        tables::Known::load(&self.deployment.sql, &state, &outboxes).await.map(drop)
    }

    async fn set_up(&mut self, id: &str) -> Result<()> {
        let state = self.state().await?;
        if !state.as_ref().is_some_and(|state| state.ready) {
            self.limit_silence(NO_LIMIT).await?;
            setup::first_start(&mut self.deployment, state, id).await?;
        } else if !self.deployment.store().is_upgraded().await? {
            // Nobody is streaming, so no older relay of this pipeline can be surprised by it.
            let remedy =
                "cannot upgrade schema outboxd (its owner can, with what `outboxd init --print-sql` prints)";
            migrations::apply(&mut self.deployment.sql).await.map_err(|error| error.context(remedy))?;
            tracing::info!(version = migrations::LATEST, "upgraded schema outboxd");
        }
        Ok(())
    }

    async fn prepare_tables(&self, state: &State) -> Result<()> {
        let guards = Guards::new(&self.deployment, Lease::inherit(state), state);
        let fingerprint = guards.enforce(&self.deployment.sql, &Fingerprint::stored(state)?).await?;
        let outboxes = self.deployment.outboxes().await?;
        for outbox in outboxes.iter() {
            pruning::ensure_possible(&self.deployment.sql, outbox).await?;
        }
        if !tables::agree(state, &fingerprint, &outboxes) {
            self.limit_silence(NO_LIMIT).await?;
            tables::reconcile(&self.deployment, state, &outboxes).await?;
        }
        delivered::start::record(&self.deployment, state, &outboxes).await
    }

    async fn release_log(&self, slot: &str) -> Result<()> {
        self.workers.release_log(&self.deployment.sql, slot).await
    }

    async fn take_over(self, expected: &State, term: i64, alarms: &Alarms) -> Result<Option<Term<Servers>>> {
        let (deployment, sql) = (&self.deployment, &self.deployment.sql);
        let (outboxes, connection) = (deployment.outboxes().await?, deployment.replication().await?);
        let (system, walsender) = (connection.system().clone(), connection.pid());
        let (names, from) = ((&*expected.slot, &*expected.publication), expected.progress.position);
        let mut log = match Feed::open(sql, connection, names, from, &outboxes, Fingerprint::default()).await
        {
            Err(Error::Transient(_))
                if slot::holder(sql, &expected.slot).await?.is_some_and(|pid| pid != walsender) =>
            {
                return Ok(None);
            }
            log => log?,
        };
        deployment.store().unlock().await?;
        self.limit_silence(NO_LIMIT).await?;
        Leader::configure(sql).await?;
        let slot = slot::find(sql, &expected.slot).await?;
        let claim =
            Lease::claim(deployment.store(), term, system.history.current(), walsender, &process_name())
                .await?;
        // A walsender that fails on the first change has let go of the slot before we could claim the state.
        let Some((lease, state)) = claim else { return Err(log.into_failure().await) };

        let guards = Guards::new(deployment, lease.clone(), &state);
        let for_log = guards.clone();
        let guard: Guard = Box::new(move |sql, known| {
            let guards = for_log.clone();
            async move { guards.enforce(sql, known).await }.boxed()
        });
        log.lead(&state, guard, self.workers)?;
        let chunks =
            Swept::new(log.catalog().clone(), &state.name, outboxes.stored_names(), outboxes.clone()).await?;
        let sweeper = Sweep::new(deployment, lease.clone(), &outboxes, &state.publication, alarms.clone());
        let links = Arc::new(Connections::new(deployment, lease, &log));
        let rows = state.progress.backfill..state.backfill_total;
        let backfill = Backfill::new(sql.server(), &state.name, outboxes.clone(), rows);
        let store = Leader::new(self.deployment, guards, outboxes, Fingerprint::stored(&state)?);
        Ok(Some(Term { state, slot, system, store, links, log, backfill, chunks, sweeper }))
    }
}

fn process_name() -> String {
    let host = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/proc/sys/kernel/hostname"));
    format!("{}:{}", host.unwrap_or_default().trim(), std::process::id())
}

//! The connection of a process that stands by, sets up or takes over.

use std::sync::Arc;

use futures_util::FutureExt;
use outboxd_base::{Error, Result};
use outboxd_checkpoint::{Backfill, Lease, migrations};
use outboxd_decoder::System;
use outboxd_engine::{Database, Slot, State, Term};
use outboxd_source::guard::Fingerprint;
use outboxd_source::{Feed, Guard, pruning, slot};

use super::Servers;
use super::links::Connections;
use super::store::{Guards, Leader};
use crate::setup::{self, tables};
use crate::{Deployment, delivered};

/// How many milliseconds a process may hold the set-up lock without a word, unless it is setting something up.
/// One that froze or lost its link would otherwise keep every other from leading.
const LOCK_SILENCE: u32 = 15_000;
const NO_LIMIT: u32 = 0;

pub struct Candidate(pub(super) Deployment);

impl Candidate {
    async fn limit_silence(&self, millis: u32) -> Result<()> {
        Ok(self.0.sql.batch_execute(&format!("SET idle_session_timeout = {millis}")).await?)
    }
}

impl Database<Servers> for Candidate {
    fn is_closed(&self) -> bool {
        self.0.sql.is_closed()
    }

    fn planned_slot(&self) -> &str {
        self.0.planned_slot()
    }

    async fn state(&self) -> Result<Option<State>> {
        self.0.store().state().await
    }

    async fn slot(&self, name: &str) -> Result<Option<Slot>> {
        slot::find(&self.0.sql, name).await
    }

    async fn system(&self) -> Result<System> {
        self.0.system().await
    }

    async fn try_lock(&self) -> Result<bool> {
        self.limit_silence(LOCK_SILENCE).await?;
        self.0.store().try_lock().await
    }

    async fn ensure_could_lead(&self) -> Result<()> {
        let outboxes = self.0.outboxes().await?;
        let Some(state) = self.0.store().state_if_ready().await? else { return Ok(()) };
        tables::Known::load(&self.0.sql, &state, &outboxes).await.map(drop)
    }

    async fn set_up(&mut self, id: &str) -> Result<()> {
        let state = self.state().await?;
        if !state.as_ref().is_some_and(|state| state.ready) {
            self.limit_silence(NO_LIMIT).await?;
            setup::first_start(&mut self.0, state, id).await?;
        } else if !self.0.store().is_upgraded().await? {
            // Nobody is streaming, so no older relay of this pipeline can be surprised by it.
            let remedy =
                "cannot upgrade schema outboxd (its owner can, with what `outboxd init --print-sql` prints)";
            migrations::apply(&mut self.0.sql).await.map_err(|error| error.context(remedy))?;
            tracing::info!(version = migrations::LATEST, "upgraded schema outboxd");
        }
        Ok(())
    }

    async fn prepare_tables(&self, state: &State) -> Result<()> {
        let guards = Guards::new(&self.0, Lease::inherit(state), state);
        let fingerprint = guards.enforce(&self.0.sql, &Fingerprint::stored(state)?).await?;
        let outboxes = self.0.outboxes().await?;
        for outbox in outboxes.iter() {
            pruning::ensure_possible(&self.0.sql, outbox).await?;
        }
        if !tables::agree(state, &fingerprint, &outboxes) {
            self.limit_silence(NO_LIMIT).await?;
            tables::reconcile(&self.0, state, &outboxes).await?;
        }
        delivered::start::record(&self.0, state, &outboxes).await
    }

    async fn take_over(self, expected: &State, term: i64) -> Result<Option<Term<Servers>>> {
        let (deployment, sql) = (&self.0, &self.0.sql);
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
        log.lead(&state, guard)?;
        let links = Arc::new(Connections::new(deployment, lease, &log));
        let rows = state.progress.backfill..state.backfill_total;
        let backfill = Backfill::new(sql.server(), &state.name, outboxes.clone(), rows);
        let store = Leader::new(self.0, guards, outboxes, Fingerprint::stored(&state)?);
        Ok(Some(Term { state, slot, system, store, links, log, backfill }))
    }
}

fn process_name() -> String {
    let host = std::env::var("HOSTNAME").or_else(|_| std::fs::read_to_string("/proc/sys/kernel/hostname"));
    format!("{}:{}", host.unwrap_or_default().trim(), std::process::id())
}

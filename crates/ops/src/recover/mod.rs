//! Closes a gap: resumes the stream at a new position, and stages what lies before it as a backfill.
//!
//! ```text
//!  stored position                       new position
//!        |------------- missed ---------------|------- the slot, as usual
//!           what an old slot can still give and, unless that is all,
//!           the rows in the tables at the new position's snapshot
//! ```
//!
//! The gap is recorded first. One transaction stages the events and stores the new position. Before that
//! commits, the gap stands and no readable slot is touched. So an interrupted recovery can start over.

mod diagnosis;
mod estimate;
mod log;
mod merge;
mod missed;
mod publish;
mod selection;

use std::sync::Arc;

pub use estimate::Estimate;
use futures_util::future::LocalBoxFuture;
use outboxd_base::{Error, Gap, Result};
use outboxd_checkpoint::{Recovered, Sample, Store, migrations};
use outboxd_config::Config;
use outboxd_decoder::{Lsn, System};
use outboxd_engine::{Slot, State};
use outboxd_relay::Deployment;
use outboxd_relay::setup::tables::Known;
use outboxd_replication::{Connection, CreatedSlot};
use outboxd_source::guard::Fingerprint;
use outboxd_source::ids::{self, Clash};
use outboxd_source::{Outboxes, checks, publication, slot};
pub use publish::{Published, publish};
use serde::Serialize;

use self::diagnosis::Diagnosis;
use self::log::OldSlot;
use self::selection::Selection;

/// A gap, with the right to close it. No relay leads until this is dropped.
pub struct Recovery {
    pub gap: Gap,
    deployment: Deployment,
    state: State,
    system: System,
    /// The publication and the tables have sent every row to the stream.
    guards_hold: bool,
    outboxes: Outboxes,
    known: Known,
    selection: Selection,
}

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    pub reason: String,
    pub slot: String,
    pub slot_created: bool,
    pub publication_mended: bool,
    /// Where the stream resumes.
    pub position: Lsn,
    /// Rows staged from the tables. Some may have been sent before.
    pub from_tables: u64,
    /// Events staged from an old slot: all if it holds all, or else those that the tables do not have.
    pub from_log: u64,
    /// Rows left out because they are parked or were dropped.
    pub left_out: u64,
    /// Where the staged events begin in the backfill.
    #[serde(skip)]
    first_row: u64,
    /// What cannot be known, in sentences.
    pub unknown: Vec<String>,
}

impl Recovery {
    /// `None` if there is no gap. Changes nothing. `only` is an SQL condition that narrows the rows to publish.
    pub async fn prepare(deployment: Deployment, only: Option<&str>) -> Result<Option<Self>> {
        let Some(Diagnosis { gap, state, system, guards_hold }) = Diagnosis::make(&deployment).await? else {
            return Ok(None);
        };
        let outboxes = deployment.outboxes().await?;
        let known = Known::load(&deployment.sql, &state, &outboxes).await?;
        for (outbox, table) in outboxes.tables() {
            if !known.fingerprint.tables.contains_key(&table.name) {
                checks::ensure_pending_is_known(&deployment.sql, outbox).await?;
            }
        }
        let selection = Selection::new(&deployment, &state, &system, &known.fingerprint, only).await?;
        Ok(Some(Self { gap, deployment, state, system, guards_hold, outboxes, known, selection }))
    }

    /// Refuses ids that other events have, since an inbox would drop what is published under them.
    pub async fn ensure_ids_are_unique(&self) -> Result<()> {
        let Self { deployment, state, outboxes, .. } = self;
        let mut faults: Vec<_> =
            ids::clashes(&deployment.sql, outboxes).await?.iter().map(Clash::to_string).collect();
        // In another cluster every sequence is a new one, and a restore has kept its value.
        if self.system.id == state.system_id {
            faults.extend(ids::reuses(&deployment.sql, state, outboxes).await?);
        }
        match faults.first() {
            Some(fault) => {
                Err(Error::Config(format!("{fault}. If no consumer can be misled, pass --keep-ids")))
            }
            None => Ok(()),
        }
    }

    /// Leaves the pipeline ready to run, with the missed events first in line.
    pub async fn stage(mut self) -> Result<Report> {
        if !self.deployment.store().is_upgraded().await? {
            migrations::apply(&mut self.deployment.sql).await?;
        }
        let Self { deployment, state, outboxes, known, .. } = &self;
        let Deployment { sql, name, .. } = deployment;
        checks::ensure_logical(sql).await?;
        slot::ensure_asynchronous(sql, &deployment.application_name()).await?;
        deployment.store().begin_recovery(&self.gap.reason).await?;

        let publication_mended = !state.publication_adopted
            && publication::mend(sql, &state.publication, outboxes, &known.fingerprint).await?;
        let fingerprint = deployment.ensure_published(&state.publication).await?;
        let sample = Sample::take(sql).await?;
        slot::end_two_phase(sql, &state.slot).await?;
        let old_slot = OldSlot::choose(deployment, state, &self.system).await?;
        let mut connection = deployment.replication().await?;
        let (slot, slot_created, start) = self.new_position(&mut connection).await?;
        let position = start.consistent_point;
        let stream_had_every_row = self.stream_had_every_row().await?;

        let mut writer = deployment.duplicate().await?;
        let transaction = writer.sql.transaction().await?;
        transaction.batch_execute("SET LOCAL synchronous_commit = on").await?;
        let store = Store { sql: transaction.client(), name };
        store.rename_outboxes(&known.renamed).await?;
        store.abandon_swept().await?;
        if !self.selection.backfill_is_whole {
            store.abandon_backfill().await?;
        }
        // Unless this is unattended, a person has had the ids checked, or has chosen to keep them.
        store.forget_transactions(!self.gap.failover).await?;
        let (counts, log_is_whole) =
            self.stage_missed(store, old_slot.as_ref(), stream_had_every_row, &start, &fingerprint).await?;
        store.restart_at(connection.system(), position, &fingerprint.json(), sample).await?;
        let staged = state.backfill_total..state.backfill_total + counts.from_tables + counts.from_log;
        if !staged.is_empty() {
            let recovered = Recovered { at: deployment.now().await?, position, kept: Some(staged.clone()) };
            store.set_recovered(&recovered).await?;
        }
        let log_has_every_row = log_is_whole && stream_had_every_row;
        if log_has_every_row {
            transaction.commit().await?;
        } else {
            // The replay window has a hole, so it must go before the gap does. But until the commit, it may
            // be all that holds some events.
            store.set_gap(Some(&self.gap.reason)).await?;
            store.raise_window_floor().await?;
            transaction.commit().await?;
            slot::drop(sql, &deployment.replay_slot()).await?;
            deployment.store().set_gap(None).await?;
        }
        // The relay would skip this much by itself, but a replay window copied from the slot would not.
        if !slot_created && let Err(error) = slot::advance(sql, &slot, position).await {
            tracing::warn!(slot, %error, "cannot advance the slot; the relay will");
        }

        Ok(Report {
            reason: self.gap.reason.clone(),
            slot,
            slot_created,
            publication_mended,
            position,
            from_tables: counts.from_tables,
            from_log: counts.from_log,
            left_out: counts.left_out,
            first_row: staged.start,
            unknown: self.unknown(log_is_whole, log_has_every_row, &fingerprint),
        })
    }

    /// Looks again, since the diagnosis may be minutes old and did not follow a table to its new name.
    async fn stream_had_every_row(&self) -> Result<bool> {
        let Self { deployment: Deployment { sql, config, .. }, state, known, .. } = self;
        Ok(self.guards_hold && known.fingerprint.verify(sql, config, &state.publication).await?.is_ok())
    }

    /// A position and its snapshot, with the slot that serves from there and whether that is new. A slot
    /// that still works is kept, since it has to outlive the staging of its events.
    async fn new_position(&self, connection: &mut Connection) -> Result<(String, bool, CreatedSlot)> {
        let Deployment { sql, name, .. } = &self.deployment;
        let mut slot = self.state.slot.clone();
        match slot::find(sql, &slot).await? {
            Some(old) if log::is_readable(&old, &self.system) => {
                slot::make_failover(&self.deployment.sql, &slot, &self.deployment.application_name()).await?;
                return Ok((slot, false, slot::create_temporary(&self.deployment.sql, connection).await?));
            }
            // As beside the database that this one was copied from.
            Some(Slot { usable_here: false, .. }) => {
                let database = "SELECT oid FROM pg_database WHERE datname = current_database()";
                slot = format!("{name}_{}", sql.query_one_scalar::<u32, _>(database, &[]).await?);
            }
            _ => slot::drop(sql, &slot).await?,
        }
        self.deployment.store().set_own_slot(&slot).await?;
        let created = slot::create(&self.deployment.sql, connection, &slot).await?;
        Ok((slot, true, created))
    }

    fn unknown(&self, log_is_whole: bool, log_has_every_row: bool, now: &Fingerprint) -> Vec<String> {
        let since = self.state.stored_at.strftime("%F %T UTC");
        let mut unknown = Vec::new();
        if self.outboxes.tables().next().is_some() && !log_has_every_row {
            unknown.push(format!(
                "A row that was written after {since} and has been deleted since may have left no trace. Its event is lost."
            ));
        }
        if self.outboxes.iter().any(|outbox| outbox.table.is_none()) && !log_is_whole {
            unknown.push(format!(
                "Messages have no table, so some that were emitted after {since} may be lost."
            ));
        }
        for (name, table) in &now.tables {
            if let (Some(filter), Some(before)) = (&table.filter, self.known.fingerprint.tables.get(name))
                && before.filter != table.filter
            {
                unknown.push(format!(
                    "The publication has a new filter on {name}. Only rows with {filter} are published."
                ));
            }
        }
        let (timeline, history) = (self.state.timeline, &self.system.history);
        if self.system.id != self.state.system_id {
            unknown.push(format!(
                "What the old cluster committed after it was copied, at about {since}, is not here."
            ));
        } else if let Some(end) = history.shared_until(timeline).filter(|_| timeline != history.current()) {
            unknown.push(format!(
                "Kafka may hold events that the new primary lost: those whose outboxd-position lies on timeline \
                 {timeline} at or past {end}."
            ));
        }
        unknown
    }
}

/// What `postgres.auto_recover` does. Any other kind of gap stays for a person.
pub fn after_failover(config: Arc<Config>) -> LocalBoxFuture<'static, Result<()>> {
    Box::pin(async {
        let Some(recovery) = Recovery::prepare(Deployment::connect(config).await?, None).await? else {
            return Ok(());
        };
        if !recovery.gap.failover {
            return Err(recovery.gap.into());
        }
        let Report { slot, position, from_tables, from_log, unknown, .. } = recovery.stage().await?;
        tracing::warn!(slot, %position, events = from_tables + from_log, "recovered. {}", unknown.join(" "));
        Ok(())
    })
}

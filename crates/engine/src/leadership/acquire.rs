//! Becoming the leader, and making sure that the slot continues the stored position.

use std::time::Duration;

use outboxd_base::{Error, Result, Runtime};
use outboxd_decoder::System;

use super::{Carryover, Engine, Reservation, Session};
use crate::exactly_once::report_lost_events;
use crate::{Database, Host, Role, State};

const STANDBY_POLL: Duration = Duration::from_millis(250);
/// For steps that take moments, unless the link to Postgres has died.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);

impl<H: Host> Engine<H> {
    /// Stands by until the slot is free, and takes it. `None` if another process was quicker.
    ///
    /// Kafka comes first, so that a relay which cannot reach it neither creates a slot nor takes one.
    pub(super) async fn acquire(
        &self,
        carryover: &mut Carryover,
        reservation: Option<Reservation<H>>,
    ) -> Result<Option<Session<H>>> {
        let (mut database, receipts) = match reservation.filter(|(database, _)| !database.is_closed()) {
            Some((database, receipts)) => (database, Some(receipts)),
            None => (self.host.connect().await?, None),
        };
        let (id, slot_name) = match Self::promptly(database.state()).await? {
            Some(state) => (state.id, state.slot),
            None => (format!("{:016x}", H::Runtime::random()), database.planned_slot().to_owned()),
        };
        let producer = self.host.connect_kafka(None).await?;
        self.stand_by(&database, &slot_name, receipts.is_some(), carryover).await?;

        database.set_up(&id).await?;
        let slot = Self::promptly(database.slot(&slot_name)).await?;
        let is_expected = |state: &State| state.ready && state.id == id && state.slot == slot_name;
        let Some(state) = Self::promptly(database.state()).await?.filter(is_expected) else {
            return Ok(None);
        };
        let system = Self::promptly(database.system()).await?;
        report_failover(&state, &system, carryover);
        state.ensure_continuous(slot.as_ref(), &system)?;
        database.prepare_tables(&state).await?;
        database.release_log(&slot_name).await?;

        // A random term is never one that was used before, not even in a restored database.
        let number = (H::Runtime::random() >> 1).max(1) as i64;
        let Some(term) = Self::promptly(database.take_over(&state, number, &self.metrics.alarms)).await?
        else {
            return Ok(None);
        };
        // Only now can nobody else move the slot.
        term.state.ensure_continuous(term.slot.as_ref(), &term.system)?;
        let follows_itself = carryover.term.replace(number) == Some(state.term);
        if !follows_itself {
            // Another leader may have parked those records meanwhile.
            carryover.precautions.forget_refusals();
        }
        let receipts = receipts.filter(|_| follows_itself).unwrap_or_default();
        Ok((term.state.publication == state.publication).then_some(Session {
            term,
            producer,
            follows_itself,
            receipts,
        }))
    }

    /// Returns holding the set-up lock, with the slot free a moment ago.
    async fn stand_by(
        &self,
        database: &H::Database,
        slot: &str,
        has_lock: bool,
        carryover: &mut Carryover,
    ) -> Result<()> {
        let is_free = async || {
            let in_use =
                database.slot(slot).await?.is_some_and(|it| it.usable_here && it.active_pid.is_some());
            Ok(!in_use && (has_lock || database.try_lock().await?))
        };
        while !Self::promptly(is_free()).await? {
            if self.metrics.role() != Role::Standby && !has_lock {
                // A mistake should show now, not at the takeover.
                database.ensure_could_lead().await?;
                self.metrics.set_role(Role::Standby);
                self.metrics.set_trouble(None);
                carryover.has_worked = true;
                tracing::info!(slot, "standing by");
            }
            H::Runtime::sleep(STANDBY_POLL).await;
        }
        Ok(())
    }

    async fn promptly<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = || Error::Transient(format!("Postgres did not answer within {STEP_TIMEOUT:?}"));
        H::Runtime::timeout(STEP_TIMEOUT, step).await.ok_or_else(silent)?
    }
}

fn report_failover(state: &State, system: &System, carryover: &mut Carryover) {
    let timeline = system.history.current();
    let shared_until = |ancestor| system.history.shared_until(ancestor).filter(|_| ancestor != timeline);
    match carryover
        .sent
        .take_if(|(sent_on, _)| *sent_on != timeline)
        .and_then(|(on, lsn)| Some((lsn, shared_until(on)?)))
    {
        Some((sent, shared)) if sent >= shared => report_lost_events(sent, shared),
        _ => {
            if let Some(switch_point) = shared_until(state.timeline) {
                tracing::warn!(
                    timeline,
                    %switch_point,
                    "Postgres has failed over; any record of the old timeline past the switch point is one that the database has lost"
                );
            }
        }
    }
}

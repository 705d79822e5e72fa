//! What the relay needs of Postgres.

use outboxd_base::Result;
use outboxd_engine::State;
use outboxd_engine::alarms::Alarm;
use outboxd_relay::setup::checks::{ensure_startable, ensure_state_is_private};
use outboxd_relay::setup::privileges::{ensure_may_create, ensure_owned, ensure_state_is_writable};
use outboxd_relay::setup::tables::Known;
use outboxd_relay::window::{self, Closed, Window};
use outboxd_relay::{Deployment, Vitals};
use outboxd_source::guard::Fingerprint;
use outboxd_source::{Outbox, checks, ids, publication, slot};

use super::{Findings, Verdict, tables};
use crate::survey::{ensure_intact, ensure_no_gap};

/// What the checks of Kafka build on.
#[derive(Default)]
pub(super) struct Resolved {
    pub(super) state: Option<State>,
    /// Those that can be read and routed.
    pub(super) outboxes: Vec<Outbox>,
}

pub(super) async fn check(deployment: &Deployment, findings: &mut Findings) -> Resolved {
    let sql = &deployment.sql;
    findings.test("wal_level", checks::ensure_logical(sql).await, "logical");
    let system = deployment.system().await;
    let system = findings.test("replication", system, "the role may replicate, and a WAL sender is free");
    findings.require("replication", slot::ensure_asynchronous(sql, &deployment.application_name()).await);

    let mut outboxes = Vec::new();
    for config in &deployment.config.outboxes {
        let Some(outbox) = findings.require("outbox", deployment.outbox(config).await) else {
            continue;
        };
        let works = checks::ensure_fit(sql, &outbox).await;
        if findings.test("outbox", works, format!("the mapping fits {}", outbox.name)).is_some() {
            let advice = tables::advise(sql, &outbox, findings).await;
            findings.require("outbox", advice);
            outboxes.push(outbox);
        }
    }

    if findings.require("privileges", ensure_state_is_writable(deployment).await).is_none() {
        return Resolved { state: None, outboxes };
    }
    let Some(state) = findings.require("state", deployment.store().state().await) else {
        return Resolved { state: None, outboxes };
    };
    let slot_name = state.as_ref().map_or(deployment.planned_slot(), |state| &state.slot);
    let room = count_slots(deployment, slot_name, findings).await;
    findings.require("slots", room);
    let outcome = match &state {
        Some(state) if state.ready => later_start(deployment, state, system.is_some(), findings).await,
        interrupted => first_start(deployment, interrupted.as_ref(), &outboxes, findings).await,
    };
    findings.require("outbox", outcome);
    let ids = check_ids(deployment, state.as_ref(), findings).await;
    findings.require("ids", ids);
    Resolved { state, outboxes }
}

async fn first_start(
    deployment: &Deployment,
    interrupted: Option<&State>,
    outboxes: &[Outbox],
    findings: &mut Findings,
) -> Result<()> {
    let sql = &deployment.sql;
    let (slot_name, name) = (deployment.planned_slot(), deployment.planned_publication());
    let has_publication = publication::exists(sql, name).await?;
    findings.require("privileges", ensure_may_create(deployment, has_publication).await);
    if has_publication {
        let complete = deployment.ensure_published(name).await;
        findings.test("publication", complete, format!("the first start adopts publication {name}"));
    } else {
        let fingerprint = deployment.fingerprint(name).await?;
        fingerprint.unlogged().for_each(|fault| findings.fault("outbox", fault));
        for outbox in outboxes {
            findings.require("privileges", ensure_owned(deployment, outbox).await);
        }
    }
    findings.require("publication", ensure_state_is_private(deployment).await);

    let slot = slot::find(sql, slot_name).await?;
    let ours = interrupted.is_some_and(|state| state.slot == slot_name && !state.slot_adopted);
    if !ours || slot.is_none() {
        let outboxes = deployment.outboxes().await?;
        let verb = if slot.is_some() { "adopts" } else { "creates" };
        let startable = ensure_startable(deployment, &outboxes, slot.as_ref()).await;
        findings.test("first start", startable, format!("it {verb} slot {slot_name}"));
    }
    Ok(())
}

async fn later_start(
    deployment: &Deployment,
    state: &State,
    may_replicate: bool,
    findings: &mut Findings,
) -> Result<()> {
    let (sql, name) = (&deployment.sql, &state.publication);
    if may_replicate {
        let continuous = ensure_no_gap(deployment).await;
        findings.test("slot", continuous, format!("{} continues from the stored position", state.slot));
    }
    // A stopped relay's alarms may be out of date, and must not fail the check that comes before a start.
    let is_led = Vitals::read(sql, state).await?.reader == Some(deployment.application_name());
    for Alarm { cause, message } in Alarm::stored(state) {
        findings.add(
            if is_led && cause.is_fault() { Verdict::Fault } else { Verdict::Advice },
            "relay",
            message,
        );
    }
    match window::status(deployment, state).await? {
        Window::Open(reach) => {
            let since = reach.since.map_or(reach.from.to_string(), |since| format!("{since:.0}"));
            findings.ok("replay", format!("the window reaches back to {since}"));
        }
        Window::Closed(off @ Closed::Off) => findings.ok("replay", off.to_string()),
        Window::Closed(why) => findings.advise("replay", why.to_string()),
    }
    let intact = ensure_intact(deployment, state).await;
    let Some(known) = findings.test("publication", intact, format!("{name} carries every insert")) else {
        return Ok(());
    };
    let outboxes = deployment.outboxes().await?;
    findings.require("outbox", Known::load(sql, state, &outboxes).await);
    for (outbox, table) in outboxes.tables() {
        if known.tables.values().any(|watched| watched.oid == table.oid) {
            continue;
        }
        findings.require("outbox", checks::ensure_pending_is_known(sql, outbox).await);
        if state.publication_adopted {
            findings.require("publication", deployment.ensure_published(name).await);
        } else if deployment.fingerprint(name).await?.faults(name).next().is_some() {
            findings.require("privileges", ensure_owned(deployment, outbox).await);
        }
    }
    Ok(())
}

async fn check_ids(deployment: &Deployment, state: Option<&State>, findings: &mut Findings) -> Result<()> {
    let sql = &deployment.sql;
    // An outbox that does not resolve has been reported already.
    let Ok(outboxes) = deployment.outboxes().await else { return Ok(()) };
    let known = state.map(Fingerprint::stored).transpose()?.unwrap_or_default();
    if findings.require("ids", ids::ensure_no_clash(sql, &outboxes, &known).await).is_some() {
        ids::clashes(sql, &outboxes).await?.iter().for_each(|clash| findings.fault("ids", clash.to_string()));
    }
    if let Some(state) = state {
        ids::reuses(sql, state, &outboxes).await?.into_iter().for_each(|reuse| findings.fault("ids", reuse));
    }
    ids::advice(sql, &outboxes).await?.into_iter().for_each(|advice| findings.advise("ids", advice));
    Ok(())
}

async fn count_slots(deployment: &Deployment, main: &str, findings: &mut Findings) -> Result<()> {
    let query = "SELECT current_setting('max_replication_slots')::bigint, count(*),
        count(*) FILTER (WHERE slot_name = $1), count(*) FILTER (WHERE slot_name = $2) FROM pg_replication_slots";
    let row = deployment.sql.query_one(query, &[&main, &deployment.replay_slot()]).await?;
    let number = |index| row.try_get::<_, i64>(index);
    let (limit, used, keeps_window) = (number(0)?, number(1)?, !window::is_off(deployment));
    let needed = used + 1 - number(2)?;
    // `replay`, `status` and `teardown` borrow one for a while.
    let wanted = needed + i64::from(keeps_window) * (1 - number(3)?) + 1;
    let remedy = format!(
        "drop an unused slot, or run ALTER SYSTEM SET max_replication_slots = {wanted} and restart Postgres"
    );
    if limit < needed {
        findings.fault("slots", format!("all {limit} replication slots are in use; {remedy}"));
    } else if limit < wanted {
        let lack = "too few are free for the replay window and for commands that borrow one";
        findings
            .advise("slots", format!("{used} of {limit} replication slots are in use, so {lack}; {remedy}"));
    } else {
        findings.ok("slots", format!("{used} of {limit} in use"));
    }
    Ok(())
}

//! Replication slots, and whether ours still continues the stored position.

use outboxd_checkpoint::{State, read_lsn};
use outboxd_connect::{quote_ident, quote_literal};
use outboxd_decoder::{Connection, Lsn, System};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::{Deployment, Error, Gap, Result};

/// Begins the reason for a gap that a failover alone explains, also once that has been stored.
const AFTER_FAILOVER: &str = "after a failover";
const NO_FREE_SLOT: &str = "53400";

#[derive(Debug, Clone)]
pub struct Slot {
    /// A pgoutput slot of this database. Slot names are shared by the whole cluster.
    pub usable_here: bool,
    pub active_pid: Option<i32>,
    /// `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    /// The oldest log that it holds.
    pub restart: Option<Lsn>,
    /// Why Postgres has invalidated it.
    pub lost: Option<String>,
    /// Bytes of log that can still be written before it is invalidated; `None` without a limit.
    pub margin: Option<i64>,
    pub failover: bool,
    /// It sends a transaction when that is prepared, although it may still be rolled back.
    pub two_phase: bool,
}

impl Slot {
    pub async fn find(sql: &Client, name: &str) -> Result<Option<Self>> {
        // The JSON form serves for columns that older versions lack.
        let query = "SELECT coalesce(database = current_database() AND plugin = 'pgoutput', false), active_pid,
                confirmed_flush_lsn, restart_lsn,
                coalesce(to_jsonb(s) ->> 'invalidation_reason', CASE wal_status WHEN 'lost' THEN 'wal_removed' END),
                safe_wal_size, coalesce(to_jsonb(s) ->> 'failover' = 'true', false), two_phase
            FROM pg_replication_slots s WHERE slot_name = $1";
        let Some(row) = sql.query_typed_opt(query, &[(&name, Type::TEXT)]).await? else { return Ok(None) };
        Ok(Some(Self {
            usable_here: row.try_get(0)?,
            active_pid: row.try_get(1)?,
            confirmed: read_lsn(&row, "confirmed_flush_lsn")?,
            restart: read_lsn(&row, "restart_lsn")?,
            lost: row.try_get(4)?,
            margin: row.try_get(5)?,
            failover: row.try_get(6)?,
            two_phase: row.try_get(7)?,
        }))
    }
}

/// A temporary slot. It lasts as long as its connection.
pub(crate) struct SlotCopy {
    pub(crate) name: String,
    pub(crate) from: Lsn,
    pub(crate) connection: Connection,
}

impl SlotCopy {
    pub(crate) async fn take(deployment: &Deployment, source: &str) -> Result<Self> {
        let mut connection = Connection::open(deployment.sql.server(), "outboxd-replay").await?;
        let name = format!("outboxd_temporary_{}", connection.pid());
        let copy = format!(
            "SELECT lsn FROM pg_copy_logical_replication_slot({}, '{name}', true)",
            quote_literal(source)
        );
        let row = connection.query(&copy).await.map_err(|error| match error.code() {
            Some(NO_FREE_SLOT) => Error::Failed(
                "reading the log takes a temporary replication slot, and none is free; raise max_replication_slots"
                    .into(),
            ),
            _ => Error::from(error).context(format!("cannot copy replication slot {source}")),
        })?;
        let from = row.first().and_then(|lsn| lsn.as_ref()?.parse().ok());
        let from = from.ok_or_else(|| Error::Transient(format!("slot {source} has no position yet")))?;
        Ok(Self { name, from, connection })
    }
}

/// Does nothing if there is no such slot, and fails if it is in use.
pub(crate) async fn drop(sql: &Client, name: &str) -> Result<()> {
    let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
        WHERE slot_name = $1 AND database = current_database()";
    sql.execute(drop, &[&name]).await?;
    Ok(())
}

/// From Postgres 17 on, has a slot that someone else created copied to standbys. Waits while it is in use.
pub(crate) async fn make_failover(deployment: &Deployment, name: &str) -> Result<()> {
    let stays_behind = Slot::find(&deployment.sql, name).await?.is_some_and(|slot| !slot.failover);
    if stays_behind && deployment.sql.version() >= 170000 {
        let alter = format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", quote_ident(name));
        deployment.replication().await?.query(&alter).await?;
    }
    Ok(())
}

/// Replaces a slot that has `two_phase` set with a copy, which holds the same log and does not inherit that.
pub(crate) async fn end_two_phase(sql: &Client, name: &str) -> Result<()> {
    let slot = Slot::find(sql, name).await?;
    if slot.is_some_and(|slot| slot.two_phase && slot.usable_here && slot.lost.is_none()) {
        // Postgres runs a block to its end even if this process dies, so the log is always held by a slot.
        let replace = format!(
            "DO $$ DECLARE copy text := 'outboxd_temporary_' || pg_backend_pid(); BEGIN
                PERFORM pg_copy_logical_replication_slot({name}, copy, true);
                PERFORM pg_drop_replication_slot({name});
                PERFORM pg_copy_logical_replication_slot(copy, {name}, false);
                PERFORM pg_drop_replication_slot(copy);
             END $$",
            name = quote_literal(name)
        );
        let replaced = sql.batch_execute(&replace).await;
        replaced
            .map_err(|error| Error::from(error).context(format!("cannot replace replication slot {name}")))?;
    }
    Ok(())
}

/// The pipeline's slot, state and cluster, read in the order that [`ensure_continuous`] needs.
pub(crate) async fn survey(deployment: &Deployment) -> Result<(Option<Slot>, State, System)> {
    let slot = Slot::find(&deployment.sql, &deployment.ready_state().await?.slot).await?;
    Ok((slot, deployment.ready_state().await?, deployment.system().await?))
}

/// Checks that streaming from the stored position misses nothing. Postgres checks none of this, and
/// would skip ahead silently.
///
/// Read `slot` first, then `state`, then `system`: a running leader only moves each of them forward.
pub(crate) fn ensure_continuous(slot: Option<&Slot>, state: &State, system: &System) -> Result<(), Gap> {
    let (name, stored) = (&state.slot, state.progress.position.lsn);
    let gap = |reason: String| Err(Gap { reason, failover: false });
    if let Some(reason) = &state.gap {
        return Err(Gap { reason: reason.clone(), failover: reason.starts_with(AFTER_FAILOVER) });
    }
    if system.id != state.system_id {
        return gap(format!(
            "this is another Postgres cluster (system id {}, not {}), as after a restore from a dump or a major upgrade",
            system.id, state.system_id
        ));
    }
    let timeline = system.history.current();
    if system.history.shared_until(state.timeline).is_none_or(|until| stored > until) {
        return gap(format!(
            "timeline {timeline} does not continue from {stored} on timeline {}",
            state.timeline
        ));
    }
    let reason = match slot {
        None => format!("replication slot {name} does not exist"),
        Some(Slot { usable_here: false, .. }) => {
            format!("replication slot {name} belongs to another database or plug-in")
        }
        Some(Slot { lost: Some(why), .. }) => {
            format!("Postgres has invalidated replication slot {name} ({why})")
        }
        Some(Slot { confirmed: Some(confirmed), .. }) if *confirmed > stored => format!(
            "replication slot {name} stands at {confirmed}, past the stored position {stored}: \
             it was recreated, advanced or read by another program"
        ),
        Some(Slot { two_phase: true, .. }) => {
            format!("replication slot {name} has two_phase set, so it sends transactions before they commit")
        }
        Some(_) => return Ok(()),
    };
    match timeline == state.timeline {
        true => gap(reason),
        false => {
            Err(Gap { reason: format!("{AFTER_FAILOVER} to timeline {timeline}, {reason}"), failover: true })
        }
    }
}

/// As a synchronous standby, the relay would make the application's commits wait for Kafka.
pub(crate) async fn ensure_asynchronous(sql: &Client, application_name: &str) -> Result<()> {
    let row = sql.query_typed_one("SELECT current_setting('synchronous_standby_names')", &[]).await?;
    let names: &str = row.try_get(0)?;
    let matches = |name: &str| name == "*" || name.eq_ignore_ascii_case(application_name);
    if names.split([',', '(', ')', '"', ' ']).any(matches) {
        return Err(Error::Config(format!(
            "synchronous_standby_names = '{names}' would make the relay a synchronous standby, and commits would \
             wait for it; list the real standbys by name"
        )));
    }
    Ok(())
}

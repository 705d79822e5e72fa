//! Replication slots: every way in which the relay finds, creates, copies, advances or drops one.

use std::convert::Infallible;
use std::time::Duration;

use outboxd_base::{Error, Result};
use outboxd_connect::{Sql, from_row, quote_ident, quote_literal};
use outboxd_decoder::Lsn;
use outboxd_engine::Slot;
use outboxd_replication::{Connection, CreatedSlot, SlotKind};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

const NO_FREE_SLOT: &str = "53400";
const BLOCKER_POLL: Duration = Duration::from_secs(2);
/// Moving a failover slot waits for the standbys in `synchronized_standby_slots`.
const ADVANCE_TIMEOUT: &str = "5min";

pub async fn find(sql: &Client, name: &str) -> Result<Option<Slot>> {
    // The JSON form serves for columns that older versions lack.
    let query = "SELECT coalesce(database = current_database() AND plugin = 'pgoutput', false) AS usable_here,
            active_pid, confirmed_flush_lsn AS confirmed, restart_lsn AS restart, safe_wal_size AS margin, two_phase,
            coalesce(to_jsonb(s) ->> 'invalidation_reason', CASE wal_status WHEN 'lost' THEN 'wal_removed' END) AS lost,
            coalesce(to_jsonb(s) ->> 'failover' = 'true', false) AS failover
        FROM pg_replication_slots s WHERE slot_name = $1";
    let Some(row) = sql.query_typed_opt(query, &[(&name, Type::TEXT)]).await? else { return Ok(None) };
    Ok(Some(from_row!(
        row,
        Slot { usable_here, active_pid, confirmed, restart, lost, margin, failover, two_phase }
    )))
}

/// The process that is reading or moving the slot.
pub async fn holder(sql: &Client, name: &str) -> Result<Option<i32>> {
    Ok(find(sql, name).await?.and_then(|slot| slot.active_pid))
}

/// The end of the log that a slot can read.
pub async fn log_end(sql: &Client) -> Result<Lsn> {
    Ok(sql.query_typed_one("SELECT pg_current_wal_flush_lsn()", &[]).await?.try_get(0)?)
}

/// Creates a permanent slot, which fails over where Postgres can do that. Like [`create_temporary`], it waits
/// for every open write transaction in the cluster, and gives a snapshot and a position from after them.
pub async fn create(sql: &Sql, connection: &mut Connection, name: &str) -> Result<CreatedSlot> {
    let kind = if sql.version() >= 170000 { SlotKind::Failover } else { SlotKind::Permanent };
    create_naming_blockers(sql, connection, name, kind).await
}

pub async fn create_temporary(sql: &Sql, connection: &mut Connection) -> Result<CreatedSlot> {
    let name = format!("outboxd_temporary_{}", connection.pid());
    create_naming_blockers(sql, connection, &name, SlotKind::Temporary).await
}

async fn create_naming_blockers(
    sql: &Client,
    connection: &mut Connection,
    name: &str,
    kind: SlotKind,
) -> Result<CreatedSlot> {
    let walsender = connection.pid();
    tokio::select! {
        created = connection.create_slot(name, kind) => {
            created.map_err(|error| Error::from(error).context(format!("cannot create replication slot {name}")))
        }
        Err(error) = name_blockers(sql, walsender) => Err(error),
    }
}

async fn name_blockers(sql: &Client, walsender: i32) -> Result<Infallible> {
    // Without their queries, which may hold payloads. Process 0 stands for a prepared transaction.
    let query = "SELECT pid, usename::text, application_name, date_trunc('second', now() - xact_start)::text
        FROM unnest(pg_blocking_pids($1)) pid LEFT JOIN pg_stat_activity USING (pid)";
    for round in 1.. {
        tokio::time::sleep(BLOCKER_POLL * round.min(15)).await;
        for row in sql.query(query, &[&walsender]).await? {
            let text = |index| row.try_get::<_, Option<&str>>(index);
            tracing::warn!(
                pid = row.try_get::<_, i32>(0)?,
                user = text(1)?,
                application = text(2)?,
                open_for = text(3)?,
                "creating the slot waits for this open transaction; let it finish, or end it with pg_terminate_backend"
            );
        }
    }
    std::future::pending().await
}

/// A temporary slot. It lasts as long as its connection.
pub struct SlotCopy {
    pub name: String,
    pub from: Lsn,
    pub connection: Connection,
}

impl SlotCopy {
    pub async fn take(sql: &Sql, source: &str) -> Result<Self> {
        let mut connection = Connection::open(sql.server(), "outboxd-reader").await?;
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

    /// Skips the log up to `to`, which is quicker than having the walsender skip it.
    pub(crate) async fn advance(&mut self, to: Lsn) -> Result<()> {
        self.connection
            .query(&format!("SELECT pg_replication_slot_advance('{}', '{to}')", self.name))
            .await?;
        self.from = to;
        Ok(())
    }
}

/// Makes a permanent slot that stands where `source` does, without reading any log.
pub async fn copy(sql: &Client, source: &str, name: &str) -> Result<()> {
    sql.execute("SELECT pg_copy_logical_replication_slot($1, $2, false)", &[&source, &name]).await?;
    Ok(())
}

/// Takes as long as reading the log up to there does.
pub async fn advance(sql: &Client, name: &str, to: Lsn) -> Result<()> {
    let advance = format!("SELECT pg_replication_slot_advance({}, '{to}')", quote_literal(name));
    Ok(sql.batch_execute(&format!("SET LOCAL statement_timeout = '{ADVANCE_TIMEOUT}'; {advance}")).await?)
}

/// Does nothing if there is no such slot, and fails if it is in use.
pub async fn drop(sql: &Client, name: &str) -> Result<()> {
    let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
        WHERE slot_name = $1 AND database = current_database()";
    sql.execute(drop, &[&name]).await?;
    Ok(())
}

/// From Postgres 17 on, has a slot that someone else created copied to standbys. Waits while it is in use.
pub async fn make_failover(sql: &Sql, name: &str, application_name: &str) -> Result<()> {
    let stays_behind = find(sql, name).await?.is_some_and(|slot| !slot.failover);
    if stays_behind && sql.version() >= 170000 {
        let alter = format!("ALTER_REPLICATION_SLOT {} (FAILOVER true)", quote_ident(name));
        Connection::open(sql.server(), application_name).await?.query(&alter).await?;
    }
    Ok(())
}

/// Replaces a slot that has `two_phase` set with a copy, which holds the same log and does not inherit that.
pub async fn end_two_phase(sql: &Client, name: &str) -> Result<()> {
    let slot = find(sql, name).await?;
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

/// As a synchronous standby, the relay would make the application's commits wait for Kafka.
pub async fn ensure_asynchronous(sql: &Client, application_name: &str) -> Result<()> {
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

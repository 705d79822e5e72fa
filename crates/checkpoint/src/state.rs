//! A pipeline's row in `outboxd.pipeline`.

use jiff::Timestamp;
use outboxd_connect::quote_literal;
use outboxd_decoder::Lsn;
use serde_json::Value;
use tokio_postgres::types::{FromSqlOwned, PgLsn, Type};
use tokio_postgres::{Client, Error, Row, Transaction};

use crate::history::{self, Sample};
use crate::{Position, Progress};

/// The columns are explained in the migrations.
#[derive(Debug, Clone)]
pub struct State {
    pub id: String,
    pub ready: bool,
    pub slot: String,
    pub slot_adopted: bool,
    pub publication: String,
    pub publication_adopted: bool,
    pub next_publication: Option<Value>,
    pub fingerprint: Value,
    pub system_id: String,
    pub timeline: u32,
    pub progress: Progress,
    pub backfill_total: u64,
    pub stored_at: Timestamp,
    pub stored_by: i64,
    pub leader: Option<String>,
    pub trouble: Option<(Timestamp, String)>,
    pub gap: Option<String>,
    pub alarms: Value,
    pub prefixes: Vec<String>,
    pub forgotten: Vec<String>,
    pub transactional_id: Option<String>,
    pub term: i64,
}

impl State {
    /// The schema must exist.
    pub async fn load(sql: &Client, name: &str) -> Result<Option<Self>, Error> {
        let row = sql
            .query_typed_opt("SELECT * FROM outboxd.pipeline WHERE name = $1", &[(&name, Type::TEXT)])
            .await?;
        row.as_ref().map(Self::from_row).transpose()
    }

    fn from_row(row: &Row) -> Result<Self, Error> {
        let number = |column| row.try_get::<_, i64>(column);
        Ok(Self {
            id: row.try_get("id")?,
            ready: row.try_get("ready")?,
            slot: row.try_get("slot")?,
            slot_adopted: row.try_get("slot_adopted")?,
            publication: row.try_get("publication")?,
            publication_adopted: row.try_get("publication_adopted")?,
            next_publication: row.try_get("next_publication")?,
            fingerprint: row.try_get("fingerprint")?,
            system_id: row.try_get("system_id")?,
            timeline: number("timeline")? as u32,
            progress: Progress {
                position: read_position(row)?.unwrap_or_default(),
                backfill: number("backfill_done")? as u64,
                parked: number("parked_through")?,
            },
            backfill_total: number("backfill_total")? as u64,
            stored_at: row.try_get("stored_at")?,
            stored_by: number("stored_by")?,
            leader: row.try_get("leader")?,
            trouble: row.try_get::<_, Option<_>>("trouble_at")?.zip(row.try_get("trouble")?),
            gap: row.try_get("gap")?,
            alarms: added(row, "alarms")?,
            prefixes: added(row, "prefixes")?,
            forgotten: added(row, "forgotten")?,
            transactional_id: added(row, "transactional_id")?,
            term: number("term")?,
        })
    }
}

/// Reads a column that a migration added. Commands also read state that no relay has upgraded yet.
fn added<T: FromSqlOwned + Default>(row: &Row, column: &str) -> Result<T, Error> {
    match row.columns().iter().any(|known| known.name() == column) {
        true => row.try_get(column),
        false => Ok(T::default()),
    }
}

/// Reads a `pg_lsn` column.
pub fn read_lsn(row: &Row, column: &str) -> Result<Option<Lsn>, Error> {
    Ok(row.try_get::<_, Option<PgLsn>>(column)?.map(|lsn| Lsn(lsn.into())))
}

/// Reads the columns `lsn` and `ordinal`.
pub fn read_position(row: &Row) -> Result<Option<Position>, Error> {
    let ordinal = row.try_get::<_, Option<i64>>("ordinal")?;
    Ok(read_lsn(row, "lsn")?.zip(ordinal).map(|(lsn, ordinal)| Position { lsn, ordinal: ordinal as u32 }))
}

/// The right to write a pipeline's state. The next claim ends it, so a leader that has been replaced
/// can store nothing.
#[derive(Debug, Clone)]
pub struct Lease {
    pub name: String,
    /// Random, so that a restored database never hands out one that was used before.
    pub term: i64,
    pub timeline: u32,
}

impl Lease {
    /// Takes over the state if `walsender` still holds the pipeline's slot, and returns it as it then stands.
    pub async fn claim(&self, sql: &Client, walsender: i32, leader: &str) -> Result<Option<State>, Error> {
        const HOLDS_SLOT: &str = "p.name = $1 AND EXISTS (
            SELECT FROM pg_replication_slots s WHERE s.slot_name = p.slot AND s.active_pid = $2)";
        // A frozen predecessor may have the row locked.
        let evict = format!(
            "SELECT pg_terminate_backend(a.pid) FROM outboxd.pipeline p JOIN pg_stat_activity a ON a.pid = p.leader_pid
             WHERE {HOLDS_SLOT} AND a.pid <> pg_backend_pid() AND a.usename = session_user
               AND a.application_name = current_setting('application_name')"
        );
        sql.execute(&evict, &[&self.name, &walsender]).await?;
        let claim = format!(
            "UPDATE outboxd.pipeline p SET term = $3, leader = $4, leader_pid = pg_backend_pid()
             WHERE {HOLDS_SLOT} RETURNING *"
        );
        let row = sql.query_opt(&claim, &[&self.name, &walsender, &self.term, &leader]).await?;
        row.as_ref().map(State::from_row).transpose()
    }

    /// An SQL condition that holds for as long as this lease does, for a write that needs no transaction.
    pub fn condition(&self) -> String {
        format!(
            "EXISTS (SELECT FROM outboxd.pipeline WHERE name = {} AND term = {})",
            quote_literal(&self.name),
            self.term
        )
    }

    /// Begins a transaction whose commit is durable, on synchronous standbys too. `None` if the lease is lost.
    pub async fn begin<'a>(&self, sql: &'a mut Client) -> Result<Option<Transaction<'a>>, Error> {
        let transaction = sql.transaction().await?;
        transaction.batch_execute("SET LOCAL synchronous_commit = on; SET LOCAL lock_timeout = 0").await?;
        let lock = "SELECT FROM outboxd.pipeline WHERE name = $1 AND term = $2 FOR NO KEY UPDATE";
        let held =
            transaction.query_typed(lock, &[(&self.name, Type::TEXT), (&self.term, Type::INT8)]).await?;
        Ok((!held.is_empty()).then_some(transaction))
    }

    /// Writes a checkpoint and its line of history. It may be confirmed once `transaction` has committed.
    pub async fn store(&self, transaction: &Transaction<'_>, progress: Progress) -> Result<(), Error> {
        let update = "UPDATE outboxd.pipeline SET timeline = $2, lsn = $3, ordinal = $4, backfill_done = $5,
            parked_through = $6, stored_at = now(), stored_by = term WHERE name = $1";
        let sql = transaction.client();
        sql.execute_typed(
            update,
            &[
                (&self.name, Type::TEXT),
                (&i64::from(self.timeline), Type::INT8),
                (&PgLsn::from(progress.position.lsn.0), Type::PG_LSN),
                (&i64::from(progress.position.ordinal), Type::INT8),
                (&(progress.backfill as i64), Type::INT8),
                (&progress.parked, Type::INT8),
            ],
        )
        .await?;
        history::append(sql, &self.name, Sample::take(sql).await?).await
    }
}

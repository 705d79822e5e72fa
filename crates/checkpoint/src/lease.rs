//! The right to write a pipeline's state.

use outboxd_base::{Error, Result};
use outboxd_connect::{Sql, quote_literal};
use outboxd_engine::State;
use outboxd_engine::alarms::Alarm;
use serde_json::Value;
use tokio_postgres::types::Json;
use tokio_postgres::{Client, Transaction};

use crate::store::{Parameters, parse};
use crate::{Store, migrations};

/// The next claim ends it, so a leader that has been replaced can store nothing.
#[derive(Debug, Clone)]
pub struct Lease {
    pub(crate) name: String,
    pub(crate) term: i64,
    pub(crate) timeline: u32,
}

/// A transaction that has the pipeline's row locked, and in which the lease therefore holds.
pub struct Leased<'a> {
    pub(crate) lease: &'a Lease,
    pub transaction: Transaction<'a>,
}

impl Lease {
    /// Takes over the state for `term` if `walsender` still holds the pipeline's slot, and returns the state as
    /// it then stands. `leader` names this process.
    pub async fn claim(
        store: Store<'_>,
        term: i64,
        timeline: u32,
        walsender: i32,
        leader: &str,
    ) -> Result<Option<(Self, State)>> {
        const HOLDS_SLOT: &str = "p.name = $1 AND EXISTS (
            SELECT FROM pg_replication_slots s WHERE s.slot_name = p.slot AND s.active_pid = $2)";
        // A frozen predecessor may have the row locked.
        let evict = format!(
            "SELECT pg_terminate_backend(a.pid) FROM outboxd.pipeline p JOIN pg_stat_activity a ON a.pid = p.leader_pid
             WHERE {HOLDS_SLOT} AND a.pid <> pg_backend_pid() AND a.usename = session_user
               AND a.application_name = current_setting('application_name')"
        );
        store.execute(&evict, &[&walsender]).await?;
        let claim = format!(
            "UPDATE outboxd.pipeline p SET term = $3, leader = $4, leader_pid = pg_backend_pid()
             WHERE {HOLDS_SLOT} RETURNING to_jsonb(p)"
        );
        let state: Option<State> = parse(store.scalar(&claim, &[&walsender, &term, &leader]).await?)?;
        Ok(state.map(|state| (Self { name: state.name.clone(), term, timeline }, state)))
    }

    /// The last leader's lease, for the holder of the set-up lock. Nobody can claim another meanwhile.
    pub fn inherit(state: &State) -> Self {
        Self { name: state.name.clone(), term: state.term, timeline: state.timeline }
    }

    /// An SQL condition that holds for as long as this lease does, for a write that needs no transaction.
    pub fn condition(&self) -> String {
        format!(
            "EXISTS (SELECT FROM outboxd.pipeline WHERE name = {} AND term = {})",
            quote_literal(&self.name),
            self.term
        )
    }

    /// Also fails once a newer relay, perhaps another pipeline's, has upgraded the state.
    pub async fn ensure_held(&self, sql: &Sql) -> Result<()> {
        let query = "SELECT (SELECT max(version) FROM outboxd.migration) FROM outboxd.pipeline WHERE name = $1 AND term = $2";
        let row =
            sql.query_cached(query, &[&self.name, &self.term]).await?.pop().ok_or_else(Error::lease_lost)?;
        migrations::ensure_known(row.try_get::<_, i32>(0)? as usize).map(drop)
    }

    /// The commit of a `durable` transaction waits for the disk, and for synchronous standbys too.
    pub async fn begin<'a>(&'a self, sql: &'a mut Client, durable: bool) -> Result<Leased<'a>> {
        let transaction = sql.transaction().await?;
        transaction
            .batch_execute(&format!("SET LOCAL synchronous_commit = {durable}; SET LOCAL lock_timeout = 0"))
            .await?;
        self.lock(transaction.client()).await?;
        Ok(Leased { lease: self, transaction })
    }

    /// Stops the pipeline until `outboxd recover` has run.
    pub async fn record_gap(&self, sql: &Client, reason: &str) -> Result<()> {
        // The cause may be undone before the next look, so this has to wait for the row however long it takes.
        sql.batch_execute("SET lock_timeout = 0").await?;
        let is_recorded = self.update(sql, "gap = coalesce(gap, $3)", "", &[&reason]).await?;
        if is_recorded { Ok(()) } else { Err(Error::lease_lost()) }
    }

    /// `false` while a checkpoint has the row locked.
    pub async fn store_alarms(&self, sql: &Client, alarms: &[Alarm]) -> Result<bool> {
        self.update(sql, "alarms = $3", "SKIP LOCKED", &[&Json(alarms)]).await
    }

    pub async fn store_sequences(&self, sql: &Client, sequences: &Value) -> Result<()> {
        self.update(sql, "sequences = $3", "", &[sequences]).await.map(drop)
    }

    /// Lets the next checkpoint delete the rows that the last recovery has kept.
    pub async fn expire_recovered_rows(&self, sql: &Client) -> Result<()> {
        self.update(sql, "recovery = recovery - 'kept'", "", &[]).await.map(drop)
    }

    pub(crate) fn store<'a>(&'a self, sql: &'a Client) -> Store<'a> {
        Store { sql, name: &self.name }
    }

    /// Changes the pipeline's row in one statement, and says whether it did. `rest` begins at `$3`.
    async fn update(
        &self,
        sql: &Client,
        assignments: &str,
        waiting: &str,
        rest: Parameters<'_>,
    ) -> Result<bool> {
        let update = format!(
            "UPDATE outboxd.pipeline SET {assignments} WHERE name = (
                SELECT name FROM outboxd.pipeline WHERE name = $1 AND term = $2 FOR NO KEY UPDATE {waiting}) RETURNING true"
        );
        self.store(sql).scalar(&update, &[&[&self.term as _], rest].concat()).await
    }
}

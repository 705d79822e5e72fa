//! One pipeline's state, as seen through a connection or a transaction.

use outboxd_base::{Error, Result};
use outboxd_connect::quote_literal;
use outboxd_engine::{Position, State};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_postgres::types::{FromSqlOwned, ToSql, Type};
use tokio_postgres::{Client, Row};

use crate::migrations;

pub(crate) type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

#[derive(Clone, Copy)]
pub struct Store<'a> {
    pub sql: &'a Client,
    pub name: &'a str,
}

impl Store<'_> {
    /// `None` before the first start.
    pub async fn state(self) -> Result<Option<State>> {
        if migrations::ensure_known(migrations::version(self.sql).await?)? == 0 {
            return Ok(None);
        }
        self.json("to_jsonb(p)").await
    }

    /// `None` until the first start has completed.
    pub async fn state_if_ready(self) -> Result<Option<State>> {
        Ok(self.state().await?.filter(|state| state.ready))
    }

    /// The state of a pipeline that has completed its first start.
    pub async fn ready_state(self) -> Result<State> {
        let absent =
            || format!("pipeline {} is not set up in this database; `outboxd run` sets it up", self.name);
        self.state_if_ready().await?.ok_or_else(|| Error::Config(absent()))
    }

    /// As [`Self::ready_state`], for a command that writes what only the latest version of the state holds.
    pub async fn upgraded_state(self) -> Result<State> {
        let state = self.ready_state().await?;
        let older =
            "schema outboxd is at an older version; it is upgraded when a relay of this version first leads";
        if self.is_upgraded().await? { Ok(state) } else { Err(Error::Failed(older.into())) }
    }

    pub async fn is_upgraded(self) -> Result<bool> {
        Ok(migrations::version(self.sql).await? >= migrations::LATEST)
    }

    /// One column of the pipeline's row. `None` if it is NULL, or no migration has added it yet.
    pub async fn column<T: DeserializeOwned>(self, name: &str) -> Result<Option<T>> {
        self.json(&format!("to_jsonb(p) -> {}", quote_literal(name))).await
    }

    /// Whether there is any state that this role may read.
    pub async fn is_readable(self) -> Result<bool> {
        let query = "SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE nspname = 'outboxd' AND relname = 'pipeline'
              AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')";
        Ok(self.sql.query_typed_opt(query, &[]).await?.is_some())
    }

    /// The other pipelines in this database.
    pub async fn others(self) -> Result<Vec<State>> {
        let states = self
            .scalars("SELECT to_jsonb(p) FROM outboxd.pipeline p WHERE name <> $1 ORDER BY name", &[])
            .await?;
        states.into_iter().map(parse).collect()
    }

    /// Whether some pipeline streams from this slot.
    pub async fn is_a_pipelines(self, slot: &str) -> Result<bool> {
        let query = "SELECT EXISTS (SELECT FROM outboxd.pipeline WHERE slot = $1)";
        Ok(self.sql.query_one_scalar(query, &[&slot]).await?)
    }

    /// Leaves word for `outboxd status`, unless a process with another `term` is leading. Never waits for the row.
    pub async fn record_trouble(self, term: Option<i64>, trouble: Option<&str>) -> Result<()> {
        let update = "UPDATE outboxd.pipeline SET trouble = $3, trouble_at = now() WHERE name = (
            SELECT name FROM outboxd.pipeline p WHERE name = $1 AND (term = $2 OR NOT EXISTS (
                SELECT FROM pg_replication_slots JOIN pg_stat_activity ON pid = p.leader_pid WHERE slot_name = p.slot AND active))
            FOR NO KEY UPDATE SKIP LOCKED)";
        self.execute(update, &[&term, &trouble]).await
    }

    async fn json<T: DeserializeOwned>(self, value: &str) -> Result<Option<T>> {
        let query = format!("SELECT coalesce({value}, 'null') FROM outboxd.pipeline p WHERE name = $1");
        let row = self.sql.query_typed_opt(&query, &[(&self.name, Type::TEXT)]).await?;
        row.map_or(Ok(None), |row| parse(row.try_get(0)?))
    }

    /// In this and the helpers below, `$1` is the pipeline's name and `rest` are the other parameters.
    pub(crate) async fn query(self, statement: &str, rest: Parameters<'_>) -> Result<Vec<Row>> {
        Ok(self.sql.query(statement, &[&[&self.name as _], rest].concat()).await?)
    }

    pub(crate) async fn execute(self, statement: &str, rest: Parameters<'_>) -> Result<()> {
        self.query(statement, rest).await.map(drop)
    }

    pub(crate) async fn scalars<T: FromSqlOwned>(self, query: &str, rest: Parameters<'_>) -> Result<Vec<T>> {
        self.query(query, rest).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// The first value, or the default if there is no row.
    pub(crate) async fn scalar<T: FromSqlOwned + Default>(
        self,
        query: &str,
        rest: Parameters<'_>,
    ) -> Result<T> {
        Ok(self.scalars(query, rest).await?.into_iter().next().unwrap_or_default())
    }

    /// Changes the pipeline's row.
    pub(crate) async fn update(self, assignments: &str, rest: Parameters<'_>) -> Result<()> {
        self.execute(&format!("UPDATE outboxd.pipeline SET {assignments} WHERE name = $1"), rest).await
    }
}

pub(crate) fn parse<T: DeserializeOwned>(json: Value) -> Result<T> {
    serde_json::from_value(json).map_err(Error::damaged)
}

/// Reads the columns `lsn` and `ordinal`.
pub(crate) fn read_position(row: &Row) -> Result<Option<Position>> {
    let ordinal = row.try_get::<_, Option<i64>>("ordinal")?;
    Ok(row
        .try_get::<_, Option<_>>("lsn")?
        .zip(ordinal)
        .map(|(lsn, ordinal)| Position { lsn, ordinal: ordinal as u32 }))
}

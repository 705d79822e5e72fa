use std::sync::Arc;

use outboxd_checkpoint::{State, migrations};
use outboxd_config::Config;
use outboxd_connect::Sql;
use outboxd_decoder::Connection;

use crate::{Error, Result};

const LONGEST_NAME: usize = 50;

/// A configuration, connected to its database. Every command starts here.
pub struct Deployment {
    pub config: Arc<Config>,
    /// Keys the state, and names the slot and publication unless others were adopted.
    pub name: String,
    pub sql: Sql,
}

impl Deployment {
    pub async fn connect(config: Arc<Config>) -> Result<Self> {
        let sql = config.postgres.database.sql("outboxd").await?;
        let name = match &config.name {
            Some(name) => name.clone(),
            None => default_name(sql.query_typed_one("SELECT current_database()", &[]).await?.try_get(0)?),
        };
        Ok(Self { config, name, sql })
    }

    /// Another connection to the same server.
    pub async fn duplicate(&self) -> Result<Self> {
        Ok(Self {
            config: self.config.clone(),
            name: self.name.clone(),
            sql: self.sql.server().sql("outboxd").await?,
        })
    }

    /// A replication connection to the same server.
    pub async fn replication(&self) -> Result<Connection> {
        Ok(Connection::open(self.sql.server(), &self.application_name()).await?)
    }

    /// How the relay shows in `pg_stat_replication`.
    pub fn application_name(&self) -> String {
        format!("outboxd:{}", self.name)
    }

    /// The trailing slot that keeps the replay window.
    pub fn replay_slot(&self) -> String {
        format!("{}_replay", self.name)
    }

    /// `None` before the first start.
    pub async fn state(&self) -> Result<Option<State>> {
        match migrations::version(&self.sql).await? {
            0 => Ok(None),
            version if version > migrations::LATEST => Err(Error::Config(format!(
                "schema outboxd is at version {version}, and this outboxd knows {}; run a newer outboxd",
                migrations::LATEST
            ))),
            _ => Ok(State::load(&self.sql, &self.name).await?),
        }
    }

    /// The state of a pipeline that has completed its first start.
    pub async fn ready_state(&self) -> Result<State> {
        self.state().await?.filter(|state| state.ready).ok_or_else(|| {
            Error::Config(format!(
                "pipeline {} is not set up in this database; `outboxd run` sets it up",
                self.name
            ))
        })
    }
}

/// Slot names allow only lowercase letters, digits and underscores.
fn default_name(database: &str) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
    format!("outboxd_{database}").chars().map(allowed).take(LONGEST_NAME).collect()
}

use std::sync::Arc;

use outboxd_checkpoint::{Position, State, migrations};
use outboxd_config::Config;
use outboxd_connect::{Encoding, Sql};
use outboxd_decoder::{Connection, System};

use crate::guard::Fingerprint;
use crate::{Error, Feed, Outboxes, Result, slot};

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
        let name = pipeline_name(&sql, &config).await?;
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

    /// The cluster, its timelines and the end of its log.
    pub(crate) async fn system(&self) -> Result<System> {
        Ok(self.replication().await?.system().clone())
    }

    /// The events of `slot` from `from` on, for any reader but the leader. A temporary slot has to be `connection`'s.
    pub(crate) async fn read_log(
        &self,
        connection: Connection,
        slot: &str,
        publication: &str,
        from: Position,
        outboxes: &Outboxes,
        fingerprint: Fingerprint,
    ) -> Result<Feed> {
        slot::ensure_asynchronous(&self.sql, &self.application_name()).await?;
        let (history, catalog) = (connection.system().history.clone(), self.duplicate().await?.sql);
        let stream = connection.start(slot, publication, from.lsn, Encoding::of(&catalog).await?).await?;
        Feed::new(stream, history, from, catalog, outboxes, fingerprint)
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
            version if version > migrations::LATEST => Err(newer_state(version)),
            _ => Ok(State::load(&self.sql, &self.name).await?),
        }
    }

    /// `None` until the first start has completed.
    pub(crate) async fn state_if_ready(&self) -> Result<Option<State>> {
        Ok(self.state().await?.filter(|state| state.ready))
    }

    /// The state of a pipeline that has completed its first start.
    pub async fn ready_state(&self) -> Result<State> {
        self.state_if_ready().await?.ok_or_else(|| {
            Error::Config(format!(
                "pipeline {} is not set up in this database; `outboxd run` sets it up",
                self.name
            ))
        })
    }

    /// As [`Self::ready_state`], for a command that writes what only the latest version of the state holds.
    pub async fn upgraded_state(&self) -> Result<State> {
        let state = self.ready_state().await?;
        if !self.is_upgraded().await? {
            let older = "schema outboxd is at an older version; it is upgraded when a relay of this version first leads";
            return Err(Error::Failed(older.into()));
        }
        Ok(state)
    }

    pub(crate) async fn is_upgraded(&self) -> Result<bool> {
        Ok(migrations::version(&self.sql).await? >= migrations::LATEST)
    }
}

pub(crate) fn newer_state(version: usize) -> Error {
    Error::Config(format!(
        "schema outboxd is at version {version}, and this outboxd knows {}; run a newer outboxd",
        migrations::LATEST
    ))
}

pub(crate) async fn pipeline_name(sql: &Sql, config: &Config) -> Result<String> {
    Ok(match &config.name {
        Some(name) => name.clone(),
        None => default_name(sql.query_typed_one("SELECT current_database()", &[]).await?.try_get(0)?),
    })
}

/// Slot names allow only lowercase letters, digits and underscores.
fn default_name(database: &str) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
    format!("outboxd_{database}").chars().map(allowed).take(LONGEST_NAME).collect()
}

use std::sync::Arc;

use jiff::Timestamp;
use outboxd_base::Result;
use outboxd_checkpoint::Store;
use outboxd_config::Config;
use outboxd_connect::Sql;
use outboxd_decoder::System;
use outboxd_replication::Connection;
use outboxd_source::guard::Fingerprint;
use outboxd_source::{Outbox, Outboxes, publication};

const LONGEST_NAME: usize = 50;

/// A configuration, connected to its database. It hands out the parts that do the work, and every command starts here.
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
        let sql = self.sql.server().sql("outboxd").await?;
        Ok(Self { config: self.config.clone(), name: self.name.clone(), sql })
    }

    /// A replication connection to the same server.
    pub async fn replication(&self) -> Result<Connection> {
        Ok(Connection::open(self.sql.server(), &self.application_name()).await?)
    }

    /// The cluster, its timelines and the end of its log.
    pub async fn system(&self) -> Result<System> {
        Ok(self.replication().await?.system().clone())
    }

    /// The database's clock, which commit times come from.
    pub async fn now(&self) -> Result<Timestamp> {
        Ok(self.sql.query_one_scalar("SELECT clock_timestamp()", &[]).await?)
    }

    pub fn store(&self) -> Store<'_> {
        Store { sql: &self.sql, name: &self.name }
    }

    pub async fn outboxes(&self) -> Result<Outboxes> {
        Outboxes::resolve(&self.sql, &self.config, &self.stored_fingerprint().await?).await
    }

    pub async fn outbox(&self, config: &outboxd_config::Outbox) -> Result<Outbox> {
        Outbox::resolve(&self.sql, config, &self.stored_fingerprint().await?).await
    }

    /// How this publication and the configured tables stand now.
    pub async fn fingerprint(&self, publication: &str) -> Result<Fingerprint> {
        self.stored_fingerprint().await?.retake(&self.sql, &self.config, publication).await
    }

    /// As [`Self::fingerprint`], and fails unless the publication carries every insert into those tables.
    pub async fn ensure_published(&self, name: &str) -> Result<Fingerprint> {
        publication::ensure_complete(&self.sql, &self.config, &self.stored_fingerprint().await?, name).await
    }

    /// How the relay shows in `pg_stat_replication`.
    pub fn application_name(&self) -> String {
        format!("outboxd:{}", self.name)
    }

    /// The trailing slot that keeps the replay window.
    pub fn replay_slot(&self) -> String {
        format!("{}_replay", self.name)
    }

    /// The slot that a first start will create or adopt.
    pub fn planned_slot(&self) -> &str {
        self.config.postgres.slot.as_ref().unwrap_or(&self.name)
    }

    /// The publication that a first start will create or adopt.
    pub fn planned_publication(&self) -> &str {
        self.config.postgres.publication.as_ref().unwrap_or(&self.name)
    }

    /// It is empty before the first start, and for a role that cannot read the state.
    async fn stored_fingerprint(&self) -> Result<Fingerprint> {
        let stored =
            if self.store().is_readable().await? { self.store().column("fingerprint").await? } else { None };
        Ok(stored.unwrap_or_default())
    }
}

/// Slot names allow only lowercase letters, digits and underscores.
fn default_name(database: &str) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' };
    format!("outboxd_{database}").chars().map(allowed).take(LONGEST_NAME).collect()
}

//! The leader's connections, from outside.

use std::time::Instant;

use outboxd_base::{Activity, Result};
use outboxd_checkpoint::Lease;
use outboxd_connect::Sql;
use outboxd_decoder::Lsn;
use outboxd_engine::alarms::Alarm;
use outboxd_engine::{Link, Links};
use outboxd_replication::Feedback;
use outboxd_source::{Feed, slot};
use tokio::sync::Mutex;

use crate::Deployment;

pub struct Connections {
    lease: Lease,
    application_name: String,
    store: outboxd_connect::Link,
    catalog: outboxd_connect::Link,
    log: Feedback,
    /// Is kept between attempts to store the alarms.
    spare: Mutex<Option<Sql>>,
}

impl Connections {
    pub(super) fn new(deployment: &Deployment, lease: Lease, log: &Feed) -> Self {
        let (store, catalog, log) =
            (deployment.sql.link().clone(), log.catalog().link().clone(), log.feedback());
        Self {
            lease,
            application_name: deployment.application_name(),
            store,
            catalog,
            log,
            spare: Mutex::default(),
        }
    }

    /// The others may be what the leader is waiting for, so the watchdog needs a connection of its own.
    async fn connect(&self) -> Result<Sql> {
        let sql = self.store.backend.server().sql("outboxd-watchdog").await?;
        sql.batch_execute("SET synchronous_commit = off").await?;
        Ok(sql)
    }
}

impl Links for Connections {
    fn confirm(&self, lsn: Lsn) {
        self.log.confirm(lsn);
    }

    fn ensure_held(&self) -> Result<()> {
        Ok(self.log.ensure_held()?)
    }

    fn silent_since(&self, link: Link) -> Option<Instant> {
        match link {
            Link::Store => self.store.silent_since().map(Into::into),
            Link::Catalog => self.catalog.silent_since().map(Into::into),
            Link::Log => self.log.silent_since(),
        }
    }

    async fn activity(&self, link: Link) -> Activity {
        if link == Link::Catalog { &self.catalog } else { &self.store }.backend.activity().await
    }

    async fn ensure_asynchronous(&self) -> Result<()> {
        slot::ensure_asynchronous(&*self.connect().await?, &self.application_name).await
    }

    async fn store_alarms(&self, alarms: &[Alarm]) -> Result<bool> {
        let mut spare = self.spare.lock().await;
        let sql = if let Some(sql) = spare.take() { sql } else { self.connect().await? };
        let is_stored = self.lease.store_alarms(&sql, alarms).await?;
        *spare = (!is_stored).then_some(sql);
        Ok(is_stored)
    }
}

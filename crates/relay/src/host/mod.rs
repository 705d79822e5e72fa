//! The real world, as the engine's host.

mod database;
mod links;
mod store;

use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use outboxd_base::{Result, Tokio};
use outboxd_checkpoint::{Backfill, Swept};
use outboxd_config::{Config, Delivery};
use outboxd_engine::{Engine, Host, Settings};
use outboxd_kafka::{Cluster, Producer};
use outboxd_source::{Feed, Outboxes, Workers};
use tokio_util::sync::CancellationToken;

use crate::Deployment;
use crate::sweep::Sweep;

/// Closes the gap that a failover has left. The commands above this crate know how.
pub type Recover = fn(Arc<Config>) -> LocalBoxFuture<'static, Result<()>>;

pub struct Servers {
    config: Arc<Config>,
    cluster: Cluster,
    workers: Workers,
    recover: Recover,
}

/// An engine that relays as `config` says, until `stop` is cancelled.
pub fn engine(config: Arc<Config>, recover: Recover, stop: CancellationToken) -> Result<Engine<Servers>> {
    let settings = Settings {
        exactly_once: config.delivery == Delivery::ExactlyOnce,
        auto_recover: config.postgres.auto_recover,
        may_park: config.parking.enabled,
        max_parked_events: config.parking.max_events,
        max_parked_bytes: config.parking.max_size,
        topic_grace: config.parking.topic_grace,
    };
    let workers = Workers::new(config.postgres.catch_up_workers);
    let host = Servers { cluster: Cluster::new(&config.kafka)?, workers, config, recover };
    Ok(Engine { host, settings, metrics: Arc::default(), tracer: None, stop })
}

impl Host for Servers {
    type Runtime = Tokio;
    type Producer = Producer;
    type Database = database::Candidate;
    type Store = store::Leader;
    type Links = links::Connections;
    type Log = Feed;
    type Backfill = Backfill;
    type Chunks = Swept<Outboxes>;
    type Sweeper = Sweep;

    async fn connect(&self) -> Result<Self::Database> {
        let deployment = Deployment::connect(self.config.clone()).await?;
        Ok(database::Candidate { deployment, workers: self.workers.clone() })
    }

    async fn connect_kafka(
        &self,
        transactional_id: Option<&str>,
    ) -> Result<Producer, outboxd_publisher::Error> {
        Producer::connect(&self.cluster, transactional_id).await
    }

    async fn recover_after_failover(&self) -> Result<()> {
        (self.recover)(self.config.clone()).await
    }

    async fn record_trouble(&self, term: Option<i64>, trouble: &str) -> Result<()> {
        let deployment = Deployment::connect(self.config.clone()).await?;
        deployment.sql.batch_execute("SET synchronous_commit = off").await?;
        deployment.store().record_trouble(term, Some(trouble)).await
    }
}

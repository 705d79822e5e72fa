//! Tests every precondition, and goes on past each fault so that all are found at once. Changes nothing.
//!
//! Whatever `run` insists on is tested by the very function that `run` calls.

mod advice;
mod kafka;
mod postgres;
mod tables;

use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_config::Config;
use outboxd_kafka::Producer;
use outboxd_relay::Deployment;
use serde::Serialize;

pub use self::advice::advice;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// The relay works, and something could be safer.
    Advice,
    Fault,
}

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub subject: &'static str,
    /// For a fault or advice, the cause and the remedy.
    pub message: String,
}

pub async fn all(config: Arc<Config>) -> Vec<Finding> {
    let mut findings = Findings::default();
    let (deployment, producer) = tokio::join!(connect(config.clone()), Producer::inspect(&config.kafka));
    let deployment = findings.require("postgres", deployment);
    let mut resolved = postgres::Resolved::default();
    if let Some(deployment) = &deployment {
        let version = deployment.sql.version();
        findings.ok("postgres", format!("version {} at {}", version / 10000, deployment.sql.server()));
        resolved = postgres::check(deployment, &mut findings).await;
        let advice = findings.require("postgres", advice(deployment).await);
        findings.0.extend(advice.into_iter().flatten());
    }
    let producer = producer.map_err(|error| match error {
        outboxd_publisher::Error::Unreachable { .. } => Error::Transient(format!(
            "{error}; check kafka.brokers, security.protocol, and that Kafka is running"
        )),
        error => error.into(),
    });
    if let Some(producer) = findings.require("kafka", producer) {
        findings.ok("kafka", format!("connected to {}", config.kafka.brokers));
        if let Some(deployment) = &deployment {
            let outcome = kafka::check(&producer, deployment, &resolved, &mut findings).await;
            findings.require("topics", outcome);
        }
    }
    findings.0
}

/// A table that a migration has locked is then a finding, not a command that hangs.
async fn connect(config: Arc<Config>) -> Result<Deployment> {
    let deployment = Deployment::connect(config).await?;
    deployment.sql.batch_execute("SET lock_timeout = '3s'").await?;
    Ok(deployment)
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, subject: &'static str, message: impl Into<String>) {
        self.add(Verdict::Ok, subject, message.into());
    }

    fn advise(&mut self, subject: &'static str, message: impl Into<String>) {
        self.add(Verdict::Advice, subject, message.into());
    }

    fn fault(&mut self, subject: &'static str, message: impl Into<String>) {
        self.add(Verdict::Fault, subject, message.into());
    }

    /// Records a failure as a fault.
    fn require<T>(&mut self, subject: &'static str, outcome: Result<T, impl Into<Error>>) -> Option<T> {
        outcome.map_err(|error| self.fault(subject, error.into().to_string())).ok()
    }

    /// Records a failure as a fault, and success as `fine`.
    fn test<T>(&mut self, subject: &'static str, outcome: Result<T>, fine: impl Into<String>) -> Option<T> {
        self.require(subject, outcome).inspect(|_| self.ok(subject, fine))
    }

    /// Checks overlap, so a finding may come twice. The graver verdict stands.
    fn add(&mut self, verdict: Verdict, subject: &'static str, message: String) {
        match self.0.iter_mut().find(|known| known.message == message) {
            Some(known) => known.verdict = known.verdict.max(verdict),
            None => self.0.push(Finding { verdict, subject, message }),
        }
    }
}

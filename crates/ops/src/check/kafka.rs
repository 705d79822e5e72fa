//! What the relay needs of Kafka, for the topics that the configuration and a sample of rows name.

use std::collections::BTreeMap;

use outboxd_base::{Result, Tokio};
use outboxd_config::Delivery;
use outboxd_engine::{Event, Scratch, State};
use outboxd_kafka::Producer;
use outboxd_publisher::{TopicFacts, Transport, Unavailable, record_size};
use outboxd_relay::Deployment;
use outboxd_router::printable;
use outboxd_source::{Outbox, Rows, Visit};

use super::postgres::Resolved;
use super::{Findings, Verdict};

const SAMPLE_ROWS: usize = 1000;
const MAX_TOPICS: usize = 100;

pub(super) async fn check(
    producer: &Producer,
    deployment: &Deployment,
    resolved: &Resolved,
    findings: &mut Findings,
) -> Result<()> {
    let mut topics = Topics { producer, met: BTreeMap::new() };
    let is_set_up = resolved.state.as_ref().is_some_and(|state| state.ready);
    for outbox in &resolved.outboxes {
        let shape = outbox.current_shape()?;
        let listed = outbox.config.mapping.allowed_topics.iter().flatten().map(String::as_str);
        for topic in listed.filter(|name| !name.contains('*')).chain(shape.router.fixed_topic()) {
            topics.meet(topic).await?;
        }
        let pending =
            outbox.config.pending.as_deref().filter(|_| !is_set_up && !outbox.config.has_nothing_pending());
        if let Some(reason) = sample(deployment, outbox, pending, &mut topics).await? {
            // Any other row has been dealt with, but the next may be like it.
            let verdict = if pending.is_some() { Verdict::Fault } else { Verdict::Advice };
            findings.add(verdict, "rows", format!("a row of {} cannot be sent: {reason}", outbox.name));
        }
    }
    if is_set_up {
        let mut known: Vec<_> = deployment.store().topics(None).await?.into_keys().collect();
        known.sort();
        for topic in deployment.store().awaited_topics().await?.iter().chain(&known) {
            topics.meet(topic).await?;
        }
    }

    if topics.met.is_empty() {
        findings.ok("topics", "none is known yet, since they come from the rows");
    }
    let creates_topics = producer.broker_creates_topics().await;
    for (topic, described) in &topics.met {
        let (verdict, message) = judge(described, creates_topics);
        findings.add(verdict, "topics", format!("topic {topic} {message}"));
    }
    if deployment.config.delivery == Delivery::ExactlyOnce {
        let planned = || State { name: deployment.name.clone(), id: "id".into(), ..State::default() };
        let topic = resolved.state.clone().unwrap_or_else(planned).kafka_name();
        if let Err(Unavailable::Forbidden) = producer.describe(&topic).await? {
            findings.fault(
                "topics",
                "exactly-once delivery needs Write on the transactional ids, and Create, Read and Write on the \
                 topics, that begin with \"outboxd.\"; grant them to this Kafka user",
            );
        }
    }
    Ok(())
}

struct Topics<'a> {
    producer: &'a Producer,
    met: BTreeMap<String, Result<TopicFacts, Unavailable>>,
}

impl Topics<'_> {
    async fn meet(&mut self, topic: &str) -> Result<Option<&TopicFacts>> {
        if !self.met.contains_key(topic) && self.met.len() < MAX_TOPICS {
            self.met.insert(topic.to_owned(), self.producer.describe(topic).await?);
        }
        Ok(self.met.get(topic).and_then(|described| described.as_ref().ok()))
    }
}

/// Routes some rows, and returns why the first that would be parked would be.
async fn sample(
    deployment: &Deployment,
    outbox: &Outbox,
    condition: Option<&str>,
    topics: &mut Topics<'_>,
) -> Result<Option<String>> {
    let Some(table) = &outbox.table else { return Ok(None) };

    let query = format!(
        "SELECT {} FROM {} WHERE ({}\n) LIMIT {SAMPLE_ROWS}",
        outbox.select_list(),
        table.name,
        condition.unwrap_or("true")
    );
    let (mut scratch, mut first, limit) = (Scratch::default(), None, topics.producer.limits().record);
    let examine = async |event: Event<'_>| {
        let objection = match event.route(&mut scratch) {
            Ok(None) => None,
            Ok(Some(record)) => topics.meet(record.topic).await?.and_then(|facts| {
                let objection = facts.objection::<Tokio>(&record, record_size(&record), limit)?;
                Some(format!("{objection} (id {})", printable(record.id)))
            }),
            Err(unroutable) => Some(unroutable.reason),
        };
        first = first.take().or(objection);
        Ok(())
    };
    Rows::of(&deployment.sql, outbox, &query).await?.for_each(examine).await?;
    Ok(first)
}

/// The message follows the topic's name.
fn judge(described: &Result<TopicFacts, Unavailable>, creates_topics: Option<bool>) -> (Verdict, String) {
    let facts = match (described, creates_topics) {
        (Ok(facts), _) => facts,
        (Err(Unavailable::Missing), Some(true)) => {
            let message = "does not exist, and the broker will create it with its defaults; create it yourself to \
                           choose its partitions and replicas";
            return (Verdict::Advice, message.into());
        }
        (Err(why @ Unavailable::Missing), None) => {
            return (Verdict::Advice, format!("{why}, unless the broker creates topics on demand"));
        }
        (Err(why), _) => return (Verdict::Fault, why.to_string()),
    };
    let limit = facts.max_message_bytes.map_or_else(
        || "a size limit that this user cannot read (grant it DescribeConfigs)".to_owned(),
        |limit| format!("max.message.bytes = {limit}"),
    );
    let (partitions, replicas) = (facts.partitions, facts.replicas);
    let summary = format!("has {partitions} partitions, replication factor {replicas} and {limit}");
    if let Some((partition, outage)) = facts.outages().next() {
        let count = facts.outages().count();
        return (
            Verdict::Fault,
            format!("has {count} of its {partitions} partitions unavailable: partition {partition} {outage}"),
        );
    }
    match facts.min_insync_replicas {
        Some(least) if least > replicas => (
            Verdict::Fault,
            format!(
                "{summary}. Its min.insync.replicas = {least} cannot be met; lower that, or add replicas"
            ),
        ),
        least if least.unwrap_or(replicas) < 2 => (
            Verdict::Advice,
            format!(
                "{summary}. An event that only one broker has acknowledged is lost with that broker; \
                 use 3 replicas and min.insync.replicas = 2"
            ),
        ),
        None => (Verdict::Advice, summary),
        Some(_) => (Verdict::Ok, summary),
    }
}

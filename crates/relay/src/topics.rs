//! The topics that a pipeline has written to, kept in `outboxd.topic` so that it notices when one is deleted.
//!
//! A deleted topic takes its events with it, and one that comes back under the same name may have other
//! partitions and settings. Kafka gives each topic an id, which tells the two apart.

use std::collections::HashMap;

use outboxd_publisher::{Publisher, Sighting};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::{Deployment, Result};

/// The topic that the pipeline's events went to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct KnownTopic {
    id: Option<String>,
    partitions: i32,
    compacted: Option<bool>,
    /// The broker created it at our request, so asking again gives the same kind of topic.
    on_demand: bool,
    /// What has become of it, and the remedy.
    fault: Option<String>,
}

/// What to remember after a sighting. A topic that was replaced is remembered as it was, until someone
/// restores its events or gives them up. Pure.
fn reconcile(
    known: Option<&KnownTopic>,
    Sighting { topic, facts, was_requested }: &Sighting,
) -> Option<KnownTopic> {
    let what_happened = match (known, facts) {
        (None, None) => return None,
        (Some(_), None) => "deleted, so its new events are parked until you create it again".to_owned(),
        (Some(known), Some(facts))
            if known.id.as_ref().zip(facts.id.as_ref()).is_some_and(|(old, new)| old != new) =>
        {
            format!("deleted and created again, with {}", layout(facts.partitions, facts.compacted))
        }
        (_, Some(facts)) => {
            return Some(KnownTopic {
                id: facts.id.clone().or_else(|| known?.id.clone()),
                partitions: facts.partitions,
                compacted: facts.compacted,
                on_demand: known.map_or(*was_requested, |known| known.on_demand),
                fault: None,
            });
        }
    };
    let known = known?;
    let fault = format!(
        "topic {topic} has been {what_happened}. It had {}, and the events sent to it are gone. \
         Restore them with `outboxd replay --rewind --topic {topic} --since TIME`, or give them up with \
         `outboxd forget --topic {topic}`",
        layout(known.partitions, known.compacted)
    );
    Some(KnownTopic { fault: Some(fault), ..known.clone() })
}

fn layout(partitions: i32, compacted: Option<bool>) -> String {
    let policy =
        compacted.map_or("", |compacted| if compacted { " and compaction" } else { " and no compaction" });
    format!("{partitions} partition{}{policy}", if partitions == 1 { "" } else { "s" })
}

/// The outcome of some sightings.
#[derive(Default)]
pub(crate) struct Review {
    pub(crate) changed: Vec<(String, KnownTopic)>,
    /// For each topic, whether the broker must not be asked to create it.
    pub(crate) protected: Vec<(String, bool)>,
}

/// Compares the sightings with what is stored. Writes nothing.
pub(crate) async fn review(sql: &Client, pipeline: &str, sightings: Vec<Sighting>) -> Result<Review> {
    let mut review = Review::default();
    if sightings.is_empty() {
        return Ok(review);
    }
    let names: Vec<_> = sightings.iter().map(|sighting| &sighting.topic).collect();
    let query = "SELECT name, id, partitions, compacted, on_demand, fault FROM outboxd.topic WHERE pipeline = $1 AND name = ANY ($2)";
    let mut stored = HashMap::<String, _>::new();
    for row in sql.query_typed(query, &[(&pipeline, Type::TEXT), (&names, Type::TEXT_ARRAY)]).await? {
        let (id, partitions, compacted) = (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
        stored.insert(
            row.try_get(0)?,
            KnownTopic { id, partitions, compacted, on_demand: row.try_get(4)?, fault: row.try_get(5)? },
        );
    }
    for sighting in sightings {
        let known = stored.get(&sighting.topic);
        let now = reconcile(known, &sighting);
        review.protected.push((sighting.topic.clone(), now.as_ref().is_some_and(|now| !now.on_demand)));
        review.changed.extend(now.filter(|now| Some(now) != known).map(|now| (sighting.topic, now)));
    }
    Ok(review)
}

/// Call within a transaction of the lease.
pub(crate) async fn store(sql: &Client, pipeline: &str, changed: &[(String, KnownTopic)]) -> Result<()> {
    let upsert = "INSERT INTO outboxd.topic (pipeline, name, id, partitions, compacted, on_demand, fault)
        VALUES ($1, $2, $3, $4, $5, $6, $7)
        ON CONFLICT (pipeline, name) DO UPDATE SET id = $3, partitions = $4, compacted = $5, fault = $7";
    let upsert = sql.prepare(upsert).await?;
    for (name, KnownTopic { id, partitions, compacted, on_demand, fault }) in changed {
        sql.execute(&upsert, &[&pipeline, name, id, partitions, compacted, on_demand, fault]).await?;
    }
    Ok(())
}

/// Keeps the publisher from having the broker create a topic that someone once created by hand. The
/// broker's defaults would bring such a topic back wrong.
pub(crate) async fn protect(deployment: &Deployment, publisher: &mut Publisher) -> Result<()> {
    if deployment.is_upgraded().await? {
        let query = "SELECT name FROM outboxd.topic WHERE pipeline = $1 AND NOT on_demand";
        for topic in deployment.sql.query_scalar(query, &[&deployment.name]).await? {
            publisher.protect(topic, true);
        }
    }
    Ok(())
}

/// Has the relay take these topics, or with `None` all, for new ones. Returns how many of them it knew.
pub async fn forget(sql: &Client, pipeline: &str, topics: Option<&[String]>) -> Result<u64> {
    Ok(sql
        .execute(
            "DELETE FROM outboxd.topic WHERE pipeline = $1 AND coalesce(name = ANY ($2), true)",
            &[&pipeline, &topics],
        )
        .await?)
}

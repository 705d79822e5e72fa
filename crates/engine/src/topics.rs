//! The topics that a pipeline has written to, kept so that it notices when one is deleted.
//!
//! A deleted topic takes its events with it, and one that comes back under the same name may have other
//! partitions and settings. Kafka gives each topic an id, which tells the two apart.

use outboxd_publisher::TopicUpdate;

/// The topic that the pipeline's events went to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KnownTopic {
    pub id: Option<String>,
    pub partitions: i32,
    pub compacted: Option<bool>,
    /// The broker created it at our request, so asking again gives the same kind of topic.
    pub on_demand: bool,
    /// What has become of it, and the remedy.
    pub fault: Option<String>,
}

/// What to remember after a look at a topic. A topic that was replaced is remembered as it was, until someone
/// restores its events or gives them up.
pub(crate) fn reconcile(
    known: Option<&KnownTopic>,
    TopicUpdate { topic, facts, was_requested }: &TopicUpdate,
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

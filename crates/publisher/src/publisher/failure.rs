//! When a publisher gives up, and what it can tell the next one.

use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode::{self, *};
use rdkafka::producer::Producer as _;

use super::{InFlight, Oldest, Publisher};
use crate::{Error, Outage, Placement};

/// How long Kafka may leave the oldest record unacknowledged, plus a second for each MiB in flight.
const STALL: Duration = Duration::from_secs(15);
/// The same where the metadata shows its partition to be unavailable. An election takes far less.
const OUTAGE_STALL: Duration = Duration::from_secs(5);

impl Publisher {
    /// After a failure: whether it lay with a topic, a partition or a record. A standby would then do no
    /// better than this process, which has the [`crate::Precautions`].
    pub fn is_topics_fault(&self) -> bool {
        self.is_topics_fault == Some(true)
    }

    /// After [`Self::abandon`]: whether on each partition the acknowledged records all came before the
    /// others. Only then does resending just the others keep their order.
    pub fn acknowledged_in_order(&self) -> bool {
        let unanswered = self.in_flight.iter().map(|(ticket, sent)| (*ticket, sent.placement));
        unanswered.chain(self.failed.iter().copied()).all(|(ticket, Placement { topic, partition, .. })| {
            self.topics.all[topic].partitions[partition as usize].last_acknowledged < Some(ticket)
        })
    }

    pub(super) fn handle_failure(&mut self, sent: &InFlight, code: RDKafkaErrorCode) -> Error {
        self.failed.push((sent.ticket, sent.placement));
        let topic = &self.topics.all[sent.placement.topic];
        let (cause, reason) = match code {
            Inconsistent => {
                (code, "it was reported as delivered without an offset, which proves nothing".to_owned())
            }
            PurgeQueue | PurgeInflight => {
                self.producer.client.client().fatal_error().unwrap_or((code, code.to_string()))
            }
            _ => (code, code.to_string()),
        };
        if is_refusal(code) {
            match sent.digest.filter(|_| topic.suspicion > 0) {
                Some(digest) => {
                    self.precautions.convict(digest, format!("topic {} refused it: {reason}", topic.name))
                }
                None => self.precautions.suspect(&topic.name, topic.unsettled),
            }
        }
        // A topic that has been created again expects sequence numbers to start from zero.
        let has_gone = matches!(
            cause,
            UnknownTopic | UnknownPartition | UnknownTopicOrPartition | OutOfOrderSequenceNumber
        );
        self.is_topics_fault.get_or_insert(has_gone || is_refusal(cause) || cause == GaplessGuarantee);
        Error::Delivery { topic: topic.name.clone(), reason }
    }

    /// librdkafka retries for ever, and cannot take back one partition's records. So where waiting would
    /// hold up the other partitions, the whole producer has to go.
    pub(super) fn ensure_worth_waiting(
        &mut self,
        Oldest { placement, since, .. }: Oldest,
    ) -> Result<(), Error> {
        let (topic, partition, waited) =
            (&self.topics.all[placement.topic], placement.partition, self.now - since);
        // A leader that is silent only to us is a reason to let a standby try.
        let outage =
            topic.partitions[partition as usize].outage.filter(|it| !matches!(it, Outage::SilentLeader(_)));
        let known_cause = match (&topic.facts, outage) {
            _ if topic.checked < since => None,
            (Err(why), _) => Some(format!("it {why}")),
            _ if topic.replaced > Some(since) => Some("it has been deleted and created again".to_owned()),
            (_, Some(outage)) if waited > OUTAGE_STALL => Some(format!("partition {partition} {outage}")),
            _ => None,
        };
        let patience = STALL + Duration::from_secs(self.queued_bytes as u64 >> 20);
        if known_cause.is_none() && waited <= patience {
            return Ok(());
        }
        self.is_topics_fault.get_or_insert(known_cause.is_some());
        let reason = known_cause.unwrap_or_else(|| {
            let trouble = self.producer.context().trouble().map(|trouble| format!(" ({})", trouble.reason));
            format!(
                "partition {partition} acknowledged nothing for {patience:?}{}",
                trouble.unwrap_or_default()
            )
        });
        Err(Error::Delivery { topic: topic.name.clone(), reason })
    }
}

/// Whether the broker has refused a batch for what one of its records holds.
fn is_refusal(code: RDKafkaErrorCode) -> bool {
    matches!(
        code,
        MessageSizeTooLarge
            | MessageBatchTooLarge
            | InvalidRecord
            | InvalidDifferentRecord
            | InvalidTimestamp
    )
}

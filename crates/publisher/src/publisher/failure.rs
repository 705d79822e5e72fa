//! When a publisher gives up, and what it can tell the next one.

use std::time::Duration;

use super::{InFlight, Oldest, Publisher};
use crate::{Blame, Error, Failure, Outage, Placement, Transport};

/// How long Kafka may leave the oldest record unacknowledged, plus a second for each MiB in flight.
const STALL: Duration = Duration::from_secs(15);
/// The same where the metadata shows its partition to be unavailable. An election takes far less.
const OUTAGE_STALL: Duration = Duration::from_secs(5);

impl<T: Transport> Publisher<T> {
    /// After a failure: whether it lay with a topic, a partition or a record. A standby would then do no
    /// better than this process, which has the [`crate::Precautions`].
    pub fn is_topics_fault(&self) -> bool {
        self.is_topics_fault == Some(true)
    }

    /// After [`Self::abandon`]: whether on each partition the acknowledged records all came before the
    /// others. Only then does resending just the others keep their order.
    pub fn acknowledged_in_order(&self) -> bool {
        let unanswered = self.in_flight.iter().map(|(_, sent)| (sent.ticket, sent.placement));
        unanswered.chain(self.failed.iter().copied()).all(|(ticket, Placement { topic, partition, .. })| {
            self.metadata.topics[topic].partitions[partition as usize].last_acknowledged < Some(ticket)
        })
    }

    pub(super) fn handle_failure(&mut self, sent: &InFlight, Failure { blame, reason }: Failure) -> Error {
        self.failed.push((sent.ticket, sent.placement));
        let topic = &mut self.metadata.topics[sent.placement.topic];
        match sent.digest.filter(|_| topic.isolated > 0) {
            _ if blame != Blame::Batch => {}
            Some(digest) => {
                self.precautions.to_isolate.remove(&topic.name);
                self.precautions
                    .refusals
                    .insert(digest, format!("topic {} refused it: {reason}", topic.name));
            }
            None => {
                self.precautions.to_isolate.insert(topic.name.clone(), topic.unsettled);
                topic.has_taken_precautions = false;
            }
        }
        self.is_topics_fault.get_or_insert(blame != Blame::Other);
        Error::Delivery { topic: topic.name.clone(), reason }
    }

    /// The transport retries for ever, and cannot take back one partition's records. So where waiting would
    /// hold up the other partitions, the whole producer has to go.
    pub(super) fn ensure_worth_waiting(
        &mut self,
        Oldest { placement, since, .. }: Oldest,
    ) -> Result<(), Error> {
        let (topic, partition, waited) =
            (&self.metadata.topics[placement.topic], placement.partition, self.now - since);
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
            let trouble = self.metadata.transport.trouble().map(|trouble| format!(" ({trouble})"));
            format!(
                "partition {partition} acknowledged nothing for {patience:?}{}",
                trouble.unwrap_or_default()
            )
        });
        Err(Error::Delivery { topic: topic.name.clone(), reason })
    }
}

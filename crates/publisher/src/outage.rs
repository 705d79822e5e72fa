//! Which of a topic's partitions take no records for now. Pure.

use std::collections::HashSet;

use crate::TopicFacts;

/// How the metadata shows one partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Replicas {
    /// Negative without a leader.
    pub(crate) leader: i32,
    pub(crate) in_sync: usize,
    pub(crate) assigned: usize,
}

/// Why a partition takes no records. Each of these can heal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Outage {
    #[error("has no leader; bring back a broker that holds it")]
    NoLeader,
    #[error("has fewer replicas in sync than min.insync.replicas; bring back the brokers that hold it")]
    TooFewReplicas,
    #[error("is led by broker {0}, which does not answer; check that broker, and the way to it")]
    SilentLeader(i32),
}

/// What records that went unacknowledged have shown, beyond what the metadata says.
#[derive(Debug, Clone, Default)]
pub(crate) struct Stalls {
    /// Brokers that the cluster takes for alive, and that do not answer us.
    pub(crate) brokers: HashSet<i32>,
    pub(crate) partitions: HashSet<(String, i32)>,
}

impl TopicFacts {
    /// The partitions that the metadata shows to be unavailable.
    pub fn outages(&self) -> impl Iterator<Item = (i32, Outage)> {
        (0..self.partitions)
            .filter_map(|partition| Some((partition, self.outage("", partition, &Stalls::default())?)))
    }

    pub(crate) fn outage(&self, topic: &str, partition: i32, stalls: &Stalls) -> Option<Outage> {
        let Replicas { leader, in_sync, assigned } = *self.layout.get(partition as usize)?;
        // Since Kafka 3.7, a partition needs no more replicas in sync than it has. We may also not be
        // allowed to read the setting. So the stricter reading applies only once a record has stalled.
        let needed = match stalls.partitions.contains(&(topic.to_owned(), partition)) {
            true => self.min_insync_replicas.unwrap_or(assigned),
            false => self.min_insync_replicas.unwrap_or(0).min(assigned),
        };
        if leader < 0 {
            Some(Outage::NoLeader)
        } else if in_sync < needed {
            Some(Outage::TooFewReplicas)
        } else {
            stalls.brokers.contains(&leader).then_some(Outage::SilentLeader(leader))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(min_insync: Option<&str>, leader: i32, in_sync: usize, assigned: usize) -> TopicFacts {
        let settings = min_insync.map(|least| ("min.insync.replicas".to_owned(), least.to_owned()));
        TopicFacts::new(None, vec![Replicas { leader, in_sync, assigned }], &settings.into_iter().collect())
    }

    #[test]
    fn a_partition_in_doubt_is_unavailable_only_after_a_stall() {
        let stalled = Stalls { partitions: [("t".to_owned(), 0)].into(), brokers: [7].into() };
        let cases = [
            (facts(Some("2"), 1, 2, 3), None, None),
            (facts(Some("2"), -1, 0, 3), Some(Outage::NoLeader), Some(Outage::NoLeader)),
            (facts(Some("2"), 1, 1, 3), Some(Outage::TooFewReplicas), Some(Outage::TooFewReplicas)),
            (facts(Some("2"), 1, 1, 1), None, Some(Outage::TooFewReplicas)),
            (facts(None, 1, 1, 3), None, Some(Outage::TooFewReplicas)),
            (facts(Some("2"), 7, 3, 3), None, Some(Outage::SilentLeader(7))),
        ];
        for (facts, before, after) in cases {
            assert_eq!(facts.outage("t", 0, &Stalls::default()), before, "{facts:?}");
            assert_eq!(facts.outage("t", 0, &stalled), after, "{facts:?}");
        }
    }
}

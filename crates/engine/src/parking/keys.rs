use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::RandomState;

/// The topic and key within which an event has to keep its order.
///
/// If a parked event has no valid topic, we cannot tell where it belongs, so later events with its key wait on
/// all topics. Events without a key have no order to keep, so nothing waits for them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Address {
    pub topic: Option<String>,
    pub key: Option<Vec<u8>>,
}

/// Counts the parked events of each address.
///
/// Only a hash is kept. A collision makes an event wait needlessly, and never lets one pass.
#[derive(Debug, Default)]
pub(crate) struct BlockedKeys {
    counts: HashMap<u64, u32>,
    hasher: RandomState,
}

impl BlockedKeys {
    pub(crate) fn add(&mut self, address: &Address) {
        if let Some(hash) = self.hash(address.topic.as_deref(), address.key.as_deref()) {
            *self.counts.entry(hash).or_default() += 1;
        }
    }

    pub(crate) fn remove(&mut self, address: &Address) {
        let hash = self.hash(address.topic.as_deref(), address.key.as_deref());
        if let Some(Entry::Occupied(mut count)) = hash.map(|hash| self.counts.entry(hash)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    /// Whether an event for this topic and key has to wait.
    #[inline]
    pub(crate) fn blocks(&self, topic: Option<&str>, key: Option<&[u8]>) -> bool {
        let held = |topic| self.hash(topic, key).is_some_and(|hash| self.counts.contains_key(&hash));
        !self.counts.is_empty() && (held(topic) || held(None))
    }

    fn hash(&self, topic: Option<&str>, key: Option<&[u8]>) -> Option<u64> {
        key.map(|key| self.hasher.hash_one((topic, key)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(topic: Option<&str>, key: Option<&str>) -> Address {
        Address { topic: topic.map(Into::into), key: key.map(Into::into) }
    }

    #[test]
    fn a_key_waits_until_its_last_parked_event_has_left() {
        let (mut keys, parked) = (BlockedKeys::default(), address(Some("a"), Some("k")));
        keys.add(&parked);
        keys.add(&parked);
        assert!(!keys.blocks(Some("b"), Some(b"k")) && !keys.blocks(Some("a"), Some(b"j")));
        keys.remove(&parked);
        assert!(keys.blocks(Some("a"), Some(b"k")));
        keys.remove(&parked);
        assert!(!keys.blocks(Some("a"), Some(b"k")));
    }

    #[test]
    fn no_topic_holds_every_topic_and_no_key_holds_nothing() {
        let mut keys = BlockedKeys::default();
        keys.add(&address(None, Some("k")));
        keys.add(&address(Some("a"), None));
        assert!(keys.blocks(Some("any"), Some(b"k")));
        assert!(!keys.blocks(Some("a"), None));
    }
}

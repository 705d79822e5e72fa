use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::RandomState;

/// The topic and key that an event must keep its order in. Without a valid topic, that is its key on
/// every topic. Without a key it has no order to keep.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Address {
    pub topic: Option<String>,
    pub key: Option<Vec<u8>>,
}

/// Counts the parked events of each address. Pure.
///
/// Only a hash is kept. A collision makes an event wait needlessly, and never lets one pass.
#[derive(Debug, Default)]
pub(crate) struct Holds {
    counts: HashMap<u64, u32>,
    hasher: RandomState,
}

impl Holds {
    pub(crate) fn hold(&mut self, address: &Address) {
        if let Some(hash) = self.hash(address.topic.as_deref(), address.key.as_deref()) {
            *self.counts.entry(hash).or_default() += 1;
        }
    }

    pub(crate) fn release(&mut self, address: &Address) {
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
        let (mut holds, parked) = (Holds::default(), address(Some("a"), Some("k")));
        holds.hold(&parked);
        holds.hold(&parked);
        assert!(!holds.blocks(Some("b"), Some(b"k")) && !holds.blocks(Some("a"), Some(b"j")));
        holds.release(&parked);
        assert!(holds.blocks(Some("a"), Some(b"k")));
        holds.release(&parked);
        assert!(!holds.blocks(Some("a"), Some(b"k")));
    }

    #[test]
    fn no_topic_holds_every_topic_and_no_key_holds_nothing() {
        let mut holds = Holds::default();
        holds.hold(&address(None, Some("k")));
        holds.hold(&address(Some("a"), None));
        assert!(holds.blocks(Some("any"), Some(b"k")));
        assert!(!holds.blocks(Some("a"), None));
    }
}

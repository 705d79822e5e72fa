//! An event in the database or a record in Kafka, cut down to digests.

use strum::VariantArray;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::sorter::Entry;

/// The digest of a null key or value.
pub(super) const NULL: u64 = 0;
/// The partition of an event that may go to any.
pub(super) const ANY_PARTITION: i32 = -1;

#[inline]
pub(super) fn digest(bytes: Option<&[u8]>) -> u64 {
    bytes.map_or(NULL, |bytes| xxh3_64(bytes).max(1))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, VariantArray)]
pub(super) enum Kind {
    /// An event that should be in Kafka.
    #[default]
    Due,
    InFlight,
    Parked,
    Dropped,
    /// Says that the events with this id are in flight.
    Unsent,
    /// A record that the relay sent.
    Original,
    /// A record that a replay or a repair sent.
    Replayed,
    /// A record that the relay sent for an event before those that are checked. Only its id matters.
    Earlier,
}

impl Kind {
    pub(super) fn is_event(self) -> bool {
        matches!(self, Self::Due | Self::InFlight | Self::Parked | Self::Dropped)
    }

    pub(super) fn is_record(self) -> bool {
        matches!(self, Self::Original | Self::Replayed)
    }
}

/// As entries they sort by id, then by content, with events before records, and then by `order`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Summary {
    pub(super) id: u64,
    pub(super) value: u64,
    pub(super) key: u64,
    /// An index into the topics that were met.
    pub(super) topic: u32,
    pub(super) kind: Kind,
    /// An event's number in its source, or a record's offset.
    pub(super) order: u64,
    pub(super) partition: i32,
    /// A record that is older than its topic's retention.
    pub(super) overdue: bool,
}

impl Summary {
    pub(super) fn content(&self) -> (u64, u64, u32) {
        (self.value, self.key, self.topic)
    }

    /// With its content as its identity, for records that carry no id.
    pub(super) fn by_content(self) -> Self {
        let id =
            xxh3_64_with_seed([self.value, self.key].map(u64::to_ne_bytes).as_flattened(), self.topic.into());
        Self { id, ..self }
    }

    /// The parts in which a record differs from this event.
    pub(super) fn differences(&self, record: &Self) -> impl Iterator<Item = &'static str> + use<> {
        let same_place = self.topic == record.topic && self.key == record.key;
        let parts = [
            ("topic", self.topic != record.topic),
            ("partition", same_place && ![ANY_PARTITION, record.partition].contains(&self.partition)),
            ("key", self.key != record.key),
            ("value", self.value != record.value),
        ];
        parts.into_iter().filter_map(|(part, differs)| differs.then_some(part))
    }
}

impl From<Summary> for Entry {
    #[inline]
    fn from(it: Summary) -> Self {
        let place = u64::from(it.partition.cast_unsigned()) << 32 | u64::from(it.overdue);
        [it.id, it.value, it.key, u64::from(it.topic) << 32 | it.kind as u64, it.order, place]
    }
}

impl From<Entry> for Summary {
    #[inline]
    fn from([id, value, key, topic_and_kind, order, place]: Entry) -> Self {
        let (topic, kind) = ((topic_and_kind >> 32) as u32, Kind::VARIANTS[topic_and_kind as u8 as usize]);
        Self { id, value, key, topic, kind, order, partition: (place >> 32) as i32, overdue: place & 1 == 1 }
    }
}

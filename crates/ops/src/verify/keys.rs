//! Walks each key's events from the newest back, for what no single event shows: order and compaction.

use strum::VariantArray;

use super::sorter::Entry;

/// The number of a record that is no event's, which puts it before the events.
pub(super) const NO_EVENT: u64 = u64::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq, VariantArray)]
pub(super) enum Fate {
    Missing,
    MissingTombstone,
    /// The relay sent it.
    Original,
    /// Only a replay or a repair did.
    Replayed,
    /// Its record is not as it should be, so where that lies says nothing.
    Altered,
    /// A record of an event before those that are checked.
    Older,
    Newer,
    /// A record that cannot be placed, such as that of a deleted row.
    Unknown,
}

/// As entries they sort by key, and then newest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Trace {
    pub(super) key: u64,
    pub(super) topic: u32,
    pub(super) number: u64,
    pub(super) fate: Fate,
    pub(super) partition: i32,
    /// The offsets of its first and last record.
    pub(super) first: u64,
    pub(super) last: u64,
}

impl From<Trace> for Entry {
    #[inline]
    fn from(it: Trace) -> Self {
        let fate = u64::from(it.partition.cast_unsigned()) << 32 | it.fate as u64;
        [it.key, it.topic.into(), !it.number, fate, it.first, it.last]
    }
}

impl From<Entry> for Trace {
    #[inline]
    fn from([key, topic, number, fate, first, last]: Entry) -> Self {
        let (partition, fate) = ((fate >> 32) as i32, Fate::VARIANTS[fate as u8 as usize]);
        Self { key, topic: topic as u32, number: !number, fate, partition, first, last }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Conclusion {
    /// Sending it may be unsafe, where the key's last record could be a newer event's.
    Missing {
        safe_to_send: bool,
    },
    Compacted,
    /// The relay sent it after a later event of its key.
    OutOfOrder,
    /// It is the last record of its key in a compacted topic, and not the key's last event.
    Stale,
    /// It was first delivered by a replay or repair, after a later event of its key.
    Late,
    /// The key's newest original is not this, its last event.
    InDoubt,
}

/// One key. Give it the traces in their sorted order, then [`finish`](Self::finish).
#[derive(Debug, Default)]
pub(super) struct Walk {
    compacted: bool,
    /// Of the later events in each partition: the lowest first original, and the lowest last record.
    later: Vec<(i32, u64, u64)>,
    /// The newest event that has a record, and the one whose record is the last.
    newest: Option<Trace>,
    last: Option<Trace>,
    /// In a compacted topic, the missing events after every delivered one.
    unanswered: Vec<Trace>,
    has_newer: bool,
    has_unmatched: bool,
    last_unknown: Option<u64>,
    newest_original: Option<Trace>,
    is_misplaced: bool,
}

impl Walk {
    pub(super) fn restart(&mut self, compacted: bool) {
        let mut later = std::mem::take(&mut self.later);
        later.clear();
        *self = Self { compacted, later, ..Self::default() };
    }

    pub(super) fn step(&mut self, trace: Trace, judge: &mut impl FnMut(Trace, Conclusion)) {
        match trace.fate {
            Fate::Missing | Fate::MissingTombstone if !self.compacted => {
                judge(trace, Conclusion::Missing { safe_to_send: true });
            }
            Fate::Missing | Fate::MissingTombstone if self.has_newer || self.newest.is_some() => {
                judge(trace, Conclusion::Compacted);
            }
            Fate::Missing | Fate::MissingTombstone => self.unanswered.push(trace),
            Fate::Original | Fate::Replayed => self.step_delivered(trace, judge),
            Fate::Altered => _ = self.newest.get_or_insert(trace),
            Fate::Older | Fate::Newer | Fate::Unknown => {
                self.has_unmatched = true;
                self.has_newer |= trace.fate == Fate::Newer;
                self.last_unknown =
                    self.last_unknown.max((trace.fate == Fate::Unknown).then_some(trace.last));
            }
        }
    }

    pub(super) fn finish(&mut self, judge: &mut impl FnMut(Trace, Conclusion)) {
        if !self.compacted || self.has_newer {
            return;
        }
        let unknown_is_last = self.last_unknown > self.last.map(|trace| trace.last);
        // Compaction ends by removing the tombstone too.
        let is_erased = self.newest.is_none()
            && !self.has_unmatched
            && self.unanswered.first().is_some_and(|trace| trace.fate == Fate::MissingTombstone);
        let conclusion = if is_erased {
            Conclusion::Compacted
        } else {
            Conclusion::Missing { safe_to_send: !unknown_is_last }
        };
        self.unanswered.iter().for_each(|trace| judge(*trace, conclusion));

        if let Some((newest, last)) = self.newest.zip(self.last)
            && newest.fate != Fate::Altered
            && last.number != newest.number
        {
            judge(last, Conclusion::Stale);
        }
        let last_event = self.unanswered.first().copied().or(self.newest);
        if let Some(trace) = last_event.filter(|_| unknown_is_last || self.is_misplaced) {
            judge(trace, Conclusion::InDoubt);
        }
    }

    fn step_delivered(&mut self, trace: Trace, judge: &mut impl FnMut(Trace, Conclusion)) {
        let index =
            self.later.iter().position(|(partition, ..)| *partition == trace.partition).unwrap_or_else(
                || {
                    self.later.push((trace.partition, u64::MAX, u64::MAX));
                    self.later.len() - 1
                },
            );
        let (_, first_original, last_record) = &mut self.later[index];
        if trace.fate == Fate::Original {
            if trace.first > *first_original {
                judge(trace, Conclusion::OutOfOrder);
            }
            *first_original = trace.first.min(*first_original);
            self.is_misplaced |= trace.first > self.newest_original.get_or_insert(trace).first;
        } else if trace.last > *last_record {
            judge(trace, Conclusion::Late);
        }
        *last_record = trace.last.min(*last_record);
        self.newest.get_or_insert(trace);
        if self.last.is_none_or(|last| last.partition == trace.partition && last.last < trace.last) {
            self.last = Some(trace);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Fate::*;
    use super::*;

    const SAFE: Conclusion = Conclusion::Missing { safe_to_send: true };

    /// Takes each event's fate with its first and last offset, oldest first, and unmatched at the end.
    fn conclusions(compacted: bool, events: &[(Fate, u64, u64)]) -> Vec<(u64, Conclusion)> {
        let (mut walk, mut conclusions) = (Walk::default(), Vec::new());
        let mut judge = |trace: Trace, conclusion| conclusions.push((trace.number, conclusion));
        walk.restart(compacted);
        for (number, &(fate, first, last)) in events.iter().enumerate().rev() {
            let trace = Trace { key: 1, topic: 0, number: number as u64, fate, partition: 2, first, last };
            walk.step(Entry::from(trace).into(), &mut judge);
        }
        walk.finish(&mut judge);
        conclusions
    }

    #[test]
    fn only_the_relays_first_deliveries_must_be_in_order() {
        assert_eq!(conclusions(false, &[(Original, 0, 2), (Original, 1, 1)]), []);
        assert_eq!(conclusions(false, &[(Original, 1, 1), (Original, 0, 0)]), [(0, Conclusion::OutOfOrder)]);
        assert_eq!(conclusions(false, &[(Replayed, 1, 1), (Original, 0, 0)]), [(0, Conclusion::Late)]);
        assert_eq!(conclusions(false, &[(Replayed, 1, 1), (Original, 0, 2)]), [], "a rewind");
        assert_eq!(conclusions(false, &[(Missing, 0, 0), (Original, 0, 0)]), [(0, SAFE)]);
    }

    #[test]
    fn compaction_excuses_only_what_a_later_record_replaced() {
        let events = [(Missing, 0, 0), (Original, 4, 4), (Missing, 0, 0)];
        assert_eq!(conclusions(true, &events), [(0, Conclusion::Compacted), (2, SAFE)]);
        assert_eq!(conclusions(true, &[(Missing, 0, 0), (Newer, 3, 3)]), [(0, Conclusion::Compacted)]);
        assert_eq!(conclusions(true, &[(MissingTombstone, 0, 0)]), [(0, Conclusion::Compacted)]);
        assert_eq!(conclusions(true, &[(MissingTombstone, 0, 0), (Older, 1, 1)]), [(0, SAFE)]);
        assert_eq!(conclusions(true, &[(Original, 0, 2), (Original, 1, 1)]), [(0, Conclusion::Stale)]);
    }

    #[test]
    fn a_last_record_that_is_no_known_events_casts_doubt() {
        let unsafe_to_send = Conclusion::Missing { safe_to_send: false };
        assert_eq!(
            conclusions(true, &[(Missing, 0, 0), (Unknown, 3, 3)]),
            [(0, unsafe_to_send), (0, Conclusion::InDoubt)]
        );
        assert_eq!(conclusions(true, &[(Original, 4, 4), (Missing, 0, 0), (Unknown, 3, 3)]), [(1, SAFE)]);
        assert_eq!(conclusions(true, &[(Original, 2, 2), (Unknown, 3, 3)]), [(0, Conclusion::InDoubt)]);
    }
}

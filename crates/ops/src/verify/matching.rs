//! Pairs the events and records that share an id.
//!
//! Usually there is one of each. But two tables can hand out the same id, and equal messages share
//! one, so equal content pairs up first, one to one, and only what is left counts as altered.

use super::summary::{Kind, Summary};

/// How many pairs are looked at for an altered record, so that a crowded id costs no more than a rare one.
const NEARBY: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Pair {
    pub(super) event: Summary,
    /// Its first original, or else its first record.
    pub(super) record: Option<Summary>,
    /// The offset of its last record in that partition.
    pub(super) last: u64,
    pub(super) repeats: u64,
    pub(super) replays: u64,
}

impl Pair {
    fn add(&mut self, record: Summary) {
        self.repeats += u64::from(self.record.is_some() && record.kind == Kind::Original);
        self.replays += u64::from(record.kind == Kind::Replayed);
        if self.record.get_or_insert(record).partition == record.partition {
            self.last = self.last.max(record.order);
        }
    }

    /// Whether a record with other content is this event gone wrong. A replay into another topic is
    /// not, and neither is an original that a replay has since put right.
    fn is_altered_in(&self, record: &Summary) -> bool {
        let Summary { topic, key, value, kind, .. } = self.event;
        let moved = record.kind == Kind::Original && (record.key, record.value) == (key, value);
        match self.record {
            None => kind == Kind::Due && (record.topic == topic || moved),
            Some(found) => {
                record.topic == topic
                    && record.kind == Kind::Original
                    && self.replays == 0
                    && found.content() == self.event.content()
            }
        }
    }
}

/// The outcome for one id. Reuse it between ids.
#[derive(Default)]
pub(super) struct Matching {
    pub(super) pairs: Vec<Pair>,
    /// Records that are no event's.
    pub(super) unmatched: Vec<Summary>,
}

impl Matching {
    /// `group` is every summary of one id, in their sorted order.
    pub(super) fn pair_up(&mut self, group: &[Summary]) {
        let Self { pairs, unmatched } = self;
        pairs.clear();
        unmatched.clear();
        let is_unsent = group.iter().any(|it| it.kind == Kind::Unsent);
        for alike in group.chunk_by(|a, b| a.content() == b.content()) {
            let first = pairs.len();
            for event in alike.iter().filter(|it| it.kind.is_event()) {
                let kind = if is_unsent && event.kind == Kind::Due { Kind::InFlight } else { event.kind };
                pairs.push(Pair {
                    event: Summary { kind, ..*event },
                    record: None,
                    last: 0,
                    repeats: 0,
                    replays: 0,
                });
            }
            let events = &mut pairs[first..];
            for (index, record) in alike.iter().filter(|it| it.kind.is_record()).enumerate() {
                match events.len().checked_sub(1) {
                    Some(last) => events[index.min(last)].add(*record),
                    None => unmatched.push(*record),
                }
            }
        }
        if !unmatched.is_empty() {
            pairs.sort_by_key(|pair| pair.record.is_some());
            unmatched.retain(|record| {
                let altered = pairs.iter_mut().take(NEARBY).find(|pair| pair.is_altered_in(record));
                altered.map(|pair| (pair.record, pair.last) = (Some(*record), record.order)).is_none()
            });
        }
    }
}

/// The events of `group` that a consumer would drop as repeats of a different, earlier event of their topic.
pub(super) fn reusing_the_id(group: &[Summary]) -> Vec<Summary> {
    let reaches_kafka =
        |it: &&Summary| it.kind == Kind::Earlier || it.kind.is_event() && it.kind != Kind::Dropped;
    if group.iter().filter(reaches_kafka).nth(1).is_none() {
        return Vec::new();
    }
    let mut bearers: Vec<_> = group.iter().filter(reaches_kafka).copied().collect();
    bearers.sort_by_key(|it| (it.topic, it.kind.is_event(), it.order));
    let by_topic = bearers.chunk_by(|a, b| a.topic == b.topic);
    let later = by_topic.flat_map(|all| all.iter().filter(|it| it.content() != all[0].content()));
    later.filter(|it| it.kind.is_event()).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::Kind::*;
    use super::*;
    use crate::verify::sorter::Entry;

    /// Takes kind, topic and value, and says what becomes of each event, and how many records are no event's.
    fn outcome(summaries: &[(Kind, u32, u64)]) -> (Vec<String>, usize) {
        let entry = |(order, &(kind, topic, value))| {
            Entry::from(Summary { id: 1, value, key: 1, topic, kind, order, partition: 0, overdue: false })
        };
        let mut entries: Vec<_> = (0..).zip(summaries).map(entry).collect();
        entries.sort_unstable();
        let mut matching = Matching::default();
        matching.pair_up(&entries.into_iter().map(Summary::from).collect::<Vec<_>>());
        let describe = |pair: &Pair| match pair.record {
            None => format!("{:?}", pair.event.kind),
            Some(record) => {
                format!("{}+{}", pair.event.differences(&record).collect::<String>(), pair.repeats)
            }
        };
        (matching.pairs.iter().map(describe).collect(), matching.unmatched.len())
    }

    #[test]
    fn repeats_alterations_and_shared_ids_are_told_apart() {
        let cases: [(&[_], &[&str], _); 10] = [
            (&[(Due, 0, 5), (Original, 0, 5), (Original, 0, 5), (Replayed, 0, 5)], &["+1"], 0),
            (&[(Due, 0, 5), (Original, 0, 6)], &["value+0"], 0),
            (&[(Due, 0, 5), (Original, 0, 5), (Original, 0, 6)], &["value+0"], 0),
            (&[(Due, 0, 5), (Replayed, 0, 5), (Original, 0, 6)], &["+0"], 1),
            (&[(Due, 0, 5), (Original, 1, 5)], &["topic+0"], 0),
            (&[(Due, 0, 5), (Replayed, 1, 5)], &["Due"], 1),
            (&[(Due, 0, 5), (Original, 1, 6)], &["Due"], 1),
            (&[(Due, 0, 5), (Due, 0, 5), (Original, 0, 5)], &["+0", "Due"], 0),
            (&[(Due, 0, 5), (Due, 1, 6), (Original, 0, 5), (Original, 1, 6)], &["+0", "+0"], 0),
            (&[(Due, 0, 5), (Unsent, 0, 0)], &["InFlight"], 0),
        ];
        for (summaries, events, unmatched) in cases {
            let events = events.iter().map(ToString::to_string).collect();
            assert_eq!(outcome(summaries), (events, unmatched), "{summaries:?}");
        }
    }
}

//! The one comparison of what was committed with what Kafka holds.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Headers};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Database, Isolation, Kafka, PATIENCE, Record};

/// Tell it every committed event, then every record in the order of its partition.
/// It keeps about 40 bytes for each event.
#[derive(Clone, Default)]
pub struct Checker {
    /// By hash of the id. A collision would show as an id committed twice, never as a pass.
    events: HashMap<u64, Event>,
    keys: Vec<Key>,
    key_numbers: HashMap<String, u32>,
    report: Report,
}

#[derive(Clone)]
struct Event {
    /// The number of its key and its rank in that key's commit order, if that order is known.
    order: Option<(u32, u64)>,
    delivered: bool,
}

#[derive(Clone, Default)]
struct Key {
    highest_rank: Option<u64>,
    /// Hash of the topic and partition.
    place: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub committed: u64,
    /// Committed, but not in Kafka.
    pub missing: u64,
    /// Records that no committed event accounts for.
    pub invented: u64,
    /// First deliveries that came after a later event of their key.
    pub reordered: u64,
    /// First deliveries on another partition than their key's, where they have no order at all.
    pub scattered: u64,
    /// Deliveries after the first. They are no fault.
    pub repeats: u64,
    pub examples: Vec<String>,
}

impl Report {
    pub fn is_clean(&self) -> bool {
        self.missing + self.invented + self.reordered + self.scattered == 0
    }

    #[track_caller]
    pub fn assert_clean(self) -> Self {
        assert!(self.committed > 0, "nothing was committed, so nothing was checked");
        assert!(self.is_clean(), "{self}");
        self
    }

    /// Clean, and without repeats.
    #[track_caller]
    pub fn exactly_once(self) -> Self {
        assert_eq!(self.repeats, 0, "{self}");
        self.assert_clean()
    }

    fn note(&mut self, count: u64, example: impl FnOnce() -> String) {
        if count <= 5 {
            self.examples.push(example());
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { committed, missing, invented, reordered, scattered, repeats, examples } = self;
        write!(
            f,
            "{committed} committed, {missing} missing, {invented} invented, {reordered} out of order, "
        )?;
        write!(f, "{scattered} on another partition than their key, {repeats} repeats")?;
        examples.iter().try_for_each(|example| write!(f, "\n  {example}"))
    }
}

impl Checker {
    /// `order` is a key and a number that rises with that key's commit order.
    #[track_caller]
    pub fn committed(&mut self, id: &str, order: Option<(&str, u64)>) {
        let order = order.map(|(key, rank)| (self.key_number(key), rank));
        let earlier = self.events.insert(xxh3_64(id.as_bytes()), Event { order, delivered: false });
        assert!(earlier.is_none(), "{id} was committed twice");
        self.report.committed += 1;
        self.report.missing += 1;
    }

    fn key_number(&mut self, key: &str) -> u32 {
        self.key_numbers.get(key).copied().unwrap_or_else(|| {
            let number = self.keys.len() as u32;
            self.keys.push(Key::default());
            self.key_numbers.insert(key.to_owned(), number);
            number
        })
    }

    /// Takes the committed events from a query for `id`, or for `id, key, rank`.
    #[track_caller]
    pub fn from_query(db: &Database, sql: &str) -> Self {
        let mut checker = Self::default();
        db.session().for_each(sql, |row| match *row {
            [Some(id), Some(key), Some(rank)] => checker.committed(id, Some((key, rank.parse().unwrap()))),
            [Some(id)] | [Some(id), _, None] => checker.committed(id, None),
            _ => panic!("expected id, or id, key and rank, from: {sql}"),
        });
        checker
    }

    pub fn delivered(&mut self, id: &[u8], topic: &str, partition: i32, offset: i64) {
        let report = &mut self.report;
        let example =
            |fault| format!("{fault}: {} at {topic}/{partition}@{offset}", String::from_utf8_lossy(id));
        let Some(event) = self.events.get_mut(&xxh3_64(id)) else {
            report.invented += 1;
            return report.note(report.invented, || example("invented"));
        };
        if std::mem::replace(&mut event.delivered, true) {
            report.repeats += 1;
            return;
        }
        report.missing -= 1;
        let Some((key, rank)) = event.order else { return };
        let (key, place) =
            (&mut self.keys[key as usize], xxh3_64_with_seed(topic.as_bytes(), partition as u64));
        if *key.place.get_or_insert(place) != place {
            report.scattered += 1;
            report.note(report.scattered, || example("on another partition"));
        } else if key.highest_rank > Some(rank) {
            report.reordered += 1;
            report.note(report.reordered, || example("out of order"));
        } else {
            key.highest_rank = Some(rank);
        }
    }

    pub fn record(&mut self, record: &Record) {
        let id = record.header("id").unwrap_or_default();
        self.delivered(id.as_bytes(), &record.topic, record.partition, record.offset);
    }

    pub fn message(&mut self, message: &BorrowedMessage<'_>) {
        let id =
            message.headers().and_then(|headers| headers.iter().find(|header| header.key == "id")?.value);
        self.delivered(id.unwrap_or_default(), message.topic(), message.partition(), message.offset());
    }

    pub fn report(&self) -> Report {
        self.report.clone()
    }

    pub fn is_missing(&self, id: &str) -> bool {
        self.events.get(&xxh3_64(id.as_bytes())).is_some_and(|event| !event.delivered)
    }

    /// Reads the committed records of the topics to their end, and again until none is missing
    /// or `patience` has passed without a missing one arriving.
    #[track_caller]
    pub fn read(&mut self, kafka: &Kafka, patience: Duration, topics: impl Fn() -> Vec<String>) -> Report {
        let (mut reader, mut progress) = (kafka.reader(Isolation::ReadCommitted), Instant::now());
        loop {
            let missing = self.report.missing;
            reader.to_end(&topics(), |message| self.message(message));
            if self.report.missing < missing {
                progress = Instant::now();
            }
            if self.report.missing == 0 || progress.elapsed() >= patience {
                return self.report();
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Waits for every committed event to be in these topics, and asserts that the report is clean.
    #[track_caller]
    pub fn delivered_to(mut self, kafka: &Kafka, topics: &[impl AsRef<str>]) -> Report {
        self.read(kafka, PATIENCE, || topics.iter().map(|topic| topic.as_ref().to_owned()).collect())
            .assert_clean()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Commits a1, a2, a3 and b1, then delivers `(id, partition)` in turn.
    /// Returns missing, invented, reordered, scattered and repeats.
    fn faults(deliveries: &[(&str, i32)]) -> ([u64; 5], bool) {
        let mut checker = Checker::default();
        for (id, key, rank) in [("a2", "a", 20), ("a1", "a", 10), ("a3", "a", 30), ("b1", "b", 15)] {
            checker.committed(id, Some((key, rank)));
        }
        for (offset, (id, partition)) in (0..).zip(deliveries) {
            checker.delivered(id.as_bytes(), "topic", *partition, offset);
        }
        let r = checker.report();
        ([r.missing, r.invented, r.reordered, r.scattered, r.repeats], r.is_clean())
    }

    #[test]
    fn keys_may_interleave() {
        assert_eq!(faults(&[("a1", 0), ("a2", 0), ("b1", 0), ("a3", 0)]), ([0; 5], true));
    }

    #[test]
    fn a_late_repeat_is_counted_but_no_fault() {
        assert_eq!(faults(&[("a1", 0), ("a2", 0), ("a1", 0), ("a3", 0), ("b1", 1)]), ([0, 0, 0, 0, 1], true));
    }

    #[test]
    fn a_repeat_does_not_hide_a_loss() {
        assert_eq!(faults(&[("a1", 0), ("a1", 0), ("a3", 0), ("b1", 1)]), ([1, 0, 0, 0, 1], false));
    }

    #[test]
    fn an_unknown_or_absent_id_is_invented() {
        let deliveries = [("a1", 0), ("a2", 0), ("x", 0), ("", 0), ("a3", 0), ("b1", 1)];
        assert_eq!(faults(&deliveries), ([0, 2, 0, 0, 0], false));
    }

    #[test]
    fn a_repeat_in_order_does_not_mend_an_overtaking() {
        let deliveries = [("a3", 0), ("a1", 0), ("a2", 0), ("a3", 0), ("b1", 1)];
        assert_eq!(faults(&deliveries), ([0, 0, 2, 0, 1], false));
    }

    #[test]
    fn a_key_must_stay_on_its_partition() {
        assert_eq!(faults(&[("a1", 0), ("a2", 1), ("a3", 0), ("b1", 1)]), ([0, 0, 0, 1, 0], false));
    }

    #[test]
    #[should_panic(expected = "nothing was committed")]
    fn checking_nothing_is_no_pass() {
        Checker::default().report().assert_clean();
    }
}

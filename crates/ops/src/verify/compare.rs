//! Kafka's side, and the comparison. All of it blocks.

use std::sync::atomic::{AtomicU64, Ordering};

use outboxd_base::Result;
use outboxd_engine::{EventPosition, Position};
use outboxd_kafka::header_values;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use super::expected::Expected;
use super::keys::{Conclusion, Fate, NO_EVENT, Trace, Walk};
use super::matching::{Matching, Pair, reusing_the_id};
use super::report::{Example, Finding, Findings};
use super::sorter::Sorter;
use super::summary::{ANY_PARTITION, Kind, NULL, Summary, digest};
use super::topics::{Inspector, Topic};

/// What Kafka may have deleted from the front of a partition.
#[derive(Debug, Clone, Copy, Default)]
struct Front {
    truncated: bool,
    /// The offset of its first record, not counting those of newer events.
    first: Option<u64>,
    /// Events with lower numbers came before a record that is the first, or is itself due to expire.
    expired_below: u64,
}

struct Comparison {
    topics: Vec<Topic>,
    /// By topic and partition.
    fronts: Vec<Vec<Front>>,
    /// Events come in commit order, as they do from the log.
    ordered: bool,
    /// Records without an id, and then the events that found no record with theirs.
    by_content: Sorter,
    by_key: Sorter,
    findings: Findings,
}

pub(super) fn compare(
    expected: Expected,
    ordered: bool,
    inspector: &Inspector,
    records: &AtomicU64,
) -> Result<Findings> {
    let Expected { mut summaries, topics, findings, positions, since, .. } = expected;
    let fronts = topics.iter().map(|topic| vec![Front::default(); topic.partitions as usize]).collect();
    let (by_content, by_key) = Default::default();
    let mut this = Comparison { topics: topics.clone(), fronts, ordered, by_content, by_key, findings };

    let now = jiff::Timestamp::now().as_millisecond();
    for (index, topic) in (0..).zip(&topics).filter(|(_, topic)| topic.partitions > 0) {
        let expiry = topic.retention_ms.map(|retention| now.saturating_sub(retention));
        let truncated = inspector.read(topic, since.filter(|_| !topic.may_be_compacted()), |message| {
            records.fetch_add(1, Ordering::Relaxed);
            let (record, position) = summarize(message, index, expiry);
            let place = match position {
                Some(position) if position >= positions.end => {
                    return this.note_unmatched(record, Fate::Newer);
                }
                Some(position) if position < positions.start => Some(Fate::Older),
                _ => None,
            };
            this.fronts[index as usize][record.partition as usize].first.get_or_insert(record.order);
            match place {
                Some(fate) => {
                    if record.kind == Kind::Original && record.id != NULL {
                        summaries.push(Summary { kind: Kind::Earlier, ..record })?;
                    }
                    this.note_unmatched(record, fate)
                }
                None if record.id == NULL => this.by_content.push(record.by_content()),
                None => summaries.push(record),
            }
        })?;
        // Compaction moves the start too, and has its own rules.
        let expires = topic.compacted != Some(true) || topic.retention_ms.is_some();
        for (front, truncated) in this.fronts[index as usize].iter_mut().zip(truncated) {
            front.truncated = truncated && expires;
        }
    }

    let has_anonymous = !this.by_content.is_empty();
    this.pair_all(summaries, has_anonymous)?;
    let by_content = std::mem::take(&mut this.by_content);
    this.pair_all(by_content, false)?;
    this.walk_keys()?;
    let absent = topics.into_iter().filter(|topic| topic.partitions == 0);
    this.findings.report.absent_topics = absent.map(|topic| topic.name).collect();
    Ok(this.findings)
}

#[inline]
fn summarize(
    message: &mut BorrowedMessage<'_>,
    topic: u32,
    expiry: Option<i64>,
) -> (Summary, Option<Position>) {
    let [id, position, mark] = header_values(message, [c"id", c"outboxd-position", c"outboxd-replay"]);
    let (id, position) = (id.flatten(), position.flatten());
    let kind = if mark.is_some() { Kind::Replayed } else { Kind::Original };
    let position = position.and_then(|text| str::from_utf8(text).ok()?.parse::<EventPosition>().ok());
    let record = Summary {
        id: digest(id),
        value: digest(message.payload()),
        key: digest(message.key()),
        topic,
        kind,
        order: message.offset() as u64,
        partition: message.partition(),
        overdue: expiry.zip(message.timestamp().to_millis()).is_some_and(|(expiry, stamp)| stamp < expiry),
    };
    (record, position.map(|it| Position { lsn: it.commit_lsn, ordinal: it.ordinal }))
}

impl Comparison {
    fn pair_all(&mut self, summaries: Sorter, try_content: bool) -> Result<()> {
        let (mut group, mut matching) = (Vec::<Summary>::new(), Matching::default());
        let mut close = |group: &mut Vec<Summary>| {
            for event in reusing_the_id(group) {
                self.findings.note(event.order, Example::new(Finding::ReusedId, None, None));
            }
            matching.pair_up(group);
            group.clear();
            for pair in &matching.pairs {
                match pair.record {
                    Some(record) => self.note_delivered(pair, record)?,
                    None if try_content => self.by_content.push(pair.event.by_content())?,
                    None => self.note_absent(pair.event)?,
                }
            }
            matching.unmatched.iter().try_for_each(|record| self.note_unmatched(*record, Fate::Unknown))
        };
        summaries.drain(|entry| {
            let summary = Summary::from(entry);
            if group.first().is_some_and(|first| first.id != summary.id) {
                close(&mut group)?;
            }
            group.push(summary);
            Ok(())
        })?;
        close(&mut group)
    }

    fn note_delivered(&mut self, pair: &Pair, record: Summary) -> Result<()> {
        let (event, at) = (pair.event, Some((record.partition, record.order)));
        let differences: Vec<_> = event.differences(&record).collect();
        let fate = if differences.is_empty() {
            self.findings.report.matched += 1;
            if record.kind == Kind::Original { Fate::Original } else { Fate::Replayed }
        } else {
            self.findings
                .note(event.order, Example::new(Finding::Different, at, Some(differences.join(", "))));
            Fate::Altered
        };
        if pair.repeats > 0 {
            let detail = Some(format!("{} times", pair.repeats + 1));
            self.findings.note(event.order, Example::new(Finding::Repeated, at, detail));
        }
        self.findings.report.replayed += pair.replays;

        let front = &mut self.fronts[record.topic as usize][record.partition as usize];
        if record.overdue || front.first == Some(record.order) {
            front.expired_below = front.expired_below.max(event.order);
        }
        if event.key == NULL || !self.ordered && !self.topics[event.topic as usize].may_be_compacted() {
            return Ok(());
        }
        self.by_key.push(Trace {
            partition: record.partition,
            first: record.order,
            last: pair.last,
            ..trace(event, fate)
        })
    }

    fn note_absent(&mut self, event: Summary) -> Result<()> {
        if event.kind != Kind::Due {
            self.findings.report.excuse(event.kind);
            return Ok(());
        }
        self.by_key
            .push(trace(event, if event.value == NULL { Fate::MissingTombstone } else { Fate::Missing }))
    }

    fn note_unmatched(&mut self, record: Summary, fate: Fate) -> Result<()> {
        self.findings.report.unknown += u64::from(fate == Fate::Unknown);
        if record.key == NULL || !self.topics[record.topic as usize].may_be_compacted() {
            return Ok(());
        }
        self.by_key.push(Trace {
            number: NO_EVENT,
            first: record.order,
            last: record.order,
            ..trace(record, fate)
        })
    }

    fn walk_keys(&mut self) -> Result<()> {
        let (mut walk, mut current) = (Walk::default(), None);
        std::mem::take(&mut self.by_key).drain(|entry| {
            let trace = Trace::from(entry);
            if current.replace((trace.topic, trace.key)) != Some((trace.topic, trace.key)) {
                walk.finish(&mut |trace, conclusion| self.judge(trace, conclusion));
                walk.restart(trace.key != NULL && self.topics[trace.topic as usize].may_be_compacted());
            }
            walk.step(trace, &mut |trace, conclusion| self.judge(trace, conclusion));
            Ok(())
        })?;
        walk.finish(&mut |trace, conclusion| self.judge(trace, conclusion));
        Ok(())
    }

    fn judge(&mut self, trace: Trace, conclusion: Conclusion) {
        let (has_expired, topic) = (self.has_expired(&trace), &self.topics[trace.topic as usize]);
        let findings = &mut self.findings;
        let is_compacted = topic.compacted == Some(true);
        let mut missing = |detail: Option<&str>| {
            findings.note(trace.number, Example::new(Finding::Missing, None, detail.map(str::to_owned)));
        };
        let at = Some((trace.partition, trace.first));
        match conclusion {
            Conclusion::Missing { .. } | Conclusion::Compacted if has_expired => findings.report.expired += 1,
            Conclusion::Compacted if is_compacted => findings.report.compacted += 1,
            Conclusion::Compacted => {
                missing(Some("unless it was compacted: the topic's settings may not be read"))
            }
            Conclusion::Missing { safe_to_send: false } => {
                missing(Some("its key's last record may be newer"))
            }
            Conclusion::Missing { safe_to_send: true } => {
                missing(None);
                findings.to_repair.insert(trace.number);
                if topic.may_be_compacted() && !findings.to_hold.contains(&topic.name) {
                    findings.to_hold.insert(topic.name.clone());
                }
            }
            Conclusion::InDoubt => findings.keys_in_doubt += 1,
            Conclusion::OutOfOrder if self.ordered => {
                findings.note(trace.number, Example::new(Finding::OutOfOrder, at, None))
            }
            Conclusion::Stale if self.ordered && is_compacted => {
                let (at, detail) =
                    (Some((trace.partition, trace.last)), "it is its key's last value, and not the newest");
                findings.note(trace.number, Example::new(Finding::OutOfOrder, at, Some(detail.to_owned())));
            }
            Conclusion::Late if self.ordered => findings.report.late += 1,
            Conclusion::OutOfOrder | Conclusion::Stale | Conclusion::Late => {}
        }
    }

    fn has_expired(&self, event: &Trace) -> bool {
        let fronts = (0..).zip(&self.fronts[event.topic as usize]);
        fronts.filter(|(partition, _)| [ANY_PARTITION, *partition].contains(&event.partition)).any(
            |(_, front)| front.truncated && (front.first.is_none() || event.number < front.expired_below),
        )
    }
}

fn trace(summary: Summary, fate: Fate) -> Trace {
    let Summary { key, topic, order: number, partition, .. } = summary;
    Trace { key, topic, number, fate, partition, first: 0, last: 0 }
}

//! What a comparison found.

use std::collections::BTreeMap;

use jiff::Timestamp;
use outboxd_decoder::Lsn;
use serde::Serialize;

use super::summary::Kind;

/// How many events are named for each kind of finding.
const EXAMPLES: usize = 20;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// Where the log was read from; `None` for a table.
    pub from: Option<Lsn>,
    /// In the database.
    pub events: u64,
    /// Those of them that `recover` staged.
    pub recovered: u64,
    /// The time of a recent recovery whose events the window no longer holds.
    pub uncompared_recovery: Option<Timestamp>,
    /// In Kafka as they should be.
    pub matched: u64,
    pub missing: u64,
    pub different: u64,
    pub repeated: u64,
    pub out_of_order: u64,
    /// The mapping gives no record for them, and they are not parked.
    pub unroutable: u64,
    /// An earlier event of their topic has the same id and other content.
    pub reused_id: u64,
    pub in_flight: u64,
    pub parked: u64,
    pub dropped: u64,
    pub compacted: u64,
    pub expired: u64,
    /// First delivered by a replay or repair, after a later event of their key.
    pub late: u64,
    /// Records that a replay or repair sent.
    pub replayed: u64,
    /// Records that are none of the checked events'.
    pub unknown: u64,
    /// Missing events that this run has sent.
    pub repaired: u64,
    pub absent_topics: Vec<String>,
    pub examples: Vec<Example>,
}

impl Report {
    /// Counts an event that has a good reason not to be in Kafka.
    pub(super) fn excuse(&mut self, kind: Kind) {
        match kind {
            Kind::Parked => self.parked += 1,
            Kind::Dropped => self.dropped += 1,
            _ => self.in_flight += 1,
        }
    }

    /// What is still wrong. Repeats are faults only where delivery is exactly-once.
    pub fn faults(&self, exactly_once: bool) -> u64 {
        let repeated = if exactly_once { self.repeated } else { 0 };
        self.missing.saturating_sub(self.repaired)
            + self.different
            + self.out_of_order
            + self.unroutable
            + self.reused_id
            + repeated
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    Missing,
    Different,
    OutOfOrder,
    Unroutable,
    ReusedId,
    Repeated,
}

#[derive(Debug, Clone, Serialize)]
pub struct Example {
    pub finding: Finding,
    pub id: Option<String>,
    pub topic: Option<String>,
    /// Its `outboxd-position`, if it was read from the log.
    pub position: Option<String>,
    /// Of its record.
    pub partition: Option<i32>,
    pub offset: Option<u64>,
    pub detail: Option<String>,
}

impl Example {
    pub(super) fn new(finding: Finding, record: Option<(i32, u64)>, detail: Option<String>) -> Self {
        let (partition, offset) = record.unzip();
        Self { finding, id: None, topic: None, position: None, partition, offset, detail }
    }
}

#[derive(Debug, Default)]
pub(super) struct Findings {
    pub(super) report: Report,
    /// The earliest of each kind, by event number. Only a second reading can give them their names.
    pub(super) examples: BTreeMap<Finding, BTreeMap<u64, Example>>,
    /// The missing events that can be sent, by their numbers in the source.
    pub(super) to_repair: roaring::RoaringTreemap,
    /// The topics among theirs that are or may be compacted.
    pub(super) to_hold: std::collections::BTreeSet<String>,
    pub(super) keys_in_doubt: u64,
}

impl Findings {
    pub(super) fn note(&mut self, number: u64, example: Example) {
        let report = &mut self.report;
        *match example.finding {
            Finding::Missing => &mut report.missing,
            Finding::Different => &mut report.different,
            Finding::OutOfOrder => &mut report.out_of_order,
            Finding::Unroutable => &mut report.unroutable,
            Finding::ReusedId => &mut report.reused_id,
            Finding::Repeated => &mut report.repeated,
        } += 1;
        let examples = self.examples.entry(example.finding).or_default();
        examples.insert(number, example);
        if examples.len() > EXAMPLES {
            examples.pop_last();
        }
    }
}

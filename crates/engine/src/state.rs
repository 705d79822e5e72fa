//! What Postgres holds of a pipeline, and whether streaming can go on from there.

use jiff::Timestamp;
use outboxd_base::Gap;
use outboxd_decoder::{Lsn, System};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Progress;

/// Begins the reason for a gap that a failover alone explains, also once that has been stored.
const AFTER_FAILOVER: &str = "after a failover";

/// The pipeline's row in the store, whose migrations explain each column. State that no relay has upgraded yet
/// lacks some of them. The JSON values belong to the layers that write them.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct State {
    pub name: String,
    pub id: String,
    pub ready: bool,
    pub slot: String,
    pub slot_adopted: bool,
    pub publication: String,
    pub publication_adopted: bool,
    pub next_publication: Option<NextPublication>,
    pub fingerprint: Value,
    pub system_id: String,
    pub timeline: u32,
    #[serde(flatten)]
    pub progress: Progress,
    pub backfill_total: u64,
    pub stored_at: Timestamp,
    pub stored_by: i64,
    pub term: i64,
    pub leader: Option<String>,
    pub leader_pid: Option<i32>,
    pub trouble: Option<String>,
    pub trouble_at: Option<Timestamp>,
    pub gap: Option<String>,
    pub alarms: Vec<Value>,
    pub prefixes: Vec<String>,
    pub forgotten: Vec<String>,
    pub transactional_id: Option<String>,
    pub sequences: Value,
    pub table_starts: Value,
}

/// A move to another publication, which the leader makes once its position has passed `at`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NextPublication {
    pub name: String,
    /// Every transaction that commits from here on began after the publication was created. The log
    /// is decoded with the catalog as it was, so earlier ones would not find it.
    pub at: Lsn,
    pub fingerprint: Value,
}

/// A replication slot.
#[derive(Debug, Clone, Default)]
pub struct Slot {
    /// A pgoutput slot of this database. Slot names are shared by the whole cluster.
    pub usable_here: bool,
    pub active_pid: Option<i32>,
    /// `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    /// The oldest log that it holds.
    pub restart: Option<Lsn>,
    /// Why Postgres has invalidated it.
    pub lost: Option<String>,
    /// Bytes of log that can still be written before it is invalidated; `None` without a limit.
    pub margin: Option<i64>,
    pub failover: bool,
    /// It sends a transaction when that is prepared, although it may still be rolled back.
    pub two_phase: bool,
}

impl State {
    /// The transactional id, and the name of the topic that holds the position in exactly-once mode.
    pub fn kafka_name(&self) -> String {
        format!("outboxd.{}.{}", self.name, self.id)
    }

    /// Rows of the backfill that are still to be sent.
    pub fn backfill_left(&self) -> u64 {
        self.backfill_total.saturating_sub(self.progress.backfill)
    }

    /// Checks that streaming from the stored position misses nothing. Postgres checks none of this, and
    /// would skip ahead silently.
    ///
    /// Read `slot` first, then the state, then `system`: a running leader only moves each of them forward.
    pub fn ensure_continuous(&self, slot: Option<&Slot>, system: &System) -> Result<(), Gap> {
        let (name, stored, timeline) = (&self.slot, self.progress.position.lsn, system.history.current());
        let gap = |reason: String| Err(Gap { failover: reason.starts_with(AFTER_FAILOVER), reason });
        if let Some(reason) = &self.gap {
            return gap(reason.clone());
        }
        if system.id != self.system_id {
            return gap(format!(
                "this is another Postgres cluster (system id {}, not {}), as after a restore from a dump or a major upgrade",
                system.id, self.system_id
            ));
        }
        if !system.holds(&self.system_id, self.timeline, stored) {
            return gap(format!(
                "timeline {timeline} does not continue from {stored} on timeline {}",
                self.timeline
            ));
        }
        let reason = match slot {
            None => format!("replication slot {name} does not exist"),
            Some(Slot { usable_here: false, .. }) => {
                format!("replication slot {name} belongs to another database or plug-in")
            }
            Some(Slot { lost: Some(why), .. }) => {
                format!("Postgres has invalidated replication slot {name} ({why})")
            }
            Some(Slot { confirmed: Some(confirmed), .. }) if *confirmed > stored => format!(
                "replication slot {name} stands at {confirmed}, past the stored position {stored}: \
                 it was recreated, advanced or read by another program"
            ),
            Some(Slot { two_phase: true, .. }) => {
                format!(
                    "replication slot {name} has two_phase set, so it sends transactions before they commit"
                )
            }
            Some(_) => return Ok(()),
        };
        gap(if timeline == self.timeline {
            reason
        } else {
            format!("{AFTER_FAILOVER} to timeline {timeline}, {reason}")
        })
    }
}

//! One term of leadership: wait for the slot, take it, publish, and let go.

mod acquire;
mod lead;
mod watchdog;

use outboxd_checkpoint::{Lease, State};
use outboxd_decoder::{Lsn, Stream, System};
use outboxd_publisher::{Precautions, Producer};

use crate::pipeline::Receipts;
use crate::{Deployment, Outboxes};

/// What one session passes to the next.
#[derive(Default)]
pub(crate) struct Memory {
    /// A session has led or stood by, so the configuration has worked.
    pub(crate) has_worked: bool,
    /// The term in which this process last led.
    pub(crate) term: Option<i64>,
    precautions: Precautions,
    reservation: Option<Reservation>,
    /// How often a request has outlasted the watchdog's patience. That doubles each time, so that slow work
    /// does finish in the end.
    overruns: u32,
    /// The term whose position in Kafka proved not to belong to this log.
    distrusted_term: Option<i64>,
    /// The timeline and position that the last session's events reached.
    sent: Option<(u32, Lsn)>,
}

/// Keeps the lead for this process from one session to the next, after a failure that a standby would only
/// have to discover again.
struct Reservation {
    /// It holds the set-up lock. While it lives, no other process has led and Postgres has not restarted.
    deployment: Deployment,
    receipts: Receipts,
}

/// A session that holds the slot and the lease.
pub(crate) struct Session {
    deployment: Deployment,
    outboxes: Outboxes,
    producer: Producer,
    stream: Stream,
    system: System,
    state: State,
    lease: Lease,
    /// The last leader was this process.
    follows_itself: bool,
    receipts: Receipts,
}

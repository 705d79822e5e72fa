//! One term of leadership: wait for the slot, take it, publish, and let go.

mod acquire;
mod lead;

use outboxd_checkpoint::{Lease, State};
use outboxd_decoder::{Lsn, Stream, System};
use outboxd_publisher::{Precautions, Producer};

use crate::{Deployment, Outboxes};

/// What one session passes to the next.
#[derive(Default)]
pub(crate) struct Memory {
    /// A session has led or stood by, so the configuration has worked.
    pub(crate) has_worked: bool,
    precautions: Precautions,
    /// The term whose position in Kafka proved not to belong to this log.
    distrusted_term: Option<i64>,
    /// The timeline and position that the last session's events reached.
    sent: Option<(u32, Lsn)>,
}

/// A session that holds the slot and the lease.
pub(crate) struct Session {
    deployment: Deployment,
    keeper_pid: i32,
    outboxes: Outboxes,
    producer: Producer,
    stream: Stream,
    system: System,
    state: State,
    lease: Lease,
}

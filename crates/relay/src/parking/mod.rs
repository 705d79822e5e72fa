//! Events that cannot be sent wait in `outboxd.parked`, and later events of their key wait behind them.
//!
//! Parking and releasing are stored with the checkpoint that covers them, so after a crash the table
//! and the position agree. In memory there is only a count for each key: see `Holds`.

mod copy;
pub mod desk;
mod holds;
mod lot;
mod pass;
pub(crate) mod store;

use std::sync::Arc;

pub use holds::Address;
pub(crate) use holds::Holds;
pub(crate) use lot::{Lot, TopicHold};
use outboxd_decoder::tuple;
use outboxd_router::Column;
pub(crate) use pass::{Pass, Step};
pub use store::StoredRow;

use crate::{Event, Place};

const QUEUED: &str = "an earlier event of its key is parked";

/// Why an event is parked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// It cannot be sent as it is, and waits for `parked retry` or `parked drop`.
    Refused,
    /// Its topic is missing or forbidden, or its partition is unavailable.
    Topic,
    /// A replay holds its topic.
    Held,
    /// An earlier event of its key is parked.
    Queued,
}

impl Cause {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Topic => "topic",
            Self::Held => "held",
            Self::Queued => "queued",
        }
    }
}

/// What keeps an event from being sent.
#[derive(Debug, Clone)]
pub(crate) struct Obstacle {
    pub(crate) cause: Cause,
    pub(crate) reason: String,
    pub(crate) id: Option<Vec<u8>>,
    pub(crate) address: Address,
}

/// An event on its way into the table.
pub(crate) struct Parked {
    pub(crate) seq: i64,
    pub(crate) obstacle: Obstacle,
    outbox: Arc<str>,
    place: Place,
    row_key: Option<Vec<String>>,
    columns: Arc<[Column]>,
    pub(crate) tuple: Vec<u8>,
}

impl Parked {
    pub(crate) fn new(seq: i64, event: &Event<'_>, obstacle: Obstacle) -> Self {
        let mut tuple = Vec::with_capacity(
            2 + event.row.iter().map(|value| value.map_or(1, |v| 5 + v.len())).sum::<usize>(),
        );
        tuple::encode(event.row.iter().copied(), &mut tuple);
        // A key that has no UTF-8 form cannot be stored as text, so its row counts as one without a key.
        let text = |value: Option<&[u8]>| String::from_utf8(value.unwrap_or_default().to_vec()).ok();
        let key = event.shape.key.as_ref().filter(|key| key.is_unique);
        Self {
            seq,
            obstacle,
            outbox: event.shape.outbox.clone(),
            place: event.place,
            row_key: key.and_then(|key| key.values(&event.row).map(text).collect()),
            columns: event.shape.columns.clone(),
            tuple,
        }
    }
}

/// What has become of a parked event.
pub(crate) enum Verdict {
    Released,
    Dropped,
    /// It stays, for this reason now. A retry that was requested has been made.
    Kept(Box<Obstacle>),
}

//! Events that cannot be sent wait in the store, and later events of their key wait behind them.
//!
//! Parking and releasing are stored with the checkpoint that covers them, so after a crash the parked events
//! and the position agree. In memory there is only a count for each key.

mod index;
mod keys;
mod scan;

pub use index::{ParkedIndex, TopicHold};
pub use keys::Address;
pub(crate) use keys::BlockedKeys;
pub(crate) use scan::{Decision, RetryScan};

use crate::OwnedEvent;

const QUEUED: &str = "an earlier event of its key is parked";

/// Why an event is parked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::AsRefStr)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    /// It cannot be sent as it is, and waits for `parked retry` or `parked drop`.
    Refused,
    /// Its topic is missing or forbidden, or its partition is unavailable.
    Topic,
    /// A replay holds its topic.
    Held,
    /// An earlier event of its key is parked.
    Queued,
}

/// What keeps an event from being sent.
#[derive(Debug, Clone)]
pub struct Obstacle {
    pub cause: Cause,
    pub reason: String,
    pub id: Option<Vec<u8>>,
    pub address: Address,
}

/// An event on its way into the store.
pub struct Parked {
    pub seq: i64,
    pub obstacle: Obstacle,
    pub event: OwnedEvent,
}

/// A parked event, as it is read back from the store.
pub struct StoredEvent {
    pub seq: i64,
    pub address: Address,
    pub size: usize,
    pub reason: String,
    pub retry_requested: bool,
    pub drop_requested: bool,
    /// The event, or why its row fits no outbox now. `None` if the row was left out, since it is not to be sent.
    pub event: Option<Result<OwnedEvent, String>>,
}

/// What has become of a parked event.
pub enum Disposition {
    /// It has been sent, or the filter now leaves it out.
    Released,
    Dropped,
    /// It stays, for this reason now. A retry that was requested has been made.
    Kept(Box<Obstacle>),
}

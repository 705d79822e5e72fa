//! Ordered, acknowledged sends to Kafka, above a [`Transport`]. It does no I/O of its own.
//!
//! ```text
//! Record --place--> Placement --send--> Lane --> Transport --> broker
//!                                        ^                        |
//!                     tickets <--poll----+------- reports <-------+
//! ```
//!
//! A [`Publisher`] never repairs itself. After its first failure it sends nothing more; the caller
//! drops it and resends from its checkpoint with a new one, passing on the [`Precautions`].

#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "a test needs some instant to count from"))]

mod error;
mod facts;
mod lane;
mod metadata;
mod precautions;
mod publisher;
mod survey;
mod topic;
mod transport;

pub use error::Error;
pub use facts::{Outage, Replicas, TopicFacts, Unavailable, record_size};
pub use metadata::TopicUpdate;
pub use precautions::Precautions;
pub use publisher::Publisher;
pub use topic::{Placement, Rejection};
pub use transport::{Blame, Failure, Limits, Outgoing, Report, Transactional, Transport};

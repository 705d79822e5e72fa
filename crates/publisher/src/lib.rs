//! Ordered, acknowledged sends to Kafka.
//!
//! ```text
//! Record --place--> Placement --send--> Lane --> librdkafka --> broker
//!                                        ^                        |
//!                     tickets <--poll----+------- reports <-------+
//! ```
//!
//! A [`Publisher`] never repairs itself. After its first failure it sends nothing more; the caller
//! drops it and resends from its checkpoint with a new one, passing on the [`Precautions`].

mod cluster;
mod context;
mod error;
mod flight;
mod lane;
mod native;
mod outage;
mod precautions;
mod producer;
mod publisher;
mod survey;
mod topic;
mod topic_state;
mod topics;
mod transaction;

pub use cluster::Cluster;
pub use context::Context;
pub use error::Error;
pub use flight::Flight;
pub use lane::Lane;
pub use native::header_values;
pub use outage::Outage;
pub use precautions::Precautions;
pub use producer::Producer;
pub use publisher::Publisher;
pub use topic::{TopicFacts, Unavailable};
pub use topic_state::{Placement, Rejection};
pub use topics::Sighting;
pub use transaction::Transactions;

//! The Kafka clients, on librdkafka. [`Producer`] is the transport that the relay publishes through.

mod cluster;
mod context;
mod native;
mod producer;
mod transaction;
mod transport;

pub use cluster::Cluster;
pub use context::Context;
pub use native::header_values;
pub use producer::{Producer, blocking};

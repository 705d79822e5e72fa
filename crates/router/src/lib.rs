//! Turns outbox rows into Kafka records.
//!
//! ```text
//! Template --> Mapping --compile(columns)--> Router --route(row, scratch)--> Record
//! ```
//!
//! The crate does no I/O. Names and types are resolved once per table shape, so routing a row looks nothing
//! up. A record borrows from its row, and whatever has to be built goes into a reused [`Scratch`].

mod array;
mod compile;
mod debezium;
mod encoding;
mod expression;
mod filter;
mod headers;
mod json;
mod kind;
mod mapping;
mod partitioner;
mod record;
mod rewrite;
mod router;
mod step;
mod template;
mod text;
mod time;
mod topic;

pub use expression::Scratch;
pub use filter::Accepted;
pub use kind::Kind;
pub use mapping::{Content, HeadersFrom, Id, Mapping, MappingError};
pub use partitioner::Partitioner;
pub use record::{Column, Headers, Record, Row, Unroutable};
pub use rewrite::Rewrite;
pub use router::Router;
pub use template::{Template, TemplateError};
pub use text::printable;
pub use topic::is_legal_topic;

/// What is wrong with a value, worded to follow its name: "is not valid JSON".
type Problem = &'static str;

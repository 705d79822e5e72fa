//! Parses pgoutput, protocol version 1. It owns no socket and copies no row.
//!
//! ```text
//! bytes --> wire --> Transcoder --> pgoutput --> Sequencer --> Change
//! ```

mod cursor;
mod encoding;
mod lsn;
pub mod pgoutput;
mod sequencer;
mod timeline;
mod transcoder;
pub mod tuple;
pub mod wire;

pub use encoding::Encoding;
pub use lsn::{InvalidLsn, Lsn};
pub use sequencer::{Change, Origin, Sequencer};
pub use timeline::{History, System};
pub use transcoder::Transcoder;

/// Bytes that do not follow the protocol. Names the message and field.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("malformed replication data: {0}")]
pub struct Malformed(pub &'static str);

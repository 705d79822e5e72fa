//! A Postgres logical replication client for pgoutput, protocol version 1.
//!
//! ```text
//! Connection --start--> Stream --frames--> wire --> pgoutput --> Sequencer --> Change
//!                         ^
//!            Feedback ----+ status on a timer
//! ```
//!
//! [`wire`], [`pgoutput`], [`tuple`] and [`Sequencer`] own no socket and copy no row.

mod connection;
mod cursor;
mod error;
mod feedback;
mod frames;
mod lsn;
mod pacing;
pub mod pgoutput;
mod sequencer;
mod stream;
mod timeline;
mod transcoder;
pub mod tuple;
pub mod wire;

pub use connection::{Connection, CreatedSlot, SlotKind, System};
pub use error::{Error, Malformed};
pub use feedback::Feedback;
pub use lsn::{InvalidLsn, Lsn};
pub use sequencer::{Change, Origin, Sequencer};
pub use stream::Stream;
pub use timeline::History;

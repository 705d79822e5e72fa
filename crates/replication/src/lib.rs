//! A Postgres logical replication connection.
//!
//! ```text
//! Connection --start--> Stream --frames--> decoder --> Change
//!                         ^
//!            Feedback ----+ status on a timer
//! ```

mod connection;
mod error;
mod feedback;
mod frames;
mod pacing;
mod stream;
mod window;

pub use connection::{Connection, CreatedSlot, SlotKind};
pub use error::Error;
pub use feedback::Feedback;
pub use stream::Stream;

//! A Postgres logical replication connection.
//!
//! ```text
//! Connection --start--> Stream --frames--> decoder --> Change
//!                         ^
//!            Feedback ----+ status on a timer
//!
//! Connection ---> Worker --> Slices --> the same changes, from the SQL functions
//! ```

mod connection;
mod error;
mod feedback;
mod frames;
mod pacing;
mod slices;
mod stream;
mod window;

pub use connection::{Connection, CreatedSlot, SlotKind};
pub use error::Error;
pub use feedback::Feedback;
pub use slices::{LONGEST_REREAD, Plan, Slices, Worker};
pub use stream::Stream;

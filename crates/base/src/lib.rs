//! What the engine and the code that drives it have in common: one error type, and the runtime.

mod error;
#[cfg(feature = "postgres")]
pub mod postgres;
mod runtime;

pub use error::{Error, Gap, Result};
pub use runtime::{Runtime, Task, Tokio, poll_until, poll_while_moving};

/// What a Postgres backend is doing, as seen from another connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Activity {
    Working,
    /// It waits for a lock that these processes hold.
    Blocked(Vec<i32>),
    /// Its commit waits for a synchronous standby.
    Replicating,
    /// It waits for its client, it has gone, or the server cannot be reached.
    Idle,
    /// The server is up, and would not let us look.
    Unknown,
}

//! Which position is safe, and where it is kept.
//!
//! ```text
//! events --> Ledger --longest acknowledged prefix--> Lease::store --committed--> confirm to the slot
//! ```
//!
//! [`Ledger`] and [`Cadence`] are pure. The rest reads and writes schema `outboxd`.

mod cadence;
pub mod history;
mod ledger;
pub mod migrations;
mod position;
mod state;

pub use cadence::Cadence;
pub use ledger::Ledger;
pub use position::{EventPosition, InvalidPosition, Position, Progress};
pub use state::{Lease, State, read_lsn, read_position};

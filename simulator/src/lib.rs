//! Runs the engine that ships, as a leader and its standbys, against models of Postgres and Kafka.
//!
//! ```text
//!             application      operator
//!                  |               |
//!                  v               v
//! relay 0..n <-> model of Postgres, model of Kafka --> promises
//!             ^
//!           faults
//! ```
//!
//! A seed decides everything: the configuration, the events, the faults and the order in which tasks run. Time is
//! virtual, so a run of some minutes takes some milliseconds. Faults strike while the application writes. Then
//! they stop, and everything has to drain within a bound.

mod events;
mod faults;
mod kafka;
mod network;
mod operator;
mod postgres;
mod promises;
mod relay;
mod runtime;
mod scenario;
mod trace;
mod world;

pub use scenario::{Outcome, simulate};

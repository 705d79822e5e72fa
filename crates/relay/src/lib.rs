//! Wires the engine to the store, the user's database and Kafka. It also holds the work that needs both the store
//! and the user's tables: the set-up, the replay window, pending marks and pruning.

mod chores;
mod delivered;
mod deployment;
mod host;
mod monitor;
mod pending_marks;
mod rest;
pub mod setup;
mod sweep;
mod vitals;
pub mod window;

pub use delivered::unsent_rows;
pub use deployment::Deployment;
pub use host::{Recover, engine};
pub use monitor::Monitor;
pub use vitals::Vitals;

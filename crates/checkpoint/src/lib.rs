//! The store: all SQL on schema `outboxd`.
//!
//! Anyone can read through a [`Store`], and the commands leave their requests through one. What a leader writes
//! exists only as a method of [`Lease`] or [`Leased`], and each such statement checks the leader's term. So a
//! leader that has been replaced changes nothing.

pub mod admin;
mod backfill;
mod copy;
mod history;
mod holds;
mod lease;
mod marks;
pub mod migrations;
mod parked;
mod setup;
mod store;
mod swept;
mod topics;
mod write;

pub use backfill::{Backfill, Stage};
pub use history::{Checkpoint, Sample};
pub use holds::{Claim, Hold, Start};
pub use lease::{Lease, Leased};
pub use marks::{MarkKind, PendingMark};
pub use parked::{StoredRow, Withheld};
pub use setup::Recovered;
pub use store::Store;
pub use swept::Swept;

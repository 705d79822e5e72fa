//! The pipeline, and what surrounds it.
//!
//! ```text
//! Backfill, Feed --Event--> Pipeline --Record--> Publisher --> Kafka
//!                              |  ^                               |
//!                              |  +------------ tickets ----------+
//!                              v
//!                    Ledger --Batch--> Keeper --> guards, marks, parked events, checkpoint --> confirm
//! ```
//!
//! [`Relay::run`] keeps one `session` going at a time. A session never repairs anything: on any failure it is
//! dropped whole, and the next one resumes from the stored checkpoint, exactly as after a crash.

pub mod alarms;
mod backfill;
pub mod catalog;
pub mod check;
mod delivered;
mod deployment;
mod error;
mod event;
mod exactly_once;
mod feed;
pub mod guard;
mod housekeeping;
mod identity;
pub mod ids;
mod keeper;
mod marking;
pub mod metrics;
pub mod monitor;
mod outbox;
pub mod parking;
mod pipeline;
mod pruning;
pub mod recover;
pub mod replay;
mod resolver;
mod session;
pub mod setup;
#[cfg(test)]
mod simulation;
pub mod slot;
pub mod status;
mod supervisor;
mod tail;
pub mod teardown;
pub mod topics;
mod transactions;
pub mod verify;
mod waits;
pub mod window;

pub use deployment::Deployment;
pub use error::{Error, Gap, Result};
pub use event::{Event, Item, Place, Scratch, Source};
pub use exactly_once::kafka_name;
pub use feed::Feed;
pub use outbox::{Outbox, Outboxes, Shape};
pub use outboxd_router::printable;
pub use supervisor::{Relay, Tracer};
pub use tail::tail;

//! Every decision between a row and a stored position. It has no SQL, socket, clock or randomness of its own:
//! all of those come from a [`Host`], so the simulator runs this very code.
//!
//! ```text
//! backfill, log --Event--> Pipeline --Record--> Publisher --> Kafka
//!                             |  ^                              |
//!                             |  +------ acknowledgements ------+
//!                             v
//!                  Ledger --Batch--> CheckpointWriter --> guards, marks, parked events, checkpoint --> confirm
//! ```
//!
//! [`Engine::run`] keeps one session going at a time. A session never repairs anything: on any failure it is
//! dropped whole, and the next one resumes from the stored checkpoint, exactly as after a crash.
#![expect(async_fn_in_trait, reason = "these futures stay on the thread that relays")]
#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "a test needs some instant to count from"))]

pub mod alarms;
mod cadence;
mod conversion;
mod event;
mod exactly_once;
mod host;
mod leadership;
mod ledger;
mod mark;
mod metrics;
pub mod parking;
mod pipeline;
mod position;
mod reply;
mod sender;
mod settings;
mod state;
mod sweep;
mod topics;
mod transactions;
mod waits;
mod watchdog;
mod writer;

pub use conversion::{Content, Conversion};
pub use event::{Event, Item, OwnedEvent, Place, Scratch, Shape, Shapes, Source};
pub use host::{Database, Host, LeaderStore, Link, Links, Log, Requests, Term, Tracer, Write};
pub use leadership::Engine;
pub use ledger::Ledger;
pub use mark::{Mark, RowKey};
pub use metrics::{Latency, Metrics, Role};
pub use position::{EventPosition, InvalidPosition, Position, Progress};
pub use reply::Reply;
pub use sender::Sender;
pub use settings::Settings;
pub use state::{NextPublication, Slot, State};
pub use sweep::{Chunk, Chunks, Look, Merged, Sweeper};
pub use topics::KnownTopic;

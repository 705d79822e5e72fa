//! The user's database: its catalog, slots and publications, the events in its log and tables, and the marking of
//! delivered rows. It knows nothing of where the relay keeps its own state.
#![expect(async_fn_in_trait, reason = "these futures stay on the thread of their command")]

pub mod catalog;
pub mod checks;
mod definition;
mod feed;
pub mod guard;
pub mod identity;
pub mod ids;
pub mod marking;
mod outbox;
pub mod pruning;
pub mod publication;
mod rows;
pub mod slot;
mod streamed;
mod visit;
mod volatility;
mod waiting;

pub use definition::Definition;
pub use feed::{Feed, Guard, Workers};
pub use outbox::{Outbox, Outboxes, reading_error};
pub use rows::{Rows, open_snapshot};
pub use streamed::Streamed;
pub use visit::Visit;
pub use waiting::Scheduled;

/// The most tables that one statement asks about, since it holds a lock on each of them and their indexes.
pub const TABLES_AT_ONCE: usize = 100;

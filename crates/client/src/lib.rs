//! Both ends of the outbox pattern, for applications on `tokio-postgres`.
//!
//! [`enqueue`] adds an event to the caller's transaction, and outboxd delivers it at least once. An
//! [`Inbox`] turns those deliveries into one effect. The current OpenTelemetry trace follows the event.

mod enqueue;
mod event;
mod inbox;
mod parked;

pub use enqueue::{NewEvent, cancel, enqueue, schedule};
pub use event::Event;
pub use inbox::{Inbox, Outcome};

/// The SQL to run once, in a migration.
pub mod schema {
    /// The standard outbox table.
    pub const OUTBOX: &str = include_str!("../sql/outbox.sql");
    /// The functions behind [`enqueue`](crate::enqueue()) and [`cancel`](crate::cancel()).
    pub const ENQUEUE: &str = include_str!("../sql/enqueue.sql");
    /// The tables and functions behind [`Inbox`](crate::Inbox).
    pub const INBOX: &str = include_str!("../sql/inbox.sql");
}

/// Whatever a handler fails with.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

/// A failure outside the handler. No event is lost by it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the database lacks the outbox or inbox; run the SQL in outboxd_client::schema")]
    Schema(#[source] tokio_postgres::Error),
    #[error("the database failed")]
    Postgres(#[source] tokio_postgres::Error),
    #[error("the Kafka consumer failed")]
    Kafka(#[from] rdkafka::error::KafkaError),
    #[error("the payload cannot be written as JSON")]
    Payload(#[from] serde_json::Error),
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        use tokio_postgres::error::SqlState;
        match error.code() {
            Some(&SqlState::UNDEFINED_TABLE | &SqlState::UNDEFINED_FUNCTION) => Self::Schema(error),
            _ => Self::Postgres(error),
        }
    }
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct GuideExamples;

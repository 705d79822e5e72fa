//! Derives `outboxd.toml` from an existing table or a Debezium connector.
//!
//! ```text
//! database --survey--> Table --+-- guess ------+--> Draft --> parsed as `run` would --> sample records
//!                              +-- debezium ---+
//! ```
//!
//! Only `survey` talks to the database, and it only reads. Guessing and translating are pure.

mod answers;
mod debezium;
mod draft;
mod guess;
mod plan;
mod preview;
mod survey;
mod table;

pub use answers::{Answers, Flag, Question};
pub use debezium::{Connector, Finding, Slot, Surroundings, Translation};
pub use draft::{Draft, Section, Value};
pub use guess::guess;
pub use plan::{Plan, password_file, plan};
pub use preview::Preview;
pub use table::{Column, Table};

/// Creates the standard table.
pub const STANDARD_TABLE: &str = include_str!("../outbox.sql");

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("some things cannot be guessed safely; run again with these flags\n{}", lines(.0))]
    Unclear(Vec<Question>),
    /// Holds every finding, of which at least one is a refusal.
    #[error(
        "these settings would make records differ from Debezium's, so nothing was written\n{}",
        lines(.0.iter().filter(|finding| finding.verdict == Translation::Refused))
    )]
    Refused(Vec<Finding>),
    /// The input cannot be used.
    #[error("{0}")]
    Unfit(String),
    #[error(transparent)]
    Connect(#[from] outboxd_connect::Error),
    #[error("cannot read the database: {}", outboxd_connect::describe(.0))]
    Sql(tokio_postgres::Error),
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Sql(error)
    }
}

fn lines(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    items.into_iter().map(|item| format!("  {item}")).collect::<Vec<_>>().join("\n")
}

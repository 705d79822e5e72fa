//! Connections to Postgres, described the way psql takes them.
//!
//! ```text
//! connection string --> each host's addresses --> dial --> TLS --> login --> probe --+--> Wire
//!  + PG* variables                                                                   +--> Sql
//! ```
//!
//! SQL and replication connections share every step, so they cannot differ in whom they trust or
//! which server they choose. Only a finished login is handed to `tokio-postgres`.

mod connection;
mod conninfo;
mod database;
mod encoding;
mod error;
mod exchange;
mod handover;
mod liveness;
mod login;
mod options;
mod passfile;
mod secret;
mod session;
mod socket;
mod tls;

pub use connection::{Sql, Wire};
pub use database::Database;
pub use encoding::server_encoding;
pub use error::{Error, Failure, ServerError};
pub use liveness::{Backend, Link};
pub use outboxd_base::postgres::describe;
pub use secret::Secret;
pub use socket::Socket;

/// Quotes a name for use in SQL.
pub fn quote_ident(name: &str) -> String {
    postgres_protocol::escape::escape_identifier(name)
}

/// Quotes text as a string constant, for SQL and replication commands alike.
///
/// Replication commands do not know `E'...'`, so this relies on `standard_conforming_strings`,
/// which every connection made by this crate turns on.
pub fn quote_literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Builds a struct from a row. The fields before a semicolon are read from the columns of their names, and those
/// after it are written as usual.
#[macro_export]
macro_rules! from_row {
    ($row:ident, $name:ident { $($column:ident),* $(; $($others:tt)*)? }) => {
        $name { $($column: $row.try_get(stringify!($column))?,)* $($($others)*)? }
    };
}

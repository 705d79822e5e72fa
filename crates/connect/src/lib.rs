//! Connections to Postgres, described the way psql takes them.
//!
//! ```text
//! connection string --> each host's addresses --> dial --> TLS --> login --> probe --+--> Wire
//!  + PG* variables                                                                   +--> Sql
//! ```
//!
//! SQL and replication connections share every step, so they cannot differ in whom they trust or
//! which server they choose. Only a finished login is handed to `tokio-postgres`.

mod conninfo;
mod database;
mod encoding;
mod error;
mod exchange;
mod liveness;
mod login;
mod options;
mod passfile;
mod secret;
mod session;
mod socket;
mod sql;
mod tls;

pub use database::{Database, Wire};
pub use encoding::Encoding;
pub use error::{Error, Failure, ServerError, describe};
pub use liveness::{Activity, Backend, Link};
pub use secret::Secret;
pub use socket::Socket;
pub use sql::Sql;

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

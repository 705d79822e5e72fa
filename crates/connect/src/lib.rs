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
pub use encoding::server_encoding;
pub use error::{Error, Failure, ServerError};
pub use liveness::{Backend, Link};
pub use outboxd_base::postgres::describe;
use outboxd_decoder::Lsn;
pub use secret::Secret;
pub use socket::Socket;
pub use sql::Sql;
use tokio_postgres::types::PgLsn;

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

/// Reads a `pg_lsn` column.
pub fn read_lsn(row: &tokio_postgres::Row, column: &str) -> Result<Option<Lsn>, tokio_postgres::Error> {
    Ok(row.try_get::<_, Option<PgLsn>>(column)?.map(|lsn| Lsn(lsn.into())))
}

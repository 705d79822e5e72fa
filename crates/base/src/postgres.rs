//! Sorts Postgres's errors into those that pass and those that last.

use std::error::Error as _;

use outboxd_router::printable;

use crate::Error;

/// `code` is the SQLSTATE, if the server raised the error.
pub fn classify(code: Option<&str>, message: String) -> Error {
    // Unsupported feature, bad data, bad schema name, bad SQL or no privilege, and a server limit.
    const LASTING: [&str; 5] = ["0A", "22", "3F", "42", "53400"];
    match code {
        Some(code) if LASTING.iter().any(|class| code.starts_with(class)) => Error::Config(message),
        _ => Error::Transient(message),
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        if error.is_closed() {
            return Self::Transient("a connection to Postgres was lost, or stopped answering".into());
        }
        classify(error.code().map(|code| code.code()), format!("Postgres: {}", describe(&error)))
    }
}

/// The server's message and hint, or the cause on this side. Never the detail, which can quote rows.
pub fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(error), _) => with_hint(error.message(), error.hint()),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

/// One line that is safe to print on a terminal.
pub fn with_hint(message: &str, hint: Option<&str>) -> String {
    printable(&hint.map_or_else(|| message.to_owned(), |hint| format!("{message} (hint: {hint})")))
}

//! Why a connection failed, whether trying again can help, and what to do about it.
//!
//! Each message is complete, so these errors report no `source`.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use fallible_iterator::FallibleIterator;
use openssl::error::ErrorStack;
use openssl::ssl;
use outboxd_base::postgres::with_hint;
use postgres_protocol::message::backend::ErrorFields;

/// Why no connection was made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("invalid connection string: {0}")]
    Conninfo(String),
    #[error("cannot read the secret in {path:?}: {cause}; name a readable file that holds it as UTF-8 text")]
    SecretFile { path: PathBuf, cause: io::Error },
    #[error("the command that prints the secret failed: {0}; run it by hand to see why")]
    SecretCommand(io::Error),
    /// Each server that was tried, with what happened there.
    #[error("cannot connect to Postgres {}", list(.0))]
    Connect(Vec<(String, Failure)>),
}

impl Error {
    pub(crate) fn conninfo(reason: impl Into<String>) -> Self {
        Self::Conninfo(reason.into())
    }

    /// Whether the same attempt may succeed later with nobody's help.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Conninfo(_) | Self::SecretFile { .. } => false,
            // Such commands usually ask a service over the network.
            Self::SecretCommand(_) => true,
            Self::Connect(failures) => failures.iter().all(|(_, failure)| failure.is_transient()),
        }
    }
}

fn list(failures: &[(String, Failure)]) -> String {
    let parts: Vec<_> = failures.iter().map(|(server, failure)| format!("at {server}: {failure}")).collect();
    parts.join("; nor ")
}

/// What went wrong with one server.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}; check the host and port, and that Postgres is running")]
    Io(io::Error),
    #[error("no login within {0:?}; check the host, port and firewall, or raise connect_timeout")]
    Timeout(Duration),
    #[error("it is a standby; name the primary too, as in host=db1,db2")]
    Standby,
    #[error("{}{}", .0, .0.login_advice())]
    Refused(Box<ServerError>),
    #[error("a connection pooler is in the way ({0}); use a direct connection to Postgres")]
    Pooler(String),
    #[error("it asks for a password and none is set; give one in the URL, PGPASSWORD or ~/.pgpass")]
    NoPassword,
    #[error("it asks for a password, and the password file {path:?} is unusable: {reason}")]
    Passfile { path: PathBuf, reason: String },
    #[error("{0}")]
    Login(String),
    /// The files that TLS needs on this side are unusable.
    #[error("{0}")]
    TlsSetup(String),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("its answer is not the Postgres protocol; check the host and port")]
    Protocol,
}

impl Failure {
    fn is_transient(&self) -> bool {
        match self {
            Self::Io(_) | Self::Timeout(_) | Self::Standby => true,
            Self::Refused(error) => {
                // Lost connection, lack of resources, start-up or shutdown, and a closed database.
                ["080", "53", "57", "55000"].iter().any(|class| error.code.starts_with(class))
            }
            _ => false,
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if let Some(tls) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
            // TLS 1.3 reports a refused client certificate only after the handshake.
            return tls_failure(tls);
        }
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Io(io::Error::other("it closed the connection")),
            _ => Self::Io(error),
        }
    }
}

/// Tells a link that broke, which may mend, from a peer that said no.
pub(crate) fn tls_failure(error: &ssl::Error) -> Failure {
    match error.ssl_error().map(tls_reason) {
        Some(reason) if !reason.contains("unexpected eof") => {
            Failure::Tls(format!("{reason}; check sslcert, sslkey and the server's ssl settings"))
        }
        _ => Failure::Io(io::Error::other("it closed the TLS connection")),
    }
}

pub(crate) fn tls_reason(stack: &ErrorStack) -> &'static str {
    stack.errors().iter().find_map(|error| error.reason()).unwrap_or("unknown OpenSSL error")
}

impl From<ErrorStack> for Failure {
    fn from(stack: ErrorStack) -> Self {
        Self::TlsSetup(format!("cannot set up TLS: {}", tls_reason(&stack)))
    }
}

/// An `ErrorResponse` or `NoticeResponse`. It displays without `detail`, which can quote rows.
#[derive(Clone, Debug, Default, thiserror::Error)]
#[error("{}", with_hint(.message, .hint.as_deref()))]
pub struct ServerError {
    /// The SQLSTATE.
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// The function in the server's source that raised it.
    pub routine: Option<String>,
}

impl ServerError {
    pub fn from_fields(mut fields: ErrorFields<'_>) -> io::Result<Self> {
        let mut error = Self::default();
        while let Some(field) = fields.next()? {
            // Errors raised before the login ends are in the server's encoding.
            let value = String::from_utf8_lossy(field.value_bytes()).into_owned();
            match field.type_() {
                b'C' => error.code = value,
                b'M' => error.message = value,
                b'D' => error.detail = Some(value),
                b'H' => error.hint = Some(value),
                b'R' => error.routine = Some(value),
                _ => {}
            }
        }
        Ok(error)
    }

    fn login_advice(&self) -> &'static str {
        match self.code.as_str() {
            "28P01" => "; check the user and password",
            "28000" => "; check the user, sslmode and sslcert against the server's pg_hba.conf",
            "3D000" => "; check the database name",
            "42501" => "; the role needs CONNECT on the database and, to stream, ALTER ROLE ... REPLICATION",
            "53300" => "; end other connections, or raise max_connections or max_wal_senders",
            _ => "",
        }
    }
}

impl From<Error> for outboxd_base::Error {
    fn from(error: Error) -> Self {
        if error.is_transient() {
            Self::Transient(error.to_string())
        } else {
            Self::Config(error.to_string())
        }
    }
}

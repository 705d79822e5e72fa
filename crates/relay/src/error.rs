use outboxd_connect::describe;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, sorted by who can mend it. Each message names the cause and, where there is one, the remedy.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Trying again may work.
    #[error("{0}")]
    Transient(String),
    /// The configuration or a privilege has to change.
    #[error("{0}")]
    Config(String),
    /// The work cannot be done as asked.
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Gap(#[from] Gap),
}

/// Events may have been missed.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{reason}. Events may have been missed: run `outboxd recover` to publish them and resume")]
pub struct Gap {
    pub reason: String,
    /// A standby was promoted without a usable slot, and nothing else is known to be wrong.
    pub failover: bool,
}

impl Error {
    pub fn gap(reason: impl Into<String>) -> Self {
        Self::Gap(Gap { reason: reason.into(), failover: false })
    }

    /// Puts what was being attempted before the message.
    pub fn context(self, attempt: impl std::fmt::Display) -> Self {
        match self {
            Self::Transient(message) => Self::Transient(format!("{attempt}: {message}")),
            Self::Config(message) => Self::Config(format!("{attempt}: {message}")),
            Self::Failed(message) => Self::Failed(format!("{attempt}: {message}")),
            Self::Gap(_) => self,
        }
    }

    fn from_postgres(code: Option<&str>, message: String) -> Self {
        // Unsupported feature, bad data, bad schema name, bad SQL or no privilege, and a server limit.
        const LASTING: [&str; 5] = ["0A", "22", "3F", "42", "53400"];
        match code {
            Some(code) if LASTING.iter().any(|class| code.starts_with(class)) => Self::Config(message),
            _ => Self::Transient(message),
        }
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        if error.is_closed() {
            return Self::Transient("a connection to Postgres was lost, or stopped answering".into());
        }
        Self::from_postgres(error.code().map(|code| code.code()), format!("Postgres: {}", describe(&error)))
    }
}

impl From<outboxd_connect::Error> for Error {
    fn from(error: outboxd_connect::Error) -> Self {
        if error.is_transient() {
            Self::Transient(error.to_string())
        } else {
            Self::Config(error.to_string())
        }
    }
}

impl From<outboxd_decoder::Error> for Error {
    fn from(error: outboxd_decoder::Error) -> Self {
        use outboxd_decoder::Error::*;
        match error {
            Connect(error) => error.into(),
            Pooler => Self::Config(error.to_string()),
            PublicationMissing(_) => Self::gap(format!("{error}; it was dropped, or created after the slot")),
            Server(error) => Self::from_postgres(Some(&error.code), format!("Postgres: {error}")),
            // The message arrived whole, so Postgres would send the same bytes on every attempt.
            Malformed(_) => Self::gap(format!("{error}, which the relay cannot read past")),
            Io(_) | Closed | Silent(_) | Suspended => Self::Transient(error.to_string()),
        }
    }
}

impl From<outboxd_publisher::Error> for Error {
    fn from(error: outboxd_publisher::Error) -> Self {
        match error {
            outboxd_publisher::Error::Config(message) => Self::Config(message),
            error => Self::Transient(error.to_string()),
        }
    }
}

/// For what the relay stored itself and cannot read back.
pub(crate) fn damaged(error: impl std::fmt::Display) -> Error {
    Error::Failed(format!("the state in schema outboxd is damaged: {error}; restore it from a backup"))
}

pub(crate) fn replaced() -> Error {
    Error::Transient("another process has taken over the pipeline".into())
}

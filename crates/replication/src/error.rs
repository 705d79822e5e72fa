use std::io;
use std::time::Duration;

use outboxd_base::postgres::classify;
use outboxd_connect::ServerError;
use outboxd_decoder::Malformed;

/// Why a replication connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Connect(#[from] outboxd_connect::Error),
    #[error("{0}")]
    Server(Box<ServerError>),
    /// What the slot sent is wrong, and the connection is not at fault.
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the replication connection failed: {0}")]
    Io(#[from] io::Error),
    #[error("Postgres closed the replication connection")]
    Closed,
    #[error("Postgres sent nothing on the replication connection for {0:?}")]
    Silent(Duration),
    #[error("a slice was left unread for {0:?}, so decoding is not what limits the rate")]
    Unread(Duration),
    #[error(
        "a transaction in the backlog was open for so long that each slice would read too much log again"
    )]
    HeldBack,
    #[error("this process was suspended for so long that another may hold the slot")]
    Suspended,
    #[error("the publication did not exist at this point in the log: {0}")]
    PublicationMissing(String),
    #[error("the server does not take replication commands; connect to Postgres directly, not to a pooler")]
    Pooler,
}

impl Error {
    /// For bytes that a faulty link can explain, so that another attempt may work.
    pub(crate) fn garbled(field: &'static str) -> Self {
        io::Error::new(io::ErrorKind::InvalidData, Malformed(field)).into()
    }

    /// The SQLSTATE, if the server raised this error.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Server(error) => Some(&error.code),
            _ => None,
        }
    }
}

impl From<Error> for outboxd_base::Error {
    fn from(error: Error) -> Self {
        use Error::*;
        match error {
            Connect(error) => error.into(),
            Pooler => Self::Config(error.to_string()),
            PublicationMissing(_) => Self::gap(format!("{error}; it was dropped, or created after the slot")),
            Server(error) => classify(Some(&error.code), format!("Postgres: {error}")),
            // The message arrived whole, so Postgres would send the same bytes on every attempt.
            Malformed(_) => Self::gap(format!("{error}, which the relay cannot read past")),
            Io(_) | Closed | Silent(_) | Unread(_) | HeldBack | Suspended => {
                Self::Transient(error.to_string())
            }
        }
    }
}

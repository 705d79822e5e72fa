use std::fmt::Display;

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
    pub fn context(self, attempt: impl Display) -> Self {
        match self {
            Self::Transient(message) => Self::Transient(format!("{attempt}: {message}")),
            Self::Config(message) => Self::Config(format!("{attempt}: {message}")),
            Self::Failed(message) => Self::Failed(format!("{attempt}: {message}")),
            Self::Gap(_) => self,
        }
    }

    /// For what the relay stored itself and cannot read back.
    pub fn damaged(error: impl Display) -> Self {
        Self::Failed(format!("the state in schema outboxd is damaged: {error}; restore it from a backup"))
    }

    pub fn lease_lost() -> Self {
        Self::Transient("another process has taken over the pipeline".into())
    }
}

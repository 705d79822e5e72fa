//! The `outboxd.toml` file.
//!
//! Loading checks everything that can be checked without a server. An error gives the file, the line and the
//! key, and never repeats a line, which might hold a password.

mod document;
mod keys;
mod outbox;
mod sections;
mod units;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use keys::SECTIONS;
use outboxd_connect::{Database, Secret};
use outboxd_router::Mapping;
use secrecy::SecretString;
pub use units::{DurationError, parse_duration};

/// The most that a configuration file may hold.
const MAX_FILE_SIZE: u64 = 1 << 20;

#[derive(Debug, Clone)]
pub struct Config {
    /// Names the slot and publication, and keys the state.
    pub name: Option<String>,
    pub delivery: Delivery,
    pub postgres: Postgres,
    pub kafka: Kafka,
    pub http: Option<Http>,
    pub replay: Replay,
    pub parking: Parking,
    /// At least one, each with its own source.
    pub outboxes: Vec<Outbox>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Delivery {
    #[default]
    AtLeastOnce,
    ExactlyOnce,
}

#[derive(Debug, Clone)]
pub struct Postgres {
    pub database: Database,
    /// An existing slot to adopt.
    pub slot: Option<String>,
    /// An existing publication to adopt.
    pub publication: Option<String>,
    /// After a failover, run `recover` unattended.
    pub auto_recover: bool,
    /// Accept that another `FOR ALL TABLES` publication carries the state tables.
    pub share_state: bool,
    /// The most backends that decode a long backlog side by side.
    pub catch_up_workers: usize,
}

#[derive(Debug, Clone)]
pub struct Kafka {
    pub brokers: String,
    /// For librdkafka. The publisher refuses those that would break a promise.
    pub properties: BTreeMap<String, SecretString>,
    /// For SASL PLAIN and SCRAM.
    pub password: Option<Secret>,
    /// For SASL OAUTHBEARER.
    pub token: Option<Secret>,
}

#[derive(Debug, Clone)]
pub struct Http {
    pub listen: SocketAddr,
}

/// How much WAL is kept for replay: whichever bound is less. Zero turns it off.
#[derive(Debug, Clone)]
pub struct Replay {
    pub window: Duration,
    pub window_size: u64,
}

impl Default for Replay {
    fn default() -> Self {
        Self { window: Duration::from_hours(24), window_size: 1 << 30 }
    }
}

#[derive(Debug, Clone)]
pub struct Parking {
    /// Without parking the relay stops at the first event that cannot be sent.
    pub enabled: bool,
    pub max_events: u64,
    pub max_size: u64,
    /// How long an event waits for its topic to appear before it is parked.
    pub topic_grace: Duration,
}

impl Default for Parking {
    fn default() -> Self {
        Self { enabled: true, max_events: 500_000, max_size: 2 << 30, topic_grace: Duration::from_secs(3) }
    }
}

#[derive(Debug, Clone)]
pub struct Outbox {
    pub source: Source,
    /// For messages: their content is bytes, and is never converted from the database's encoding.
    pub binary: bool,
    pub mapping: Mapping,
    /// SQL: which rows are still to be sent.
    pub pending: Option<String>,
    /// SQL: their order.
    pub order_by: Option<String>,
    /// The column that says when a row is due.
    pub deliver_at: Option<String>,
    pub after_publish: AfterPublish,
    pub prune: Option<Prune>,
}

impl Outbox {
    /// Whether `pending` says outright that no existing row is to be published.
    pub fn has_nothing_pending(&self) -> bool {
        self.pending.as_ref().is_some_and(|sql| sql.trim().eq_ignore_ascii_case("false"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    /// A table's name as typed, in SQL's syntax.
    Table(String),
    /// A prefix given to `pg_logical_emit_message`, or [`Source::ANY_PREFIX`].
    Messages(String),
}

impl Source {
    /// Takes the messages that no other outbox names.
    pub const ANY_PREFIX: &str = "*";
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum AfterPublish {
    #[default]
    Keep,
    Delete,
    /// SQL: what follows `SET` in an `UPDATE`.
    Set(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Prune {
    pub column: String,
    pub after: Duration,
}

/// A configuration that cannot be used.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}{}: {message}", .file.display(), .line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct Error {
    pub file: PathBuf,
    pub line: Option<usize>,
    pub message: String,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let text = read_text(path).map_err(|mut error| {
            if matches!(path.try_exists(), Ok(false)) {
                error.message += "; write one with `outboxd init`, or name another with --config";
            }
            error
        })?;
        Self::parse(&text, path)
    }

    /// `origin` is named in errors, and relative paths start from its folder.
    pub fn parse(text: &str, origin: &Path) -> Result<Self, Error> {
        Self::parse_with(text, origin, &|name| std::env::var(name).ok())
    }

    /// Like [`Config::parse`], with `variable` in place of the environment.
    pub fn parse_with(
        text: &str,
        origin: &Path,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, Error> {
        document::Document { text, origin, variable }.read(sections::config)
    }
}

/// Reads a settings file of at most 1 MiB of UTF-8, less its byte-order mark.
pub fn read_text(path: &Path) -> Result<String, Error> {
    use std::io::Read;

    let error = |message| Error { file: path.into(), line: None, message };
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes))
        .map_err(|cause| error(format!("cannot be read: {cause}")))?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(error("is larger than 1 MiB, the limit for a settings file".into()));
    }
    let text = String::from_utf8(bytes).map_err(|_| error("is not UTF-8 text; save it as UTF-8".into()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

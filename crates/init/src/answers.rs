//! What only the user can say, and how `init` asks for it.

use std::collections::BTreeMap;
use std::fmt;

use outboxd_router::printable;

use crate::{Section, Value};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, derive_more::Display)]
#[strum(serialize_all = "snake_case")]
#[display("--{}", self.key().replace('_', "-"))]
pub enum Flag {
    Postgres,
    Kafka,
    Listen,
    Table,
    Filter,
    Id,
    Topic,
    Key,
    Value,
    Partitioner,
    Pending,
    OrderBy,
    DeliverAt,
    AfterPublish,
    IgnoreDelay,
}

impl Flag {
    /// The name in the configuration; the command line has hyphens for underscores.
    pub(crate) fn key(self) -> &'static str {
        self.into()
    }

    pub(crate) fn ask(self, text: impl Into<String>, example: impl Into<String>) -> Question {
        Question { flag: self, text: text.into(), example: example.into() }
    }
}

pub type Answers = BTreeMap<Flag, String>;

/// Something that cannot be guessed safely.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Question {
    pub flag: Flag,
    pub text: String,
    pub example: String,
}

impl Question {
    /// The question for a terminal, where the answer needs no shell quoting.
    pub fn prompt(&self) -> String {
        printable(&format!("{} (for example: {})", self.text, self.example))
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (text, example) = (printable(&self.text), printable(&self.example));
        let quoted = if example.contains('\'') {
            format!("\"{}\"", example.replace('"', "\\\""))
        } else {
            format!("'{example}'")
        };
        write!(f, "{text}\n    for example: {} {quoted}", self.flag)
    }
}

/// Writes the answers over whatever was guessed.
pub(crate) fn apply(answers: &Answers, section: &mut Section) {
    for (&flag, answer) in answers {
        let value = match (flag, answer.as_str()) {
            (Flag::Postgres | Flag::Kafka | Flag::Listen | Flag::Table | Flag::IgnoreDelay, _) => continue,
            (Flag::Filter | Flag::Key | Flag::DeliverAt, "none") => {
                section.remove(flag.key());
                continue;
            }
            (Flag::Filter, _) => {
                let (column, values) = answer.split_once('=').unwrap_or((answer, ""));
                let values = values.split('|').filter(|value| !value.is_empty());
                let accepted = |value| match value {
                    "NULL" => Value::table([("null", Value::bare(true))]),
                    _ => Value::text(value),
                };
                Value::table([(column.trim(), Value::list(values.map(accepted)))])
            }
            (Flag::AfterPublish, set) if set.contains('=') => Value::table([("set", Value::text(set))]),
            _ => Value::text(answer),
        };
        section.set(flag.key(), value, format!("from {flag}"));
    }
}

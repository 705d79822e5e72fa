//! How rows become records, as the configuration states it.

use std::collections::BTreeMap;

use crate::{Accepted, Partitioner, Rewrite, Template};

/// The rules for one outbox. [`Mapping::compile`] binds them to a table's columns.
#[derive(Debug, Clone)]
pub struct Mapping {
    /// What each of these columns must hold for a row to be sent.
    pub filter: BTreeMap<String, Accepted>,
    pub id: Id,
    pub topic: Template,
    pub topic_rewrite: Option<Rewrite>,
    /// Names in which `*` stands for any text. `None` allows every topic.
    pub allowed_topics: Option<Vec<String>>,
    pub key: Option<Content>,
    pub value: Content,
    /// Where this is NULL or blank text, the record's value is null.
    pub tombstone_if_empty: Option<Template>,
    pub headers: Vec<(String, Template)>,
    pub headers_from: Option<HeadersFrom>,
    /// The columns that may hold a trace context. `None` looks at those with the usual names.
    pub trace_from: Option<Vec<String>>,
    pub partition: Option<Template>,
    pub partitioner: Partitioner,
    pub timestamp: Option<Template>,
}

impl Mapping {
    /// Sends column `payload` to `topic`, with every default.
    pub fn new(topic: Template) -> Self {
        Self {
            filter: BTreeMap::new(),
            id: Id::Automatic { except: Vec::new() },
            topic,
            topic_rewrite: None,
            allowed_topics: None,
            key: None,
            value: Content::Template(Template::column("payload")),
            tombstone_if_empty: None,
            headers: Vec::new(),
            headers_from: None,
            trace_from: None,
            partition: None,
            partitioner: Partitioner::default(),
            timestamp: None,
        }
    }
}

/// Where an event's identity comes from.
#[derive(Debug, Clone)]
pub enum Id {
    /// Column `id`; without one, a digest of every column but those that change after the insert.
    Automatic {
        except: Vec<String>,
    },
    Template(Template),
    /// A digest of these columns.
    Digest(Vec<String>),
}

/// A key or a value: one template, or a JSON document with templates at its leaves.
#[derive(Debug, Clone)]
pub enum Content {
    Template(Template),
    Object(Vec<(String, Content)>),
    Array(Vec<Content>),
    /// A JSON number or boolean.
    Literal(String),
}

/// Headers whose names come from the row.
#[derive(Debug, Clone)]
pub enum HeadersFrom {
    /// Gives a JSON object.
    Object(Template),
    /// Two array columns of equal length.
    Arrays { names: String, values: String },
}

/// A mapping that does not fit its table. `setting` is the configuration key at fault.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum MappingError {
    #[error("`{setting}` uses column {column:?}, which does not exist; the columns are {}", list(.columns))]
    UnknownColumn { setting: &'static str, column: String, columns: Vec<String> },
    #[error("`{setting}` {reason}")]
    Invalid { setting: &'static str, reason: String },
}

fn list(columns: &[String]) -> String {
    columns.iter().map(|name| name.escape_debug().to_string()).collect::<Vec<_>>().join(", ")
}

//! Users' bytes, and the record that an event becomes, as a person or a script reads them.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use outboxd_engine::{Event, Scratch};
use outboxd_router::printable;
use serde::{Serialize, Serializer};

/// In JSON a string, or `{"base64": ...}` if it is not UTF-8. On a terminal, one escaped line.
#[derive(derive_more::Display)]
#[display("{}", _0.map_or("(null)".into(), printable))]
pub(crate) struct Bytes<'a>(pub(crate) Option<&'a [u8]>);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.map(|bytes| str::from_utf8(bytes).map_err(|_| bytes)).transpose() {
            Ok(text) => text.serialize(serializer),
            Err(bytes) => serializer.collect_map([("base64", BASE64_STANDARD.encode(bytes))]),
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Routed<'a> {
    Record {
        id: Bytes<'a>,
        topic: &'a str,
        key: Bytes<'a>,
        partition: Option<i32>,
        timestamp: Option<i64>,
        headers: Vec<Header<'a>>,
        value: Bytes<'a>,
    },
    Unroutable {
        id: Option<String>,
        unroutable: String,
    },
}

#[derive(Serialize)]
pub(crate) struct Header<'a> {
    name: &'a str,
    value: Bytes<'a>,
}

impl<'a> Routed<'a> {
    /// `None` if the mapping's filter leaves the event out.
    pub(crate) fn of(event: &'a Event<'_>, scratch: &'a mut Scratch) -> Option<Self> {
        Some(match event.route(scratch).transpose()? {
            Ok(record) => Self::Record {
                id: Bytes(Some(record.id)),
                topic: record.topic,
                key: Bytes(record.key),
                partition: record.partition,
                timestamp: record.timestamp,
                headers: record
                    .headers
                    .iter()
                    .map(|&(name, value)| Header { name, value: Bytes(value) })
                    .collect(),
                value: Bytes(record.value),
            },
            Err(refusal) => Self::Unroutable {
                id: refusal.id.map(|id| String::from_utf8_lossy(&id).into_owned()),
                unroutable: refusal.reason,
            },
        })
    }
}

impl fmt::Display for Routed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Record { topic, key, partition, timestamp, headers, value, .. } => {
                writeln!(f, "topic      {topic}\nkey        {key}")?;
                partition.iter().try_for_each(|partition| writeln!(f, "partition  {partition}"))?;
                timestamp.iter().try_for_each(|timestamp| writeln!(f, "timestamp  {timestamp}"))?;
                for Header { name, value } in headers {
                    writeln!(f, "header     {}={value}", printable(&name))?;
                }
                writeln!(f, "value      {value}")
            }
            Self::Unroutable { id, unroutable } => {
                let (id, reason) = (Bytes(id.as_deref().map(str::as_bytes)), printable(&unroutable));
                writeln!(f, "event {id} gives no record and would be parked: {reason}")
            }
        }
    }
}

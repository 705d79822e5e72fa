//! What goes into the router and what comes out.

use smallvec::SmallVec;

use crate::Partitioner;

/// One column of a table, as the router needs to know it.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Column {
    pub name: String,
    /// For a domain, the type beneath it.
    pub type_oid: u32,
}

/// A row's values in Postgres's text form, in column order. `None` is NULL.
pub type Row<'a> = SmallVec<[Option<&'a [u8]>; 16]>;

/// Header names and values in sending order. Names may repeat.
pub type Headers<'a> = SmallVec<[(&'a str, Option<&'a [u8]>); 8]>;

/// A Kafka record that borrows from its row wherever it can.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record<'a> {
    /// The event's identity; `headers` already carries it.
    pub id: &'a [u8],
    /// Always a legal Kafka topic name.
    pub topic: &'a str,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Headers<'a>,
    /// From a mapped column; otherwise `partitioner` places the key.
    pub partition: Option<i32>,
    pub partitioner: Partitioner,
    /// Milliseconds since 1970, from a mapped column; otherwise the time of sending applies.
    pub timestamp: Option<i64>,
}

/// A row that gives no record, with as much of its address as could be worked out.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Unroutable {
    /// Names the cause and never quotes a payload.
    pub reason: String,
    pub id: Option<Vec<u8>>,
    /// Present only if it is a legal topic name.
    pub topic: Option<String>,
    pub key: Option<Vec<u8>>,
}

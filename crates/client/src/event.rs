//! From a Kafka record to an event.

use std::ffi::CStr;
use std::{ptr, slice};

use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{SpanKind, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, global};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use rdkafka::bindings::{rd_kafka_header_get_all, rd_kafka_message_headers};
use rdkafka::error::IsError;
use rdkafka::message::{BorrowedMessage, Message};

/// Leaves room for the consumer's name in an index entry.
const MAX_ID_BYTES: usize = 1024;

/// An event as a consumer receives it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// The same at every delivery, and unique among all topics that the consumer reads.
    pub id: String,
    pub topic: String,
    pub key: Option<Vec<u8>>,
    /// `None` is a tombstone.
    pub value: Option<Vec<u8>>,
    /// In a name that is not UTF-8, U+FFFD stands for the offending bytes.
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Event {
    /// Parses the value as JSON. A tombstone reads as `null`.
    pub fn json<'a, T: serde::Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_slice(self.value.as_deref().unwrap_or(b"null"))
    }

    /// The last header of this name, if it is text.
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().rfind(|(found, _)| found == name)?;
        str::from_utf8(value.as_deref()?).ok()
    }

    /// A record with no usable `id` header comes back as `Err`, named after its place in Kafka.
    pub(crate) fn from_record(record: &BorrowedMessage<'_>) -> Result<Self, Box<Self>> {
        let event = Self {
            id: String::new(),
            topic: record.topic().to_owned(),
            key: record.key().map(Vec::from),
            value: record.payload().map(Vec::from),
            headers: headers(record),
        };
        match event.header("id").filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()) && !id.contains('\0')) {
            Some(id) => Ok(Self { id: id.to_owned(), ..event }),
            None => {
                let id = format!("{}/{}/{}", record.topic(), record.partition(), record.offset());
                Err(Box::new(Self { id, ..event }))
            }
        }
    }

    /// A span in the event's trace. Without a tracer provider it only passes the trace along.
    pub(crate) fn span(&self) -> Context {
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &TraceHeaders(self));
        let tracer = global::tracer("outboxd-client");
        let span = tracer
            .span_builder(format!("process {}", self.topic))
            .with_kind(SpanKind::Consumer)
            .with_attributes([KeyValue::new("messaging.message.id", self.id.clone())])
            .start_with_context(&tracer, &parent);
        parent.with_span(span)
    }
}

/// The rdkafka crate's own access panics at a name that is not UTF-8, which any producer can send.
#[allow(unsafe_code)]
fn headers(record: &BorrowedMessage<'_>) -> Vec<(String, Option<Vec<u8>>)> {
    let (mut list, mut headers) = (ptr::null_mut(), Vec::new());
    let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
    // SAFETY: the record is alive and owns the list. Without an error, `name` is a C string and `value`
    // is null or has `size` bytes. Both are copied at once.
    unsafe {
        if rd_kafka_message_headers(record.ptr(), &raw mut list).is_error() {
            return headers;
        }
        while !rd_kafka_header_get_all(list, headers.len(), &raw mut name, &raw mut value, &raw mut size)
            .is_error()
        {
            let value = (!value.is_null()).then(|| slice::from_raw_parts(value.cast::<u8>(), size).to_vec());
            headers.push((CStr::from_ptr(name).to_string_lossy().into_owned(), value));
        }
    }
    headers
}

struct TraceHeaders<'a>(&'a Event);

impl Extractor for TraceHeaders<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.header(name)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.headers.iter().map(|(name, _)| name.as_str()).collect()
    }
}

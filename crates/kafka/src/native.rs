//! The librdkafka calls that the rdkafka crate lacks.
//!
//! The crate's admin client would be a second set of connections, and never refreshes a token. Its
//! `send` looks the topic up by name each time, and its `flush` waits in steps of 100 ms.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::Duration;

use outboxd_publisher::Outgoing;
use rdkafka::bindings::rd_kafka_vtype_t::*;
use rdkafka::bindings::*;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{Producer, ThreadedProducer};
use rdkafka::{Offset, TopicPartitionList};

use crate::Context;

// The crate declares these with its enum of error codes. A broker can send a code that the enum lacks, and
// holding such a value would be undefined behaviour. So here they give a plain number.
unsafe extern "C" {
    fn rd_kafka_event_error(event: *mut rd_kafka_event_t) -> c_int;
    fn rd_kafka_topic_result_error(result: *const rd_kafka_topic_result_t) -> c_int;
    fn rd_kafka_producev(client: *mut rd_kafka_t, ...) -> c_int;
}

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

pub(crate) type Client = ThreadedProducer<Context>;
type Outcome<T> = Result<T, RDKafkaErrorCode>;

pub struct TopicHandle {
    topic: NonNull<rd_kafka_topic_t>,
    client: Arc<Client>,
}

// SAFETY: librdkafka's topic handles are reference counted and may be used from any thread.
unsafe impl Send for TopicHandle {}
// SAFETY: as above.
unsafe impl Sync for TopicHandle {}

impl TopicHandle {
    pub(crate) fn new(client: &Arc<Client>, name: &str) -> Outcome<Self> {
        let name = c_string(name)?;
        // SAFETY: the client is live, and the name is copied.
        let topic = unsafe { rd_kafka_topic_new(client.client().native_ptr(), name.as_ptr(), null_mut()) };
        Ok(Self { topic: NonNull::new(topic).ok_or(RDKafkaErrorCode::InvalidTopic)?, client: client.clone() })
    }

    /// Queues a copy of the record. `slot` comes back in its delivery report.
    #[inline]
    pub(crate) fn produce(&self, record: Outgoing<'_>, slot: usize) -> Outcome<()> {
        let parts =
            |bytes: Option<&[u8]>| bytes.map_or((null_mut(), 0), |b| (b.as_ptr() as *mut c_void, b.len()));
        let ((key, key_length), (value, value_length)) = (parts(record.key), parts(record.value));
        // Zero means "now" to librdkafka.
        let timestamp = record.timestamp.map_or(0, |millis| millis.max(1));
        // SAFETY: each pointer comes with its length and is only read, during the call. Each variadic
        // argument has the type that its tag requires. librdkafka owns the headers only on success.
        unsafe {
            let headers = rd_kafka_headers_new(record.headers.len());
            for &(name, value) in record.headers {
                let (value, length) = parts(value);
                rd_kafka_header_add(
                    headers,
                    name.as_ptr().cast(),
                    name.len() as isize,
                    value,
                    length as isize,
                );
            }
            #[rustfmt::skip]
            let error = rd_kafka_producev(
                self.client.client().native_ptr(),
                RD_KAFKA_VTYPE_RKT, self.topic.as_ptr(),
                RD_KAFKA_VTYPE_PARTITION, record.partition,
                RD_KAFKA_VTYPE_MSGFLAGS, RD_KAFKA_MSG_F_COPY,
                RD_KAFKA_VTYPE_KEY, key, key_length,
                RD_KAFKA_VTYPE_VALUE, value, value_length,
                RD_KAFKA_VTYPE_HEADERS, headers,
                RD_KAFKA_VTYPE_TIMESTAMP, timestamp,
                RD_KAFKA_VTYPE_OPAQUE, slot as *mut c_void,
                RD_KAFKA_VTYPE_END,
            );
            check(error).inspect_err(|_| rd_kafka_headers_destroy(headers))
        }
    }
}

impl Drop for TopicHandle {
    fn drop(&mut self) {
        // SAFETY: this is our one reference, and `self.client` outlives it.
        unsafe { rd_kafka_topic_destroy(self.topic.as_ptr()) }
    }
}

/// Suspends lingering until the queue is empty or `timeout` has passed. Blocks.
pub(crate) fn flush(client: &Client, timeout: Duration) {
    // SAFETY: the client is live, and its own thread serves the delivery reports.
    unsafe { rd_kafka_flush(client.client().native_ptr(), timeout.as_millis() as c_int) };
}

/// Where each partition ends, or with `stable` where its oldest undecided transaction begins. It leaves out those
/// whose leader does not say. Blocks.
pub(crate) fn ends<'a>(
    client: &Client,
    partitions: impl Iterator<Item = &'a (String, i32)>,
    stable: bool,
) -> HashMap<(String, i32), i64> {
    use rd_kafka_IsolationLevel_t::*;
    let level = if stable {
        RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED
    } else {
        RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED
    };
    let mut list = TopicPartitionList::new();
    partitions.for_each(|(topic, partition)| _ = list.add_partition_offset(topic, *partition, Offset::End));
    if list.count() == 0 {
        return HashMap::new();
    }
    // SAFETY: the request copies the list. What is read from the reply lives as long as it does.
    unsafe {
        let reply = Reply::to(client, None, |client, options, queue| {
            rd_kafka_AdminOptions_set_isolation_level(options, level);
            rd_kafka_ListOffsets(client, list.ptr(), options, queue);
        });
        let Ok(reply) = reply else { return HashMap::new() };
        let result = rd_kafka_event_ListOffsets_result(reply.0.as_ptr());
        let infos = reply.array(|count| rd_kafka_ListOffsets_result_infos(result, count));
        let found = infos.iter().map(|info| rd_kafka_ListOffsetsResultInfo_topic_partition(*info));
        found
            .filter(|it| (**it).offset >= 0)
            .filter_map(|it| Some(((text((*it).topic)?, (*it).partition), (*it).offset)))
            .collect()
    }
}

/// The settings of a topic, or with `None` of the broker itself; none if we may not read them. Blocks.
pub(crate) fn settings(
    client: &Client,
    broker: i32,
    topic: Option<&str>,
) -> Outcome<HashMap<String, String>> {
    let (kind, name) = match topic {
        Some(topic) => (rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC, c_string(topic)?),
        None => (rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_BROKER, c_string(&broker.to_string())?),
    };
    // SAFETY: the request copies the resource. What is read from the reply lives as long as it does.
    unsafe {
        let reply = Reply::to(client, Some(broker), |client, options, queue| {
            let mut resource = rd_kafka_ConfigResource_new(kind, name.as_ptr());
            rd_kafka_DescribeConfigs(client, &mut resource, 1, options, queue);
            rd_kafka_ConfigResource_destroy(resource);
        })?;
        let result = rd_kafka_event_DescribeConfigs_result(reply.0.as_ptr());
        let resources = reply.array(|count| rd_kafka_DescribeConfigs_result_resources(result, count));
        let entries = resources
            .iter()
            .flat_map(|resource| reply.array(|n| rd_kafka_ConfigResource_configs(*resource, n)));
        Ok(entries
            .filter_map(|entry| {
                Some((text(rd_kafka_ConfigEntry_name(*entry))?, text(rd_kafka_ConfigEntry_value(*entry))?))
            })
            .collect())
    }
}

pub(crate) struct Description {
    /// `None` from a broker that gives topics no ids.
    pub(crate) id: Option<String>,
    /// Whether the ACLs let us write to the topic; `true` if the broker does not say.
    pub(crate) may_write: bool,
}

/// Blocks.
pub(crate) fn describe_topic(client: &Client, broker: i32, topic: &str) -> Outcome<Description> {
    use rd_kafka_AclOperation_t::{RD_KAFKA_ACL_OPERATION_ALL as ALL, RD_KAFKA_ACL_OPERATION_WRITE as WRITE};
    let name = c_string(topic)?;
    // SAFETY: the request copies the collection. What is read from the reply lives as long as it does.
    unsafe {
        let reply = Reply::to(client, Some(broker), |client, options, queue| {
            rd_kafka_AdminOptions_set_include_authorized_operations(options, 1);
            let topics = rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1);
            rd_kafka_DescribeTopics(client, topics, options, queue);
            rd_kafka_TopicCollection_destroy(topics);
        })?;
        let result = rd_kafka_event_DescribeTopics_result(reply.0.as_ptr());
        let topics = reply.array(|count| rd_kafka_DescribeTopics_result_topics(result, count));
        let topic = *topics.first().ok_or(RDKafkaErrorCode::UnknownTopic)?;
        let allowed = reply.array(|count| rd_kafka_TopicDescription_authorized_operations(topic, count));
        let id = rd_kafka_TopicDescription_topic_id(topic);
        let halves = [rd_kafka_Uuid_most_significant_bits(id), rd_kafka_Uuid_least_significant_bits(id)];
        Ok(Description {
            id: (halves != [0, 0]).then(|| format!("{:016x}{:016x}", halves[0], halves[1])),
            may_write: allowed.is_empty() || allowed.iter().any(|operation| matches!(operation, WRITE | ALL)),
        })
    }
}

/// Creates a compacted topic of one partition, replicated as the broker's default says. Blocks.
pub(crate) fn create_compacted_topic(client: &Client, topic: &str) -> Outcome<()> {
    let name = c_string(topic)?;
    // SAFETY: the arguments are valid, so `NewTopic_new` gives a topic, which the request copies.
    unsafe {
        let reply = Reply::to(client, None, |client, options, queue| {
            let mut topic = rd_kafka_NewTopic_new(name.as_ptr(), 1, -1, null_mut(), 0);
            rd_kafka_NewTopic_set_config(topic, c"cleanup.policy".as_ptr(), c"compact".as_ptr());
            rd_kafka_NewTopic_set_config(topic, c"segment.bytes".as_ptr(), c"16777216".as_ptr());
            rd_kafka_CreateTopics(client, &mut topic, 1, options, queue);
            rd_kafka_NewTopic_destroy(topic);
        })?;
        let result = rd_kafka_event_CreateTopics_result(reply.0.as_ptr());
        let topics = reply.array(|count| rd_kafka_CreateTopics_result_topics(result, count));
        topics.iter().try_for_each(|topic| check(rd_kafka_topic_result_error(*topic)))
    }
}

/// Blocks.
pub(crate) fn delete_topic(client: &Client, topic: &str) -> Outcome<()> {
    let name = c_string(topic)?;
    // SAFETY: the request copies the topic. What is read from the reply lives as long as it does.
    unsafe {
        let reply = Reply::to(client, None, |client, options, queue| {
            let mut topic = rd_kafka_DeleteTopic_new(name.as_ptr());
            rd_kafka_DeleteTopics(client, &mut topic, 1, options, queue);
            rd_kafka_DeleteTopic_destroy(topic);
        })?;
        let result = rd_kafka_event_DeleteTopics_result(reply.0.as_ptr());
        let topics = reply.array(|count| rd_kafka_DeleteTopics_result_topics(result, count));
        topics.iter().try_for_each(|topic| check(rd_kafka_topic_result_error(*topic)))
    }
}

/// The successful answer to an admin request.
struct Reply(NonNull<rd_kafka_event_t>);

impl Reply {
    /// Without a `broker`, the request goes to the controller.
    fn to(
        client: &Client,
        broker: Option<i32>,
        request: impl FnOnce(*mut rd_kafka_t, *mut rd_kafka_AdminOptions_t, *mut rd_kafka_queue_t),
    ) -> Outcome<Self> {
        let (client, millis) = (client.client().native_ptr(), REQUEST_TIMEOUT.as_millis() as c_int);
        // SAFETY: the client is live. The request copies the options and holds its own reference to the queue.
        unsafe {
            let options = rd_kafka_AdminOptions_new(client, rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
            rd_kafka_AdminOptions_set_request_timeout(options, millis, null_mut(), 0);
            if let Some(broker) = broker {
                rd_kafka_AdminOptions_set_broker(options, broker, null_mut(), 0);
            }
            let queue = rd_kafka_queue_new(client);
            request(client, options, queue);
            let event = rd_kafka_queue_poll(queue, 2 * millis);
            rd_kafka_queue_destroy(queue);
            rd_kafka_AdminOptions_destroy(options);
            let reply = Self(NonNull::new(event).ok_or(RDKafkaErrorCode::OperationTimedOut)?);
            check(rd_kafka_event_error(event)).map(|()| reply)
        }
    }

    /// # Safety
    /// `get` returns null, or as many elements as it counts, which this reply owns.
    unsafe fn array<T>(&self, get: impl FnOnce(*mut usize) -> *const T) -> &[T] {
        let mut count = 0;
        let first = get(&mut count);
        // SAFETY: the caller's promise.
        if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        // SAFETY: the event is ours and is not used again.
        unsafe { rd_kafka_event_destroy(self.0.as_ptr()) }
    }
}

/// # Safety
/// `pointer` is null or a C string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

/// librdkafka's constructors give null for an empty name.
fn c_string(topic: &str) -> Outcome<CString> {
    CString::new(topic).ok().filter(|name| !name.is_empty()).ok_or(RDKafkaErrorCode::InvalidTopic)
}

fn check(code: c_int) -> Outcome<()> {
    match code {
        0 => Ok(()),
        code => Err(rd_kafka_resp_err_t::try_from(code).map_or(RDKafkaErrorCode::Unknown, Into::into)),
    }
}

/// The first value of each of these headers in a consumed record: `None` if it has no such header, and
/// `Some(None)` for a null value. The crate's own access panics at any header whose name is not UTF-8.
///
/// The borrow is exclusive because librdkafka parses the headers into the message on first use.
pub fn header_values<'a, const N: usize>(
    message: &'a mut BorrowedMessage<'_>,
    names: [&CStr; N],
) -> [Option<Option<&'a [u8]>>; N] {
    const FOUND: rd_kafka_resp_err_t = rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;
    let mut headers = null_mut();
    // SAFETY: the message is alive, nothing else is using it, and it owns the list.
    let has_headers = unsafe { rd_kafka_message_headers(message.ptr(), &raw mut headers) } == FOUND;
    names.map(|name| {
        let (mut value, mut size) = (std::ptr::null(), 0);
        // SAFETY: the list exists if it was given without an error, and it and its values live as long as the message.
        unsafe {
            let found = has_headers
                && rd_kafka_header_get(headers, 0, name.as_ptr(), &raw mut value, &raw mut size) == FOUND;
            found.then(|| (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size)))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_code_that_librdkafka_does_not_know_is_an_unknown_error() {
        assert_eq!(check(0), Ok(()));
        assert_eq!(check(29), Err(RDKafkaErrorCode::TopicAuthorizationFailed));
        assert_eq!(check(i16::MAX.into()), Err(RDKafkaErrorCode::Unknown));
    }
}

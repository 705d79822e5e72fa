//! The leader's Kafka transactions, which are the only way to keep a former leader's records out of Kafka.
//!
//! Exactly-once delivery always sends in transactions. At-least-once delivery does so once it meets a
//! compacted topic, where a late repeat from a former leader would stay as its key's last value.

use std::time::{Duration, Instant};

use outboxd_base::{Result, Runtime};
use outboxd_publisher::{Error as KafkaError, Transactional};

use crate::exactly_once::Notes;
use crate::{Host, State};

/// How long a new leader waits for the last transaction to end. By then a former leader that is still
/// alive has given up on its records, so it is safe to go on without having fenced it.
const PATIENCE: Duration = Duration::from_secs(25);
/// The same where the former leader was this very process, whose producer is known to be gone.
const OWN_PATIENCE: Duration = Duration::from_secs(4);

/// Use it only while holding the slot and the lease.
pub(crate) struct Transactions<'a, H: Host> {
    host: &'a H,
    usual_id: String,
    patience: Duration,
    /// The transactional id that the last leader used, if it used one.
    pub(crate) id: Option<String>,
    /// How often in a row this process has failed to fence.
    pub(crate) failures: u32,
    /// Records go in transactions from now on.
    pub(crate) are_in_use: bool,
    /// In exactly-once mode, each transaction says how far it reaches.
    pub(crate) notes: Option<Notes>,
    /// When the open transaction got its first record. `None` if no record waits for a commit.
    pub(crate) opened_at: Option<Instant>,
}

impl<'a, H: Host> Transactions<'a, H> {
    pub(crate) fn new(host: &'a H, state: &State, follows_itself: bool, failures: u32) -> Self {
        let (usual_id, id) = (state.kafka_name(), state.transactional_id.clone());
        let patience = if follows_itself { OWN_PATIENCE } else { PATIENCE };
        Self { host, usual_id, patience, id, failures, are_in_use: false, notes: None, opened_at: None }
    }

    /// Fences every earlier holder of the transactional id. Store [`Self::id`] under the lease before
    /// sending: that proves that no later leader has come yet, and tells that leader whom to fence.
    pub(crate) async fn fence(&mut self) -> Result<H::Producer> {
        let id = self.id.clone().unwrap_or_else(|| self.usual_id.clone());
        self.failures += 1;
        match self.fence_as(id).await {
            // Kafka ends a transaction only once each of its partitions has taken a marker, and until then
            // its id is of no use. The partitions that work already have their markers.
            Err(stuck @ KafkaError::TransactionStuck) => {
                tracing::warn!("{stuck}; going on under another transactional id");
                Ok(self.fence_as(format!("{}.{:08x}", self.usual_id, H::Runtime::random() as u32)).await?)
            }
            outcome => Ok(outcome?),
        }
    }

    #[inline]
    pub(crate) fn handle_sent(&mut self) {
        if self.are_in_use {
            self.opened_at.get_or_insert_with(H::Runtime::now);
        }
    }

    async fn fence_as(&mut self, id: String) -> Result<H::Producer, KafkaError> {
        let producer = self.host.connect_kafka(Some(&id)).await?;
        producer.begin(self.patience).await?;
        (self.id, self.failures) = (Some(id), 0);
        Ok(producer)
    }
}

//! The leader's Kafka transactions, which are the only way to keep a former leader's records out of Kafka.
//!
//! Exactly-once delivery always sends in transactions. At-least-once delivery does so once it meets a
//! compacted topic, where a late repeat from a former leader would stay as its key's last value.

use std::time::{Duration, Instant};

use outboxd_checkpoint::{Progress, State};
use outboxd_decoder::Origin;
use outboxd_publisher::{Cluster, Error as KafkaError, Producer};

use crate::Result;
use crate::exactly_once::{Notes, kafka_name};

/// How long a transaction gathers a backlog's records. When caught up, each commits at once.
pub(crate) const BACKLOG_TRANSACTION: Duration = Duration::from_millis(500);
/// How long a new leader waits for the last transaction to end. By then a former leader that is still
/// alive has given up on its records, so it is safe to go on without having fenced it.
const PATIENCE: Duration = Duration::from_secs(25);
/// The same where the former leader was this very process, whose producer is known to be gone.
const OWN_PATIENCE: Duration = Duration::from_secs(4);

/// What it takes to fence the earlier leaders. Use it only while holding the slot and the lease.
pub(crate) struct Fence {
    cluster: Cluster,
    usual_id: String,
    /// The transactional id that the last leader used, if it used one.
    pub(crate) id: Option<String>,
    patience: Duration,
}

impl Fence {
    pub(crate) fn new(cluster: &Cluster, pipeline: &str, state: &State, follows_itself: bool) -> Self {
        Self {
            cluster: cluster.clone(),
            usual_id: kafka_name(pipeline, &state.id),
            id: state.transactional_id.clone(),
            patience: if follows_itself { OWN_PATIENCE } else { PATIENCE },
        }
    }

    /// Fences every earlier holder of the transactional id. Store [`Self::id`] under the lease before
    /// sending: that proves that no later leader has come yet, and tells that leader whom to fence.
    pub(crate) async fn begin(&mut self) -> Result<(Producer, Transactions)> {
        let id = self.id.clone().unwrap_or_else(|| self.usual_id.clone());
        match self.begin_as(id).await {
            // Kafka ends a transaction only once each of its partitions has taken a marker, and until then
            // its id is of no use. The partitions that work already have their markers.
            Err(stuck @ KafkaError::TransactionStuck) => {
                tracing::warn!("{stuck}; going on under another transactional id");
                Ok(self.begin_as(format!("{}.{:08x}", self.usual_id, fastrand::u32(..))).await?)
            }
            outcome => Ok(outcome?),
        }
    }

    async fn begin_as(&mut self, id: String) -> Result<(Producer, Transactions), KafkaError> {
        let producer = Producer::connect(&self.cluster, Some(&id)).await?;
        let kafka = outboxd_publisher::Transactions::begin(&producer, self.patience).await?;
        self.id = Some(id);
        Ok((producer, Transactions { kafka, notes: None, first_send: None }))
    }
}

pub(crate) struct Transactions {
    pub(crate) kafka: outboxd_publisher::Transactions,
    /// In exactly-once mode, each transaction says how far it reaches.
    pub(crate) notes: Option<Notes>,
    first_send: Option<Instant>,
}

impl Transactions {
    #[inline]
    pub(crate) fn handle_sent(&mut self) {
        self.first_send.get_or_insert_with(Instant::now);
    }

    /// How long records have been waiting for a commit, if any are.
    pub(crate) fn open_for(&self) -> Option<Duration> {
        self.first_send.map(|at| at.elapsed())
    }

    pub(crate) async fn commit(
        &mut self,
        progress: Progress,
        last_event: Option<Origin>,
        released: Vec<i64>,
    ) -> Result<()> {
        self.kafka
            .commit(self.notes.as_ref().map(|notes| notes.write(progress, last_event, released)))
            .await?;
        self.first_send = None;
        Ok(())
    }
}

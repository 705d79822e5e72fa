//! In at-least-once mode, changes to transactions before the first record goes to a compacted topic.

use super::Pipeline;
use crate::Result;
use crate::alarms::Cause;

impl Pipeline {
    /// Where Kafka allows no transactions the events still flow, as they would to any other topic.
    pub(super) async fn fence(&mut self) -> Result<()> {
        self.dispatcher.awaits_fence = false;
        self.settle().await?;
        match self.fence.begin().await {
            Ok((producer, transactions)) => {
                self.keeper.lock().await.store_transactional_id(self.fence.id.as_deref()).await?;
                self.dispatcher.publisher.switch_to(producer);
                self.transactions = Some(transactions);
                // The new producer watches only the topics that it has met, and a pass meets the unavailable ones.
                self.pass_is_due = true;
                tracing::info!(
                    "sending in transactions, so that no former leader can write to a compacted topic"
                );
            }
            Err(error) => {
                let message = format!(
                    "a topic is compacted and the relay cannot use transactions, so a former leader that wakes could \
                     leave old values last: {error}. Restart the relay once that is mended"
                );
                self.metrics.alarms.set(Cause::Unfenced, "", Some(message));
            }
        }
        Ok(())
    }
}

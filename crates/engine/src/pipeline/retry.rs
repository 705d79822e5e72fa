//! Goes through the parked events in order, and sends those that can go.
//!
//! A scan takes one page between two bursts of live events. It settles before each page, so the store
//! then holds every parked event, and a key is free exactly when its last one has been sent.

use outboxd_base::Result;

use super::dispatch::Dispatched;
use super::effects::Effect;
use super::{Pipeline, Receipts};
use crate::parking::{Decision, RetryScan, StoredEvent};
use crate::{Host, Write};

impl<H: Host> Pipeline<'_, H> {
    pub(super) async fn retry_parked(&mut self) -> Result<()> {
        if self.parking.index.topic_holds.iter().any(|hold| !hold.acknowledged) {
            self.acknowledge_holds().await?;
        }
        let (publisher, parking) = (&mut self.dispatcher.sender.publisher, &mut self.parking);
        parking.scan_is_due |= publisher.take_healed();
        if parking.scan.is_none() && std::mem::take(&mut parking.scan_is_due) && parking.index.events > 0 {
            // Whoever asks for a retry may have mended the topic a moment ago.
            publisher.invalidate_topics();
            parking.scan = Some(RetryScan::default());
        }
        // Live events go on while a round that is under way waits, as it may for a lock.
        let Some(scan) = parking.scan.as_ref().filter(|_| self.rounds.running().is_none()) else {
            return Ok(());
        };
        let after = scan.after;
        self.settle().await?;
        let page = self.rounds.writer.lock().await.parked_page(after, false).await?;
        let mut scan = self.parking.scan.take().unwrap_or_default();
        for stored in &page {
            self.retry(stored, &mut scan).await?;
        }
        self.parking.scan = Some(scan);
        if page.last().is_none_or(|last| last.seq >= self.dispatcher.latest().parked) {
            // The scan still counts as running, so that the requests which it has carried out do not start another.
            self.settle().await?;
            self.parking.scan = None;
        }
        Ok(())
    }

    /// Tells the replays that asked for a hold how far their topics have been sent.
    async fn acknowledge_holds(&mut self) -> Result<()> {
        // A rewind counts on the leader having sent nothing past the position of its hold.
        self.receipts = Receipts::default();
        let seqs: Vec<_> = self.parking.index.topic_holds.iter().map(|hold| hold.seq).collect();
        self.settle().await?;
        self.write(Write::AcknowledgeHolds(seqs.clone(), self.dispatcher.sender.ledger.safe().position))
            .await?;
        self.parking
            .index
            .topic_holds
            .iter_mut()
            .for_each(|hold| hold.acknowledged |= seqs.contains(&hold.seq));
        Ok(())
    }

    async fn retry(&mut self, stored: &StoredEvent, scan: &mut RetryScan) -> Result<()> {
        let progress = self.dispatcher.latest();
        let disposition = match scan.examine(&mut self.parking.index, stored) {
            Decision::Settled(disposition) => disposition,
            Decision::Resend(event) => {
                let obstacle = match self.dispatch(&event.event()?, progress, Some(&scan.staying)).await? {
                    Dispatched::Sent | Dispatched::Filtered => None,
                    Dispatched::Stopped(obstacle) => Some(obstacle),
                };
                scan.conclude(&mut self.parking.index, stored, obstacle)
            }
        };
        // The disposition follows the record in the ledger, so it is stored only once that is acknowledged.
        if let Some(disposition) = disposition {
            self.dispatcher.append(progress, Some(Effect::Dispose(stored.seq, disposition)));
        }
        Ok(())
    }
}

//! Goes through the parked events in order, and sends those that can go.
//!
//! A pass takes one page between two bursts of live events. It settles before each page, so the table
//! then holds every parked event, and a key is free exactly when its last one has been sent.

use super::dispatch::Outcome;
use super::{Effect, Pipeline, Receipts};
use crate::parking::store::{StoredRow, Waiting};
use crate::parking::{Cause, Holds, Obstacle, Pass, Step, Verdict};
use crate::{Event, Result};

impl Pipeline {
    pub(super) async fn tend_parked(&mut self) -> Result<()> {
        if self.lot.topic_holds.iter().any(|hold| !hold.acknowledged) {
            self.acknowledge_holds().await?;
        }
        self.pass_is_due |= self.dispatcher.publisher.take_healed();
        if self.pass.is_none() && std::mem::take(&mut self.pass_is_due) && self.lot.events > 0 {
            // Whoever asks for a retry may have mended the topic a moment ago.
            self.dispatcher.publisher.doubt_topics();
            self.pass = Some(Pass::default());
        }
        let Some(after) = self.pass.as_ref().map(|pass| pass.after) else { return Ok(()) };
        if self.round.is_some() {
            // Live events go on while the checkpoint that is under way waits, as for a lock.
            return Ok(());
        }
        self.settle().await?;
        let page = self.parked_page(after).await?;
        let is_last = Pass::ends_with(&page, self.ledger.latest());
        let mut pass = self.pass.take().unwrap_or_default();
        for waiting in page {
            self.judge(&waiting, &mut pass).await?;
        }
        self.pass = Some(pass);
        if is_last {
            // Still counted as running, so that the requests it has carried out do not start another.
            self.settle().await?;
            self.pass = None;
        }
        Ok(())
    }

    pub(super) async fn parked_page(&self, after: i64) -> Result<Vec<Waiting>> {
        self.keeper.lock().await.parked_page(after).await
    }

    /// Tells the replays that asked for a hold how far their topics have been sent.
    async fn acknowledge_holds(&mut self) -> Result<()> {
        // A rewind counts on the leader having sent nothing past the position of its hold.
        self.receipts = Receipts::default();
        let seqs: Vec<_> = self.lot.topic_holds.iter().map(|hold| hold.seq).collect();
        self.settle().await?;
        self.keeper.lock().await.acknowledge_holds(&seqs, self.ledger.safe().position).await?;
        self.lot.topic_holds.iter_mut().for_each(|hold| hold.acknowledged |= seqs.contains(&hold.seq));
        Ok(())
    }

    async fn judge(&mut self, waiting: &Waiting, pass: &mut Pass) -> Result<()> {
        let verdict = match pass.examine(&mut self.lot, waiting) {
            Step::Decided(verdict) => verdict,
            Step::Resend(row) => {
                let obstacle = self.resend(waiting, row, &pass.staying).await?;
                pass.conclude(&mut self.lot, waiting, obstacle)
            }
        };
        // The verdict follows the record in the ledger, so it is stored only once that is acknowledged.
        if let Some(verdict) = verdict {
            self.append(self.ledger.latest(), Some(Effect::Verdict(waiting.seq, verdict)));
        }
        Ok(())
    }

    async fn resend(
        &mut self,
        waiting: &Waiting,
        row: &StoredRow,
        staying: &Holds,
    ) -> Result<Option<Box<Obstacle>>> {
        let shape = match self.outboxes.stored_shape(&row.outbox, &row.columns) {
            Ok(shape) => shape,
            Err(reason) => return Ok(Some(waiting.obstacle(Cause::Refused, reason))),
        };
        let event = Event { shape: &shape, row: row.values()?, place: row.place };
        Ok(match self.dispatch(&event, self.ledger.latest(), Some(staying)).await? {
            Outcome::Sent | Outcome::Filtered => None,
            Outcome::Stopped(obstacle) => Some(obstacle),
        })
    }

    pub(super) fn remove(&mut self, waiting: &Waiting, verdict: Verdict) {
        self.lot.remove(&waiting.address, waiting.size);
        self.append(self.ledger.latest(), Some(Effect::Verdict(waiting.seq, verdict)));
    }
}

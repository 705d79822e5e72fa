//! Goes through the parked events in order, and sends those that can go.
//!
//! A pass takes one page between two bursts of live events. It settles before each page, so the table
//! then holds every parked event, and a key is free exactly when its last one has been sent.

use super::dispatch::Outcome;
use super::{Effect, Entry, Pipeline, weigh};
use crate::marking::Mark;
use crate::parking::store::{self, StoredRow, Waiting};
use crate::parking::{Cause, Holds, Obstacle, Verdict};
use crate::{Event, Result};

#[derive(Default)]
pub(super) struct Pass {
    /// The last event looked at.
    after: i64,
    /// The events looked at that stay.
    staying: Holds,
}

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
        self.settle().await?;
        let page = self.parked_page(after).await?;
        let is_last = page.last().is_none_or(|last| last.seq >= self.ledger.latest().parked);
        let mut pass = self.pass.take().unwrap_or_default();
        for waiting in page {
            pass.after = waiting.seq;
            self.judge(waiting, &mut pass.staying).await?;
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
        let keeper = self.keeper.lock().await;
        store::page(&keeper.deployment.sql, &keeper.deployment.name, after).await
    }

    /// Tells the replays that asked for a hold how far their topics have been sent.
    async fn acknowledge_holds(&mut self) -> Result<()> {
        let seqs: Vec<_> = self.lot.topic_holds.iter().map(|hold| hold.seq).collect();
        self.settle().await?;
        self.keeper.lock().await.acknowledge_holds(&seqs, self.ledger.safe().position).await?;
        self.lot.topic_holds.iter_mut().for_each(|hold| hold.acknowledged |= seqs.contains(&hold.seq));
        Ok(())
    }

    async fn judge(&mut self, waiting: Waiting, staying: &mut Holds) -> Result<()> {
        let Some(row) = &waiting.row else {
            match waiting.drop_requested {
                true => self.remove(&waiting, Verdict::Dropped),
                false => staying.hold(&waiting.address),
            }
            return Ok(());
        };
        let address = &waiting.address;
        // Under its old address too, in case the configuration has moved it since.
        let outcome = if staying.blocks(address.topic.as_deref(), address.key.as_deref()) {
            stays(&waiting, Cause::Queued, "an earlier event of its key is parked".to_owned())
        } else {
            self.resend(&waiting, row, staying).await?
        };
        match outcome {
            Outcome::Sent | Outcome::Filtered => self.remove(&waiting, Verdict::Released),
            Outcome::Stopped(obstacle) => {
                staying.hold(&obstacle.address);
                if waiting.retry_requested
                    || obstacle.reason != waiting.reason
                    || obstacle.address != *address
                {
                    self.lot.holds.release(address);
                    self.lot.holds.hold(&obstacle.address);
                    self.append(
                        self.ledger.latest(),
                        Some(Effect::Verdict(waiting.seq, Verdict::Kept(obstacle))),
                    );
                }
            }
        }
        Ok(())
    }

    async fn resend(&mut self, waiting: &Waiting, row: &StoredRow, staying: &Holds) -> Result<Outcome> {
        let shape = match self.outboxes.stored_shape(&row.outbox, &row.columns) {
            Ok(shape) => shape,
            Err(reason) => return Ok(stays(waiting, Cause::Refused, reason)),
        };
        let event = Event { shape: &shape, row: row.values()?, place: row.place };
        let (ledger, weight, tracer) = (&mut self.ledger, &mut self.weight, &self.tracer);
        let open = |record: &outboxd_router::Record<'_>| {
            let span = tracer.as_ref().and_then(|tracer| tracer.begin(record));
            let effect = weigh(weight, Mark::of(&event).map(Effect::Mark));
            ledger.open(ledger.latest(), Entry { committed_at: None, effect, span })
        };
        let outcome = self.dispatcher.dispatch(&event, &self.lot, Some(staying), open).await?;
        if matches!(outcome, Outcome::Sent) {
            self.handle_sent();
        }
        Ok(outcome)
    }

    /// The verdict follows the record in the ledger, so it is stored only once that is acknowledged.
    pub(super) fn remove(&mut self, waiting: &Waiting, verdict: Verdict) {
        self.lot.remove(&waiting.address, waiting.size);
        self.append(self.ledger.latest(), Some(Effect::Verdict(waiting.seq, verdict)));
    }
}

fn stays(waiting: &Waiting, cause: Cause, reason: String) -> Outcome {
    Outcome::Stopped(Box::new(Obstacle { cause, reason, id: None, address: waiting.address.clone() }))
}

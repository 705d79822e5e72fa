//! In exactly-once mode, brings the checkpoint up to what Kafka has committed, sending nothing.

use std::collections::HashSet;

use outboxd_base::Result;

use super::Pipeline;
use super::effects::Effect;
use crate::exactly_once::Committed;
use crate::parking::Disposition;
use crate::{Event, Host, Item, Position, Source};

impl<H: Host> Pipeline<'_, H> {
    /// Reads past the committed events again for the sake of their marks. Returns `false`, having
    /// stored nothing, if the log turns out not to be the one they came from.
    pub(crate) async fn catch_up(
        &mut self,
        committed: Committed,
        backfill: &mut H::Backfill,
        log: &mut impl Source,
    ) -> Result<bool> {
        self.release_again(&committed.released).await?;
        while self.dispatcher.latest().backfill < committed.backfill && backfill.fill().await? {
            if let Some(Item::Event(event)) = backfill.next().await? {
                self.pass_committed(&event, &committed);
            }
        }
        let mut witness = committed.witness;
        while self.dispatcher.latest().position < committed.position && log.fill().await? {
            self.waits.handle_turn(None);
            let event = match log.next().await? {
                Some(Item::Event(event)) => event,
                other => {
                    self.accept(other.unwrap_or(Item::Nothing)).await?;
                    continue;
                }
            };
            let origin = event.place.origin().copied();
            witness.take_if(|witness| Some(*witness) == origin);
            if let Some(origin) = origin.filter(|it| Position::after(it) <= committed.position) {
                // After a failover there is no witness, and the old log may itself have been restored.
                if committed.witness.is_none() && origin.committed_at > committed.not_after {
                    return Ok(false);
                }
                self.pass_committed(&event, &committed);
            } else if witness.is_none() {
                // This is the first event of a new timeline.
                self.settle().await?;
                self.accept(Item::Event(event)).await?;
            } else {
                break;
            }
        }
        Ok(witness.is_none())
    }

    fn pass_committed(&mut self, event: &Event<'_>, committed: &Committed) {
        self.dispatcher.pass_over(event, !committed.parked.contains(&event.place));
        self.dispatcher.gather();
    }

    /// Removes the parked events that the last Kafka transaction delivered.
    async fn release_again(&mut self, released: &HashSet<i64>) -> Result<()> {
        let (Some(first), Some(last)) = (released.iter().min(), released.iter().max()) else { return Ok(()) };
        let (mut after, progress) = (first - 1, self.dispatcher.latest());
        while after < *last {
            // An operator may have asked meanwhile to drop an event that has gone out, and its row needs marking.
            let page = self.rounds.writer.lock().await.parked_page(after, true).await?;
            after = page.last().map_or(*last, |stored| stored.seq);
            for stored in page.iter().filter(|stored| released.contains(&stored.seq)) {
                if let Some(Ok(event)) = &stored.event {
                    self.dispatcher.append(progress, event.event()?.mark().map(Effect::Mark));
                }
                self.parking.index.remove(&stored.address, stored.size);
                self.dispatcher.append(progress, Some(Effect::Dispose(stored.seq, Disposition::Released)));
            }
        }
        Ok(())
    }
}

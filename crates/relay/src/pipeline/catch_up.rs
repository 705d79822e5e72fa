//! In exactly-once mode, brings the checkpoint up to what Kafka has committed, sending nothing.

use std::collections::HashSet;

use outboxd_checkpoint::Position;

use super::{Effect, Pipeline};
use crate::backfill::Backfill;
use crate::exactly_once::Committed;
use crate::marking::Mark;
use crate::parking::Verdict;
use crate::{Event, Feed, Item, Result, Source};

impl Pipeline {
    /// Reads past the committed events again for the sake of their marks. Returns `false`, having
    /// stored nothing, if the log turns out not to be the one they came from.
    pub(crate) async fn catch_up(
        &mut self,
        committed: Committed,
        backfill: &mut Backfill,
        feed: &mut Feed,
    ) -> Result<bool> {
        self.release_again(&committed.released).await?;
        while self.ledger.latest().backfill < committed.backfill && backfill.fill().await? {
            if let Some(Item::Event(event)) = backfill.next().await? {
                self.pass_committed(&event, &committed);
            }
        }
        let mut witness = committed.witness;
        while self.ledger.latest().position < committed.position && feed.fill().await? {
            self.waits.handle_turn(None);
            match feed.next().await? {
                Some(Item::Event(event)) => {
                    let origin = event.place.origin().copied();
                    witness.take_if(|witness| Some(*witness) == origin);
                    if let Some(origin) = origin.filter(|it| Position::after(it) <= committed.position) {
                        // After a failover there is no witness, and the old log may itself have been restored.
                        if committed.witness.is_none() && origin.committed_at > committed.not_after {
                            return Ok(false);
                        }
                        self.pass_committed(&event, &committed);
                    } else if witness.is_none() {
                        // The first event of a new timeline.
                        self.settle().await?;
                        self.accept(Item::Event(event)).await?;
                    } else {
                        break;
                    }
                }
                Some(Item::Reached(lsn)) => self.reach(lsn),
                Some(Item::Nothing) | None => {}
            }
        }
        Ok(witness.is_none())
    }

    fn pass_committed(&mut self, event: &Event<'_>, committed: &Committed) {
        self.pass_over(event, !committed.parked.contains(&event.place));
        self.gather();
    }

    /// Removes the parked events that the last Kafka transaction delivered.
    async fn release_again(&mut self, released: &HashSet<i64>) -> Result<()> {
        let (Some(first), Some(last)) = (released.iter().min(), released.iter().max()) else { return Ok(()) };
        let mut after = first - 1;
        while after < *last {
            let page = self.parked_page(after).await?;
            after = page.last().map_or(*last, |waiting| waiting.seq);
            for waiting in page.iter().filter(|waiting| released.contains(&waiting.seq)) {
                if let Some(row) = &waiting.row
                    && let Ok(shape) = self.outboxes.stored_shape(&row.outbox, &row.columns)
                {
                    let mark = Mark::of(&Event { shape: &shape, row: row.values()?, place: row.place });
                    self.append(self.ledger.latest(), mark.map(Effect::Mark));
                }
                self.remove(waiting, Verdict::Released);
            }
        }
        Ok(())
    }
}

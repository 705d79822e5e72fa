//! Stages the missed events. Only the log knows commit order, so it serves alone wherever it holds them all.

use outboxd_decoder::{CreatedSlot, Lsn};
use tokio_postgres::Transaction;

use super::Recovery;
use super::log::{Log, OldSlot};
use super::merge::{Counts, Merge};
use crate::Result;
use crate::backfill::{Stage, open_snapshot};
use crate::guard::Fingerprint;

impl Recovery {
    /// Stages what lies before `start`. Also says whether the log could be read from the stored position to there.
    pub(super) async fn stage_missed(
        &self,
        transaction: &mut Transaction<'_>,
        old_slot: Option<&OldSlot>,
        stream_had_every_row: bool,
        start: &CreatedSlot,
        now: &Fingerprint,
    ) -> Result<(Counts, bool)> {
        let Self { deployment, state, outboxes, selection, .. } = self;
        if let Some(slot) = old_slot.filter(|slot| stream_had_every_row && self.may_serve_alone(slot))
            && let Some(from_log) = self.stage_log_alone(transaction, slot, start.consistent_point).await?
        {
            return Ok((Counts { from_log, ..Counts::default() }, true));
        }

        let mut merge = Merge::begin(transaction, &deployment.name, outboxes).await?;
        for (outbox, _) in outboxes.tables() {
            let reader = open_snapshot(deployment, &start.snapshot).await?;
            let scope = outbox.scope(&reader, &state.publication).await?;
            let condition = format!("{} AND {scope}", selection.condition(outbox, now)?);
            merge.add_table(outbox, reader, &condition, old_slot.is_some()).await?;
        }
        let mut log_is_whole = false;
        if let Some(slot) = old_slot {
            let mut log = Log::open(self, slot, start.consistent_point).await?;
            while let Some(events) = log.next_batch().await? {
                merge.add_logged(events, &slot.name).await?;
            }
            log_is_whole = log.close().await && slot.reaches_back;
        }
        Ok((merge.finish().await?, log_is_whole))
    }

    /// Whether the slot reaches every missed event, if the stream had every row.
    pub(super) fn may_serve_alone(&self, slot: &OldSlot) -> bool {
        slot.reaches_back && self.selection.is_only_recent(&self.outboxes)
    }

    /// `None`, having staged nothing, if the log turns out to lack rows or columns.
    async fn stage_log_alone(
        &self,
        transaction: &mut Transaction<'_>,
        slot: &OldSlot,
        until: Lsn,
    ) -> Result<Option<u64>> {
        let attempt = transaction.transaction().await?;
        let mut stage = Stage::begin(&attempt, &self.deployment.name).await?;
        let mut log = Log::open(self, slot, until).await?;
        while log.fits_mapping
            && let Some(events) = log.next_batch().await?
        {
            for event in events {
                stage.push(&event.shape, &event.values()?).await?;
            }
        }
        let fits_mapping = log.fits_mapping;
        if !(log.close().await && fits_mapping) {
            attempt.rollback().await?;
            return Ok(None);
        }
        let events = stage.finish().await?;
        attempt.commit().await?;
        Ok(Some(events))
    }
}

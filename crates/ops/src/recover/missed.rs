//! Stages the missed events. Only the log knows commit order, so it serves alone wherever it holds them all.

use outboxd_base::Result;
use outboxd_checkpoint::{Stage, Store};
use outboxd_decoder::Lsn;
use outboxd_replication::CreatedSlot;
use outboxd_source::guard::Fingerprint;
use outboxd_source::open_snapshot;

use super::Recovery;
use super::log::{OldLog, OldSlot};
use super::merge::{Counts, Merge};

impl Recovery {
    /// Stages what lies before `start`. Also says whether the log could be read from the stored position to there.
    pub(super) async fn stage_missed(
        &self,
        store: Store<'_>,
        old_slot: Option<&OldSlot>,
        stream_had_every_row: bool,
        start: &CreatedSlot,
        now: &Fingerprint,
    ) -> Result<(Counts, bool)> {
        let Self { deployment, state, outboxes, selection, .. } = self;
        if let Some(slot) = old_slot.filter(|slot| stream_had_every_row && self.may_serve_alone(slot))
            && let Some(from_log) = self.stage_log_alone(store, slot, start.consistent_point).await?
        {
            return Ok((Counts { from_log, ..Counts::default() }, true));
        }

        let mut merge = Merge::begin(store, state.progress.parked, outboxes).await?;
        for (outbox, _) in outboxes.tables() {
            let reader = open_snapshot(&deployment.sql, &start.snapshot).await?;
            let scope = outbox.scope(&reader, &state.publication).await?;
            let condition = format!("{} AND {scope}", selection.condition(outbox, now));
            merge.add_table(outbox, reader, &condition, old_slot.is_some()).await?;
        }
        let mut log_is_whole = false;
        if let Some(slot) = old_slot {
            let mut log = OldLog::open(self, slot, start.consistent_point).await?;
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
    async fn stage_log_alone(&self, store: Store<'_>, slot: &OldSlot, until: Lsn) -> Result<Option<u64>> {
        store.sql.batch_execute("SAVEPOINT log_alone").await?;
        let mut stage = Stage::begin(store).await?;
        let mut log = OldLog::open(self, slot, until).await?;
        while log.fits_mapping
            && let Some(events) = log.next_batch().await?
        {
            for logged in events {
                stage.push(&logged.event.event()?).await?;
            }
        }
        let fits_mapping = log.fits_mapping;
        if !(log.close().await && fits_mapping) {
            store.sql.batch_execute("ROLLBACK TO log_alone").await?;
            return Ok(None);
        }
        stage.finish().await.map(Some)
    }
}

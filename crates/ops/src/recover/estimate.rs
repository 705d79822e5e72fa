//! What a recovery would publish, for the person who has to agree to it.

use jiff::Timestamp;
use outboxd_base::Result;
use outboxd_source::{Outbox, reading_error};
use serde::Serialize;

use super::Recovery;
use super::log::{OldLog, OldSlot};

#[derive(Debug, Default, Serialize)]
pub struct Estimate {
    pub rows: u64,
    /// An old slot holds every missed event, and `rows` counts those.
    pub log_serves_alone: bool,
    /// How many of the rows look as if they were sent before. `None` if some table gives no sign of that.
    pub likely_repeats: Option<u64>,
    /// A condition for `--where` that leaves those out, if one fits every table.
    pub narrow_with: Option<String>,
}

impl Recovery {
    /// Counts the events of the log where it serves alone, which takes as long as reading them does.
    pub async fn estimate(&self) -> Result<Estimate> {
        // This comes first in any case, because it tries the user's condition.
        let from_tables = self.estimate_tables().await?;
        Ok(match self.count_log().await? {
            Some(rows) => {
                Estimate { rows, log_serves_alone: true, likely_repeats: Some(0), narrow_with: None }
            }
            None => from_tables,
        })
    }

    /// Counts the rows that would be published if the log could not serve alone.
    pub async fn estimate_tables(&self) -> Result<Estimate> {
        let Self { deployment, state, outboxes, selection, .. } = self;
        let sql = &deployment.sql;
        let now = deployment.fingerprint(&state.publication).await?;
        let (mut estimate, mut signs) =
            (Estimate { likely_repeats: Some(0), ..Estimate::default() }, Vec::new());
        for (outbox, table) in outboxes.tables() {
            let is_exact = selection.leaves_out_sent_rows(outbox);
            let unsent = if is_exact { None } else { self.sign_of_unsent(outbox).await? };
            let query = format!(
                "SELECT count(*), count(*) FILTER (WHERE NOT ({})) FROM {} WHERE {} AND {}",
                unsent.as_deref().unwrap_or("true"),
                table.name,
                selection.condition(outbox, &now),
                outbox.scope(sql, &state.publication).await?,
            );
            let row = sql.query_one(&query, &[]).await.map_err(|error| reading_error(&table.name, error))?;
            let (rows, repeats) = (row.try_get::<_, i64>(0)? as u64, row.try_get::<_, i64>(1)? as u64);
            let is_known = is_exact || unsent.is_some() || rows == 0;
            estimate.rows += rows;
            estimate.likely_repeats = estimate.likely_repeats.filter(|_| is_known).map(|sum| sum + repeats);
            signs.push(unsent);
        }
        signs.dedup();
        if let ([shared], Some(1..)) = (&signs[..], estimate.likely_repeats) {
            estimate.narrow_with.clone_from(shared);
        }
        Ok(estimate)
    }

    /// SQL for the rows that look unsent: the time that marking sets is missing, or else they were made lately.
    /// Neither is proof, so the recovery never goes by this unless the user passes it back.
    async fn sign_of_unsent(&self, outbox: &Outbox) -> Result<Option<String>> {
        let quote = async |name: &str| {
            self.deployment.sql.query_one_scalar::<String, _>("SELECT quote_ident($1)", &[&name]).await
        };
        let markers = outbox.timestamps().filter(|it| !it.not_null && outbox.is_marker(&it.name));
        if let [marker] = markers.collect::<Vec<_>>()[..] {
            return Ok(Some(format!("{} IS NULL", quote(&marker.name).await?)));
        }
        Ok(match outbox.creation_time().zip(self.sent_until().await?) {
            Some((column, time)) => Some(format!("{} >= '{time}'", quote(column).await?)),
            None => None,
        })
    }

    /// Every event that committed before this time has been sent or parked.
    async fn sent_until(&self) -> Result<Option<Timestamp>> {
        let checkpoints = self.deployment.store().history().await?;
        let mut ours = checkpoints.iter().take_while(|it| it.system_id == self.state.system_id);
        Ok(ours.find(|it| it.log_end() <= self.state.progress.position.lsn).map(|it| it.stored_at))
    }

    /// `None` unless the log serves alone.
    async fn count_log(&self) -> Result<Option<u64>> {
        let slot = OldSlot::choose(&self.deployment, &self.state, &self.system).await?;
        let Some(slot) = slot.filter(|slot| self.may_serve_alone(slot)) else { return Ok(None) };
        if !self.stream_had_every_row().await? {
            return Ok(None);
        }
        let (mut log, mut events) = (OldLog::open(self, &slot, self.system.flushed).await?, 0);
        while log.fits_mapping
            && let Some(batch) = log.next_batch().await?
        {
            events += batch.len() as u64;
        }
        let fits_mapping = log.fits_mapping;
        Ok((log.close().await && fits_mapping).then_some(events))
    }
}

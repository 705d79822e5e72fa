//! Which of a table's rows may have been missed. In doubt, a row is.

use outboxd_base::Result;
use outboxd_decoder::System;
use outboxd_engine::State;
use outboxd_relay::Deployment;
use outboxd_relay::window::{self, ALL_ROWS, LogPoint};
use outboxd_source::guard::Fingerprint;
use outboxd_source::{Outbox, Outboxes};

pub(super) struct Selection {
    known: Fingerprint,
    /// SQL for the rows that may have committed after the stored position.
    recent: String,
    /// A backfill with holes cannot go on, so every row is selected in its place.
    pub(super) backfill_is_whole: bool,
    only: String,
}

impl Selection {
    pub(super) async fn new(
        deployment: &Deployment,
        state: &State,
        system: &System,
        known: &Fingerprint,
        only: Option<&str>,
    ) -> Result<Self> {
        let backfill_is_whole = deployment.store().backfill_is_whole(state).await?;
        let recent = match backfill_is_whole {
            true => window::committed_after(deployment, system, LogPoint::stored(state)).await?,
            false => ALL_ROWS.to_owned(),
        };
        Ok(Self {
            known: known.clone(),
            recent,
            backfill_is_whole,
            only: only.unwrap_or(ALL_ROWS).to_owned(),
        })
    }

    /// `now` is how the tables stand. A row's age says nothing in a table or partition that came later.
    pub(super) fn condition(&self, outbox: &Outbox, now: &Fingerprint) -> String {
        let Self { known, recent, only, .. } = self;
        let missed = match known.tables.get(&*outbox.name).zip(now.tables.get(&*outbox.name)) {
            Some((before, now)) => {
                let lasting: Vec<_> = before.lasting_leaves(now).iter().map(u32::to_string).collect();
                format!(
                    "({recent} OR tableoid <> ALL ('{{{}}}')) AND {}",
                    lasting.join(","),
                    unmarked(outbox)
                )
            }
            None => outbox.pending(),
        };
        format!("{missed} AND {} AND ({only}\n)", outbox.is_due())
    }

    /// Whether every missed row was written after the stored position, to a table that the stream covered.
    pub(super) fn is_only_recent(&self, outboxes: &Outboxes) -> bool {
        self.backfill_is_whole
            && outboxes.tables().all(|(_, table)| self.known.tables.contains_key(&table.name))
    }

    /// Whether the selection leaves out the table's rows that were sent: it can read their marker, or the table is new.
    pub(super) fn leaves_out_sent_rows(&self, outbox: &Outbox) -> bool {
        !self.known.tables.contains_key(&*outbox.name) || unmarked(outbox) != ALL_ROWS
    }
}

/// SQL that leaves out the rows marked as sent. Unless the outbox is polled, `pending` can tell them only if it reads
/// nothing but the marker: the stream then pays it no heed, so a row that fails it for another reason has still to be sent.
fn unmarked(outbox: &Outbox) -> String {
    if outbox.is_polled() {
        return outbox.pending();
    }
    let mut read = outbox.pending_columns().peekable();
    let reads_only_marker = read.peek().is_some() && read.all(|column| outbox.is_marker(column));
    if reads_only_marker { format!("{} IS NOT FALSE", outbox.pending()) } else { ALL_ROWS.to_owned() }
}

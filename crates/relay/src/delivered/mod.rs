//! Which of a table's rows are known to be delivered, and which never will be.
//!
//! A row is *settled* once it has committed before the stored position and is not parked: the relay will do
//! nothing more about it. Either it was sent, or it was in the table before the relay came and `pending` did
//! not pick it. Where marking clears `pending`, the row itself shows which. Elsewhere only the table's
//! [`Start`](start::Start) can tell.

pub(crate) mod start;
pub(crate) mod stranded;

use outboxd_checkpoint::State;
use outboxd_config::{self as config, AfterPublish};
use outboxd_connect::{quote_ident, quote_literal};
use outboxd_decoder::System;

use crate::catalog::Table;
use crate::guard::Fingerprint;
use crate::window::{self, LogPoint};
use crate::{Deployment, Outbox, Result};

/// Settings for a connection that reads a table by ranges of pages, beside the application.
pub(crate) const IN_BACKGROUND: &str =
    "SET synchronous_commit = off; SET lock_timeout = '250ms'; SET jit = off; SET enable_seqscan = off";
/// SQL for the rows on the pages from `$1` up to `$2`, each of which is given by [`page`].
pub(crate) const ON_PAGES: &str = "ctid >= $1::tid AND ctid < $2::tid";

pub(crate) fn page(number: i64) -> String {
    format!("({number},0)")
}

/// The settled rows of one table.
pub(crate) struct Settled {
    pub(crate) outbox: Outbox,
    pub(crate) table: Table,
    pub(crate) state: State,
    pub(crate) partitions: usize,
    /// The size of the largest partition.
    pub(crate) pages: i64,
    committed: String,
    not_parked: String,
}

impl Settled {
    /// `None` if no row is known to be settled yet.
    pub(crate) async fn find(
        deployment: &Deployment,
        system: &System,
        config: &config::Outbox,
    ) -> Result<Option<Self>> {
        let sql = &deployment.sql;
        let state = deployment.ready_state().await?;
        let unsent = window::committed_after(deployment, system, LogPoint::stored(&state)).await?;
        if unsent == window::ALL_ROWS || state.gap.is_some() || state.progress.backfill < state.backfill_total
        {
            return Ok(None);
        }
        let outbox = Outbox::resolve(deployment, config).await?;
        let fingerprint = Fingerprint::stored(&state)?;
        let (Some(table), Some(watched)) = (outbox.table.clone(), fingerprint.tables.get(&*outbox.name))
        else {
            return Ok(None);
        };
        // Only the partitions that the guards have seen: one that was attached since may hold rows never sent.
        let leaves: Vec<_> = watched.leaves.keys().copied().collect();
        let listed = leaves.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let scope = outbox.scope(sql, &state.publication).await?;
        let size = "SELECT coalesce(max(pg_relation_size(leaf)), 0) / current_setting('block_size')::int
            FROM unnest($1::oid[]) leaf";
        Ok(Some(Self {
            pages: sql.query_one_scalar(size, &[&leaves]).await?,
            partitions: leaves.len().max(1),
            committed: format!("tableoid = ANY ('{{{listed}}}') AND {scope} AND NOT {unsent}"),
            not_parked: is_not_parked(&deployment.name, &table),
            outbox,
            table,
            state,
        }))
    }

    /// SQL for those that meet `condition`. The parked events are searched only for rows that pass all else.
    pub(crate) fn meeting(&self, condition: &str) -> String {
        format!("CASE WHEN {condition} AND {} THEN {} END", self.committed, self.not_parked)
    }
}

/// A parked row that was stored without a key could be any row.
fn is_not_parked(pipeline: &str, table: &Table) -> String {
    let (ours, key) = (of_table(pipeline, table), row_key(table));
    // OFFSET leaves the planner no index but that on row_key, whatever its statistics say.
    format!(
        "NOT EXISTS (SELECT FROM outboxd.parked WHERE {ours} AND row_key IS NULL) AND NOT EXISTS (
            SELECT FROM (SELECT pipeline, outbox FROM outboxd.parked WHERE row_key = {key} OFFSET 0) p WHERE {ours})"
    )
}

/// SQL for a state table's entries about `table`.
fn of_table(pipeline: &str, table: &Table) -> String {
    format!("pipeline = {} AND outbox = {}", quote_literal(pipeline), quote_literal(&table.name))
}

/// SQL for a row's key, as it is stored with a parked event.
fn row_key(table: &Table) -> String {
    let key = table.key.iter().map(|column| format!("concat({}.{})", table.name, quote_ident(column)));
    format!("ARRAY[{}]::text[]", key.collect::<Vec<_>>().join(", "))
}

/// Whether a row stops meeting `pending` when it has been sent, so that one which meets it is unsent.
pub(crate) fn marking_clears_pending(outbox: &Outbox) -> bool {
    match outbox.config.after_publish {
        AfterPublish::Delete => outbox.config.pending.is_some(),
        _ => outbox.pending_columns().any(|column| outbox.is_marker(column)),
    }
}

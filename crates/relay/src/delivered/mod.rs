//! Which of a table's rows are known to be delivered, and which never will be.
//!
//! A row is *settled* once it has committed before the stored position and is not parked: the relay will do
//! nothing more about it. Either it was sent, or it was in the table before the relay came and `pending` did
//! not pick it. Where marking clears `pending`, the row itself shows which. Elsewhere only the table's
//! [`Start`](start::Start) can tell.

pub(crate) mod pruning;
pub(crate) mod start;
pub(crate) mod stranded;

use std::sync::Arc;

use outboxd_base::Result;
use outboxd_checkpoint::Lease;
use outboxd_config::{self as config, AfterPublish};
use outboxd_connect::quote_ident;
use outboxd_decoder::System;
use outboxd_engine::{Metrics, State};
use outboxd_source::catalog::Table;
use outboxd_source::guard::Fingerprint;
use outboxd_source::{Outbox, Outboxes};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::Deployment;
use crate::window::{self, LogPoint};

/// Settings for a connection that reads a table by ranges of pages, beside the application.
const IN_BACKGROUND: &str =
    "SET synchronous_commit = off; SET lock_timeout = '250ms'; SET jit = off; SET enable_seqscan = off";
/// SQL for the rows on the pages from `$1` up to `$2`, each of which is given by [`page`].
const ON_PAGES: &str = "ctid >= $1::tid AND ctid < $2::tid";

fn page(number: i64) -> String {
    format!("({number},0)")
}

/// What the leader lends to its chores.
pub(crate) struct Context {
    pub(crate) deployment: Deployment,
    pub(crate) outboxes: Outboxes,
    pub(crate) lease: Lease,
    pub(crate) system: System,
    pub(crate) metrics: Arc<Metrics>,
    /// Keeps the connections that read tables few, however many tables there are.
    readers: Semaphore,
}

impl Context {
    pub(crate) fn new(
        deployment: Deployment,
        outboxes: Outboxes,
        lease: Lease,
        system: System,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self { deployment, outboxes, lease, system, metrics, readers: Semaphore::new(4) }
    }
}

/// A connection on which to read tables, and how far delivery had come when it was made.
struct Reader<'a> {
    deployment: Deployment,
    _turn: Option<SemaphorePermit<'a>>,
    state: State,
    fingerprint: Fingerprint,
    /// SQL for the rows that may have committed after the stored position.
    unsent: String,
}

impl<'a> Reader<'a> {
    /// `None` if no row is known to be settled yet.
    async fn open(context: &'a Context) -> Result<Option<Self>> {
        let _turn = context.readers.acquire().await.ok();
        let deployment = context.deployment.duplicate().await?;
        deployment.sql.batch_execute(IN_BACKGROUND).await?;
        let state = deployment.store().ready_state().await?;
        let unsent = window::committed_after(&deployment, &context.system, LogPoint::stored(&state)).await?;
        if unsent == window::ALL_ROWS || state.gap.is_some() || state.backfill_left() > 0 {
            return Ok(None);
        }
        Ok(Some(Self { deployment, _turn, fingerprint: Fingerprint::stored(&state)?, state, unsent }))
    }
}

/// The settled rows of one table.
struct Settled<'a> {
    deployment: &'a Deployment,
    outbox: Outbox,
    table: Table,
    state: &'a State,
    partitions: usize,
    /// The size of the largest partition.
    pages: i64,
    committed: String,
    not_parked: String,
}

impl<'a> Settled<'a> {
    /// `None` if the guards have not seen the table yet.
    async fn find(reader: &'a Reader<'_>, config: &config::Outbox) -> Result<Option<Self>> {
        let Reader { deployment, state, fingerprint, unsent, .. } = reader;
        let (sql, outbox) = (&deployment.sql, deployment.outbox(config).await?);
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
            not_parked: deployment.store().is_not_parked(&table.name, &row_key(&table)),
            deployment,
            outbox,
            table,
            state,
        }))
    }

    /// SQL for those that meet `condition`. The parked events are searched only for rows that pass all else.
    fn meeting(&self, condition: &str) -> String {
        format!("CASE WHEN {condition} AND {} THEN {} END", self.committed, self.not_parked)
    }
}

/// SQL for the rows that are not to be sent yet, if ever: those that wait for their time, and drafts. A draft was
/// written since the table joined the pipeline, is not pending, and does not look as marking would have left it.
pub fn unsent_rows(state: Option<&State>, outbox: &Outbox) -> Result<String> {
    let Some(table) = outbox.table.as_ref().filter(|_| outbox.is_polled()) else {
        return Ok("false".to_owned());
    };
    let start = state.map(|state| start::Start::load(state, table)).transpose()?.flatten();
    let is_new = start.map_or("false".to_owned(), |start| start.written_since());
    let (pending, marked) = (outbox.pending(), outbox.looks_marked());
    Ok(format!(
        "({} IS TRUE OR {pending} IS NOT TRUE AND {marked} IS NOT TRUE AND {is_new})",
        outbox.is_waiting()
    ))
}

/// SQL for a row's key, as it is stored with a parked event.
pub(crate) fn row_key(table: &Table) -> String {
    let key = table.key.iter().map(|column| format!("concat({}.{})", table.name, quote_ident(column)));
    format!("ARRAY[{}]::text[]", key.collect::<Vec<_>>().join(", "))
}

/// Whether a row stops meeting `pending` when it has been sent, so that one which meets it is unsent.
fn marking_clears_pending(outbox: &Outbox) -> bool {
    match outbox.config.after_publish {
        AfterPublish::Delete => outbox.config.pending.is_some(),
        _ => outbox.pending_columns().any(|column| outbox.is_marker(column)),
    }
}

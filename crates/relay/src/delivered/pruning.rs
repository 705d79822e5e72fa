//! Deletes old rows that are known to be delivered.
//!
//! Age alone proves nothing: a row with an old timestamp may have committed a moment ago. So a row goes
//! only if it is [`Settled`], and there is no doubt that it was sent or never meant to be.
//!
//! A pass walks the table by page number, so it is linear whether or not an index serves it.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use outboxd_base::{Error, Result};
use outboxd_config::{self as config, Prune};
use outboxd_source::checks::clock;
use outboxd_source::pruning::{BATCH_ROWS, delete, is_old};
use tokio::time::sleep;
use tokio_postgres::types::Type;

use super::start::Start;
use super::{Context, ON_PAGES, Reader, Settled, marking_clears_pending, page, unsent_rows};

/// Pages read by one statement.
const BATCH_PAGES: usize = 128;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// The pause after a pass that could not finish, unless the usual one is shorter.
const RETRY: Duration = Duration::from_secs(30);

/// Prunes each outbox that asks for it, until dropped.
pub(crate) async fn run(context: &Context) {
    join_all(context.deployment.config.outboxes.iter().map(|outbox| keep_pruning(context, outbox))).await;
}

async fn keep_pruning(context: &Context, outbox: &config::Outbox) {
    let Some(prune) = &outbox.prune else { return };
    let usual = (prune.after / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    loop {
        let started = Instant::now();
        let finished = pass(context, outbox, prune).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot prune, will retry");
            false
        });
        sleep(started.elapsed().max(if finished { usual } else { usual.min(RETRY) })).await;
    }
}

/// Returns `false` if nothing is known to be delivered yet.
async fn pass(context: &Context, config: &config::Outbox, prune: &Prune) -> Result<bool> {
    let Some(reader) = Reader::open(context).await? else { return Ok(false) };
    let Some(settled) = Settled::find(&reader, config).await? else { return Ok(false) };
    let Some(unsent) = may_be_unsent(&settled, prune).await? else { return Ok(false) };
    let (sql, lease) = (&settled.deployment.sql, &context.lease);
    let (table, condition) = (&settled.table, format!("{} AND ({unsent}) IS NOT TRUE", is_old(prune)));
    let statement =
        delete(table, &format!("{ON_PAGES} AND {}", lease.condition()), &settled.meeting(&condition));

    let step = (BATCH_PAGES / settled.partitions).max(1) as i64;
    let (mut from, mut pruned, mut refusal) = (0, 0, None);
    while from < settled.pages {
        let started = Instant::now();
        let outcome = sql
            .execute_typed(&statement, &[(&page(from), Type::TEXT), (&page(from + step), Type::TEXT)])
            .await;
        let deleted = match outcome {
            // A foreign key or trigger that holds on to one row must not keep the rest of the table.
            Err(error) if error.as_db_error().is_some() => {
                refusal = Some(error);
                0
            }
            deleted => deleted?,
        };
        pruned += deleted;
        if deleted < BATCH_ROWS {
            from += step;
        }
        // Leaves at least half of the time to the application.
        sleep(started.elapsed()).await;
    }
    if pruned > 0 {
        tracing::info!(table = table.name, rows = pruned, "pruned");
    }
    refusal.map_or(Ok(true), |error| Err(Error::from(error).context(&table.name)))
}

/// SQL for the settled rows that must stay. `None` if that could be any of them.
async fn may_be_unsent(settled: &Settled<'_>, prune: &Prune) -> Result<Option<String>> {
    let Settled { deployment, outbox, table, .. } = settled;
    // A row that is not due yet would pass for one that is not pending. The alarm for stranded rows says so.
    if clock::find(&deployment.sql, outbox).await?.is_some() {
        return Ok(None);
    }
    if marking_clears_pending(outbox) {
        return Ok(Some(format!("{} OR {}", outbox.pending(), unsent_rows(Some(settled.state), outbox)?)));
    }
    let start = Start::load(settled.state, table)?.zip(table.column(&prune.column));
    Ok(start.map(|(start, column)| start.in_doubt(outbox, column)))
}

//! Deletes old rows that are known to be delivered.
//!
//! Age alone proves nothing: a row with an old timestamp may have committed a moment ago. So a row goes
//! only if its transaction id shows that it committed before the stored position. Every such row was
//! sent or parked, or was there before the first start and not pending.
//!
//! A pass walks the table by page number, so it is linear whether or not an index serves it.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use outboxd_config::{self as config, AfterPublish, Prune};
use outboxd_connect::quote_ident;
use outboxd_decoder::System;
use tokio::time::sleep;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::catalog::Table;
use crate::guard::Fingerprint;
use crate::window::{self, LogPoint};
use crate::{Deployment, Error, Outbox, Result};

/// Rows deleted by one statement, which bounds how long their locks are held.
const BATCH_ROWS: u64 = 5000;
/// Pages read by one statement.
const BATCH_PAGES: usize = 128;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// The pause after a pass that could not finish, unless the usual one is shorter.
const RETRY: Duration = Duration::from_secs(30);

/// Prunes each outbox that asks for it, until dropped.
pub(crate) async fn run(deployment: &Deployment, system: &System) {
    let outboxes = deployment.config.outboxes.iter();
    join_all(
        outboxes.filter_map(|outbox| Some(keep_pruning(deployment, system, outbox, outbox.prune.as_ref()?))),
    )
    .await;
}

/// Plans the statement without running it, so that a mistake or a missing right shows at start-up.
pub(crate) async fn ensure_possible(sql: &Client, outbox: &Outbox) -> Result<()> {
    let (Some(table), Some(prune)) = (&outbox.table, &outbox.config.prune) else { return Ok(()) };
    let is_time = |oid| [Type::TIMESTAMPTZ, Type::TIMESTAMP, Type::DATE].iter().any(|it| it.oid() == oid);
    let times = table.columns.iter().filter(|column| is_time(column.type_oid));
    let times: Vec<_> = times.map(|column| column.name.as_str()).collect();
    if !times.contains(&prune.column.as_str()) {
        return Err(Error::Config(format!(
            "prune.column {} is not a timestamp or date column of {}, which has {}",
            prune.column,
            table.name,
            if times.is_empty() { "none".to_owned() } else { times.join(", ") }
        )));
    }
    let explain = format!("EXPLAIN {}", delete(table, "true", &is_due(&outbox.config, prune)));
    match sql.query_typed(&explain, &[]).await.map_err(Error::from) {
        Err(error @ Error::Config(_)) => Err(error.context(format!("prune cannot work on {}", table.name))),
        _ => Ok(()),
    }
}

async fn keep_pruning(deployment: &Deployment, system: &System, outbox: &config::Outbox, prune: &Prune) {
    let usual = (prune.after / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    loop {
        let started = Instant::now();
        let finished = pass(deployment, system, outbox, prune).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot prune, will retry");
            false
        });
        sleep(started.elapsed().max(if finished { usual } else { usual.min(RETRY) })).await;
    }
}

/// Returns `false` if nothing is known to be delivered yet.
async fn pass(
    deployment: &Deployment,
    system: &System,
    config: &config::Outbox,
    prune: &Prune,
) -> Result<bool> {
    let deployment = deployment.duplicate().await?;
    let sql = &deployment.sql;
    sql.batch_execute(
        "SET synchronous_commit = off; SET lock_timeout = '250ms'; SET jit = off; SET enable_seqscan = off",
    )
    .await?;
    let state = deployment.ready_state().await?;
    let unsent = window::committed_after(&deployment, system, LogPoint::stored(&state)).await?;
    if unsent == window::ALL_ROWS || state.gap.is_some() || state.progress.backfill < state.backfill_total {
        return Ok(false);
    }

    let outbox = Outbox::resolve(&deployment, config).await?;
    let fingerprint = Fingerprint::stored(&state)?;
    let (Some(table), Some(watched)) = (&outbox.table, fingerprint.tables.get(&*outbox.name)) else {
        return Ok(false);
    };
    // Only the tables that the guards have seen: a partition attached since may hold rows never sent.
    let leaves: Vec<_> = watched.leaves.keys().copied().collect();
    let condition = format!(
        "CASE WHEN tableoid = ANY ($1) AND {} AND {} AND NOT {unsent} THEN {} END",
        is_due(config, prune),
        outbox.scope(sql, &state.publication).await?,
        is_not_parked(table),
    );
    let statement = delete(table, "ctid >= $2::tid AND ctid < $3::tid", &condition);

    let size = "SELECT coalesce(max(pg_relation_size(leaf)), 0) / current_setting('block_size')::int
        FROM unnest($1::oid[]) leaf";
    let pages: i64 = sql.query_one_scalar(size, &[&leaves]).await?;
    let step = (BATCH_PAGES / leaves.len().max(1)).max(1) as i64;
    let (mut page, mut pruned, mut refusal) = (0, 0, None);
    while page < pages {
        let (from, to, started) = (format!("({page},0)"), format!("({},0)", page + step), Instant::now());
        let outcome = sql
            .execute_typed(
                &statement,
                &[
                    (&leaves, Type::OID_ARRAY),
                    (&from, Type::TEXT),
                    (&to, Type::TEXT),
                    (&deployment.name, Type::TEXT),
                    (&table.name, Type::TEXT),
                ],
            )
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
            page += step;
        }
        // Leaves at least half of the time to the application.
        sleep(started.elapsed()).await;
    }
    if pruned > 0 {
        tracing::info!(table = table.name, rows = pruned, "pruned");
    }
    refusal.map_or(Ok(true), |error| Err(Error::from(error).context(&table.name)))
}

/// Deletes a batch of the rows within `pages` that meet `condition` and are not locked.
fn delete(table: &Table, pages: &str, condition: &str) -> String {
    let name = &table.name;
    format!(
        "WITH doomed AS MATERIALIZED (
            SELECT tableoid AS outboxd_table, ctid AS outboxd_row FROM {name}
            WHERE {pages} AND {condition} LIMIT {BATCH_ROWS} FOR UPDATE SKIP LOCKED)
         DELETE FROM {name} USING doomed WHERE {name}.ctid = outboxd_row AND {name}.tableoid = outboxd_table"
    )
}

/// Old enough, and not pending. Where rows are kept as they are, nothing ever clears `pending`, so
/// there it speaks only of the first start, as "true" does everywhere.
fn is_due(outbox: &config::Outbox, Prune { column, after }: &Prune) -> String {
    let old = format!("{} < now() - interval '{} milliseconds'", quote_ident(column), after.as_millis());
    match outbox.pending.as_deref().filter(|pending| !pending.trim().eq_ignore_ascii_case("true")) {
        Some(pending) if outbox.after_publish != AfterPublish::Keep => {
            format!("{old} AND ({pending}\n) IS NOT TRUE")
        }
        _ => old,
    }
}

/// A parked row that was stored without a key could be any row.
fn is_not_parked(table: &Table) -> String {
    let key = table.key.iter().map(|column| format!("concat({}.{})", table.name, quote_ident(column)));
    // OFFSET leaves the planner no index but that on row_key, whatever its statistics say.
    format!(
        "NOT EXISTS (SELECT FROM outboxd.parked WHERE pipeline = $4 AND outbox = $5 AND row_key IS NULL)
         AND NOT EXISTS (
            SELECT FROM (SELECT pipeline, outbox FROM outboxd.parked WHERE row_key = ARRAY[{}]::text[] OFFSET 0) p
            WHERE p.pipeline = $4 AND p.outbox = $5)",
        key.collect::<Vec<_>>().join(", ")
    )
}

//! When each table joined the pipeline, and which of its rows were picked then.
//!
//! The configuration can change afterwards, so it is no evidence of what was sent. This record is.

use std::collections::BTreeMap;

use jiff::Timestamp;
use outboxd_base::{Error, Result};
use outboxd_config::Source;
use outboxd_connect::quote_ident;
use outboxd_engine::State;
use outboxd_router::Accepted;
use outboxd_source::catalog::{Table, TableColumn};
use outboxd_source::checks::clock;
use outboxd_source::{Outbox, Outboxes};
use serde::{Deserialize, Serialize};

use crate::{Deployment, window};

type Filter = BTreeMap<String, Accepted>;

/// Every row that was inserted after this moment, and that passes `filter`, came through the stream.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Start {
    /// A rename changes the name and a restore changes the OID, so either identifies the table.
    table: String,
    oid: u32,
    at: Timestamp,
    xid: i64,
    earlier_rows: Earlier,
    filter: Filter,
}

/// What became of the rows from before the start.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Earlier {
    /// Those that met this `pending` were sent.
    Picked(Option<String>),
    /// Version 0.1 did not record its `pending`.
    Unknown,
    /// Some were passed over by a `pending` that depended on the clock, or by a narrower `filter`.
    PassedOver,
}

impl Start {
    pub(crate) fn load(state: &State, table: &Table) -> Result<Option<Self>> {
        Ok(Self::find(&load_all(state)?.unwrap_or_default(), table).cloned())
    }

    fn find<'a>(starts: &'a [Self], table: &Table) -> Option<&'a Self> {
        let by_oid = starts.iter().find(|start| start.oid == table.oid);
        by_oid.or_else(|| starts.iter().find(|start| start.table == table.name))
    }

    /// SQL for the rows that have been inserted or updated since.
    pub(super) fn written_since(&self) -> String {
        window::written_since(self.xid)
    }

    /// Whether the rows that were sent at the start are the ones that `pending` picks today.
    pub(super) fn had_same_pending(&self, outbox: &Outbox) -> bool {
        matches!(&self.earlier_rows, Earlier::Picked(pending) if *pending == outbox.config.pending)
    }

    /// SQL for the settled rows that may not have been sent, where rows do not show that themselves.
    ///
    /// An update gives a row a new transaction id, so a row counts as streamed only if its time in
    /// `column` agrees.
    pub(crate) fn in_doubt(&self, outbox: &Outbox, column: &TableColumn) -> String {
        let picked_all = |pending: &str| pending.trim().eq_ignore_ascii_case("true");
        let wanted = match (&self.earlier_rows, &outbox.config.pending) {
            (Earlier::PassedOver, _) => window::ALL_ROWS.to_owned(),
            (Earlier::Picked(Some(pending)), _) if picked_all(pending) => return "false".to_owned(),
            (_, None) => return "false".to_owned(),
            (_, Some(_)) => outbox.pending(),
        };
        format!(
            "{wanted} AND CASE WHEN {} THEN {} < '{}'::timestamptz::{} ELSE {} END",
            self.written_since(),
            quote_ident(&column.name),
            self.at,
            column.type_name,
            !self.had_same_pending(outbox),
        )
    }
}

/// `None` until this version has led a pipeline that version 0.1 set up.
fn load_all(state: &State) -> Result<Option<Vec<Start>>> {
    Option::deserialize(&state.table_starts).map_err(Error::damaged)
}

/// Brings the record up to date with the configuration. Call this with the set-up lock, once every table's
/// pending rows are staged and before any event is routed.
pub(crate) async fn record(deployment: &Deployment, state: &State, outboxes: &Outboxes) -> Result<()> {
    let sql = &deployment.sql;
    let stored = load_all(state)?;
    let row =
        sql.query_one("SELECT now(), pg_snapshot_xmax(pg_current_snapshot())::text::bigint", &[]).await?;
    let (at, xid) = (row.try_get(0)?, row.try_get(1)?);
    let mut starts = Vec::new();
    for (outbox, table) in outboxes.tables() {
        let now = Start {
            table: table.name.clone(),
            oid: table.oid,
            at,
            xid,
            earlier_rows: Earlier::Picked(outbox.config.pending.clone()),
            filter: outbox.config.mapping.filter.clone(),
        };
        let before = match &stored {
            Some(stored) => Start::find(stored, table).unwrap_or(&now).clone(),
            None => inherit(deployment, outbox, now.clone()).await?,
        };
        starts.push(if admits_more(&now.filter, &before.filter) {
            tracing::warn!(
                table = table.name,
                "`filter` now accepts rows that it left out before; those are not sent, and `prune` keeps them"
            );
            Start { earlier_rows: Earlier::PassedOver, ..now }
        } else {
            Start { at: before.at, xid: before.xid, earlier_rows: before.earlier_rows, ..now }
        });
    }
    if stored.as_ref() != Some(&starts) {
        deployment.store().set_table_starts(&serde_json::json!(starts)).await?;
    }
    Ok(())
}

/// What can still be known about a table that version 0.1 began to relay.
async fn inherit(deployment: &Deployment, outbox: &Outbox, mut start: Start) -> Result<Start> {
    let Deployment { sql, config, .. } = deployment;
    start.earlier_rows = match clock::find(sql, outbox).await? {
        Some(_) => Earlier::PassedOver,
        None => Earlier::Unknown,
    };
    // That version matched a filter's values only as they were spelled.
    if let Some(written) = config.outboxes.iter().find(|it| it.source == outbox.config.source) {
        start.filter = written.mapping.filter.clone();
    }
    // One of several tables may have joined at any time, but a single one came with the first checkpoint.
    // The transaction that wrote that checkpoint began after the slot's snapshot.
    if config.outboxes.iter().filter(|it| matches!(it.source, Source::Table(_))).count() == 1
        && let Some((at, xid)) = deployment.store().first_checkpoint().await?
    {
        (start.at, start.xid) = (at, start.xid.min(xid));
    }
    Ok(start)
}

/// Whether `now` may accept a row that `before` left out. The same values under a new name are a renamed column.
fn admits_more(now: &Filter, before: &Filter) -> bool {
    let still_holds = |(name, old): (&String, &Accepted)| match now.get(name) {
        Some(new) => old.includes(new),
        None => now.iter().any(|(name, new)| !before.contains_key(name) && new == old),
    };
    !before.iter().all(still_holds)
}

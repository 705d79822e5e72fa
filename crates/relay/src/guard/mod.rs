//! Notices the changes that make Postgres stop sending a table's rows without a word.
//!
//! A [`Fingerprint`] records what the stream depends on, down to the identity of catalog rows, so that
//! a change shows even after it has been undone. It is compared before each checkpoint.

mod leaf;

use std::collections::BTreeMap;

use outboxd_checkpoint::State;
use outboxd_config::{Config, Source};
use outboxd_connect::Sql;
use outboxd_router::Column;
use serde::{Deserialize, Serialize};

use self::leaf::Contents;
pub use self::leaf::Leaf;
use crate::catalog::Table;
use crate::error::damaged;
use crate::{Error, Result};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The publication's OID and row version.
    publication: Option<(u32, String)>,
    /// Rows come under the names of their partitions.
    pub(crate) sends_leaf_names: bool,
    /// By full name.
    pub tables: BTreeMap<String, Watched>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watched {
    pub oid: u32,
    /// As the configuration spelled its name.
    configured_as: String,
    columns: Vec<Column>,
    /// The tables that hold its rows: itself or its partitions, those since dropped included.
    pub leaves: BTreeMap<u32, Leaf>,
    /// The publication's row filter, so that `recover` can put it back. Not compared, since reading it takes a lock.
    pub(crate) filter: Option<String>,
}

impl Watched {
    /// Whether the log's `relation` is, or once was, this table or a partition of it.
    pub(crate) fn includes(&self, relation: u32) -> bool {
        self.oid == relation || self.leaves.contains_key(&relation)
    }

    /// The leaves that have been part of the table without a break from then until `now`.
    pub(crate) fn lasting_leaves(&self, now: &Self) -> Vec<u32> {
        let lasted = |(oid, leaf): &(&u32, &Leaf)| {
            self.oid == now.oid
                && self.leaves.get(oid).is_some_and(|known| known.attached_by == leaf.attached_by)
        };
        now.leaves.iter().filter(lasted).map(|(oid, _)| *oid).collect()
    }

    /// Why a leaf that is new or has changed holds rows that the stream will not give.
    async fn hidden_rows(&self, sql: &Sql, table: &str, oid: u32, leaf: &Leaf) -> Result<Option<String>> {
        let (known, name) = (self.leaves.get(&oid), &leaf.name);
        let attached_by =
            leaf.attached_by.as_ref().filter(|_| known.is_none_or(|it| it.attached_by != leaf.attached_by));
        let written_by =
            leaf.written_by.as_ref().filter(|_| known.is_none_or(|it| it.written_by != leaf.written_by));
        if attached_by.is_none() && written_by.is_none() {
            return Ok(None);
        }
        let Some(contents) = Contents::of(sql, table, oid).await? else { return Ok(None) };
        if let Some(attachment) = attached_by {
            if contents.predate(attachment).await? {
                return Ok(Some(format!("{name} already held rows when it was attached to {table}")));
            } else if contents.may_be_ignored(attachment).await? {
                return Ok(Some(format!(
                    "{name} was written to before it was attached to {table}, and Postgres 14 then leaves its rows out"
                )));
            }
        }
        // A change of columns rewrites a table too. They are read afresh, as it may have committed just now.
        if let Some(xid) = written_by
            && Table::find(sql, table).await?.is_some_and(|now| now.router_columns() == self.columns)
            && contents.were_rewritten_by(xid).await?
        {
            return Ok(Some(format!("{name} has been rewritten, as after being unlogged for a while")));
        }
        Ok(None)
    }
}

impl Fingerprint {
    /// How the publication and the configured tables stand now. Missing ones are left out.
    pub async fn take(sql: &Sql, config: &Config, publication: &str) -> Result<Self> {
        let query = "SELECT oid, xmin::text, NOT pubviaroot FROM pg_publication WHERE pubname = $1";
        let row = sql.query_cached(query, &[&publication]).await?.pop();
        let sends_leaf_names = row.as_ref().map_or(Ok(false), |row| row.try_get(2))?;
        let identity = row.map(|row| Ok::<_, Error>((row.try_get(0)?, row.try_get(1)?))).transpose()?;
        let mut tables = BTreeMap::new();
        for outbox in &config.outboxes {
            if let Source::Table(configured_as) = &outbox.source
                && let Some(table) = Table::find(sql, configured_as).await?
            {
                let (columns, leaves) =
                    (table.router_columns(), Leaf::all(sql, table.oid, publication).await?);
                tables.insert(
                    table.name,
                    Watched {
                        oid: table.oid,
                        configured_as: configured_as.clone(),
                        columns,
                        leaves,
                        filter: None,
                    },
                );
            }
        }
        Ok(Self { publication: identity, sends_leaf_names, tables })
    }

    pub fn stored(state: &State) -> Result<Self> {
        Option::deserialize(&state.fingerprint).map(Option::unwrap_or_default).map_err(damaged)
    }

    /// Advice for a configured table that now goes by another name.
    pub(crate) async fn new_name(&self, sql: &Sql) -> Result<Option<String>> {
        let query = "SELECT oid::regclass::text FROM pg_class WHERE oid = $1 AND to_regclass($2) IS NULL";
        for (name, table) in &self.tables {
            if let Some(new) = sql.query_opt_scalar::<String, _>(query, &[&table.oid, name]).await? {
                return Ok(Some(format!(
                    "table {name} is now called {new}; change `table` to that, or rename it back"
                )));
            }
        }
        Ok(None)
    }

    /// Why some of the tables' rows would not reach the stream.
    pub fn faults<'a>(&'a self, publication: &'a str) -> impl Iterator<Item = String> {
        self.tables
            .values()
            .flat_map(|table| table.leaves.values())
            .filter_map(|leaf| leaf.fault(publication))
    }

    /// Those of the [`Self::faults`] that no publication could mend.
    pub(crate) fn unlogged(&self) -> impl Iterator<Item = String> {
        let leaves = self.tables.values().flat_map(|table| table.leaves.values());
        leaves.filter(|leaf| !leaf.logged).filter_map(|leaf| leaf.fault(""))
    }

    /// Compares this fingerprint with the catalog, and returns it with the harmless changes taken in.
    /// Tables that it does not know yet stay out.
    pub async fn verify(
        &self,
        sql: &Sql,
        config: &Config,
        publication: &str,
    ) -> Result<Result<Self, Breach>> {
        let now = Self::take(sql, config, publication).await?;
        if let Some(reason) = self.lost_rows(&now, config, publication) {
            return Ok(Err(Breach::Silent(reason)));
        }
        let mut updated = self.clone();
        for (name, before) in &mut updated.tables {
            let Some(table) = now.tables.get(name) else { continue };
            let outbox = config
                .outboxes
                .iter()
                .find(|o| matches!(&o.source, Source::Table(t) if *t == table.configured_as));
            if let Some(outbox) = outbox.filter(|_| before.columns != table.columns)
                && let (Ok(_), Err(error)) =
                    (outbox.mapping.compile(&before.columns), outbox.mapping.compile(&table.columns))
            {
                return Ok(Err(Breach::Columns(format!(
                    "the columns of {name} have changed: {error}; mend the mapping"
                ))));
            }
            for (oid, leaf) in &table.leaves {
                if let Some(reason) = before.hidden_rows(sql, name, *oid, leaf).await? {
                    return Ok(Err(Breach::Silent(reason)));
                }
            }
            before.leaves.extend(table.leaves.clone());
            before.columns.clone_from(&table.columns);
            before.configured_as.clone_from(&table.configured_as);
        }
        Ok(Ok(updated))
    }

    /// The first difference from `now` that has kept rows out of the stream. Pure.
    fn lost_rows(&self, now: &Self, config: &Config, publication: &str) -> Option<String> {
        match (&self.publication, &now.publication) {
            (before, after) if before == after => {}
            (_, None) => return Some(format!("publication {publication} has been dropped")),
            _ => return Some(format!("publication {publication} has been altered or recreated")),
        }
        let configured = |as_written: &str| {
            config.outboxes.iter().any(|o| matches!(&o.source, Source::Table(t) if t == as_written))
        };
        self.tables.iter().find_map(|(name, before)| {
            let Some(after) = now.tables.get(name) else {
                return configured(&before.configured_as)
                    .then(|| format!("table {name} has been dropped or renamed"));
            };
            if after.oid != before.oid {
                return Some(format!("table {name} has been recreated, or replaced by another"));
            }
            after.leaves.iter().find_map(|(oid, leaf)| {
                let rejoined =
                    before.leaves.get(oid).is_some_and(|known| known.membership != leaf.membership);
                leaf.fault(publication).or_else(|| {
                    rejoined.then(|| {
                        format!(
                            "{} was taken out of publication {publication}, or its filter changed",
                            leaf.name
                        )
                    })
                })
            })
        })
    }
}

/// A change that the relay cannot pass.
#[derive(Debug)]
pub enum Breach {
    /// Rows may have been kept out of the stream. Undoing the change does not bring them back.
    Silent(String),
    /// The rows are in the stream, and mending the mapping may be enough.
    Columns(String),
}

/// Verifies a pipeline's fingerprint. A silent breach is recorded, and stands until `recover`.
pub(crate) async fn enforce(
    fingerprint: &Fingerprint,
    sql: &Sql,
    config: &Config,
    name: &str,
    publication: &str,
) -> Result<Fingerprint> {
    match fingerprint.verify(sql, config, publication).await? {
        Ok(updated) => Ok(updated),
        Err(Breach::Columns(reason)) => Err(Error::gap(reason)),
        Err(Breach::Silent(reason)) => {
            // The breach may be undone before the next look, so recording it has to wait for the row.
            sql.batch_execute("SET lock_timeout = 0").await?;
            // Not if the fingerprint has been replaced meanwhile, as by `recover`.
            let record = "UPDATE outboxd.pipeline SET gap = coalesce(gap, $2) WHERE name = $1 AND fingerprint -> 'publication' = $3";
            sql.execute(record, &[&name, &reason, &serde_json::json!(fingerprint.publication)]).await?;
            Err(Error::gap(reason))
        }
    }
}

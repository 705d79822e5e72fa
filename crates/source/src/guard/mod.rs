//! Notices the changes that make Postgres stop sending a table's rows without a word.
//!
//! A [`Fingerprint`] records what the stream depends on, down to the identity of catalog rows, so that
//! a change shows even after it has been undone. It is compared before each checkpoint.

mod contents;
mod leaf;
mod locate;
mod version;

use std::collections::BTreeMap;

use outboxd_base::{Error, Result};
use outboxd_config::{Config, Source};
use outboxd_connect::{Sql, describe};
use outboxd_engine::State;
use outboxd_engine::alarms::{Alarms, Cause};
use outboxd_router::Column;
use serde::{Deserialize, Serialize};
use tokio_postgres::error::SqlState;

pub use self::leaf::Leaf;
pub(crate) use self::locate::Located;
pub use self::version::CatalogVersion;
use crate::Definition;
use crate::catalog::{History, Table};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The publication's OID and row version.
    publication: Option<(u32, String)>,
    /// Rows come under the names of their partitions.
    pub(crate) sends_leaf_names: bool,
    /// By full name. A table that is renamed keeps its old one here until a leader next starts.
    pub tables: BTreeMap<String, Watched>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watched {
    pub oid: u32,
    /// As the configuration spelled its name.
    configured_as: String,
    /// See [`Located::names`].
    #[serde(default)]
    names: Vec<String>,
    columns: Vec<Column>,
    /// Version 0.1 kept none.
    #[serde(default)]
    history: Option<History>,
    /// The tables that hold its rows: itself or its partitions, those since dropped included.
    pub leaves: BTreeMap<u32, Leaf>,
    /// The publication's row filter, so that `recover` can put it back. Not compared, since reading it takes a lock.
    pub filter: Option<String>,
    /// The warning for a configuration that uses names which have changed.
    #[serde(skip)]
    pub(crate) outdated: Option<String>,
    /// Why the guard cannot look into a leaf that has changed.
    #[serde(skip)]
    unreadable: Option<String>,
    /// A migration kept the guard from looking into such a leaf.
    #[serde(skip)]
    was_busy: bool,
}

impl Watched {
    /// Whether the log's `relation` is, or once was, this table or a partition of it.
    pub fn includes(&self, relation: u32) -> bool {
        self.oid == relation || self.leaves.contains_key(&relation)
    }

    /// The leaves that have been part of the table without a break from then until `now`.
    pub fn lasting_leaves(&self, now: &Self) -> Vec<u32> {
        let lasted = |(oid, leaf): &(&u32, &Leaf)| {
            self.oid == now.oid
                && self.leaves.get(oid).is_some_and(|known| {
                    known.attached_by == leaf.attached_by && known.written_by == leaf.written_by
                })
        };
        now.leaves.iter().filter(lasted).map(|(oid, _)| *oid).collect()
    }

    /// Takes in the harmless changes that `now` shows, or says which one is not.
    async fn catch_up(&mut self, sql: &Sql, now: &Self, definition: &Definition) -> Result<Option<Breach>> {
        let name = &definition.table.name;
        if self.columns != now.columns
            && let (Ok(_), Err(error)) = (definition.compile(&self.columns), definition.compile(&now.columns))
        {
            let reason = format!(
                "the columns of {name} have changed: {}; mend the mapping",
                definition.explain(&error)
            );
            return Ok(Some(Breach::Columns(reason)));
        }
        let (mut leaves, mut unreadable, mut was_busy) = (std::mem::take(&mut self.leaves), None, false);
        for (oid, leaf) in &now.leaves {
            match contents::hidden_rows(sql, definition, *oid, leaf, leaves.get(oid)).await {
                Ok(None) => drop(leaves.insert(*oid, leaf.clone())),
                Ok(Some(reason)) => return Ok(Some(Breach::Silent(reason))),
                Err(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                    unreadable = Some(format!(
                        "cannot check {} for rows that are not in the log: {}; run GRANT SELECT ON {name} for the relay's role",
                        leaf.name,
                        describe(&error)
                    ));
                }
                // A migration holds the table, or has just changed it. The leaves from here on stay as
                // they were known, so the next look examines them.
                Err(error) if error.as_db_error().is_some() => {
                    was_busy = true;
                    break;
                }
                Err(error) => return Err(error.into()),
            }
        }
        *self = Self { leaves, unreadable, was_busy, filter: self.filter.take(), ..now.clone() };
        Ok(None)
    }
}

impl Fingerprint {
    /// How the publication and the configured tables stand now. Missing ones are left out.
    pub async fn retake(&self, sql: &Sql, config: &Config, publication: &str) -> Result<Self> {
        Ok(self.look(sql, config, publication).await?.0)
    }

    /// The present fingerprint, which continues this one's histories, and the definitions of its tables.
    async fn look(&self, sql: &Sql, config: &Config, publication: &str) -> Result<(Self, Vec<Definition>)> {
        let query = "SELECT oid, xmin::text, NOT pubviaroot FROM pg_publication WHERE pubname = $1";
        let row = sql.query_cached(query, &[&publication]).await?.pop();
        let sends_leaf_names = row.as_ref().map_or(Ok(false), |row| row.try_get(2))?;
        let identity = row.map(|row| Ok::<_, Error>((row.try_get(0)?, row.try_get(1)?))).transpose()?;
        let (mut tables, mut definitions) = (BTreeMap::new(), Vec::new());
        for outbox in &config.outboxes {
            let Source::Table(configured_as) = &outbox.source else { continue };
            let Some(Located { definition, names }) = self.locate(sql, outbox).await? else { continue };
            let leaves = Leaf::all(sql, definition.table.oid, publication).await?;
            let watched = Watched {
                oid: definition.table.oid,
                configured_as: configured_as.clone(),
                names,
                columns: definition.table.router_columns(),
                history: Some(definition.history.clone()),
                leaves,
                filter: None,
                outdated: definition.outdated(outbox),
                unreadable: None,
                was_busy: false,
            };
            tables.insert(definition.table.name.clone(), watched);
            definitions.push(definition);
        }
        Ok((Self { publication: identity, sends_leaf_names, tables }, definitions))
    }

    /// What is known of this table, under whichever name.
    pub fn watched(&self, table: &Table) -> Option<&Watched> {
        self.tables.get(&table.name).or_else(|| self.tables.values().find(|watched| watched.oid == table.oid))
    }

    /// Raises and clears the alarms about what [`Self::verify`] found and could pass.
    pub fn set_alarms(&self, alarms: &Alarms) {
        for (name, table) in &self.tables {
            alarms.set(Cause::Outdated, name, table.outdated.clone());
            alarms.set(Cause::Stranded, &format!("partitions of {name}"), table.unreadable.clone());
        }
    }

    pub fn stored(state: &State) -> Result<Self> {
        Option::deserialize(&state.fingerprint).map(Option::unwrap_or_default).map_err(Error::damaged)
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    /// Why some of the tables' rows would not reach the stream.
    pub fn faults<'a>(&'a self, publication: &'a str) -> impl Iterator<Item = String> {
        self.tables
            .values()
            .flat_map(|table| table.leaves.values())
            .filter_map(|leaf| leaf.fault(publication))
    }

    /// Those of the [`Self::faults`] that no publication could mend.
    pub fn unlogged(&self) -> impl Iterator<Item = String> {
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
        let (now, definitions) = self.look(sql, config, publication).await?;
        if let Some(reason) = self.lost_rows(&now, config, publication) {
            return Ok(Err(Breach::Silent(reason)));
        }
        let mut updated = self.clone();
        for (name, before) in &mut updated.tables {
            let Some(after) = now.successor(name, before) else { continue };
            let Some(definition) = definitions.iter().find(|it| it.table.oid == after.oid) else { continue };
            if let Some(fault) = definition.unpublished_column(sql, publication).await? {
                return Ok(Err(Breach::Columns(fault)));
            }
            if let Some(breach) = before.catch_up(sql, after, definition).await? {
                return Ok(Err(breach));
            }
        }
        Ok(Ok(updated))
    }

    /// The table that has the name of `before` or, if none does, the same table under a new name.
    fn successor(&self, name: &str, before: &Watched) -> Option<&Watched> {
        let by_spelling = || self.tables.values().find(|after| after.configured_as == before.configured_as);
        let by_oid = || self.tables.values().find(|after| after.oid == before.oid);
        self.tables.get(name).or_else(by_spelling).or_else(by_oid)
    }

    /// The first difference from `now` that has kept rows out of the stream.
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
            let Some(after) = now.successor(name, before) else {
                return configured(&before.configured_as).then(|| format!("table {name} has been dropped"));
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

impl Breach {
    pub fn reason(self) -> String {
        let (Self::Silent(reason) | Self::Columns(reason)) = self;
        reason
    }
}

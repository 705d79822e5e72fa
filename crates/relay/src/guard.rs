//! Notices the changes that make Postgres stop sending a table's rows without a word.
//!
//! A [`Fingerprint`] records what the stream depends on, down to the identity of catalog rows, so that
//! a change shows even after it has been undone. It is compared before each checkpoint.

use std::collections::BTreeMap;

use outboxd_checkpoint::State;
use outboxd_config::{Config, Source};
use outboxd_router::Column;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::catalog::Table;
use crate::error::damaged;
use crate::outbox::server_version;
use crate::{Error, Result};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The publication's OID and row version.
    publication: Option<(u32, String)>,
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
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaf {
    pub name: String,
    logged: bool,
    /// The catalog row that puts it in the publication; zero under FOR ALL TABLES.
    membership: Option<u32>,
    /// The transaction that attached it, if that was not the one that created it.
    attached_by: Option<String>,
}

impl Leaf {
    /// Why its rows do not reach the stream.
    fn fault(&self, publication: &str) -> Option<String> {
        let name = &self.name;
        match self {
            Self { logged: false, .. } => Some(format!(
                "{name} is unlogged or foreign, so its rows never reach the log (ALTER TABLE {name} SET LOGGED)"
            )),
            Self { membership: None, .. } => Some(format!(
                "{name} is not in publication {publication} (ALTER PUBLICATION {} ADD TABLE {name})",
                outboxd_connect::quote_ident(publication)
            )),
            _ => None,
        }
    }
}

impl Fingerprint {
    /// How the publication and the configured tables stand now. Missing ones are left out.
    pub async fn take(sql: &Client, config: &Config, publication: &str) -> Result<Self> {
        let query = "SELECT oid, xmin::text FROM pg_publication WHERE pubname = $1";
        let row = sql.query_typed_opt(query, &[(&publication, Type::TEXT)]).await?;
        let identity = row.map(|row| Ok::<_, Error>((row.try_get(0)?, row.try_get(1)?))).transpose()?;
        let mut tables = BTreeMap::new();
        for outbox in &config.outboxes {
            if let Source::Table(configured_as) = &outbox.source
                && let Some(table) = Table::find(sql, configured_as).await?
            {
                let (columns, leaves) = (table.router_columns(), leaves(sql, table.oid, publication).await?);
                tables.insert(
                    table.name,
                    Watched { oid: table.oid, configured_as: configured_as.clone(), columns, leaves },
                );
            }
        }
        Ok(Self { publication: identity, tables })
    }

    pub fn stored(state: &State) -> Result<Self> {
        Option::deserialize(&state.fingerprint).map(Option::unwrap_or_default).map_err(damaged)
    }

    pub fn has_leaf(&self, table: &str, oid: u32) -> bool {
        self.tables.get(table).is_some_and(|table| table.leaves.contains_key(&oid))
    }

    /// Why some of the tables' rows would not reach the stream.
    pub fn faults<'a>(&'a self, publication: &'a str) -> impl Iterator<Item = String> {
        self.tables
            .values()
            .flat_map(|table| table.leaves.values())
            .filter_map(|leaf| leaf.fault(publication))
    }

    /// Compares this fingerprint with the catalog, and returns it with the harmless changes taken in.
    /// Tables that it does not know yet stay out.
    pub async fn verify(
        &self,
        sql: &Client,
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
                let is_new = before.leaves.get(oid).is_none_or(|known| known.attached_by != leaf.attached_by);
                if is_new && came_with_rows(sql, leaf).await? {
                    let reason = format!("{} already held rows when it was attached to {name}", leaf.name);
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
    sql: &Client,
    config: &Config,
    name: &str,
    publication: &str,
) -> Result<Fingerprint> {
    match fingerprint.verify(sql, config, publication).await? {
        Ok(updated) => Ok(updated),
        Err(Breach::Columns(reason)) => Err(Error::gap(reason)),
        Err(Breach::Silent(reason)) => {
            // Not if the fingerprint has been replaced meanwhile, as by `recover`.
            let record = "UPDATE outboxd.pipeline SET gap = coalesce(gap, $2) WHERE name = $1 AND fingerprint -> 'publication' = $3";
            sql.execute(record, &[&name, &reason, &serde_json::json!(fingerprint.publication)]).await?;
            Err(Error::gap(reason))
        }
    }
}

/// Walks `pg_inherits` rather than `pg_partition_tree`, which would wait for locks.
async fn leaves(sql: &Client, table: u32, publication: &str) -> Result<BTreeMap<u32, Leaf>> {
    let by_schema = match server_version(sql).await? {
        ..150000 => "",
        _ => "UNION ALL SELECT s.oid FROM pg_publication_namespace s JOIN pg_class a ON a.relnamespace = s.pnnspid
              WHERE s.pnpubid = p.oid AND a.oid = ANY (lineage.oids)",
    };
    let query = format!(
        "WITH RECURSIVE tree(oid, attached_by) AS (
            SELECT $1, NULL::text
            UNION ALL SELECT i.inhrelid, i.xmin::text FROM pg_inherits i JOIN tree ON i.inhparent = tree.oid)
         SELECT c.oid, format('%I.%I', n.nspname, c.relname), c.relkind = 'r' AND c.relpersistence = 'p',
            CASE WHEN p.puballtables THEN 0::oid ELSE (SELECT min(oid) FROM (
                SELECT r.oid FROM pg_publication_rel r WHERE r.prpubid = p.oid AND r.prrelid = ANY (lineage.oids)
                {by_schema}) memberships) END,
            nullif(tree.attached_by, t.xmin::text)
         FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
         JOIN pg_type t ON t.oid = c.reltype LEFT JOIN pg_publication p ON p.pubname = $2,
         LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) lineage(oids)
         WHERE c.relkind <> 'p'"
    );
    let leaf = |row: &tokio_postgres::Row| {
        let leaf = Leaf {
            name: row.try_get(1)?,
            logged: row.try_get(2)?,
            membership: row.try_get(3)?,
            attached_by: row.try_get(4)?,
        };
        Ok((row.try_get(0)?, leaf))
    };
    sql.query_typed(&query, &[(&table, Type::OID), (&publication, Type::TEXT)])
        .await?
        .iter()
        .map(leaf)
        .collect()
}

/// Rows that a table holds when it is attached are never sent.
async fn came_with_rows(sql: &Client, leaf: &Leaf) -> Result<bool> {
    let Some(attached_by) = &leaf.attached_by else { return Ok(false) };
    // Through the root, since the relay's role need have no right on the partition itself.
    let root = "SELECT coalesce(pg_partition_root($1::text::regclass), $1::text::regclass)::text";
    let root: String = sql.query_one_scalar(root, &[&leaf.name]).await?;
    let older = format!(
        "SELECT EXISTS (SELECT FROM {root} WHERE tableoid = $1::text::regclass AND age(xmin) >= age($2::text::xid))"
    );
    Ok(sql.query_one_scalar(&older, &[&leaf.name, attached_by]).await?)
}

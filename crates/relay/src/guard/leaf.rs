//! The tables that hold an outbox's rows, and the ways in which rows get into one past the log.

use std::collections::BTreeMap;

use outboxd_connect::{Sql, quote_ident};
use serde::{Deserialize, Serialize};

use crate::Result;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leaf {
    pub name: String,
    pub(super) logged: bool,
    /// The catalog row that puts it in the publication; zero under FOR ALL TABLES.
    pub(super) membership: Option<u32>,
    /// The transaction, and the command within it, that made it part of the outbox.
    pub(super) attached_by: Option<(String, i64)>,
    /// The transaction that gave it its TOAST table. `SET LOGGED` and `SET UNLOGGED` make a new one, while
    /// `VACUUM FULL` and `TRUNCATE` do not. `None` where Postgres itself refuses `SET UNLOGGED`.
    pub(super) written_by: Option<String>,
}

impl Leaf {
    /// Walks `pg_inherits` rather than `pg_partition_tree`, which would wait for locks.
    pub(super) async fn all(sql: &Sql, table: u32, publication: &str) -> Result<BTreeMap<u32, Self>> {
        let by_schema = match sql.version() {
            ..150000 => "",
            _ => "UNION ALL SELECT s.oid FROM pg_publication_namespace s JOIN pg_class a ON a.relnamespace = s.pnnspid
                  WHERE s.pnpubid = p.oid AND a.oid = ANY (lineage.oids)",
        };
        // Of the links between the outbox and a leaf, the newest counts. OIDs would not tell which that is.
        let query = format!(
            "WITH RECURSIVE tree(oid, xid, cid) AS (
                SELECT $1::oid, NULL::xid, NULL::bigint
                UNION ALL SELECT i.inhrelid, CASE WHEN above THEN tree.xid ELSE i.xmin END,
                    CASE WHEN above THEN tree.cid ELSE i.cmin::text::bigint END
                FROM pg_inherits i JOIN tree ON i.inhparent = tree.oid,
                LATERAL (SELECT CASE WHEN tree.xid = i.xmin THEN tree.cid > i.cmin::text::bigint
                    ELSE (tree.xid::text::bigint - i.xmin::text::bigint) & 4294967295 < 2147483648 END) a(above))
             SELECT c.oid, format('%I.%I', n.nspname, c.relname), c.relkind = 'r' AND c.relpersistence = 'p',
                CASE WHEN p.puballtables THEN 0::oid ELSE (SELECT min(oid) FROM (
                    SELECT r.oid FROM pg_publication_rel r WHERE r.prpubid = p.oid AND r.prrelid = ANY (lineage.oids)
                    {by_schema}) memberships) END,
                tree.xid::text, tree.cid,
                (SELECT d.xmin::text FROM pg_depend d
                 WHERE d.classid = 'pg_class'::regclass AND d.objid = c.reltoastrelid AND d.deptype = 'i'
                   AND NOT EXISTS (SELECT FROM pg_publication_rel r WHERE r.prpubid = p.oid AND r.prrelid = c.oid))
             FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
             LEFT JOIN pg_publication p ON p.pubname = $2,
             LATERAL (SELECT c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) lineage(oids)
             WHERE c.relkind <> 'p'"
        );
        let leaf = |row: &tokio_postgres::Row| {
            let leaf = Self {
                name: row.try_get(1)?,
                logged: row.try_get(2)?,
                membership: row.try_get(3)?,
                attached_by: row.try_get::<_, Option<_>>(4)?.zip(row.try_get(5)?),
                written_by: row.try_get(6)?,
            };
            Ok((row.try_get(0)?, leaf))
        };
        let rows = sql.query_cached(&query, &[&table, &publication]).await?;
        rows.iter().map(leaf).collect()
    }

    /// Why its rows do not reach the stream.
    pub(super) fn fault(&self, publication: &str) -> Option<String> {
        let name = &self.name;
        match self {
            Self { logged: false, .. } => Some(format!(
                "{name} is unlogged or foreign, so its rows never reach the log (ALTER TABLE {name} SET LOGGED)"
            )),
            Self { membership: None, .. } => Some(format!(
                "{name} is not in publication {publication} (ALTER PUBLICATION {} ADD TABLE {name})",
                quote_ident(publication)
            )),
            _ => None,
        }
    }
}

/// A look at the rows of a leaf that is new or has changed. Unlike [`Leaf::all`], it takes locks.
pub(super) struct Contents<'a> {
    sql: &'a Sql,
    /// `FROM` and `WHERE` for its rows. Through the outbox, since the relay's role need have no right on a partition.
    rows: String,
    created_by: String,
    is_empty: bool,
    was_truncated: bool,
}

impl<'a> Contents<'a> {
    /// `None` if the leaf has been dropped meanwhile.
    pub(super) async fn of(sql: &'a Sql, outbox: &str, leaf: u32) -> Result<Option<Self>> {
        // The partition's bounds let Postgres leave the other partitions unread.
        let query = "SELECT coalesce(pg_get_partition_constraintdef(c.oid), 'true'), t.xmin::text,
                coalesce(pg_relation_size(c.oid), 0) = 0, c.relfilenode <> c.oid
            FROM pg_class c JOIN pg_type t ON t.oid = c.reltype WHERE c.oid = $1";
        let Some(row) = sql.query_opt(query, &[&leaf]).await? else { return Ok(None) };
        Ok(Some(Self {
            sql,
            rows: format!("FROM {outbox} WHERE tableoid = {leaf} AND {}", row.try_get::<_, &str>(0)?),
            created_by: row.try_get(1)?,
            is_empty: row.try_get(2)?,
            was_truncated: row.try_get(3)?,
        }))
    }

    /// Rows that a table holds when it is attached are never sent.
    pub(super) async fn predate(&self, (xid, cid): &(String, i64)) -> Result<bool> {
        let earlier_command = format!("xmin = '{xid}' AND cmin::text::bigint < {cid}");
        match *xid == self.created_by {
            true => self.any(&earlier_command).await,
            false => self.any(&format!("{earlier_command} OR age(xmin) > age('{xid}'::xid)")).await,
        }
    }

    /// Postgres 14 goes on ignoring a table whose writes it saw before the table was attached.
    pub(super) async fn may_be_ignored(&self, (xid, _): &(String, i64)) -> Result<bool> {
        if *xid == self.created_by || self.sql.version() >= 150000 {
            return Ok(false);
        }
        Ok(self.was_truncated || !self.is_empty && !self.any("ctid = '(0,1)'").await?)
    }

    /// A rewrite stamps every row with its own transaction.
    pub(super) async fn were_rewritten_by(&self, xid: &str) -> Result<bool> {
        Ok(xid != self.created_by && self.any(&format!("xmin = '{xid}'")).await?)
    }

    async fn any(&self, condition: &str) -> Result<bool> {
        let query = format!("SELECT EXISTS (SELECT {} AND ({condition}))", self.rows);
        Ok(!self.is_empty && self.sql.query_one_scalar(&query, &[]).await?)
    }
}

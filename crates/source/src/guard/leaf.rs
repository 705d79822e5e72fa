//! The tables that hold an outbox's rows: the table itself, or its partitions.

use std::collections::BTreeMap;

use outboxd_base::Result;
use outboxd_connect::{Sql, from_row, quote_ident};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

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
    /// Stands in for `written_by` where there is no TOAST table.
    #[serde(default)]
    file: Option<File>,
}

/// The file that holds a leaf's rows, and the last change to the leaf's row in `pg_class`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct File {
    node: u32,
    xid: String,
    command: i64,
}

impl Leaf {
    /// Walks `pg_inherits` rather than call Postgres's functions for partitions. Those wait for locks, and
    /// see a `DETACH` that the statement's own snapshot does not.
    pub(super) async fn all(sql: &Sql, table: u32, publication: &str) -> Result<BTreeMap<u32, Self>> {
        let by_schema = match sql.version() {
            ..150000 => "",
            _ => "UNION ALL SELECT s.oid FROM pg_publication_namespace s JOIN pg_class a ON a.relnamespace = s.pnnspid
                  WHERE s.pnpubid = p.oid AND a.oid = ANY (lineage.oids)",
        };
        // Of the links between the outbox and a leaf, the newest counts. OIDs would not tell which that is.
        let query = format!(
            "WITH RECURSIVE ancestors(oid) AS (
                SELECT $1::oid UNION SELECT inhparent FROM ancestors JOIN pg_inherits ON inhrelid = ancestors.oid
                JOIN pg_class c ON c.oid = inhrelid AND c.relispartition),
             tree(oid, path, xid, cid) AS (
                SELECT $1::oid, ARRAY(TABLE ancestors), NULL::xid, NULL::bigint
                UNION ALL SELECT i.inhrelid, path || i.inhrelid, CASE WHEN above THEN tree.xid ELSE i.xmin END,
                    CASE WHEN above THEN tree.cid ELSE i.cmin::text::bigint END
                FROM pg_inherits i JOIN tree ON i.inhparent = tree.oid AND NOT i.inhdetachpending,
                LATERAL (SELECT CASE WHEN tree.xid = i.xmin THEN tree.cid > i.cmin::text::bigint
                    ELSE (tree.xid::text::bigint - i.xmin::text::bigint) & 4294967295 < 2147483648 END) a(above))
             SELECT c.oid, format('%I.%I', n.nspname, c.relname) AS name, c.relkind = 'r' AND c.relpersistence = 'p' AS logged,
                CASE WHEN p.puballtables THEN 0::oid ELSE (SELECT min(oid) FROM (
                    SELECT r.oid FROM pg_publication_rel r WHERE r.prpubid = p.oid AND r.prrelid = ANY (lineage.oids)
                    {by_schema}) memberships) END AS membership,
                tree.xid::text, tree.cid,
                (SELECT d.xmin::text FROM pg_depend d
                 WHERE d.classid = 'pg_class'::regclass AND d.objid = c.reltoastrelid AND d.deptype = 'i'
                   AND may_be_unlogged) AS written_by,
                CASE WHEN may_be_unlogged AND c.reltoastrelid = 0 THEN
                    json_build_object('node', c.relfilenode::bigint, 'xid', c.xmin::text, 'command', c.cmin::text::bigint) END
             FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
             LEFT JOIN pg_publication p ON p.pubname = $2,
             LATERAL (SELECT CASE WHEN c.relispartition THEN path ELSE ARRAY[c.oid] END) lineage(oids),
             LATERAL (SELECT NOT EXISTS (SELECT FROM pg_publication_rel r WHERE r.prpubid = p.oid AND r.prrelid = c.oid))
                u(may_be_unlogged)
             WHERE c.relkind <> 'p'"
        );
        let leaf = |row: &tokio_postgres::Row| {
            let attached_by = row.try_get::<_, Option<_>>(4)?.zip(row.try_get(5)?);
            let file = row.try_get::<_, Option<_>>(7)?.map(|Json(file)| file);
            Ok((
                row.try_get(0)?,
                from_row!(row, Self { name, logged, membership, written_by; attached_by, file }),
            ))
        };
        let rows = sql.query_cached(&query, &[&table, &publication]).await?;
        rows.iter().map(leaf).collect()
    }

    /// The transaction that may have rewritten it since it was `known`, and the last command that could have.
    /// Rows of later commands were inserted, as after a `TRUNCATE` in the same transaction.
    pub(super) fn rewritten_since(&self, known: Option<&Self>) -> Option<(&str, i64)> {
        match (&self.written_by, &self.file) {
            (Some(xid), _) => {
                known.is_none_or(|it| it.written_by != self.written_by).then_some((xid, i64::MAX))
            }
            (None, Some(file)) => {
                let is_new =
                    known.is_none_or(|it| it.file.as_ref().is_some_and(|before| before.node != file.node));
                is_new.then_some((&file.xid, file.command))
            }
            (None, None) => None,
        }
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

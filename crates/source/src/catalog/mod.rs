//! What Postgres's catalog says about a table.

mod history;

use outboxd_base::{Error, Result};
use outboxd_connect::{Sql, from_row, quote_ident};
use outboxd_decoder::Lsn;
use outboxd_router::Column;
use serde::Deserialize;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Json, ToSql, Type};

pub(crate) use self::history::History;

/// Adds `base(oid, type)`: each of the types in `wanted(oid)`, with the type beneath all its domains.
const BASE_TYPES: &str = "layers(oid, type) AS (
        SELECT oid, oid FROM wanted
        UNION SELECT l.oid, t.typbasetype FROM layers l JOIN pg_type t ON t.oid = l.type WHERE t.typtype = 'd'),
    base AS (SELECT l.* FROM layers l JOIN pg_type t ON t.oid = l.type WHERE t.typtype <> 'd')";
const FIRST_USER_OID: u32 = 16384;

#[derive(Debug, Clone, Default)]
pub struct Table {
    pub oid: u32,
    /// With its schema, and quoted as SQL needs it.
    pub name: String,
    pub partitioned: bool,
    /// Without generated columns, which the log does not carry unless the publication asks for them.
    pub columns: Vec<TableColumn>,
    /// The primary key, or else a unique index on columns that are never NULL, or else nothing.
    pub key: Vec<String>,
    /// Every column by its number, the dropped and generated ones included.
    pub(crate) attributes: Vec<Attribute>,
    /// Changes whenever the table or one of its partitions is rewritten.
    storage: i64,
    /// The end of the log, and the next transaction id, just after this was read.
    seen_at: Lsn,
    next_xid: u32,
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct TableColumn {
    pub name: String,
    /// For a domain, the type beneath it.
    pub type_oid: u32,
    /// As SQL spells it.
    pub type_name: String,
    pub not_null: bool,
}

/// A row of `pg_attribute`.
#[derive(Debug, Clone, Default, Deserialize)]
pub(crate) struct Attribute {
    #[serde(flatten)]
    pub(crate) column: TableColumn,
    /// Its type without a domain, length or precision. A cast to the full type could shorten or round a value.
    pub(crate) plain_type: String,
    pub(crate) is_dropped: bool,
    pub(crate) generated: Option<Generated>,
    has_missing: bool,
    xmin: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub(crate) enum Generated {
    /// Stored, on a Postgres that can publish it.
    Publishable,
    Stored,
    Virtual,
}

impl Table {
    /// `name` is in SQL syntax, so unquoted letters fold to lowercase.
    pub async fn find(sql: &Sql, name: &str) -> Result<Option<Self>> {
        match Self::read(sql, "to_regclass($1)", &name).await {
            Ok(Some((_, false))) => {
                Err(Error::Config(format!("{name} is not a table; name the table that holds the rows")))
            }
            Err(error) if error.code() == Some(&SqlState::INVALID_NAME) => Ok(None),
            found => Ok(found?.map(|(table, _)| table)),
        }
    }

    pub(crate) async fn with_oid(sql: &Sql, oid: u32) -> Result<Option<Self>, tokio_postgres::Error> {
        Ok(Self::read(sql, "$1", &oid).await?.map(|(table, _)| table))
    }

    /// A relation, and whether it is a table. This is one statement, so that it sees all of a migration or
    /// none of it, and it waits for no lock on the table.
    async fn read(
        sql: &Sql,
        oid: &str,
        parameter: &(dyn ToSql + Sync),
    ) -> Result<Option<(Self, bool)>, tokio_postgres::Error> {
        let stored = if sql.version() >= 180000 { "Publishable" } else { "Stored" };
        let query = format!(
            "SELECT c.oid, format('%I.%I', n.nspname, c.relname) AS name, c.relkind = 'p' AS partitioned, c.relkind IN ('r', 'p'),
            coalesce((SELECT ARRAY(SELECT a.attname::text FROM unnest(i.indkey[0:i.indnkeyatts - 1]) WITH ORDINALITY k(attnum, n)
                          JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.attnum ORDER BY k.n)
             FROM pg_index i
             WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL
               AND NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid
                   AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) AND (NOT a.attnotnull OR a.attgenerated <> ''))
             ORDER BY i.indisprimary DESC, i.indexrelid LIMIT 1), '{{}}') AS key,
            (WITH RECURSIVE wanted AS (
                SELECT atttypid AS oid, xmin::text::bigint AS version, * FROM pg_attribute
                WHERE attrelid = c.oid AND attnum > 0), {BASE_TYPES}
             SELECT coalesce(json_agg(json_build_object('name', attname, 'type_oid', coalesce(base.type::bigint, 0),
                'type_name', format_type(atttypid, atttypmod), 'plain_type', format_type(coalesce(base.type, 0), -1),
                'not_null', attnotnull, 'is_dropped', attisdropped, 'has_missing', atthasmissing, 'xmin', version,
                'generated', CASE attgenerated WHEN 's' THEN '{stored}' WHEN 'v' THEN 'Virtual' END) ORDER BY attnum), '[]')
             FROM wanted LEFT JOIN base USING (oid)),
            (WITH RECURSIVE tree(oid) AS (SELECT c.oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
             SELECT sum((SELECT relfilenode::bigint FROM pg_class WHERE oid = tree.oid))::bigint FROM tree) AS storage,
            pg_current_wal_insert_lsn() AS seen_at, pg_snapshot_xmax(pg_current_snapshot())::text::bigint
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = {oid}"
        );
        let Some(row) = sql.query_cached(&query, &[parameter]).await?.pop() else { return Ok(None) };
        let Json::<Vec<Attribute>>(attributes) = row.try_get(5)?;
        let plain =
            attributes.iter().filter(|attribute| !attribute.is_dropped && attribute.generated.is_none());
        let (columns, next_xid) =
            (plain.map(|it| it.column.clone()).collect(), row.try_get::<_, i64>(8)? as u32);
        let table = from_row!(row, Self { oid, name, partitioned, key, storage, seen_at; columns, attributes, next_xid });
        Ok(Some((table, row.try_get(3)?)))
    }

    /// Adds one of the attributes to the columns. `false` if it is among them already.
    pub(crate) fn admit(&mut self, place: usize) -> bool {
        let column = &self.attributes[place].column;
        let is_new = self.column(&column.name).is_none();
        if is_new {
            let earlier = self.attributes[..place].iter().filter(|it| self.column(&it.column.name).is_some());
            self.columns.insert(earlier.count(), column.clone());
        }
        is_new
    }

    /// Where the key's columns are among the attributes.
    pub(crate) fn key_indexes(&self) -> Vec<usize> {
        let place =
            |name: &String| self.attributes.iter().position(|attribute| attribute.column.name == *name);
        self.key.iter().filter_map(place).collect()
    }

    /// As [`Self::find`], for a table that has to exist.
    pub async fn describe(sql: &Sql, name: &str) -> Result<Self> {
        match Self::find(sql, name).await? {
            Some(table) => Ok(table),
            None => Err(Self::missing(sql, name).await),
        }
    }

    /// The error for a table that does not exist, which suggests what may have been meant.
    pub(crate) async fn missing(sql: &Sql, name: &str) -> Error {
        let similar =
            "SELECT current_database()::text, string_agg(format('%I.%I', schemaname, tablename), ', ')
            FROM pg_tables WHERE lower(tablename) = lower(regexp_replace($1, '^.*\\.|\"', '', 'g'))
               OR (tablename ILIKE '%outbox%' AND schemaname <> 'outboxd')";
        let message = async {
            let row = sql.query_one(similar, &[&name]).await?;
            let remedy = match row.try_get::<_, Option<&str>>(1)? {
                Some(tables) => format!("it has {tables}"),
                None => "`outboxd init` creates the standard one".to_owned(),
            };
            Ok(format!("there is no table {name} in database {}; {remedy}", row.try_get::<_, &str>(0)?))
        };
        message.await.map_or_else(|error: tokio_postgres::Error| error.into(), Error::Config)
    }

    pub fn column(&self, name: &str) -> Option<&TableColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn router_columns(&self) -> Vec<Column> {
        self.columns
            .iter()
            .map(|column| Column { name: column.name.clone(), type_oid: column.type_oid })
            .collect()
    }

    /// The best stand-in for commit order: a counter that is the key, or else the first mandatory timestamp.
    pub fn natural_order(&self) -> Option<String> {
        let typed = |column: &&TableColumn, types: &[Type]| types.iter().any(|t| t.oid() == column.type_oid);
        let counter = self.key.first().filter(|_| self.key.len() == 1).and_then(|name| self.column(name));
        let timestamps =
            self.columns.iter().filter(|column| typed(column, &[Type::TIMESTAMP, Type::TIMESTAMPTZ]));
        counter
            .filter(|column| typed(column, &[Type::INT4, Type::INT8]))
            .or(timestamps.into_iter().find(|column| column.not_null))
            .map(|column| quote_ident(&column.name))
    }
}

/// A relation's columns from the log, with domains replaced by the types beneath them.
pub(crate) async fn resolve_domains(sql: &Client, columns: &[(String, u32)]) -> Result<Vec<Column>> {
    let mut columns: Vec<_> =
        columns.iter().map(|(name, oid)| Column { name: name.clone(), type_oid: *oid }).collect();
    let custom: Vec<_> =
        columns.iter().map(|column| column.type_oid).filter(|oid| *oid >= FIRST_USER_OID).collect();
    if !custom.is_empty() {
        let query =
            format!("WITH RECURSIVE wanted AS (SELECT unnest($1::oid[]) AS oid), {BASE_TYPES} TABLE base");
        for row in sql.query(&query, &[&custom]).await? {
            let (domain, base): (u32, u32) = (row.try_get(0)?, row.try_get(1)?);
            columns
                .iter_mut()
                .filter(|column| column.type_oid == domain)
                .for_each(|column| column.type_oid = base);
        }
    }
    Ok(columns)
}

/// A relation and the tables that it is a partition or child of. Empty if it has been dropped.
pub(crate) async fn lineage(sql: &Client, relation: u32) -> Result<Vec<u32>> {
    let query = "WITH RECURSIVE up(oid) AS (
        SELECT oid FROM pg_class WHERE oid = $1 UNION ALL SELECT inhparent FROM pg_inherits JOIN up ON inhrelid = up.oid)
        TABLE up";
    Ok(sql.query_scalar(query, &[&relation]).await?)
}

/// Whether a relation that transaction `xid` wrote to may have been a partition then: it has been dropped,
/// or it stands alone and has been altered since, as `DETACH` does.
pub(crate) async fn may_have_left(sql: &Client, relation: u32, xid: u32) -> Result<bool> {
    let query = "SELECT NOT relispartition AND age(xmin) < age($2::text::xid) FROM pg_class WHERE oid = $1";
    Ok(sql.query_opt_scalar(query, &[&relation, &xid.to_string()]).await?.unwrap_or(true))
}

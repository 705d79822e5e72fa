//! What Postgres's catalog says about a table.

use outboxd_connect::{Sql, quote_ident};
use outboxd_router::Column;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::{Error, Result};

/// Adds `base(oid, type)`: each of the types in `wanted(oid)`, with the type beneath all its domains.
const BASE_TYPES: &str = "layers(oid, type) AS (
        SELECT oid, oid FROM wanted
        UNION SELECT l.oid, t.typbasetype FROM layers l JOIN pg_type t ON t.oid = l.type WHERE t.typtype = 'd'),
    base AS (SELECT l.* FROM layers l JOIN pg_type t ON t.oid = l.type WHERE t.typtype <> 'd')";
const FIRST_USER_OID: u32 = 16384;

#[derive(Debug, Clone)]
pub struct Table {
    pub oid: u32,
    /// With its schema, and quoted as SQL needs it.
    pub name: String,
    pub partitioned: bool,
    /// Without generated columns, which the log does not carry.
    pub columns: Vec<TableColumn>,
    /// The primary key, or else a unique index on columns that are never NULL, or else nothing.
    pub key: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct TableColumn {
    pub name: String,
    /// For a domain, the type beneath it.
    pub type_oid: u32,
    /// As SQL spells it.
    pub type_name: String,
    pub not_null: bool,
}

impl Table {
    /// `name` is in SQL syntax, so unquoted letters fold to lowercase.
    pub async fn find(sql: &Sql, name: &str) -> Result<Option<Self>> {
        let class = "SELECT c.oid, format('%I.%I', n.nspname, c.relname), c.relkind = 'p', c.relkind IN ('r', 'p'),
            (SELECT ARRAY(SELECT a.attname::text FROM unnest(i.indkey[0:i.indnkeyatts - 1]) WITH ORDINALITY k(attnum, n)
                          JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.attnum ORDER BY k.n)
             FROM pg_index i
             WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL
               AND NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid
                   AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) AND (NOT a.attnotnull OR a.attgenerated <> ''))
             ORDER BY i.indisprimary DESC, i.indexrelid LIMIT 1)
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass($1)";
        let row = match sql.query_cached(class, &[&name]).await {
            Err(error) if error.code() == Some(&SqlState::INVALID_NAME) => None,
            rows => rows?.pop(),
        };
        let Some(row) = row else { return Ok(None) };
        if !row.try_get::<_, bool>(3)? {
            return Err(Error::Config(format!("{name} is not a table; name the table that holds the rows")));
        }
        let oid = row.try_get(0)?;
        Ok(Some(Self {
            oid,
            name: row.try_get(1)?,
            partitioned: row.try_get(2)?,
            columns: columns(sql, oid).await?,
            key: row.try_get::<_, Option<_>>(4)?.unwrap_or_default(),
        }))
    }

    /// As [`Self::find`], with an error that suggests what may have been meant.
    pub async fn describe(sql: &Sql, name: &str) -> Result<Self> {
        if let Some(table) = Self::find(sql, name).await? {
            return Ok(table);
        }
        let similar =
            "SELECT current_database()::text, string_agg(format('%I.%I', schemaname, tablename), ', ')
            FROM pg_tables WHERE lower(tablename) = lower(regexp_replace($1, '^.*\\.|\"', '', 'g'))
               OR (tablename ILIKE '%outbox%' AND schemaname <> 'outboxd')";
        let row = sql.query_one(similar, &[&name]).await?;
        let remedy = match row.try_get::<_, Option<&str>>(1)? {
            Some(tables) => format!("it has {tables}"),
            None => "`outboxd init` creates the standard one".to_owned(),
        };
        Err(Error::Config(format!(
            "there is no table {name} in database {}; {remedy}",
            row.try_get::<_, &str>(0)?
        )))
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

async fn columns(sql: &Sql, table: u32) -> Result<Vec<TableColumn>> {
    let query = format!(
        "WITH RECURSIVE wanted AS (
            SELECT atttypid AS oid, * FROM pg_attribute
            WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attgenerated = ''), {BASE_TYPES}
         SELECT attname::text, base.type, format_type(atttypid, atttypmod), attnotnull
         FROM wanted JOIN base USING (oid) ORDER BY attnum"
    );
    let column = |row: &tokio_postgres::Row| {
        Ok(TableColumn {
            name: row.try_get(0)?,
            type_oid: row.try_get(1)?,
            type_name: row.try_get(2)?,
            not_null: row.try_get(3)?,
        })
    };
    sql.query_cached(&query, &[&table]).await?.iter().map(column).collect()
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

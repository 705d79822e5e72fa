//! Keeps the cost of marking from growing with the number of partitions.
//!
//! Postgres plans and locks every partition that constants in the statement do not rule out. The rows to mark come
//! as arrays, which rule out none. So the statement also names the least and the greatest of their partition keys.

use outboxd_connect::{quote_ident, quote_literal};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error};

use crate::catalog::{Attribute, Table};

/// The columns by which the table, or one of its partitions, is partitioned.
pub(super) async fn key_columns(sql: &Client, table: &Table) -> Result<Vec<String>, Error> {
    if !table.partitioned {
        return Ok(Vec::new());
    }
    // A column in a partition key, or in an expression there, depends internally on its table.
    let query = "SELECT DISTINCT attname::text FROM pg_partitioned_table
        JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = partrelid AND deptype = 'i'
        JOIN pg_attribute ON attrelid = objid AND attnum = objsubid
        WHERE pg_partition_root(partrelid) = pg_partition_root($1::oid)";
    sql.query_scalar(query, &[&table.oid]).await
}

/// The range of a column's values among the rows to mark.
pub(super) struct Bounds {
    pub(super) column: String,
    range: String,
}

impl Bounds {
    /// `None` if there are no values.
    pub(super) async fn of(
        sql: &Client,
        table: &Table,
        Attribute { column, plain_type, .. }: &Attribute,
        values: &[impl AsRef<str>],
    ) -> Result<Option<Self>, Error> {
        let (column, values) = (quote_ident(&column.name), Vec::from_iter(values.iter().map(AsRef::as_ref)));
        // The empty row lends the sort its column's collation.
        let query = format!(
            "SELECT sorted[1], sorted[cardinality(sorted)] FROM (
                SELECT array_agg(value ORDER BY coalesce((NULL::{}).{column}, value::{plain_type})) AS sorted
                FROM unnest($1) value) v",
            table.name
        );
        let row = sql.query_typed_one(&query, &[(&values, Type::TEXT_ARRAY)]).await?;
        let constant = |index| -> Result<_, Error> {
            Ok(row
                .try_get::<_, Option<&str>>(index)?
                .map(|text| format!("{}::{plain_type}", quote_literal(text))))
        };
        let ends = constant(0)?.zip(constant(1)?);
        Ok(ends.map(|(least, greatest)| Self { column, range: format!("BETWEEN {least} AND {greatest}") }))
    }

    /// A key is never NULL. That alternative keeps the planner from reading the whole range through an index.
    pub(super) fn condition(&self, table: &str) -> String {
        format!("({table}.{0} {1} OR {table}.{0} IS NULL)", self.column, self.range)
    }
}

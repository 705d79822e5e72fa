//! Where a table is partitioned by its marker, marking moves the row, and the log shows that as an
//! insert. So such a statement writes a notice to the log before its moves and another after them, and
//! the feed skips the table's rows in between.

use outboxd_config::Outbox;
use tokio_postgres::Client;

use super::key::assigns;
use crate::Result;
use crate::catalog::Table;

/// The prefix of both notices. The first holds the table's OID or, from an older relay, its name.
pub(crate) const NOTICE: &str = "outboxd:marking";

/// Whether marking changes a column that the table, or one of its partitions, is partitioned by.
pub(crate) async fn moves_rows(sql: &Client, table: &Table, outbox: &Outbox) -> Result<bool> {
    if !table.partitioned {
        return Ok(false);
    }
    // A column in a partition key, or in an expression there, depends internally on its table.
    let query = "SELECT attname::text FROM pg_partitioned_table
        JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = partrelid AND deptype = 'i'
        JOIN pg_attribute ON attrelid = objid AND attnum = objsubid
        WHERE pg_partition_root(partrelid) = pg_partition_root($1::oid)";
    let columns: Vec<String> = sql.query_scalar(query, &[&table.oid]).await?;
    Ok(columns.iter().any(|column| assigns(outbox, column)))
}

/// A condition that always holds, and writes the first notice once, before any row passes it.
pub(super) fn opening(table: &Table) -> String {
    format!("(SELECT pg_logical_emit_message(true, '{NOTICE}', '{}'::text)) IS NOT NULL", table.oid)
}

/// Likewise for the second, once all of `changed` have moved. `AFTER` triggers fire later, so what they
/// insert counts as events.
pub(super) fn closing(changed: &str) -> String {
    format!(
        "(SELECT pg_logical_emit_message(true, '{NOTICE}', 'moved ' || count(*)) FROM {changed}) IS NOT NULL"
    )
}

/// The table whose moves follow a notice, if it gives an OID.
pub(crate) fn table_of(notice: &[u8]) -> Option<u32> {
    str::from_utf8(notice).ok()?.parse().ok()
}

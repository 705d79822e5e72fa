//! Where a table is partitioned by its marker, marking moves the row, and the log shows that as an
//! insert. So such a statement first writes a notice to the log, and the feed skips what follows it.

use outboxd_config::Outbox;
use outboxd_connect::quote_literal;
use tokio_postgres::Client;

use super::key::assigns;
use crate::Result;
use crate::catalog::Table;

/// The notice's prefix. Its content is the outbox's name.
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

/// A condition that always holds, and writes the notice once, before any row passes it.
pub(super) fn notice(table: &Table) -> String {
    format!(
        "(SELECT pg_logical_emit_message(true, '{NOTICE}', {}::text)) IS NOT NULL",
        quote_literal(&table.name)
    )
}

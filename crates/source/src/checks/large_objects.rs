//! Finds a payload column that holds the numbers of large objects under another type than `oid`.
//!
//! Hibernate fills a `text` column that way for an `@Lob` field. Only the rows show it, so the mapping
//! cannot refuse such a column as it refuses an `oid`.

use outboxd_base::{Error, Result};
use outboxd_connect::quote_ident;
use outboxd_router::{Content, printable};
use tokio_postgres::Client;

use crate::{Outbox, reading_error};

const SAMPLE_ROWS: u32 = 20;

pub async fn ensure_payload_is_inline(sql: &Client, outbox: &Outbox) -> Result<()> {
    let (Some(table), Content::Template(value)) = (&outbox.table, &outbox.config.mapping.value) else {
        return Ok(());
    };
    let Some(name) = value.lone_column().filter(|name| table.column(name).is_some()) else { return Ok(()) };
    let (table, column) = (&table.name, quote_ident(name));
    let query = format!(
        "SELECT coalesce(every(CASE WHEN value ~ '^[0-9]{{1,10}}$' THEN EXISTS (
                SELECT FROM pg_largeobject_metadata WHERE oid = least(value::bigint, 4294967295)::oid)
            ELSE false END), false)
         FROM (SELECT {column}::text AS value FROM {table} LIMIT {SAMPLE_ROWS}) sample WHERE value IS NOT NULL"
    );
    if !sql.query_one_scalar(&query, &[]).await.map_err(|error| reading_error(table, error))? {
        return Ok(());
    }
    Err(Error::Config(printable(&format!(
        "outbox {table}: column {column} holds the numbers of large objects, whose content is not in the log. Have \
         the application store the content itself (in JPA, remove @Lob), and run UPDATE {table} SET {column} = \
         convert_from(lo_get({column}::oid), 'UTF8'). To send the numbers, add the filter |text to `value`"
    ))))
}

//! Everything that `init` reads from the database.

use outboxd_connect::{describe, server_encoding};
use outboxd_decoder::Encoding;
use outboxd_router::printable;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::guess::may_be_status;
use crate::table::string_constants;
use crate::{Column, Error, Slot, Surroundings, Table};

const SAMPLES: usize = 20;
/// More distinct values than this are no status.
const STATUSES: usize = 20;

const COLUMNS: &str = "
    WITH RECURSIVE base (oid, base, modifier) AS (
        SELECT oid, oid, -1 FROM pg_type WHERE typtype <> 'd'
        UNION ALL
        SELECT t.oid, b.base, greatest(t.typtypmod, b.modifier) FROM pg_type t JOIN base b ON b.oid = t.typbasetype
    )
    SELECT format('%I.%I', n.nspname, c.relname) AS table,
           (n.nspname || '.' || c.relname) || ARRAY(
               SELECT pn.nspname || '.' || p.relname
               FROM pg_partition_tree(c.oid) tree
               JOIN pg_class p ON p.oid = tree.relid JOIN pg_namespace pn ON pn.oid = p.relnamespace
               WHERE tree.level > 0 AND a.attnum = first.attnum) AS plain_names,
           a.attname::text AS name, quote_ident(a.attname) AS sql, a.attgenerated <> '' AS is_generated,
           t.oid AS type_oid, format_type(t.oid, NULL) AS type_name, t.typtype = 'e' AS is_enum,
           nullif(greatest(a.atttypmod, b.modifier), -1) AS modifier, NOT a.attnotnull AS nullable,
           EXISTS (SELECT FROM pg_constraint
                   WHERE conrelid = c.oid AND contype = 'p' AND a.attnum = ANY (conkey)) AS in_primary_key,
           (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = c.oid AND adnum = a.attnum) AS default,
           ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid) AS labels,
           ARRAY(SELECT pg_get_constraintdef(oid) FROM pg_constraint
                 WHERE conrelid = c.oid AND contype = 'c' AND conkey = ARRAY[a.attnum]) AS checks
    FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    CROSS JOIN LATERAL (SELECT min(attnum) AS attnum FROM pg_attribute
                        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) first
    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
    JOIN base b ON b.oid = a.atttypid
    JOIN pg_type t ON t.oid = b.base
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
      AND n.nspname !~ '^(pg_|information_schema$|outboxd$)'
    ORDER BY n.nspname, c.relname, a.attnum";

/// Every table that could be an outbox, without its rows.
pub(crate) async fn tables(client: &Client) -> Result<Vec<Table>, Error> {
    let mut tables = Vec::<Table>::new();
    for row in client.query(COLUMNS, &[]).await? {
        let checks: Vec<String> = row.get("checks");
        let mut declared: Vec<String> = row.get("labels");
        declared.extend(checks.iter().flat_map(|check| string_constants(check)));
        let column = Column {
            name: row.get("name"),
            sql: row.get("sql"),
            type_oid: row.get("type_oid"),
            type_name: row.get("type_name"),
            modifier: row.get("modifier"),
            nullable: row.get("nullable"),
            in_primary_key: row.get("in_primary_key"),
            is_enum: row.get("is_enum"),
            default: row.get("default"),
            declared,
            ..Column::default()
        };
        let name = row.get("table");
        let mut table = tables.pop_if(|table| table.name == name).unwrap_or_else(|| Table {
            name,
            plain_names: row.get("plain_names"),
            ..Table::default()
        });
        if row.get("is_generated") { &mut table.generated } else { &mut table.columns }.push(column);
        tables.push(table);
    }
    Ok(tables)
}

/// The qualified name of the table that SQL means by `typed`. A partition gives its root.
pub(crate) async fn resolve(client: &Client, typed: &str) -> Result<Option<String>, Error> {
    let sql = "SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class
               WHERE oid = coalesce(pg_partition_root(to_regclass($1)), to_regclass($1))";
    let row = client.query_opt(sql, &[&typed]).await;
    let row = row.map_err(|error| Error::Unfit(format!("--table {typed:?}: {}", describe(&error))))?;
    Ok(row.map(|row| row.get(0)))
}

/// Rows in text form, as the WAL gives them.
async fn rows(client: &Client, sql: &str) -> Result<Vec<Vec<Option<String>>>, Error> {
    let row = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|at| row.get(at).map(String::from)).collect())
        }
        _ => None,
    };
    Ok(client.simple_query(sql).await?.iter().filter_map(row).collect())
}

pub(crate) async fn sample(client: &Client, table: &mut Table) -> Result<(), Error> {
    let encoding = server_encoding(client).await?;
    let select =
        |column: &Column| encoding.as_ref().map_or(column.sql.clone(), |_| Encoding::select(&column.sql));
    let columns = table.columns.iter().map(select).collect::<Vec<_>>().join(", ");
    let samples = rows(client, &format!("SELECT {columns} FROM {} LIMIT {SAMPLES}", table.name)).await;
    table.samples = samples.map_err(|error| match error {
        Error::Sql(error) if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
            Error::Unfit(printable(&format!(
                "{}; this role needs GRANT SELECT ON {}, USAGE on its schema and, under row-level security, BYPASSRLS",
                describe(&error),
                table.name
            )))
        }
        error => error,
    })?;
    if let Some(encoding) = encoding {
        // A row with a value that has no UTF-8 form gives no record, and shows nothing about the others.
        let convert = |value: &mut String| {
            let text = encoding.selected(value).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            text.map(|text| *value = text).is_some()
        };
        table.samples.retain_mut(|row| row.iter_mut().flatten().all(convert));
    }
    Ok(())
}

/// Reads the whole table: one rare status can change what the others mean.
pub(crate) async fn read_statuses(client: &Client, table: &mut Table) -> Result<(), Error> {
    for column in table.columns.iter_mut().filter(|column| may_be_status(column)) {
        let sql = format!(
            "SELECT DISTINCT left({}::text, 80) FROM {} ORDER BY 1 LIMIT {STATUSES}",
            column.sql, table.name
        );
        let values = rows(client, &sql).await?.concat();
        column.holds_null = values.contains(&None);
        column.present = values.into_iter().flatten().collect();
    }
    Ok(())
}

pub(crate) async fn surroundings(
    client: &Client,
    slot: &str,
    publication: &str,
) -> Result<Surroundings, Error> {
    let sql = "SELECT plugin::text FROM pg_replication_slots WHERE slot_name::text = $1 AND database = current_database()";
    let slot = client.query_opt(sql, &[&slot]).await?.map(|row| Slot { plugin: row.get(0) });
    let publication =
        client.query_opt("SELECT FROM pg_publication WHERE pubname::text = $1", &[&publication]).await?;
    Ok(Surroundings { tables: tables(client).await?, slot, publication_exists: publication.is_some() })
}

/// Has Postgres parse the outbox's SQL, and counts the rows that `pending` takes.
pub(crate) async fn count_pending(
    client: &Client,
    table: &str,
    outbox: &outboxd_config::Outbox,
) -> Result<Option<i64>, Error> {
    let unfit = |key: &'static str| {
        move |error| Error::Unfit(format!("`{key}` does not fit {table}: {}", describe(&error)))
    };
    if let outboxd_config::AfterPublish::Set(assignments) = &outbox.after_publish {
        client.prepare(&format!("UPDATE {table} SET {assignments}")).await.map_err(unfit("after_publish"))?;
    }
    if let Some(order) = &outbox.order_by {
        client.prepare(&format!("SELECT FROM {table} ORDER BY {order}")).await.map_err(unfit("order_by"))?;
    }
    let Some(pending) = &outbox.pending else { return Ok(None) };
    let count = client.query_one(&format!("SELECT count(*) FROM {table} WHERE {pending}"), &[]).await;
    Ok(Some(count.map_err(unfit("pending"))?.try_get(0)?))
}

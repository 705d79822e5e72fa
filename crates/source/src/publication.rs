//! Creates, checks and mends publications.

use outboxd_base::{Error, Result};
use outboxd_config::Config;
use outboxd_connect::{Sql, quote_ident};
use tokio_postgres::Client;

use crate::catalog::Table;
use crate::definition::publish_generated;
use crate::guard::Fingerprint;
use crate::{Outbox, Outboxes};

/// Inserts only, so that the application's updates and deletes need no replica identity.
pub fn definition(name: &str, tables: &[&str]) -> String {
    let tables = if tables.is_empty() { String::new() } else { format!(" FOR TABLE {}", tables.join(", ")) };
    format!(
        "CREATE PUBLICATION {}{tables} WITH (publish = 'insert', publish_via_partition_root = true)",
        quote_ident(name)
    )
}

/// The statements that create the relay's own publication. Generated columns are asked for only where a
/// mapping uses one, since they would add to every row of every table.
fn statements(name: &str, tables: &[&str], outboxes: &Outboxes) -> String {
    let uses_generated =
        |outbox: &Outbox| outbox.definition().is_some_and(|it| it.generated_in_use().next().is_some());
    match outboxes.iter().any(uses_generated) {
        true => format!("{}; {}", definition(name, tables), publish_generated(name)),
        false => definition(name, tables),
    }
}

pub async fn exists(sql: &Client, name: &str) -> Result<bool> {
    Ok(sql.query_opt("SELECT FROM pg_publication WHERE pubname = $1", &[&name]).await?.is_some())
}

pub async fn create(sql: &Client, name: &str, outboxes: &Outboxes) -> Result<()> {
    let tables: Vec<_> = outboxes.tables().map(|(_, table)| table.name.as_str()).collect();
    let statement = statements(name, &tables, outboxes);
    sql.batch_execute(&statement).await.map_err(|error| {
        Error::from(error)
            .context(format!("cannot create the publication (the table's owner can: {statement})"))
    })
}

/// Checks that the publication carries every insert into the configured tables, and returns its fingerprint.
pub async fn ensure_complete(
    sql: &Sql,
    config: &Config,
    known: &Fingerprint,
    name: &str,
) -> Result<Fingerprint> {
    let mut fingerprint = known.retake(sql, config, name).await?;
    let tables: Vec<_> = fingerprint.tables.values().map(|table| table.oid).collect();
    let query = "SELECT pubinsert, (
            SELECT string_agg(c.oid::regclass::text, ', ') FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
            WHERE pubviaroot AND c.oid = ANY ($2) AND c.relispartition AND (p.pubname, n.nspname, c.relname) NOT IN (
                SELECT pubname, schemaname, tablename FROM pg_publication_tables))
        FROM pg_publication p WHERE pubname = $1";
    let quoted = quote_ident(name);
    let fault = match sql.query_opt(query, &[&name, &tables]).await? {
        None => {
            let tables: Vec<_> = fingerprint.tables.keys().map(String::as_str).collect();
            Some(format!("publication {name} does not exist ({})", definition(name, &tables)))
        }
        Some(row) if !row.try_get::<_, bool>(0)? => Some(format!(
            "publication {name} leaves out inserts; add them with ALTER PUBLICATION {quoted} SET (publish = ...)"
        )),
        Some(row) => match row.try_get::<_, Option<&str>>(1)? {
            Some(table) => Some(format!(
                "publication {name} does not send {table} under its own name; configure its parent"
            )),
            None => fingerprint.faults(name).next(),
        },
    };
    if let Some(fault) = fault {
        return Err(Error::Config(fault));
    }
    for outbox in Outboxes::resolve(sql, config, known).await?.iter().filter_map(Outbox::definition) {
        let table = &outbox.table;
        let Entry { filter, columns } = Entry::find(sql, name, table.oid).await?.unwrap_or_default();
        let mut sent = table.router_columns();
        sent.retain(|column| columns.as_ref().is_none_or(|listed| listed.contains(&column.name)));
        if let Err(error) = outbox.compile(&sent) {
            return Err(Error::Config(format!(
                "publication {name} sends only some columns of {}: {error}; list the table in it without columns",
                table.name
            )));
        }
        if let Some(fault) = outbox.unpublished_column(sql, name).await? {
            return Err(Error::Config(fault));
        }
        fingerprint.tables.entry(table.name.clone()).and_modify(|watched| watched.filter = filter);
    }
    Ok(fingerprint)
}

/// How a publication lists a table.
#[derive(Default, PartialEq, Eq)]
struct Entry {
    filter: Option<String>,
    columns: Option<Vec<String>>,
}

impl Entry {
    async fn find(sql: &Sql, publication: &str, table: u32) -> Result<Option<Self>> {
        let details = match sql.version() {
            ..150000 => "NULL::text, NULL::text[]",
            _ => "pg_get_expr(prqual, prrelid),
                (SELECT array_agg(attname::text) FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY (prattrs))",
        };
        let query = format!(
            "SELECT {details} FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = $1 AND prrelid = $2"
        );
        let row = sql.query_opt(&query, &[&publication, &table]).await?;
        row.map(|row| Ok(Self { filter: row.try_get(0)?, columns: row.try_get(1)? })).transpose()
    }
}

/// Makes the relay's own publication anew, unless it is as it should be. `known` has the row filters to keep.
pub async fn mend(sql: &Sql, name: &str, outboxes: &Outboxes, known: &Fingerprint) -> Result<bool> {
    let options = "SELECT FROM pg_publication WHERE pubname = $1 AND pubinsert AND pubviaroot
        AND NOT (pubupdate OR pubdelete OR pubtruncate)";
    let mut is_intact = sql.query_opt(options, &[&name]).await?.is_some();
    let mut tables = Vec::new();
    for outbox in outboxes.iter().filter_map(Outbox::definition) {
        let table = &outbox.table;
        is_intact &= outbox.unpublished_column(sql, name).await?.is_none();
        let filter = known.tables.get(&table.name).and_then(|watched| watched.filter.clone());
        tables.push(filter.as_ref().map_or(table.name.clone(), |it| format!("{} WHERE ({it})", table.name)));
        is_intact &= Entry::find(sql, name, table.oid).await? == Some(Entry { filter, columns: None });
    }
    if !is_intact {
        let tables: Vec<_> = tables.iter().map(String::as_str).collect();
        let statements = format!(
            "DROP PUBLICATION IF EXISTS {}; {}",
            quote_ident(name),
            statements(name, &tables, outboxes)
        );
        sql.batch_execute(&statements).await.map_err(|error| {
            Error::from(error)
                .context(format!("cannot mend the publication (the table's owner can: {statements})"))
        })?;
    }
    Ok(!is_intact)
}

/// Adds the table to the publication, unless it is listed there already.
pub async fn add_table(sql: &Sql, name: &str, table: &Table) -> Result<()> {
    if Entry::find(sql, name, table.oid).await?.is_none() {
        let statement = format!("ALTER PUBLICATION {} ADD TABLE {}", quote_ident(name), table.name);
        sql.batch_execute(&statement).await.map_err(|error| Error::from(error).context(statement))?;
    }
    Ok(())
}

/// Whether the publication sends the table's rows in any way: by its name, its schema or its partitions.
pub async fn sends(sql: &Sql, publication: &str, table: u32) -> Result<bool> {
    let query = "SELECT EXISTS (
        SELECT FROM pg_publication_tables JOIN pg_namespace n ON nspname = schemaname
        JOIN pg_class c ON relnamespace = n.oid AND relname = tablename
        WHERE pubname = $1 AND (c.oid = $2 OR $2 IN (SELECT relid::oid FROM pg_partition_ancestors(c.oid))))";
    Ok(sql.query_one_scalar(query, &[&publication, &table]).await?)
}

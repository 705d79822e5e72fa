//! Creating a publication, vetting an adopted one, and moving from an adopted one to our own.

use outboxd_connect::{Sql, quote_ident};
use outboxd_decoder::Lsn;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;
use tokio_postgres::types::Json;

use crate::guard::Fingerprint;
use crate::outbox::Definition;
use crate::{Deployment, Error, Outbox, Outboxes, Result};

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

fn publish_generated(name: &str) -> String {
    format!("ALTER PUBLICATION {} SET (publish_generated_columns = stored)", quote_ident(name))
}

/// The fault, if the mapping uses a generated column that the publication does not send.
pub(crate) async fn lacks_generated(sql: &Sql, name: &str, outbox: &Definition) -> Result<Option<String>> {
    let query = "SELECT FROM pg_publication p JOIN pg_attribute ON attrelid = $2 AND attname = $3
        LEFT JOIN pg_publication_rel ON prpubid = p.oid AND prrelid = attrelid
        WHERE pubname = $1 AND coalesce(attnum = ANY (prattrs), pubgencols = 's')";
    for column in outbox.generated_in_use() {
        if sql.query_cached(query, &[&name, &outbox.table.oid, &column]).await?.is_empty() {
            return Ok(Some(format!(
                "the mapping of {} uses the generated column {column:?}, which publication {name} does not send ({})",
                outbox.table.name,
                publish_generated(name)
            )));
        }
    }
    Ok(None)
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
pub async fn ensure_complete(deployment: &Deployment, name: &str) -> Result<Fingerprint> {
    let sql = &deployment.sql;
    let mut fingerprint = Fingerprint::take(sql, &deployment.config, name).await?;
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
    for outbox in Outboxes::resolve(sql, &deployment.config).await?.iter().filter_map(Outbox::definition) {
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
        if let Some(fault) = lacks_generated(sql, name, &outbox).await? {
            return Err(Error::Config(fault));
        }
        fingerprint.tables.entry(table.name.clone()).and_modify(|watched| watched.filter = filter);
    }
    Ok(fingerprint)
}

/// How a publication lists a table.
#[derive(Default, PartialEq, Eq)]
pub(super) struct Entry {
    filter: Option<String>,
    columns: Option<Vec<String>>,
}

impl Entry {
    pub(super) async fn find(sql: &Sql, publication: &str, table: u32) -> Result<Option<Self>> {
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
pub(crate) async fn mend(sql: &Sql, name: &str, outboxes: &Outboxes, known: &Fingerprint) -> Result<bool> {
    let options = "SELECT FROM pg_publication WHERE pubname = $1 AND pubinsert AND pubviaroot
        AND NOT (pubupdate OR pubdelete OR pubtruncate)";
    let mut is_intact = sql.query_opt(options, &[&name]).await?.is_some();
    let mut tables = Vec::new();
    for outbox in outboxes.iter().filter_map(Outbox::definition) {
        let table = &outbox.table;
        is_intact &= lacks_generated(sql, name, &outbox).await?.is_none();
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

/// A move that the leader makes once its position has passed `at`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NextPublication {
    pub name: String,
    /// Every transaction that commits from here on began after the publication was created. The log
    /// is decoded with the catalog as it was, so earlier ones would not find it.
    pub at: Lsn,
    pub(crate) fingerprint: Fingerprint,
}

/// Creates an insert-only publication of just the outbox tables, and asks the leader to move to it.
pub async fn narrow(deployment: &Deployment) -> Result<NextPublication> {
    let (state, name) = (deployment.ready_state().await?, &deployment.name);
    if state.publication == *name {
        return Err(Error::Failed(format!("the relay already reads its own publication, {name}")));
    }
    if crate::replay::standing(deployment).await?.iter().any(|hold| hold.start().is_some()) {
        return Err(Error::Failed(
            "a replay holds topics and needs the replay window, which the move would start afresh; complete that \
             replay first, as `outboxd status` says"
                .into(),
        ));
    }
    let outboxes = Outboxes::resolve(&deployment.sql, &deployment.config).await?;
    if !exists(&deployment.sql, name).await? {
        create(&deployment.sql, name, &outboxes).await?;
    }
    for outbox in outboxes.iter() {
        if outbox.scope(&deployment.sql, &state.publication).await?
            != outbox.scope(&deployment.sql, name).await?
        {
            return Err(Error::Failed(format!(
                "publications {} and {name} filter the rows of {} differently; give {name} the same filter, and try again",
                state.publication, outbox.name
            )));
        }
    }
    let fingerprint = ensure_complete(deployment, name).await?;
    let at = super::temporary_slot(deployment, &mut deployment.replication().await?).await?.consistent_point;
    let next = NextPublication { name: name.clone(), at, fingerprint };
    deployment
        .sql
        .execute("UPDATE outboxd.pipeline SET next_publication = $2 WHERE name = $1", &[name, &Json(&next)])
        .await?;
    Ok(next)
}

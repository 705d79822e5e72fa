//! Follows a configuration that has gained, lost or renamed an outbox since the last start.
//!
//! The state knows every outbox of the pipeline. A relay whose file lacks one would confirm positions past
//! its events, as an old replica would in a rolling deployment. So the set shrinks only when someone says so.

use outboxd_checkpoint::State;
use outboxd_config::Source;
use outboxd_connect::{Sql, quote_ident};
use tokio_postgres::Client;
use tokio_postgres::types::Json;

use super::{checks, may_have_pending, publication, stage_pending, temporary_slot};
use crate::backfill::Streamed;
use crate::catalog::Table;
use crate::guard::Fingerprint;
use crate::{Deployment, Error, Outbox, Outboxes, Result, ids, printable};

/// A stored fingerprint, under the names that its tables have in the configuration now.
pub(crate) struct Known {
    pub(crate) fingerprint: Fingerprint,
    renamed: Vec<(String, String)>,
}

impl Known {
    /// Refuses a configuration that would skip a table's events by oversight.
    pub(crate) async fn load(sql: &Sql, state: &State, outboxes: &Outboxes) -> Result<Self> {
        let (stored, publication) = (Fingerprint::stored(state)?, &state.publication);
        let (mut fingerprint, mut renamed) = (stored.clone(), Vec::new());
        for (name, watched) in stored.tables.iter().filter(|(name, _)| outboxes.get(name).is_none()) {
            fingerprint.tables.remove(name);
            // By name, since a restored table has another OID.
            let by_name = Table::find(sql, name).await?.map(|table| table.oid);
            let successor = outboxes.tables().find(|(_, table)| table.oid == watched.oid);
            if let Some((_, table)) = successor {
                fingerprint.tables.insert(table.name.clone(), watched.clone());
                renamed.push((name.clone(), table.name.clone()));
            } else if !state.forgotten.contains(name)
                && is_published(sql, publication, by_name.unwrap_or(watched.oid)).await?
            {
                return Err(left_out(name, "--table", name));
            }
        }
        let prefixes = prefixes(outboxes);
        let is_covered =
            |prefix: &String| prefixes.iter().any(|ours| ours == prefix || ours == Source::ANY_PREFIX);
        for prefix in state.prefixes.iter().filter(|prefix| !is_covered(prefix)) {
            if !state.forgotten.contains(&messages(prefix)) {
                return Err(left_out(&messages(prefix), "--messages", prefix));
            }
        }
        Ok(Self { fingerprint, renamed })
    }

    /// Moves what is stored about renamed tables to their new names.
    pub(crate) async fn store_names(&self, sql: &Client, pipeline: &str) -> Result<()> {
        for (from, to) in &self.renamed {
            for table in ["backfill", "unmarked", "parked", "dropped"] {
                let update =
                    format!("UPDATE outboxd.{table} SET outbox = $3 WHERE pipeline = $1 AND outbox = $2");
                sql.execute(&update, &[&pipeline, from, to]).await?;
            }
        }
        Ok(())
    }
}

/// The caller holds the lock, and nobody is streaming.
pub(crate) async fn reconcile(deployment: &Deployment, state: &State, outboxes: &Outboxes) -> Result<()> {
    let (sql, publication) = (&deployment.sql, &state.publication);
    let known = Known::load(sql, state, outboxes).await?;
    ids::ensure_no_clash(sql, outboxes, &known.fingerprint).await?;
    let mut fingerprint = known.fingerprint.clone();
    let mut writer = deployment.duplicate().await?;

    let mut added: Vec<_> =
        outboxes.tables().filter(|(_, table)| !fingerprint.tables.contains_key(&table.name)).collect();
    for (outbox, table) in &added {
        checks::ensure_pending_is_known(sql, outbox).await?;
        if !state.publication_adopted && !is_member(sql, publication, table.oid).await? {
            let statement =
                format!("ALTER PUBLICATION {} ADD TABLE {}", quote_ident(publication), table.name);
            sql.batch_execute(&statement).await.map_err(|error| Error::from(error).context(statement))?;
        }
    }
    if !added.is_empty() {
        for (name, watched) in publication::ensure_complete(deployment, publication).await?.tables {
            fingerprint.tables.entry(name).or_insert(watched);
        }
    }

    added.retain(|(outbox, _)| may_have_pending(outbox));
    let transaction = writer.sql.transaction().await?;
    if !added.is_empty() {
        let (added, from): (Vec<_>, _) =
            (added.iter().map(|(outbox, _)| *outbox).collect(), state.progress.position);
        let (mut connection, reader) = (deployment.replication().await?, deployment.replication().await?);
        let created = temporary_slot(deployment, &mut connection).await?;
        let feed = deployment
            .read_log(reader, &state.slot, publication, from, outboxes, fingerprint.clone())
            .await?;
        let streamed = Streamed::read(feed, created.consistent_point, &added).await?;
        stage_pending(deployment, &transaction, &created.snapshot, &added, publication, streamed).await?;
    }
    known.store_names(transaction.client(), &deployment.name).await?;
    // An outbox that has left the set needs no leave any more, and is protected again if it comes back.
    let names: Vec<_> = outboxes.iter().map(|outbox| &*outbox.name).collect();
    let update = "UPDATE outboxd.pipeline SET fingerprint = $2, prefixes = $3, term = 0,
        forgotten = ARRAY(SELECT unnest(forgotten) INTERSECT SELECT unnest($4::text[])) WHERE name = $1";
    transaction
        .execute(update, &[&deployment.name, &Json(&fingerprint), &prefixes(outboxes), &names])
        .await?;
    Ok(transaction.commit().await?)
}

/// Whether the configured outboxes are the ones that the pipeline knows.
pub(crate) fn agree(state: &State, fingerprint: &Fingerprint, outboxes: &Outboxes) -> bool {
    state.prefixes == prefixes(outboxes)
        && fingerprint.tables.len() == outboxes.tables().count()
        && outboxes.tables().all(|(_, table)| fingerprint.tables.contains_key(&table.name))
}

async fn is_member(sql: &Sql, publication: &str, table: u32) -> Result<bool> {
    Ok(publication::Entry::find(sql, publication, table).await?.is_some())
}

/// Whether the publication sends the table's rows in any way: by its name, its schema or its partitions.
async fn is_published(sql: &Sql, publication: &str, table: u32) -> Result<bool> {
    let query = "SELECT EXISTS (
        SELECT FROM pg_publication_tables JOIN pg_namespace n ON nspname = schemaname
        JOIN pg_class c ON relnamespace = n.oid AND relname = tablename
        WHERE pubname = $1 AND (c.oid = $2 OR $2 IN (SELECT relid::oid FROM pg_partition_ancestors(c.oid))))";
    Ok(sql.query_one_scalar(query, &[&publication, &table]).await?)
}

fn prefixes(outboxes: &Outboxes) -> Vec<String> {
    let prefix = |outbox: &Outbox| match &outbox.config.source {
        Source::Messages(prefix) => Some(prefix.clone()),
        Source::Table(_) => None,
    };
    let mut prefixes: Vec<_> = outboxes.iter().filter_map(prefix).collect();
    prefixes.sort();
    prefixes
}

/// The [`Outbox::name`] for a prefix.
fn messages(prefix: &str) -> String {
    format!("messages:{prefix}")
}

fn left_out(outbox: &str, flag: &str, argument: &str) -> Error {
    let (outbox, argument) = (printable(outbox), printable(argument).replace('\'', r"'\''"));
    Error::Config(format!(
        "{outbox} is part of this pipeline but not of the configuration, so its events would be skipped; \
         put it back, or run `outboxd forget {flag} '{argument}'`"
    ))
}

/// What the state calls the table, or else the prefix. Fails if the pipeline has no such outbox.
pub async fn stored_name(
    sql: &Sql,
    state: &State,
    table: Option<&str>,
    prefix: Option<&str>,
) -> Result<String> {
    let name = match table {
        Some(table) => Table::find(sql, table).await?.map_or_else(|| table.to_owned(), |table| table.name),
        None => messages(prefix.unwrap_or_default()),
    };
    let mut known: Vec<_> = Fingerprint::stored(state)?.tables.into_keys().collect();
    known.extend(state.prefixes.iter().map(|prefix| messages(prefix)));
    match known.contains(&name) {
        true => Ok(name),
        false => Err(Error::Failed(printable(&format!(
            "the pipeline has no outbox {name}; it has {}",
            known.join(", ")
        )))),
    }
}

/// Lets a configuration leave the outbox out. It stays in the set until a relay without it leads.
pub async fn forget(deployment: &Deployment, outbox: &str) -> Result<()> {
    let update =
        "UPDATE outboxd.pipeline SET forgotten = array_remove(forgotten, $2) || $2::text WHERE name = $1";
    deployment.sql.execute(update, &[&deployment.name, &outbox]).await?;
    Ok(())
}

//! Follows a configuration that has gained, lost or renamed an outbox since the last start.
//!
//! The state knows every outbox of the pipeline. A relay whose file lacks one would confirm positions past
//! its events, as an old replica would in a rolling deployment. So the set shrinks only when someone says so.

use outboxd_base::{Error, Result};
use outboxd_checkpoint::Store;
use outboxd_config::Source;
use outboxd_connect::Sql;
use outboxd_engine::State;
use outboxd_router::printable;
use outboxd_source::catalog::Table;
use outboxd_source::guard::Fingerprint;
use outboxd_source::{Feed, Outbox, Outboxes, Streamed, checks, ids, publication, slot};

use super::{may_have_pending, stage_pending};
use crate::Deployment;

/// A stored fingerprint, under the names that its tables have in the configuration now.
pub struct Known {
    pub fingerprint: Fingerprint,
    /// The old and the new name of each table that has been renamed.
    pub renamed: Vec<(String, String)>,
}

impl Known {
    /// Refuses a configuration that would skip a table's events by oversight.
    pub async fn load(sql: &Sql, state: &State, outboxes: &Outboxes) -> Result<Self> {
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
                && publication::sends(sql, publication, by_name.unwrap_or(watched.oid)).await?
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
        if !state.publication_adopted {
            publication::add_table(sql, publication, table).await?;
        }
    }
    if !added.is_empty() {
        for (name, watched) in deployment.ensure_published(publication).await?.tables {
            fingerprint.tables.entry(name).or_insert(watched);
        }
    }

    added.retain(|(outbox, _)| may_have_pending(outbox));
    let transaction = writer.sql.transaction().await?;
    let store = Store { sql: transaction.client(), ..deployment.store() };
    if !added.is_empty() {
        let (added, from): (Vec<_>, _) =
            (added.iter().map(|(outbox, _)| *outbox).collect(), state.progress.position);
        let (mut connection, reader) = (deployment.replication().await?, deployment.replication().await?);
        let created = slot::create_temporary(&deployment.sql, &mut connection).await?;
        let feed =
            Feed::open(sql, reader, (&state.slot, publication), from, outboxes, fingerprint.clone()).await?;
        let streamed = Streamed::read(feed.until(created.consistent_point), &added).await?;
        stage_pending(deployment, store, &created.snapshot, &added, publication, streamed).await?;
    }
    store.rename_outboxes(&known.renamed).await?;
    let names: Vec<_> = outboxes.iter().map(|outbox| &*outbox.name).collect();
    store.set_outboxes(&fingerprint.json(), &prefixes(outboxes), &names).await?;
    Ok(transaction.commit().await?)
}

/// Whether the configured outboxes are the ones that the pipeline knows.
pub(crate) fn agree(state: &State, fingerprint: &Fingerprint, outboxes: &Outboxes) -> bool {
    state.prefixes == prefixes(outboxes)
        && fingerprint.tables.len() == outboxes.tables().count()
        && outboxes.tables().all(|(_, table)| fingerprint.tables.contains_key(&table.name))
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

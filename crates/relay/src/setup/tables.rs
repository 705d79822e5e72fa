//! Follows a configuration that has gained, lost or renamed a table since the last start.

use outboxd_checkpoint::State;
use outboxd_connect::{Sql, quote_ident};
use tokio_postgres::Client;
use tokio_postgres::types::Json;

use super::{checks, may_have_pending, publication, stage_pending, temporary_slot};
use crate::catalog::Table;
use crate::guard::Fingerprint;
use crate::{Deployment, Error, Outboxes, Result};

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
            } else if !state.publication_adopted
                && is_member(sql, publication, by_name.unwrap_or(watched.oid)).await?
            {
                return Err(Error::Config(format!(
                    "{name} is part of this pipeline but not of the configuration, so its events would be skipped; \
                     put it back, or run ALTER PUBLICATION {} DROP TABLE {name}",
                    quote_ident(publication)
                )));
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

    // Rows that commit between the change of publication and this snapshot are sent twice.
    added.retain(|(outbox, _)| may_have_pending(outbox));
    let mut connection = deployment.replication().await?;
    let snapshot = if added.is_empty() {
        None
    } else {
        Some(temporary_slot(deployment, &mut connection).await?.snapshot)
    };
    let transaction = writer.sql.transaction().await?;
    if let Some(snapshot) = snapshot {
        let added: Vec<_> = added.iter().map(|(outbox, _)| *outbox).collect();
        stage_pending(deployment, &transaction, &snapshot, &added, publication).await?;
    }
    known.store_names(transaction.client(), &deployment.name).await?;
    let update = "UPDATE outboxd.pipeline SET fingerprint = $2, term = 0 WHERE name = $1";
    transaction.execute(update, &[&deployment.name, &Json(&fingerprint)]).await?;
    Ok(transaction.commit().await?)
}

/// Whether the configured tables are the ones that the pipeline knows.
pub(crate) fn agree(fingerprint: &Fingerprint, outboxes: &Outboxes) -> bool {
    fingerprint.tables.len() == outboxes.tables().count()
        && outboxes.tables().all(|(_, table)| fingerprint.tables.contains_key(&table.name))
}

async fn is_member(sql: &Sql, publication: &str, table: u32) -> Result<bool> {
    Ok(publication::Entry::find(sql, publication, table).await?.is_some())
}

//! Creating a slot, which waits for every open write transaction in the cluster.

use std::time::Duration;

use outboxd_decoder::{Connection, CreatedSlot, SlotKind};

use crate::{Deployment, Error, Result};

const BLOCKER_POLL: Duration = Duration::from_secs(2);

/// Creates a permanent slot, which fails over where Postgres can do that.
pub async fn create_slot(
    deployment: &Deployment,
    connection: &mut Connection,
    name: &str,
) -> Result<CreatedSlot> {
    let kind = if deployment.sql.version() >= 170000 { SlotKind::Failover } else { SlotKind::Permanent };
    create_naming_blockers(deployment, connection, name, kind).await
}

/// Waits out the open transactions, and gives a snapshot and position from after them.
pub async fn temporary_slot(deployment: &Deployment, connection: &mut Connection) -> Result<CreatedSlot> {
    let name = format!("outboxd_temporary_{}", connection.pid());
    create_naming_blockers(deployment, connection, &name, SlotKind::Temporary).await
}

async fn create_naming_blockers(
    deployment: &Deployment,
    connection: &mut Connection,
    name: &str,
    kind: SlotKind,
) -> Result<CreatedSlot> {
    let walsender = connection.pid();
    tokio::select! {
        created = connection.create_slot(name, kind) => {
            created.map_err(|error| Error::from(error).context(format!("cannot create replication slot {name}")))
        }
        Err(error) = name_blockers(deployment, walsender) => Err(error),
    }
}

async fn name_blockers(deployment: &Deployment, walsender: i32) -> Result<std::convert::Infallible> {
    // Without their queries, which may hold payloads. Process 0 stands for a prepared transaction.
    let query = "SELECT pid, usename::text, application_name, date_trunc('second', now() - xact_start)::text
        FROM unnest(pg_blocking_pids($1)) pid LEFT JOIN pg_stat_activity USING (pid)";
    for round in 1.. {
        tokio::time::sleep(BLOCKER_POLL * round.min(15)).await;
        for row in deployment.sql.query(query, &[&walsender]).await? {
            let text = |index| row.try_get::<_, Option<&str>>(index);
            tracing::warn!(
                pid = row.try_get::<_, i32>(0)?,
                user = text(1)?,
                application = text(2)?,
                open_for = text(3)?,
                "creating the slot waits for this open transaction; let it finish, or end it with pg_terminate_backend"
            );
        }
    }
    std::future::pending().await
}

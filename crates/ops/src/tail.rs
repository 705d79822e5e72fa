//! Follows the log through a temporary slot, touching neither Kafka nor the relay's slot and state.

use std::ops::ControlFlow;

use outboxd_base::{Error, Result};
use outboxd_connect::{quote_ident, quote_literal};
use outboxd_engine::{Event, Item, Log, Source};
use outboxd_relay::Deployment;
use outboxd_replication::Connection;
use outboxd_source::{Feed, Outboxes, Rows, Visit, checks, open_snapshot, publication, slot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// Shows each event that commits from now on, until `show` breaks or `stop` is cancelled. Before the
/// pipeline's first start, the rows that it would publish come first.
pub async fn tail(
    deployment: &Deployment,
    stop: &CancellationToken,
    mut show: impl FnMut(&Event<'_>) -> ControlFlow<()>,
) -> Result<()> {
    checks::ensure_logical(&deployment.sql).await?;
    let outboxes = deployment.outboxes().await?;
    let state = deployment.store().state_if_ready().await?;
    let with_pending = state.is_none() && deployment.config.postgres.slot.is_none();
    let name = state.map_or_else(|| deployment.planned_publication().to_owned(), |it| it.publication);

    let connection = deployment.replication().await?;
    let stand_in = match publication::exists(&deployment.sql, &name).await? {
        true => None,
        false => Some(StandIn::create(deployment, &outboxes, connection.pid()).await?),
    };
    let name = stand_in.as_ref().map_or(&name, |stand_in| &stand_in.name);
    let following = follow(deployment, &outboxes, connection, name, with_pending, &mut show);
    let outcome = stop.run_until_cancelled(following).await.unwrap_or(Ok(()));
    let removed = match stand_in {
        Some(stand_in) => stand_in.remove(deployment).await,
        None => Ok(()),
    };
    outcome.and(removed)
}

async fn follow(
    deployment: &Deployment,
    outboxes: &Outboxes,
    mut connection: Connection,
    publication: &str,
    with_pending: bool,
    show: &mut impl FnMut(&Event<'_>) -> ControlFlow<()>,
) -> Result<()> {
    let fingerprint = deployment.fingerprint(publication).await?;
    fingerprint.faults(publication).for_each(|fault| tracing::warn!("{fault}"));
    let slot = slot::create_temporary(&deployment.sql, &mut connection).await?;
    for outbox in outboxes.iter().filter(|outbox| with_pending && outbox.config.pending.is_some()) {
        let reader = open_snapshot(&deployment.sql, &slot.snapshot).await?;
        let mut rows = Rows::of(&reader, outbox, &outbox.pending_rows(&reader, publication).await?).await?;
        if rows.try_for_each(async |row| Ok(show(&row))).await?.is_some() {
            return Ok(());
        }
    }

    let from = slot.consistent_point.into();
    let mut feed =
        Feed::open(&deployment.sql, connection, (&slot.name, publication), from, outboxes, fingerprint)
            .await?;
    let feedback = feed.feedback();
    tracing::info!("waiting for events");
    'log: while feed.fill().await? {
        while let Some(item) = feed.next().await? {
            match item {
                Item::Event(event) if show(&event).is_break() => break 'log,
                Item::Reached(lsn) => feedback.confirm(lsn),
                _ => {}
            }
        }
        // A backlog is never pending, and the status timer shares this thread.
        tokio::task::yield_now().await;
    }
    feed.close().await;
    Ok(())
}

/// A publication that lasts as long as this process.
///
/// Postgres has no temporary ones. So a second connection waits on the server for a lock that the first
/// one holds, and then drops it. That statement runs to its end even if this process is killed.
struct StandIn {
    name: String,
    removal: AbortOnDropHandle<Result<()>>,
}

impl StandIn {
    async fn create(deployment: &Deployment, outboxes: &Outboxes, number: i32) -> Result<Self> {
        let name = format!("outboxd_tail_{number}");
        let lock = format!("hashtext('outboxd tail'), hashtext({})", quote_literal(&name));
        deployment.sql.batch_execute(&format!("SELECT pg_advisory_lock({lock})")).await?;
        let remover = deployment.duplicate().await?.sql;
        remover.batch_execute("SET client_connection_check_interval = 0").await?;
        // Each COMMIT gives up the snapshot, which would hold back vacuum.
        let remove = format!(
            "DO $$ BEGIN
                WHILE NOT pg_try_advisory_xact_lock({lock}) LOOP PERFORM pg_sleep(0.1); COMMIT; END LOOP;
                DROP PUBLICATION IF EXISTS {};
             END $$",
            quote_ident(&name)
        );
        let removal = tokio::spawn(async move { Ok(remover.batch_execute(&remove).await?) });
        publication::create(&deployment.sql, &name, outboxes).await?;
        Ok(Self { name, removal: AbortOnDropHandle::new(removal) })
    }

    async fn remove(self, deployment: &Deployment) -> Result<()> {
        let remove = async {
            deployment.sql.batch_execute("SELECT pg_advisory_unlock_all()").await?;
            self.removal.await.map_err(|error| Error::Failed(error.to_string()))?
        };
        remove.await.map_err(|error| error.context(format!("cannot drop publication {}", self.name)))
    }
}

//! The numbered steps that build schema `outboxd`. A released step never changes.

use outboxd_base::{Error, Result};
use tokio_postgres::{Client, Transaction};

const STEPS: &[&str] = &[
    include_str!("../migrations/0001_state.sql"),
    include_str!("../migrations/0002_alarms_and_topics.sql"),
    include_str!("../migrations/0003_swept.sql"),
];
const LOCK: &str = "SELECT pg_advisory_xact_lock(hashtext('outboxd'), 0)";

/// The version that this build writes.
pub const LATEST: usize = STEPS.len();

/// The version of the state in this database; zero if there is none.
pub async fn version(sql: &Client) -> Result<usize> {
    let exists =
        "SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'outboxd' AND tablename = 'migration')";
    if !sql.query_typed_one(exists, &[]).await?.try_get::<_, bool>(0)? {
        return Ok(0);
    }
    let row = sql.query_typed_one("SELECT coalesce(max(version), 0) FROM outboxd.migration", &[]).await?;
    Ok(row.try_get::<_, i32>(0)? as usize)
}

/// Fails on state that a newer relay has written.
pub(crate) fn ensure_known(version: usize) -> Result<usize> {
    let newer = || {
        format!(
            "schema outboxd is at version {version}, and this outboxd knows {LATEST}; run a newer outboxd"
        )
    };
    if version <= LATEST { Ok(version) } else { Err(Error::Config(newer())) }
}

/// The statements that bring an existing schema from `version` to [`LATEST`].
pub fn script(version: usize) -> String {
    let steps = (1..).zip(STEPS).skip(version);
    steps
        .map(|(number, step)| format!("{step}\nINSERT INTO outboxd.migration (version) VALUES ({number});\n"))
        .collect()
}

/// The tables that the steps create, without their schema.
pub fn tables() -> impl Iterator<Item = &'static str> {
    let lines = STEPS.iter().flat_map(|step| step.lines());
    lines.filter_map(|line| line.strip_prefix("CREATE TABLE outboxd.")?.split(' ').next())
}

/// Creates or upgrades the state, all or nothing. Safe beside other relays that do the same.
pub async fn apply(sql: &mut Client) -> Result<()> {
    let transaction = sql.transaction().await?;
    transaction.batch_execute(LOCK).await?;
    // IF NOT EXISTS would still ask for the right to create schemas.
    if transaction.query_opt("SELECT FROM pg_namespace WHERE nspname = 'outboxd'", &[]).await?.is_none() {
        transaction.batch_execute("CREATE SCHEMA outboxd").await?;
    }
    transaction.batch_execute(&script(version(transaction.client()).await?)).await?;
    Ok(transaction.commit().await?)
}

/// The SQL that removes the schema. Nothing cascades, so whatever others have built in or on it survives.
pub fn removal() -> String {
    let tables: Vec<_> = tables().map(|table| format!("outboxd.{table}")).collect();
    format!("DROP TABLE IF EXISTS {}; DROP SCHEMA outboxd", tables.join(", "))
}

/// Keeps every other relay from using the schema until the transaction ends, and says whether it holds a pipeline.
pub async fn lock_and_check_use(transaction: &Transaction<'_>) -> Result<bool> {
    transaction.batch_execute(&format!("{LOCK}; LOCK outboxd.pipeline")).await?;
    Ok(transaction.client().query_one_scalar("SELECT EXISTS (SELECT FROM outboxd.pipeline)", &[]).await?)
}

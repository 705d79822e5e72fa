//! The events of the last recovery, which count as the first of the window that it has started.
//!
//! A recovery stages what the log could no longer give, so the log holds nothing to compare those events with.
//! Their rows therefore stay in `outboxd.backfill` after they are sent, until the window moves on. They must not
//! stay longer: `verify` could not see the events between them and the window, and might repair a stale value.

use std::ops::Range;

use jiff::Timestamp;
use outboxd_decoder::Lsn;
use serde::{Deserialize, Serialize};
use tokio_postgres::Client;
use tokio_postgres::types::Json;

use crate::{Deployment, Result};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Recovered {
    pub(crate) at: Timestamp,
    /// Where the stream resumed.
    pub(crate) position: Lsn,
    /// The rows of the backfill that hold the events, while they are kept.
    pub(crate) kept: Option<Range<u64>>,
}

impl Recovered {
    pub(crate) async fn load(deployment: &Deployment) -> Result<Option<Self>> {
        // The JSON form also reads state that no relay has upgraded yet.
        let query =
            "SELECT coalesce(to_jsonb(p) -> 'recovery', 'null') FROM outboxd.pipeline p WHERE name = $1";
        let row = deployment.sql.query_opt_scalar(query, &[&deployment.name]).await?;
        Ok(row.and_then(|Json(recovered)| recovered))
    }

    /// Call this in the transaction that stages the events.
    pub(crate) async fn store(&self, sql: &Client, pipeline: &str) -> Result<()> {
        sql.execute("UPDATE outboxd.pipeline SET recovery = $2 WHERE name = $1", &[&pipeline, &Json(self)])
            .await?;
        Ok(())
    }
}

/// Lets the next checkpoint delete the kept rows, unless the window still starts where they end.
pub(super) async fn expire(deployment: &Deployment) -> Result<()> {
    if let Some(recovered @ Recovered { kept: Some(_), .. }) = Recovered::load(deployment).await?
        && super::start(deployment).await? != Some(recovered.position)
    {
        // A later recovery may have replaced the record since it was read.
        let update =
            "UPDATE outboxd.pipeline SET recovery = recovery - 'kept' WHERE name = $1 AND recovery = $2";
        deployment.sql.execute(update, &[&deployment.name, &Json(&recovered)]).await?;
    }
    Ok(())
}

use outboxd_checkpoint::{State, read_lsn};
use serde::Serialize;

use crate::slot::Slot;
use crate::{Deployment, Result};

/// How a pipeline's slots stand. Cheap enough to read every second.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Vitals {
    /// Log written since the stored position, by anything in the cluster.
    pub lag_bytes: u64,
    /// Log that the slot keeps on disk.
    pub wal_held_bytes: u64,
    /// Log that can still be written before Postgres invalidates the slot; `None` without a limit.
    pub wal_margin_bytes: Option<i64>,
    /// The application that is reading the slot.
    #[serde(skip)]
    pub(crate) reader: Option<String>,
    /// Postgres holds changes back until `synchronized_standby_slots` have them.
    #[serde(skip)]
    pub(crate) reader_waits_for_standby: bool,
    /// The leader's checkpoint waits for a synchronous standby.
    #[serde(skip)]
    pub(crate) store_waits_for_standby: bool,
    /// The processes whose locks it waits for.
    #[serde(skip)]
    pub(crate) store_waits_for: Vec<i32>,
}

impl Vitals {
    pub async fn read(deployment: &Deployment, state: &State) -> Result<Self> {
        let slot = Slot::find(&deployment.sql, &state.slot).await?.filter(|slot| slot.usable_here);
        let pid = slot.as_ref().and_then(|slot| slot.active_pid);
        let query = "SELECT pg_current_wal_flush_lsn() AS lsn, reader.application_name,
                reader.wait_event IS NOT DISTINCT FROM 'WaitForStandbyConfirmation',
                keeper.wait_event IS NOT DISTINCT FROM 'SyncRep',
                CASE WHEN keeper.wait_event_type = 'Lock' THEN pg_blocking_pids(keeper.pid) ELSE '{}' END
            FROM outboxd.pipeline p LEFT JOIN pg_stat_activity reader ON reader.pid = $2
            LEFT JOIN pg_stat_activity keeper ON keeper.pid = p.leader_pid WHERE p.name = $1";
        let row = deployment.sql.query_one(query, &[&deployment.name, &pid]).await?;
        let end = read_lsn(&row, "lsn")?.unwrap_or_default();
        Ok(Self {
            lag_bytes: end.since(state.progress.position.lsn),
            wal_held_bytes: slot.as_ref().and_then(|slot| slot.restart).map_or(0, |oldest| end.since(oldest)),
            wal_margin_bytes: slot.and_then(|slot| slot.margin),
            reader: row.try_get(1)?,
            reader_waits_for_standby: row.try_get(2)?,
            store_waits_for_standby: row.try_get(3)?,
            store_waits_for: row.try_get(4)?,
        })
    }
}

use outboxd_base::Result;
use outboxd_decoder::Lsn;
use outboxd_engine::State;
use outboxd_source::slot;
use serde::Serialize;
use tokio_postgres::Client;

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
    pub reader: Option<String>,
    /// Postgres holds changes back until `synchronized_standby_slots` have them.
    #[serde(skip)]
    pub reader_waits_for_standby: bool,
    /// The leader's checkpoint waits for a synchronous standby.
    #[serde(skip)]
    pub store_waits_for_standby: bool,
    /// The processes whose locks it waits for.
    #[serde(skip)]
    pub store_waits_for: Vec<i32>,
}

impl Vitals {
    pub async fn read(sql: &Client, state: &State) -> Result<Self> {
        let slot = slot::find(sql, &state.slot).await?.filter(|slot| slot.usable_here);
        let pid = slot.as_ref().and_then(|slot| slot.active_pid);
        let query = "SELECT pg_current_wal_flush_lsn(), reader.application_name,
                reader.wait_event IS NOT DISTINCT FROM 'WaitForStandbyConfirmation',
                writer.wait_event IS NOT DISTINCT FROM 'SyncRep',
                CASE WHEN writer.wait_event_type = 'Lock' THEN pg_blocking_pids(writer.pid) ELSE '{}' END
            FROM (SELECT) one LEFT JOIN pg_stat_activity reader ON reader.pid = $1
            LEFT JOIN pg_stat_activity writer ON writer.pid = $2";
        let row = sql.query_one(query, &[&pid, &state.leader_pid]).await?;
        let end: Lsn = row.try_get(0)?;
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

//! Which of a table's rows may have committed after a position of the log.
//!
//! Rows carry a transaction id and no position. Each checkpoint has a sample that links the two: a
//! transaction that commits past the sample's position has an id at or above the sample's. Updates
//! and rewrites only raise a row's id, and freezing keeps it, so the test errs towards extra rows.

use outboxd_base::Result;
use outboxd_checkpoint::Checkpoint;
use outboxd_decoder::{Lsn, System};
use outboxd_engine::State;

use crate::Deployment;

/// The condition that [`committed_after`] gives when it cannot rule out any row.
pub const ALL_ROWS: &str = "true";

/// A position, with the log that it belongs to.
#[derive(Debug, Clone, Copy)]
pub struct LogPoint<'a> {
    pub system_id: &'a str,
    pub timeline: u32,
    pub lsn: Lsn,
}

impl<'a> LogPoint<'a> {
    /// Where the pipeline has got to.
    pub fn stored(state: &'a State) -> Self {
        Self { system_id: &state.system_id, timeline: state.timeline, lsn: state.progress.position.lsn }
    }
}

/// An SQL condition that holds for every row of any table that committed at or after `point`, and
/// for some earlier ones. `system` is the server that will be asked.
pub async fn committed_after(
    deployment: &Deployment,
    system: &System,
    point: LogPoint<'_>,
) -> Result<String> {
    let checkpoints = deployment.store().history().await?;
    Ok(oldest_xid(&checkpoints, system, point).map_or_else(|| ALL_ROWS.to_owned(), written_since))
}

fn oldest_xid(checkpoints: &[Checkpoint], system: &System, point: LogPoint<'_>) -> Option<i64> {
    let lsn = system.shares_until(point.system_id, point.timeline)?.min(point.lsn);
    let applies = |Checkpoint { system_id, timeline, sample, .. }: &&Checkpoint| {
        sample.lsn <= lsn && system.holds(system_id, *timeline, sample.lsn)
    };
    checkpoints.iter().find(applies).map(|checkpoint| checkpoint.sample.xmin)
}

/// A row keeps only the low 32 bits of its id. It passes if they fall among the ids handed out from
/// `xid` up to the query's own snapshot, which after 2^32 transactions is every row.
pub(crate) fn written_since(xid: i64) -> String {
    let handed_out = format!("(SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint - {xid})");
    format!("(((xmin::text::bigint - {xid}) & 4294967295) <= {handed_out} OR {handed_out} < 0 OR xmin = '2')")
}

#[cfg(test)]
mod tests {
    use outboxd_checkpoint::Sample;
    use outboxd_decoder::History;

    use super::*;

    fn checkpoint(system_id: &str, timeline: u32, lsn: u64, xmin: i64) -> Checkpoint {
        Checkpoint {
            stored_at: jiff::Timestamp::UNIX_EPOCH,
            system_id: system_id.into(),
            timeline,
            position: Lsn(lsn - 1).into(),
            sample: Sample { xmin, lsn: Lsn(lsn) },
        }
    }

    #[test]
    fn only_a_sample_from_this_servers_past_at_or_before_the_position_counts() {
        let history = History::parse(2, "1\t0/100\tpromoted").unwrap();
        let system = System { id: "here".into(), history, flushed: Lsn(0x900) };
        let checkpoints = [
            checkpoint("here", 2, 0x300, 30),
            checkpoint("here", 1, 0x200, 99),
            checkpoint("here", 1, 0x80, 8),
            checkpoint("elsewhere", 1, 0x10, 77),
        ];
        let xid = |system_id, timeline, lsn| {
            oldest_xid(&checkpoints, &system, LogPoint { system_id, timeline, lsn: Lsn(lsn) })
        };
        assert_eq!(xid("here", 2, 0x300), Some(30));
        assert_eq!(xid("here", 2, 0x2FF), Some(8));
        assert_eq!(xid("here", 1, 0x400), Some(8), "the branch that was lost");
        assert_eq!(xid("here", 1, 0x7F), None);
        assert_eq!(xid("here", 3, 0x400), None);
        assert_eq!(xid("elsewhere", 1, 0x400), None);
    }
}

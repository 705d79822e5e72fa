//! Requests that the leader send nothing to some topics, in `outboxd.hold`.

use jiff::Timestamp;
use outboxd_base::Result;
use outboxd_connect::from_row;
use outboxd_engine::Position;
use outboxd_engine::parking::TopicHold;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_postgres::Row;
use tokio_postgres::types::{Json, Type};

use crate::Store;
use crate::store::read_position;

#[derive(Debug, Clone, Default)]
pub struct Hold {
    pub seq: i64,
    /// `None` is every topic.
    pub topics: Option<Vec<String>>,
    pub reason: String,
    pub claim: Option<Claim>,
    /// Where the leader stopped sending to the topics, once it has said so.
    pub position: Option<Position>,
    /// The replay window no longer reaches back to where the replay would go on.
    pub has_lost_start: bool,
}

/// The replay that a hold stands for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claim {
    pub selection: Value,
    pub from_table: bool,
    /// Where it began, and where it has got to. Either completes it.
    pub starts: Vec<Start>,
}

/// Where reading begins: at `position`, and there at the first commit from `since` on.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Start {
    #[serde(flatten)]
    pub position: Position,
    pub since: Option<Timestamp>,
}

impl Start {
    pub fn at(position: Position) -> Self {
        Self { position, since: None }
    }
}

impl Hold {
    /// Where in the log its replay goes on. `None` if it needs no log, or the window has lost that place.
    pub fn start(&self) -> Option<Start> {
        let claim = self.claim.as_ref().filter(|claim| !claim.from_table && !self.has_lost_start)?;
        claim.starts.last().copied()
    }

    pub fn covers(&self, topic: &str) -> bool {
        self.topics.as_ref().is_none_or(|topics| topics.iter().any(|held| held == topic))
    }
}

impl Store<'_> {
    /// Oldest first. A hold on no topic only prompts the leader to store a checkpoint.
    pub async fn holds(self) -> Result<Vec<Hold>> {
        let query = "SELECT * FROM outboxd.hold WHERE pipeline = $1 ORDER BY seq";
        let hold = |row: &Row| {
            let claim = row.try_get::<_, Option<Json<Claim>>>("replay")?.map(|Json(claim)| claim);
            Ok(
                from_row!(row, Hold { seq, topics, reason; claim, position: read_position(row)?, has_lost_start: false }),
            )
        };
        self.sql.query_typed(query, &[(&self.name, Type::TEXT)]).await?.iter().map(hold).collect()
    }

    /// Returns the new hold's number.
    pub async fn insert_hold(
        self,
        topics: Option<&[String]>,
        reason: &str,
        claim: Option<&Claim>,
    ) -> Result<i64> {
        let insert = "INSERT INTO outboxd.hold (pipeline, topics, reason, replay) VALUES ($1, $2, $3, $4) RETURNING seq";
        self.scalar(insert, &[&topics, &reason, &claim.map(Json)]).await
    }

    pub async fn update_holds(self, seqs: &[i64], reason: &str, claim: Option<&Claim>) -> Result<()> {
        let update =
            "UPDATE outboxd.hold SET reason = $3, replay = $4 WHERE pipeline = $1 AND seq = ANY ($2)";
        self.execute(update, &[&seqs, &reason, &claim.map(Json)]).await
    }

    pub async fn delete_holds(self, seqs: impl IntoIterator<Item = i64>) -> Result<()> {
        let (delete, seqs) =
            ("DELETE FROM outboxd.hold WHERE pipeline = $1 AND seq = ANY ($2)", Vec::from_iter(seqs));
        if seqs.is_empty() { Ok(()) } else { self.execute(delete, &[&seqs]).await }
    }

    /// Answers a hold with the stored position, in place of a leader, and ends the last leader's lease.
    pub async fn answer_hold(self, seq: i64) -> Result<()> {
        let answer =
            "WITH stored AS (UPDATE outboxd.pipeline SET term = 0 WHERE name = $1 RETURNING lsn, ordinal)
            UPDATE outboxd.hold h SET lsn = stored.lsn, ordinal = stored.ordinal FROM stored
            WHERE pipeline = $1 AND seq = $2 AND h.lsn IS NULL";
        self.execute(answer, &[&seq]).await
    }

    /// Keeps other processes from holding or releasing topics, until the connection ends.
    pub async fn try_lock_holds(self) -> Result<bool> {
        self.scalar("SELECT pg_try_advisory_lock(hashtext('outboxd.hold'), hashtext($1))", &[]).await
    }

    pub(crate) async fn topic_holds(self) -> Result<Vec<TopicHold>> {
        let hold =
            |Hold { seq, topics, position, .. }| TopicHold { seq, topics, acknowledged: position.is_some() };
        Ok(self.holds().await?.into_iter().map(hold).collect())
    }
}

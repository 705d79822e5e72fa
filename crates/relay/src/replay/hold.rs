//! Asks the relay to send nothing to some topics, through rows of `outboxd.hold`.
//!
//! The leader answers with a position. It has sent or parked those topics' events before it, and
//! parks all later ones until the row is gone. A replay up to that position therefore lands wholly
//! between the two. Half a replay leaves old values last, so its holds outlive it, and only a replay
//! that covers the rest takes them over. The replay window keeps the log for that replay meanwhile.

use std::time::Instant;

use outboxd_checkpoint::{Position, State, read_position};
use outboxd_config::{Config, Delivery, Source};
use outboxd_decoder::Lsn;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tokio_postgres::types::Json;

use super::range::Start;
use super::sent::{PATIENCE, POLL, RECONNECTING, is_running};
use super::{Bound, Request, Selection, Span};
use crate::{Deployment, Error, Result, printable, window};

/// The replay that a hold stands for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Claim {
    pub(super) selection: Selection,
    pub(super) from_table: bool,
    /// Where it began, and where it has got to. Either completes it.
    pub(super) starts: Vec<Start>,
}

impl Claim {
    /// The table stands in for the log only once the window has lost the hold's start.
    fn completes(&self, hold: &Hold) -> bool {
        hold.claim.as_ref().is_some_and(|theirs| {
            self.selection == theirs.selection
                && self.from_table == (theirs.from_table || hold.has_lost_start)
                && self.starts.iter().any(|start| theirs.starts.iter().any(|other| start.covers(other)))
        })
    }

    /// Takes the place of the hold's reason, whose command the window can no longer serve.
    fn reason_without(&self, start: Start, config: &Config) -> String {
        let rewind = Request {
            span: Span { from: Some(Bound::Lsn(start.lsn)), to: None, from_table: true },
            selection: self.selection.clone(),
            rewind: true,
            invocation: vec!["outboxd".into(), "replay".into()],
            ..Request::default()
        };
        let remedy = match config.outboxes.iter().any(|outbox| matches!(outbox.source, Source::Table(_))) {
            true => format!("This command completes it with the rows that remain: {}", rewind.command()),
            false => "`outboxd replay --release` ends it".to_owned(),
        };
        format!("a replay whose start, {}, is no longer in the replay window. {remedy}", start.lsn)
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Hold {
    #[serde(skip)]
    seq: i64,
    /// `None` is every topic.
    pub topics: Option<Vec<String>>,
    pub reason: String,
    #[serde(skip)]
    claim: Option<Claim>,
    #[serde(skip)]
    position: Option<Position>,
    /// The replay window no longer reaches back to where the replay would go on.
    #[serde(skip)]
    pub(crate) has_lost_start: bool,
}

impl Hold {
    /// Where in the log its replay goes on. `None` if it needs no log, or the window has lost that place.
    pub(crate) fn start(&self) -> Option<Start> {
        let claim = self.claim.as_ref().filter(|claim| !claim.from_table && !self.has_lost_start)?;
        claim.starts.last().copied()
    }

    fn covers(&self, topic: &str) -> bool {
        self.topics.as_ref().is_none_or(|topics| topics.iter().any(|held| held == topic))
    }

    fn overlaps(&self, topics: Option<&[String]>) -> bool {
        topics.is_none_or(|topics| topics.iter().any(|topic| self.covers(topic)))
    }
}

/// One process's holds.
pub(crate) struct Holds {
    /// Its session keeps other processes from holding, or releasing, at the same time.
    locked: Option<Deployment>,
    own: Vec<Hold>,
    claim: Option<Claim>,
    reason: String,
}

impl Holds {
    /// For work that leaves nothing stale when it is cut short.
    pub(crate) fn unclaimed(reason: &str) -> Self {
        Self { locked: None, own: Vec::new(), claim: None, reason: reason.to_owned() }
    }

    /// Takes over the holds of the interrupted replay that this one completes, if there is one.
    pub(super) async fn claim(deployment: &Deployment, claim: Claim, reason: String) -> Result<Self> {
        let is_ours = |hold: &Hold| claim.completes(hold);
        let mut holds = Self { locked: None, own: Vec::new(), claim: Some(claim.clone()), reason };
        if standing(deployment).await?.iter().any(is_ours) {
            holds.lock(deployment).await?;
            holds.own = standing(deployment).await?.into_iter().filter(is_ours).collect();
            holds.store(deployment).await?;
        }
        Ok(holds)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.own.is_empty()
    }

    /// Where the relay stopped sending to the topic.
    #[inline]
    pub(super) fn position(&self, topic: &str) -> Option<Position> {
        self.own.iter().find(|hold| hold.covers(topic))?.position
    }

    /// How far the log has to be read for the sake of the held topics.
    #[inline]
    pub(super) fn last_position(&self) -> Position {
        self.own.iter().filter_map(|hold| hold.position).max().unwrap_or_default()
    }

    /// Holds these topics, or with `None` all, and waits until every hold has its position.
    pub(crate) async fn take(&mut self, deployment: &Deployment, topics: Option<Vec<String>>) -> Result<()> {
        let is_held = match &topics {
            Some(topics) => topics.iter().all(|topic| self.own.iter().any(|hold| hold.covers(topic))),
            None => self.own.iter().any(|hold| hold.topics.is_none()),
        };
        if !is_held {
            self.lock(deployment).await?;
            let is_in_the_way = |hold: &Hold| {
                hold.overlaps(topics.as_deref()) && self.own.iter().all(|own| own.seq != hold.seq)
            };
            if let Some(Hold { reason, .. }) = standing(deployment).await?.into_iter().find(is_in_the_way) {
                return Err(Error::Failed(format!(
                    "the topic is held for {}\n`outboxd replay --release` gives that up",
                    printable(reason.as_bytes())
                )));
            }
            let seq = insert(deployment, topics.as_deref(), &self.reason, self.claim.as_ref()).await?;
            let reason = self.reason.clone();
            self.own.push(Hold { seq, topics, reason, claim: None, position: None, has_lost_start: false });
        }
        for hold in self.own.iter_mut().filter(|hold| hold.position.is_none()) {
            hold.position = Some(await_answer(deployment, hold.seq).await?);
        }
        Ok(())
    }

    /// Records how far the replay has got, for the one that resumes it.
    pub(super) async fn leave(
        &mut self,
        deployment: &Deployment,
        at: Option<Start>,
        reason: String,
    ) -> Result<()> {
        self.reason = reason;
        if let Some(claim) = &mut self.claim {
            claim.starts.extend(at);
        }
        self.store(deployment).await
    }

    /// Ends a replay that has gone through. It has restored the held topics, so the relay takes them as they are now.
    pub(super) async fn finish(&mut self, deployment: &Deployment) -> Result<()> {
        if deployment.is_upgraded().await? {
            for hold in &self.own {
                crate::topics::forget(&deployment.sql, &deployment.name, hold.topics.as_deref()).await?;
            }
        }
        self.release(deployment).await
    }

    pub(crate) async fn release(&mut self, deployment: &Deployment) -> Result<()> {
        delete(deployment, &std::mem::take(&mut self.own).iter().map(|hold| hold.seq).collect::<Vec<_>>())
            .await
    }

    /// Makes sure that nobody has taken the holds away, as they can once the lock's connection is lost.
    pub(super) async fn renew(&mut self, deployment: &Deployment) -> Result<()> {
        if self.own.is_empty() {
            return Ok(());
        }
        self.lock(deployment).await?;
        let standing = standing(deployment).await?;
        match self.own.iter().all(|own| standing.iter().any(|hold| hold.seq == own.seq)) {
            true => Ok(()),
            false => Err(Error::Failed("the hold was removed, so live events may lie among the replayed ones; run the whole replay again".into())),
        }
    }

    async fn store(&self, deployment: &Deployment) -> Result<()> {
        let seqs: Vec<_> = self.own.iter().map(|hold| hold.seq).collect();
        let update =
            "UPDATE outboxd.hold SET reason = $3, replay = $4 WHERE pipeline = $1 AND seq = ANY ($2)";
        let claim = self.claim.as_ref().map(Json);
        deployment.sql.execute(update, &[&deployment.name, &seqs, &self.reason, &claim]).await?;
        Ok(())
    }

    async fn lock(&mut self, deployment: &Deployment) -> Result<()> {
        if self.locked.as_ref().is_none_or(|locked| locked.sql.is_closed()) {
            self.locked = Some(lock(deployment).await?);
            // With the lock free, those without a claim belong to a process that has died.
            let orphans =
                "DELETE FROM outboxd.hold WHERE pipeline = $1 AND replay IS NULL AND topics <> '{}'";
            deployment.sql.execute(orphans, &[&deployment.name]).await?;
        }
        Ok(())
    }
}

/// The holds on at least one topic, oldest first.
pub async fn standing(deployment: &Deployment) -> Result<Vec<Hold>> {
    let query =
        "SELECT * FROM outboxd.hold WHERE pipeline = $1 AND topics IS DISTINCT FROM '{}' ORDER BY seq";
    let hold = |row: &tokio_postgres::Row| {
        Ok(Hold {
            seq: row.try_get("seq")?,
            topics: row.try_get("topics")?,
            reason: row.try_get("reason")?,
            claim: row.try_get::<_, Option<Json<Claim>>>("replay")?.map(|Json(claim)| claim),
            position: read_position(row)?,
            has_lost_start: false,
        })
    };
    let rows = deployment.sql.query(query, &[&deployment.name]).await?;
    let mut holds = rows.iter().map(hold).collect::<Result<Vec<_>>>()?;
    for hold in &mut holds {
        if let Some((start, claim)) = hold.start().zip(hold.claim.as_ref())
            && window::start(deployment).await?.is_none_or(|window| window > start.lsn)
        {
            (hold.reason, hold.has_lost_start) = (claim.reason_without(start, &deployment.config), true);
        }
    }
    Ok(holds)
}

/// Gives up every hold, unless its replay is still running.
pub async fn release_all(deployment: &Deployment) -> Result<()> {
    let locked = lock(deployment).await?;
    locked.sql.execute("DELETE FROM outboxd.hold WHERE pipeline = $1", &[&deployment.name]).await?;
    Ok(())
}

/// Waits until a running relay has finished its backfill and stored a position at or past `lsn`.
/// An idle one seldom stores, so a hold on no topic prompts it.
pub(super) async fn await_relay(deployment: &Deployment, lsn: Lsn) -> Result<()> {
    let (mut last, mut moved_at) = (None, Instant::now());
    loop {
        let state = deployment.ready_state().await?;
        let is_past = state.progress.position.lsn >= lsn && state.progress.backfill >= state.backfill_total;
        if is_past || !is_running(deployment, &state).await? {
            return Ok(());
        }
        let progress = Some((state.progress.position, state.progress.backfill));
        if progress != last {
            (last, moved_at) = (progress, Instant::now());
        } else if moved_at.elapsed() > PATIENCE {
            return Err(not_advancing());
        }
        let seq = insert(deployment, Some(&[]), "a replay waits for a checkpoint", None).await?;
        let answer = await_answer(deployment, seq).await;
        delete(deployment, &[seq]).await.and(answer)?;
    }
}

async fn lock(deployment: &Deployment) -> Result<Deployment> {
    let locked = deployment.duplicate().await?;
    let lock = "SELECT pg_try_advisory_lock(hashtext('outboxd.hold'), hashtext($1))";
    let asked = Instant::now();
    while !locked.sql.query_one_scalar::<bool, _>(lock, &[&deployment.name]).await? {
        if asked.elapsed() > RECONNECTING {
            return Err(Error::Failed(
                "another replay or repair is holding topics; wait until it has ended".into(),
            ));
        }
        sleep(POLL).await;
    }
    Ok(locked)
}

async fn insert(
    deployment: &Deployment,
    topics: Option<&[String]>,
    reason: &str,
    claim: Option<&Claim>,
) -> Result<i64> {
    let insert =
        "INSERT INTO outboxd.hold (pipeline, topics, reason, replay) VALUES ($1, $2, $3, $4) RETURNING seq";
    Ok(deployment
        .sql
        .query_one_scalar(insert, &[&deployment.name, &topics, &reason, &claim.map(Json)])
        .await?)
}

async fn delete(deployment: &Deployment, seqs: &[i64]) -> Result<()> {
    if !seqs.is_empty() {
        let delete = "DELETE FROM outboxd.hold WHERE pipeline = $1 AND seq = ANY ($2)";
        deployment.sql.execute(delete, &[&deployment.name, &seqs]).await?;
    }
    Ok(())
}

async fn await_answer(deployment: &Deployment, seq: i64) -> Result<Position> {
    let (asked, query) =
        (Instant::now(), "SELECT lsn, ordinal FROM outboxd.hold WHERE pipeline = $1 AND seq = $2");
    loop {
        let row = deployment.sql.query_opt(query, &[&deployment.name, &seq]).await?;
        let row = row.ok_or_else(|| Error::Failed("the hold was removed".into()))?;
        if let Some(position) = read_position(&row)? {
            return Ok(position);
        }
        let state = deployment.ready_state().await?;
        if !is_running(deployment, &state).await? {
            answer_for_relay(deployment, &state, seq, asked).await?;
        }
        if asked.elapsed() > PATIENCE {
            return Err(not_advancing());
        }
        sleep(POLL).await;
    }
}

/// The next leader finds the hold, and parks all past the stored position, sent before or not. Ending
/// the lease keeps the last one from storing another. In exactly-once mode it would not send them again.
async fn answer_for_relay(deployment: &Deployment, state: &State, seq: i64, asked: Instant) -> Result<()> {
    if deployment.config.delivery == Delivery::ExactlyOnce {
        return match asked.elapsed() > RECONNECTING {
            true => Err(Error::Failed(format!(
                "in exactly-once mode only a running relay knows what it has sent past {}; start `outboxd run` first",
                state.progress.position.lsn
            ))),
            false => Ok(()),
        };
    }
    let answer =
        "WITH stored AS (UPDATE outboxd.pipeline SET term = 0 WHERE name = $1 RETURNING lsn, ordinal)
        UPDATE outboxd.hold h SET lsn = stored.lsn, ordinal = stored.ordinal FROM stored
        WHERE pipeline = $1 AND seq = $2 AND h.lsn IS NULL";
    deployment.sql.execute(answer, &[&deployment.name, &seq]).await?;
    Ok(())
}

fn not_advancing() -> Error {
    Error::Failed(format!("the relay has not advanced for {PATIENCE:?}; see `outboxd status`"))
}

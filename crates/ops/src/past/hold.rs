//! Asks the relay to send nothing to some topics, through rows of `outboxd.hold`.
//!
//! The leader answers with a position. It has sent or parked those topics' events before it, and
//! parks all later ones until the row is gone. A replay up to that position therefore lands wholly
//! between the two. Half a replay leaves old values last, so its holds outlive it, and only a replay
//! that covers the rest takes them over. The replay window keeps the log for that replay meanwhile.

use std::time::Instant;

use outboxd_base::{Error, Result, poll_until, poll_while_moving};
use outboxd_checkpoint::{Claim, Hold, Start};
use outboxd_config::{Delivery, Source};
use outboxd_decoder::Lsn;
use outboxd_engine::Position;
use outboxd_relay::{Deployment, window};
use outboxd_router::printable;

use super::request::{Bound, Request, Span};
use super::sent::{PATIENCE, RECONNECTING, is_running};

/// Whether our replay gives all that the hold's still has to. The table stands in for the log only once the
/// window has lost the hold's start.
fn completes(ours: &Claim, hold: &Hold) -> bool {
    let covers = |a: &Start, b: &Start| a.position <= b.position && a.since <= b.since;
    hold.claim.as_ref().is_some_and(|theirs| {
        ours.selection == theirs.selection
            && ours.from_table == (theirs.from_table || hold.has_lost_start)
            && ours.starts.iter().any(|start| theirs.starts.iter().any(|other| covers(start, other)))
    })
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
    pub(crate) async fn claim(deployment: &Deployment, claim: Claim, reason: String) -> Result<Self> {
        let is_ours = |hold: &Hold| completes(&claim, hold);
        let mut holds = Self { locked: None, own: Vec::new(), claim: Some(claim.clone()), reason };
        if standing(deployment).await?.iter().any(is_ours) {
            holds.lock(deployment).await?;
            holds.own = standing(deployment).await?.into_iter().filter(is_ours).collect();
            holds.store(deployment).await?;
        }
        Ok(holds)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.own.is_empty()
    }

    /// Where the relay stopped sending to the topic.
    #[inline]
    pub(crate) fn position(&self, topic: &str) -> Option<Position> {
        self.own.iter().find(|hold| hold.covers(topic))?.position
    }

    /// How far the log has to be read for the sake of the held topics.
    #[inline]
    pub(crate) fn last_position(&self) -> Position {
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
                let overlaps =
                    topics.as_ref().is_none_or(|topics| topics.iter().any(|topic| hold.covers(topic)));
                overlaps && self.own.iter().all(|own| own.seq != hold.seq)
            };
            if let Some(Hold { reason, .. }) = standing(deployment).await?.into_iter().find(is_in_the_way) {
                return Err(Error::Failed(format!(
                    "the topic is held for {}\n`outboxd replay --release` gives that up",
                    printable(&reason)
                )));
            }
            let seq =
                deployment.store().insert_hold(topics.as_deref(), &self.reason, self.claim.as_ref()).await?;
            self.own.push(Hold { seq, topics, ..Hold::default() });
        }
        for hold in self.own.iter_mut().filter(|hold| hold.position.is_none()) {
            hold.position = Some(await_answer(deployment, hold.seq).await?);
        }
        Ok(())
    }

    /// Records how far the replay has got, for the one that resumes it.
    pub(crate) async fn leave(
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
    pub(crate) async fn finish(&mut self, deployment: &Deployment) -> Result<()> {
        for hold in &self.own {
            deployment.store().forget_topics(hold.topics.as_deref()).await?;
        }
        self.release(deployment).await
    }

    pub(crate) async fn release(&mut self, deployment: &Deployment) -> Result<()> {
        deployment.store().delete_holds(self.own.drain(..).map(|hold| hold.seq)).await
    }

    /// Makes sure that nobody has taken the holds away, as they can once the lock's connection is lost.
    pub(crate) async fn renew(&mut self, deployment: &Deployment) -> Result<()> {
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
        deployment.store().update_holds(&seqs, &self.reason, self.claim.as_ref()).await
    }

    async fn lock(&mut self, deployment: &Deployment) -> Result<()> {
        if self.locked.as_ref().is_none_or(|locked| locked.sql.is_closed()) {
            self.locked = Some(lock(deployment).await?);
            // With the lock free, those without a claim belong to a process that has died.
            let orphans = window::holds(deployment).await?.into_iter().filter(|hold| hold.claim.is_none());
            deployment.store().delete_holds(orphans.map(|hold| hold.seq)).await?;
        }
        Ok(())
    }
}

/// As [`window::holds`], with another reason for a hold whose command the window can no longer serve.
pub async fn standing(deployment: &Deployment) -> Result<Vec<Hold>> {
    let mut holds = window::holds(deployment).await?;
    let has_tables =
        deployment.config.outboxes.iter().any(|outbox| matches!(outbox.source, Source::Table(_)));
    for hold in holds.iter_mut().filter(|hold| hold.has_lost_start) {
        let Some(Claim { selection, starts, .. }) = &hold.claim else { continue };
        let start = starts.last().copied().unwrap_or_default().position.lsn;
        let rewind = Request {
            span: Span { from: Some(Bound::Lsn(start)), to: None, from_table: true },
            selection: serde_json::from_value(selection.clone()).map_err(Error::damaged)?,
            rewind: true,
            invocation: vec!["outboxd".into(), "replay".into()],
            ..Request::default()
        };
        let remedy = match has_tables {
            true => format!("This command completes it with the rows that remain: {}", rewind.command()),
            false => "`outboxd replay --release` ends it".to_owned(),
        };
        hold.reason = format!("a replay whose start, {start}, is no longer in the replay window. {remedy}");
    }
    Ok(holds)
}

/// Gives up every hold, unless its replay is still running.
pub async fn release_all(deployment: &Deployment) -> Result<()> {
    let locked = lock(deployment).await?;
    locked.store().delete_holds(locked.store().holds().await?.iter().map(|hold| hold.seq)).await
}

/// Waits until a running relay has finished its backfill and stored a position at or past `lsn`.
/// An idle one seldom stores, so a hold on no topic prompts it.
pub(crate) async fn await_relay(deployment: &Deployment, lsn: Lsn) -> Result<()> {
    let look = async || {
        let state = deployment.store().ready_state().await?;
        let is_past = state.progress.position.lsn >= lsn && state.backfill_left() == 0;
        if is_past || !is_running(deployment, &state).await? {
            return Ok(None);
        }
        let seq = deployment.store().insert_hold(Some(&[]), "a replay waits for a checkpoint", None).await?;
        let answer = await_answer(deployment, seq).await;
        deployment.store().delete_holds([seq]).await.and(answer)?;
        Ok(Some(((state.progress.position, state.progress.backfill), PATIENCE)))
    };
    if poll_while_moving(look).await? { Ok(()) } else { Err(not_advancing()) }
}

async fn lock(deployment: &Deployment) -> Result<Deployment> {
    let locked = deployment.duplicate().await?;
    let is_ours = async || Ok(locked.store().try_lock_holds().await?.then_some(()));
    let taken =
        || Error::Failed("another replay or repair is holding topics; wait until it has ended".into());
    poll_until(RECONNECTING, is_ours).await?.ok_or_else(taken).map(|()| locked)
}

/// If no relay is running, the next leader finds the hold and parks all past the stored position, sent before or
/// not. So that position is the answer, except in exactly-once mode, where the leader would not send them again.
async fn await_answer(deployment: &Deployment, seq: i64) -> Result<Position> {
    let (store, asked) = (deployment.store(), Instant::now());
    let answer = async || {
        let hold = store.holds().await?.into_iter().find(|hold| hold.seq == seq);
        let position = hold.ok_or_else(|| Error::Failed("the hold was removed".into()))?.position;
        let state = store.ready_state().await?;
        if position.is_some() || is_running(deployment, &state).await? {
            return Ok(position);
        } else if deployment.config.delivery != Delivery::ExactlyOnce {
            store.answer_hold(seq).await?;
        } else if asked.elapsed() > RECONNECTING {
            return Err(Error::Failed(format!(
                "in exactly-once mode only a running relay knows what it has sent past {}; start `outboxd run` first",
                state.progress.position.lsn
            )));
        }
        Ok(None)
    };
    poll_until(PATIENCE, answer).await?.ok_or_else(not_advancing)
}

fn not_advancing() -> Error {
    Error::Failed(format!("the relay has not advanced for {PATIENCE:?}; see `outboxd status`"))
}

//! The extra commit step of exactly-once delivery.
//!
//! Each Kafka transaction carries a [`Note`] of how far it reaches. The checkpoint in Postgres follows a
//! moment later, and stays the authority: a note counts only if the leader that wrote it also stored
//! that checkpoint, and only if the log still holds the very event that it names. Any doubt falls back
//! on the checkpoint, which can repeat events but never skips one.

use std::collections::HashSet;

use outboxd_base::Result;
use outboxd_decoder::{Lsn, Origin, System};
use outboxd_publisher::Transactional;
use serde::{Deserialize, Serialize};

use crate::{LeaderStore, Place, Position, Progress, State};

/// Commit times follow the order of the log to within this many microseconds.
const COMMIT_SKEW: i64 = 1_000_000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Note {
    system_id: String,
    timeline: u32,
    term: i64,
    last_event: Option<Origin>,
    backfill: u64,
    parked: i64,
    /// Parked events sent since the last checkpoint.
    released: Vec<i64>,
}

/// What Kafka has committed beyond the checkpoint.
pub(crate) struct Committed {
    pub(crate) term: i64,
    pub(crate) position: Position,
    /// The event just before `position`, which the log has to show again.
    pub(crate) witness: Option<Origin>,
    /// Unix microseconds. An event that committed later was written after a restore, and not sent.
    pub(crate) not_after: i64,
    pub(crate) backfill: u64,
    pub(crate) parked_through: i64,
    /// The events in that range that were parked, not sent.
    pub(crate) parked: HashSet<Place>,
    pub(crate) released: HashSet<i64>,
}

/// Writes one leader's notes.
pub(crate) struct Notes {
    topic: String,
    template: Note,
}

impl Notes {
    /// Also reads the last leader's note. The transactions have fenced that leader, so it is the last for good.
    pub(crate) async fn begin(
        producer: &impl Transactional,
        store: &impl LeaderStore,
        state: &State,
        system: &System,
    ) -> Result<(Self, Option<Committed>)> {
        let topic = state.kafka_name();
        let committed = match producer.last_note(&topic).await?.map(|note| serde_json::from_slice(&note)) {
            Some(Ok(note)) => vet(note, store, state, system).await?,
            _ if state.stored_by == 0 => None,
            _ => {
                tracing::warn!(
                    topic,
                    "Kafka holds no position; if the last stop was a crash, some events may repeat"
                );
                None
            }
        };
        let template = Note {
            system_id: system.id.clone(),
            timeline: system.history.current(),
            term: state.term,
            ..Note::default()
        };
        Ok((Self { topic, template }, committed))
    }

    /// The topic, and the note for it.
    pub(crate) fn write(
        &self,
        progress: Progress,
        last_event: Option<Origin>,
        released: Vec<i64>,
    ) -> (String, Vec<u8>) {
        let note = Note {
            last_event,
            backfill: progress.backfill,
            parked: progress.parked,
            released,
            ..self.template.clone()
        };
        (self.topic.clone(), serde_json::json!(note).to_string().into_bytes())
    }
}

/// What the note proves to be in Kafka. `None` if it cannot be believed.
async fn vet(
    note: Note,
    store: &impl LeaderStore,
    state: &State,
    system: &System,
) -> Result<Option<Committed>> {
    let Some(shared) = system.shares_until(&note.system_id, note.timeline) else {
        return Ok(None);
    };
    let log_end = store.log_end().await?;
    let lost = note.last_event.filter(|event| event.commit_lsn >= shared.min(log_end));
    if let Some(event) = lost {
        report_lost_events(event.commit_lsn, shared.min(log_end));
    }
    let (position, witness) = match note.last_event {
        Some(_) if lost.is_some() && shared > log_end => return Ok(None),
        Some(_) if lost.is_some() => (shared.into(), None),
        Some(event) if Position::after(&event) > state.progress.position => {
            (Position::after(&event), Some(event))
        }
        _ => (state.progress.position, None),
    };
    let parked_through = note.parked.max(state.progress.parked);
    let parked = store.parked_places(state.progress.parked + 1..=parked_through).await?;
    if note.term != state.stored_by || parked.len() as i64 != parked_through - state.progress.parked {
        return Ok(None);
    }
    Ok(Some(Committed {
        term: note.term,
        position,
        witness,
        not_after: note.last_event.map_or(0, |event| event.committed_at.saturating_add(COMMIT_SKEW)),
        backfill: note.backfill,
        parked_through,
        parked: parked.into_iter().collect(),
        released: note.released.into_iter().collect(),
    }))
}

pub(crate) fn report_lost_events(sent_until: Lsn, log_shared_until: Lsn) {
    tracing::error!(
        %sent_until,
        %log_shared_until,
        "Kafka holds events that this database has lost in a failover or restore; their outboxd-position lies between these two"
    );
}

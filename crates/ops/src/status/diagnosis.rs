//! From figures to what is wrong and what to do.

use jiff::{SignedDuration, Timestamp};
use outboxd_base::Error;
use outboxd_engine::alarms::{Cause, WAITS_FOR_STANDBY};
use outboxd_relay::window::{Closed, Window};

use super::{Details, Phase};

/// An event that has waited this long is late, and a leader that has stored nothing for this long is not moving.
const LATE: SignedDuration = SignedDuration::from_secs(5);

pub(super) fn diagnose(details: Option<&Details>, now: Timestamp) -> (Phase, Vec<String>) {
    let Some(details) = details else {
        return (
            Phase::NotSetUp,
            vec!["the pipeline is not set up in this database; `outboxd run` sets it up".into()],
        );
    };
    let phase = match details {
        Details { gap: Some(_), .. } => Phase::Gap,
        Details { leader: None, .. } => Phase::Stopped,
        _ if details.backfill_left() > 0 => Phase::Backfilling,
        _ => Phase::Streaming,
    };
    let (vitals, mut problems) = (&details.vitals, Vec::new());
    problems.extend(delay(details, now));
    // What a relay that has gone was waiting for is of no interest.
    let alarms =
        details.alarms.iter().filter(|alarm| details.leader.is_some() || alarm.cause != Cause::Waiting);
    problems.extend(alarms.map(|alarm| alarm.message.clone()));
    if vitals.store_waits_for_standby && !problems.iter().any(|known| known == WAITS_FOR_STANDBY) {
        problems.push(WAITS_FOR_STANDBY.into());
    }
    if vitals.wal_margin_bytes.is_some_and(|margin| margin < vitals.wal_held_bytes as i64) {
        problems.push(
            "the slot has used over half of max_slot_wal_keep_size, past which Postgres invalidates it; \
             get the relay moving, end any long transaction, or raise the limit"
                .into(),
        );
    }
    for reason in &details.holds {
        problems
            .push(format!("a replay holds topics, and their new events stay parked until it ends: {reason}"));
    }
    if details.parked > 0 {
        problems.push(format!("parked events: {}; `outboxd parked list` says why", details.parked));
    }
    if details.unmarked > 0 {
        problems.push(format!(
            "delivered rows that after_publish has not reached: {}; they are locked or not visible yet, or the \
             relay's log says why",
            details.unmarked
        ));
    }
    if let Window::Closed(why) = &details.replay_window
        && *why != Closed::Off
    {
        problems.push(why.to_string());
    }
    (phase, problems)
}

/// Why events are not flowing, or are late.
fn delay(details: &Details, now: Timestamp) -> Option<String> {
    let is_old = |time: Timestamp| now.duration_since(time) > LATE;
    let is_late = details.oldest_unsent_at.is_some_and(is_old) || details.backfill_left() > 0;
    Some(match (details, &details.vitals.reader) {
        (Details { gap: Some(reason), .. }, _) => Error::gap(reason).to_string(),
        (Details { leader: None, slot, .. }, Some(reader)) => {
            format!("another program ({reader}) is reading slot {slot}; stop it, so that the relay can")
        }
        (Details { leader: None, trouble: None, .. }, None) => {
            "no relay is running, so events wait in the log; start `outboxd run`".into()
        }
        (Details { leader: None, trouble: Some(trouble), .. }, None) => format!(
            "no relay holds the slot, so events wait in the log; start `outboxd run` if none is running. \
             The last failure was: {trouble}"
        ),
        (Details { trouble: Some(trouble), .. }, _) => trouble.clone(),
        _ if details.vitals.reader_waits_for_standby && is_old(details.stored_at) => {
            "Postgres holds events back until the standbys in synchronized_standby_slots have them; \
             bring those back, or take them out of that setting"
                .into()
        }
        _ if !is_late || details.vitals.store_waits_for_standby => return None,
        _ if details.alarms.iter().any(|alarm| alarm.cause == Cause::Waiting) => return None,
        // The leader cannot store an alarm while its own checkpoint has the row locked.
        _ if is_old(details.stored_at) && !details.vitals.store_waits_for.is_empty() => format!(
            "storing a checkpoint waits for a lock that Postgres process {:?} holds; let it finish, or end it \
             with pg_terminate_backend",
            details.vitals.store_waits_for
        ),
        _ if is_old(details.stored_at) => {
            "the leader holds the slot, and has neither moved nor said what it waits for: its process is frozen, \
             or cut off from Postgres. Postgres then frees the slot for a standby within 15 s"
                .into()
        }
        _ if details.backfill_left() > 0 => {
            "the relay is publishing the rows that were pending, and new events follow them".into()
        }
        _ => "the relay is working through a backlog; it needs no help while the oldest unsent event gets younger".into(),
    })
}

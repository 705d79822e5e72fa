//! The promises, as checks on the world. Each gives the way in which its promise is broken.

use std::collections::{BTreeMap, BTreeSet};

use outboxd_decoder::Lsn;
use outboxd_engine::{Progress, Settings};

use crate::events::{ILLEGAL_TOPIC, Id, Row};
use crate::faults::Fault;
use crate::world::{Request, Status, World};

pub(crate) type Promise = Result<(), String>;

/// What the relay may hold of records that are unacknowledged and of rows that are unstored, with room for the
/// one event by which each may overshoot.
const MEMORY: usize = (6 + 6 + 2) << 20;

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Promise {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl World {
    /// Nothing is lost: the stored position passes only events that are in Kafka, or stand in Postgres.
    pub(crate) fn nothing_is_lost(&self) -> Promise {
        let Progress { parked: through, .. } = self.postgres.state.progress;
        let parked: BTreeSet<_> = self.postgres.parked.range(..=through).map(|(_, row)| row.id).collect();
        for id in self.postgres.before(self.postgres.state.progress).filter(|id| !parked.contains(id)) {
            require(self.is_done(id), || {
                format!(
                    "event {id} is lost: it lies before the stored position, and is neither in Kafka nor parked"
                )
            })?;
            let has_mark = self.postgres.marked.contains(&id) || self.postgres.pending_marks.contains(&id);
            let needs_mark =
                self.shape.marks && !self.rows[id].is_filtered && !self.postgres.dropped.contains(&id);
            require(has_mark || !needs_mark, || format!("the mark of event {id} is lost"))?;
        }
        Ok(())
    }

    pub(crate) fn may_confirm(&self, lsn: Lsn) -> Promise {
        let stored = self.postgres.position().lsn;
        require(lsn <= stored, || format!("{lsn} was confirmed, and only {stored} is stored"))
    }

    pub(crate) fn may_mark(&self, id: Id) -> Promise {
        require(self.kafka.delivered.contains(&id), || {
            format!("row {id} was marked, and its event is not in Kafka")
        })
    }

    /// Checks an event that consumers are about to see.
    pub(crate) fn may_deliver(&self, id: Id) -> Promise {
        require(!self.rows[id].is_filtered, || format!("event {id} was sent, and the filter leaves it out"))?;
        require(self.postgres.is_due(id), || {
            format!("event {id} was sent before its time, or though it was cancelled")
        })?;
        // A clean stop repeats nothing.
        let is_harmless = |fault: &Fault| {
            matches!(fault, Fault::Rollout | Fault::LockedRow | Fault::Amnesia | Fault::Slices)
        };
        let may_repeat =
            !self.settings.exactly_once && (self.failures > 0 || !self.faults.struck.iter().all(is_harmless));
        require(may_repeat || !self.kafka.delivered.contains(&id), || {
            format!("event {id} was delivered twice")
        })
    }

    /// Checks a record that is sent outside any transaction. One failure to fence is no reason to do without.
    pub(crate) fn may_go_unfenced(&self, topic: &str) -> Promise {
        require(!self.kafka.topics[topic].is_compacted || self.kafka.failed_fences > 1, || {
            format!("a record went to compacted topic {topic}, and no former leader was fenced")
        })
    }

    /// The watchdog tells a server that is slow from one that will never answer.
    pub(crate) fn may_give_up(&self, trouble: &str) -> Promise {
        let is_slow = |fault: &&Fault| matches!(fault, Fault::SlowRequest | Fault::SlowReply);
        let has_cause = self.faults.struck.iter().any(|fault| matches!(fault, Fault::Hang | Fault::Freeze))
            || self.faults.struck.iter().filter(is_slow).count() > 2;
        require(has_cause || !trouble.contains("no progress"), || {
            format!("a leader was impatient: {trouble}")
        })
    }

    /// A leader that has acknowledged a hold sends nothing to its topics.
    pub(crate) fn respects_holds(&self, id: Id) -> Promise {
        let topic = self.rows[id].topic;
        let mut holds = self.postgres.holds.iter().filter(|hold| hold.acknowledged);
        let is_held = holds.any(|hold| hold.topics.as_ref().is_none_or(|held| held.contains(&topic.into())));
        require(!is_held, || format!("event {id} was sent to topic {topic}, which a replay holds"))
    }

    /// `read` are the events that a leader has taken from its source.
    pub(crate) fn memory_is_bounded(&self, read: std::ops::Range<Id>) -> Promise {
        let in_kafka = self.kafka.records.iter().map(|record| record.id);
        let safe: BTreeSet<_> = self.postgres.parked.values().map(|row| row.id).chain(in_kafka).collect();
        let held: usize = read
            .filter(|id| !safe.contains(id) && !self.is_done(*id) && !self.rows[*id].is_scheduled)
            .map(|id| self.rows[id].size)
            .sum();
        require(held <= MEMORY, || format!("the leader holds {held} bytes of events in memory"))
    }

    /// An event makes room when it is released, a moment before that is stored. So the store can hold twice the limit.
    pub(crate) fn parking_is_bounded(&self) -> Promise {
        let (events, limit) = (self.postgres.parked.len() as u64, self.settings.max_parked_events);
        require(events <= 2 * limit, || format!("{events} events are parked, and the limit is {limit}"))?;
        let sizes = self.postgres.parked.values().map(|row| row.parked.event.tuple.len() as u64);
        let (bytes, limit) = (sizes.sum::<u64>(), self.settings.max_parked_bytes);
        // The event that reaches the limit may overshoot it.
        let largest = self.rows.iter().map(|row| row.size as u64 + 100).max().unwrap_or(0);
        require(bytes <= 2 * (limit + largest), || {
            format!("{bytes} bytes are parked, and the limit is {limit}")
        })
    }

    /// For one topic and key, first deliveries are in commit order, and a compacted topic ends with the newest.
    /// An event that an operator gave up has no place in that order, although a former leader may have sent it.
    /// Nor has a scheduled one.
    pub(crate) fn order_holds(&self) -> Promise {
        let requested = self.postgres.parked.values().filter(|row| row.request == Some(Request::Drop));
        let given_up: BTreeSet<_> =
            requested.map(|row| row.id).chain(self.postgres.dropped.iter().copied()).collect();
        let (mut seen, mut keys) = (BTreeSet::new(), BTreeMap::new());
        for record in
            self.kafka.records.iter().filter(|it| it.status == Status::Visible && !given_up.contains(&it.id))
        {
            let (id, row) = (record.id, &self.rows[record.id]);
            let Some(key) = row.key.filter(|_| !row.is_scheduled) else { continue };
            let (newest, last, partition) =
                keys.entry((row.topic, key)).or_insert((id, id, record.partition));
            require(*partition == record.partition, || {
                format!("key {key} of {} is in two partitions", row.topic)
            })?;
            require(!seen.insert(id) || id >= *newest, || {
                format!("event {id} was first delivered after event {newest} of its key")
            })?;
            (*newest, *last) = (id.max(*newest), id);
        }
        // A relay that keeps failing to fence takes it that Kafka has no transactions, and raises an alarm.
        if !self.settings.exactly_once && self.kafka.failed_fences > 1 {
            return Ok(());
        }
        let mut compacted = keys.into_iter().filter(|((topic, _), _)| self.kafka.topics[topic].is_compacted);
        compacted.try_for_each(|((topic, key), (newest, last, _))| {
            require(last == newest, || {
                format!("compacted topic {topic} ends with event {last} for key {key}, not {newest}")
            })
        })
    }

    /// An event without a valid topic holds back the later events of its key, until it is given up.
    pub(crate) fn waits_its_turn(&self, id: Id) -> Promise {
        let is_in_the_way = |row: &&crate::world::ParkedRow| {
            let earlier = &self.rows[row.id];
            row.id < id
                && !earlier.is_scheduled
                && !self.rows[id].is_scheduled
                && earlier.topic == ILLEGAL_TOPIC
                && earlier.key.is_some()
                && earlier.key == self.rows[id].key
                && row.request != Some(Request::Drop)
        };
        let blocker = self.postgres.parked.values().find(is_in_the_way).map(|row| row.id);
        blocker
            .map_or(Ok(()), |blocker| Err(format!("event {id} overtook parked event {blocker} of its key")))
    }

    /// One fault stays one fault: an event is queued only behind an earlier one of its own topic and key.
    pub(crate) fn may_queue(&self, id: Id) -> Promise {
        let row = &self.rows[id];
        let is_ahead =
            |other: &Row| other.key == row.key && [row.topic, ILLEGAL_TOPIC].contains(&other.topic);
        require(
            row.key.is_some() && self.postgres.parked.values().any(|it| is_ahead(&self.rows[it.id])),
            || format!("event {id} was queued, and no event of its key is parked"),
        )
    }

    /// What is still to be done. Once the faults have stopped, this has to hold within a bound.
    pub(crate) fn has_drained(&self) -> Promise {
        let postgres = &self.postgres;
        self.all_is_sent()?;
        require(postgres.parked.is_empty(), || format!("{} events are parked", postgres.parked.len()))?;
        require(postgres.pending_marks.is_empty(), || "marks are pending".into())?;
        require(postgres.state.backfill_left() == 0, || "the backfill is not stored as done".into())?;
        require(postgres.state.next_publication.is_none(), || {
            "the publication has not been switched".into()
        })?;
        let last = postgres.log.last().map_or(Lsn(0), |commit| commit.end);
        require(postgres.confirmed >= last, || {
            format!("the slot stands at {}, before {last}", postgres.confirmed)
        })?;
        require(postgres.slot_holder.is_some(), || "no relay leads".into())
    }

    /// What needs no operator: each event is sent or parked, and each hold is answered.
    pub(crate) fn has_coped(&self) -> Promise {
        require(self.postgres.holds.iter().all(|hold| hold.acknowledged), || "a hold has no answer".into())?;
        let is_parked = |id| self.postgres.parked.values().any(|row| row.id == id);
        let waiting = (0..self.rows.len()).find(|id| !self.is_done(*id) && !is_parked(*id));
        waiting.map_or(Ok(()), |id| Err(format!("event {id} is neither in Kafka nor parked")))
    }

    /// Whether every event that cannot be sent may be parked.
    pub(crate) fn can_cope(&self) -> bool {
        let Settings { may_park, max_parked_events, max_parked_bytes, .. } = self.settings;
        let bytes: usize = self.rows.iter().map(|row| row.size + 100).sum();
        may_park
            && max_parked_events > self.rows.len() as u64
            && max_parked_bytes > bytes as u64
            && self.kafka.topics.values().any(|topic| topic.exists)
    }

    pub(crate) fn all_is_sent(&self) -> Promise {
        (0..self.rows.len())
            .try_for_each(|id| require(self.is_done(id), || format!("event {id} is not in Kafka")))
    }

    fn is_done(&self, id: Id) -> bool {
        let is_cancelled = self.postgres.due_at.get(&id) == Some(&None);
        is_cancelled
            || self.rows[id].is_filtered
            || self.kafka.delivered.contains(&id)
            || self.postgres.dropped.contains(&id)
    }
}

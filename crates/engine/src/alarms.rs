//! What the leader knows to be wrong while it keeps running.
//!
//! Whichever part of the relay sees a fault raises an alarm, and clears it when the fault is gone. The
//! log, `/readyz` and the metrics show the alarms at once. The leader also stores them, so that `status`
//! and `check` can name the same cause from any machine.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoStaticStr};

use crate::State;

pub const WAITS_FOR_STANDBY: &str =
    "checkpoints wait for a synchronous standby, so the slot cannot advance; bring the standby back";

/// The kind of fault. Its name is the `cause` label of the metric.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, EnumIter, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    /// Events wait for Postgres or Kafka, which is slow and not dead.
    Waiting,
    /// A partition takes no records, and its events are parked.
    Partition,
    /// A topic has been deleted and created again.
    Topic,
    /// `after_publish` fails.
    Marking,
    /// Rows are pending, and nothing will send them.
    Stranded,
    /// Two events can have the same id.
    Ids,
    /// A rewind is about to lose its start.
    ReplayWindow,
    /// A topic is compacted, and Kafka allows no transactions to fence former leaders with.
    Unfenced,
    /// The relay is following a change that the configuration file does not show yet.
    Outdated,
}

impl Cause {
    /// Whether the relay is failing at part of its job. Otherwise the alarm is only a warning.
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::ReplayWindow | Self::Unfenced | Self::Outdated)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alarm {
    pub cause: Cause,
    /// What is wrong, and the remedy.
    pub message: String,
}

impl Alarm {
    /// The alarms that the last leader stored. Those of a newer relay, with a cause unknown here, are left out.
    pub fn stored(state: &State) -> Vec<Self> {
        state.alarms.iter().filter_map(|alarm| Self::deserialize(alarm).ok()).collect()
    }
}

/// The alarms that stand, by cause and subject. Clones share them.
#[derive(Debug, Clone, Default)]
pub struct Alarms(Arc<Mutex<BTreeMap<(Cause, String), String>>>);

impl Alarms {
    /// Raises the alarm about `subject`, such as a table or a topic, or clears it with `None`. It is logged
    /// and stored whenever the message changes, so keep running counts and times out of the message.
    pub fn set(&self, cause: Cause, subject: &str, message: Option<String>) {
        let key = (cause, subject.to_owned());
        let Some(message) = message else {
            if self.0.lock().remove(&key).is_some() {
                tracing::info!(?cause, subject, "the alarm has cleared");
            }
            return;
        };
        if self.0.lock().insert(key, message.clone()).as_ref() != Some(&message) {
            match cause.is_fault() {
                true => tracing::error!("{message}"),
                false => tracing::warn!("{message}"),
            }
        }
    }

    /// Makes these subjects and messages the only alarms of this cause.
    pub fn set_all(&self, cause: Cause, alarms: impl IntoIterator<Item = (String, String)>) {
        let is_ours = |key: &&(Cause, String)| key.0 == cause;
        let mut next: BTreeMap<_, _> =
            self.0.lock().keys().filter(is_ours).map(|key| (key.1.clone(), None)).collect();
        next.extend(alarms.into_iter().map(|(subject, message)| (subject, Some(message))));
        next.into_iter().for_each(|(subject, message)| self.set(cause, &subject, message));
    }

    pub fn list(&self) -> Vec<Alarm> {
        let alarm =
            |((cause, _), message): (&(Cause, _), &String)| Alarm { cause: *cause, message: message.clone() };
        self.0.lock().iter().map(alarm).collect()
    }

    /// The next leader raises again whatever still holds.
    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

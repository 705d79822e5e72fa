//! Which faults strike in a run, and how often. Each seed turns on only some kinds, since a run with all of them
//! at once seldom gets far enough to meet a rare state.

use crate::runtime::{chance, pick};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The process dies at an await.
    Crash,
    /// The process stands still at an await. Later it wakes, or its machine turns out to be gone.
    Freeze,
    /// The server refuses a request, and the connection stays.
    Refusal,
    LostRequest,
    /// The request took effect, and its sender cannot know.
    LostReply,
    SlowRequest,
    SlowReply,
    /// The server never answers, and the connection stays.
    Hang,
    /// Postgres frees the slot, and its reader does not notice for a while.
    LostSlot,
    LockedRow,
    /// The broker turns a batch away with an error that passes.
    BusyBroker,
    /// The broker forgets an idle producer.
    Amnesia,
    PartitionOutage,
    /// A relay is asked to stop, as in a rolling deployment.
    Rollout,
    /// The log comes from slices for a while, and then ends anywhere.
    Slices,
}

use Fault::*;

/// Each kind with its usual chance at one occasion: a request, a batch, a row or a second.
const USUAL: [(Fault, f64); 15] = [
    (Crash, 0.003),
    (Freeze, 0.003),
    (Refusal, 0.005),
    (LostRequest, 0.005),
    (LostReply, 0.005),
    (SlowRequest, 0.005),
    (SlowReply, 0.005),
    (Hang, 0.001),
    (LostSlot, 0.05),
    (LockedRow, 0.1),
    (BusyBroker, 0.1),
    (Amnesia, 0.5),
    (PartitionOutage, 0.05),
    (Rollout, 0.05),
    (Slices, 0.1),
];

#[derive(Debug, Default)]
pub(crate) struct Faults {
    pub(crate) chances: Vec<(Fault, f64)>,
    pub(crate) struck: Vec<Fault>,
}

impl Faults {
    pub(crate) fn draw() -> Self {
        let share = pick(&[0.15, 0.3, 0.6]);
        let chances = USUAL.into_iter().filter(|_| chance(share));
        Self {
            chances: chances.map(|(fault, usual)| (fault, usual * pick(&[0.3, 1.0, 3.0]))).collect(),
            struck: Vec::new(),
        }
    }

    /// Whether a process or a request may still be on its way after the faults have stopped.
    pub(crate) fn may_linger(&self) -> bool {
        self.struck.iter().any(|fault| matches!(fault, Freeze | SlowRequest | SlowReply | LostSlot))
    }

    /// Whether this fault strikes now. `weight` scales its usual chance.
    pub(crate) fn strikes(&mut self, fault: Fault, weight: f64) -> bool {
        let usual = self.chances.iter().find(|(kind, _)| *kind == fault).map_or(0.0, |(_, chance)| *chance);
        // The watchdog's patience doubles with each hang, so the time to drain is bounded only if their number is.
        let is_spent = || fault == Hang && self.struck.iter().filter(|kind| **kind == Hang).count() >= 2;
        let strikes = chance(usual * weight) && !is_spent();
        self.struck.extend(strikes.then_some(fault));
        strikes
    }
}

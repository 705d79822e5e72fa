//! What must be stored about an event. It rides on the event's ledger entry, and then on the next batch.

use crate::Mark;
use crate::parking::{Disposition, Parked};
use crate::writer::Batch;

/// Memory for effects that are not stored yet, and what each costs beyond its bytes.
const MAX_WEIGHT: usize = 6 << 20;
const EFFECT_COST: usize = 256;

pub(super) enum Effect {
    Mark(Mark),
    Park(Box<Parked>),
    Dispose(i64, Disposition),
}

impl Effect {
    fn weight(&self) -> usize {
        match self {
            Self::Mark(mark) => EFFECT_COST + mark.values.len(),
            Self::Park(parked) => 4 * EFFECT_COST + parked.event.tuple.len(),
            Self::Dispose(..) => EFFECT_COST,
        }
    }
}

/// Accounts for the effects that are not stored yet.
#[derive(Default)]
pub(super) struct Effects {
    /// Those that have left the ledger and wait for the next checkpoint.
    pub(super) batch: Batch,
    /// Of all of them, whether in the ledger, in the batch or being stored.
    weight: usize,
}

impl Effects {
    #[inline]
    pub(super) fn have_room(&self) -> bool {
        self.weight < MAX_WEIGHT
    }

    /// Whether the batch is heavy enough to be stored before its time.
    pub(super) fn fill_a_batch(&self) -> bool {
        self.batch.weight >= MAX_WEIGHT / 8
    }

    /// Counts an effect that is about to enter the ledger.
    #[inline]
    pub(super) fn admit(&mut self, effect: Option<Effect>) -> Option<Effect> {
        effect.inspect(|effect| self.weight += effect.weight())
    }

    /// Takes in the effect of an entry that has left the ledger.
    #[inline]
    pub(super) fn gather(&mut self, effect: Option<Effect>) {
        self.batch.events += 1;
        let Some(effect) = effect else { return };
        self.batch.weight += effect.weight();
        self.batch.changes_parked |= !matches!(effect, Effect::Mark(_));
        match effect {
            Effect::Mark(mark) => self.batch.marks.push(mark),
            Effect::Park(parked) => self.batch.parked.push(*parked),
            Effect::Dispose(seq, disposition) => self.batch.dispositions.push((seq, disposition)),
        }
    }

    pub(super) fn handle_stored(&mut self, weight: usize) {
        self.weight -= weight;
    }
}

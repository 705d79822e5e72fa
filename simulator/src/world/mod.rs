//! All that exists outside the relays.

use std::cell::RefCell;
use std::sync::Arc;

use outboxd_engine::{Settings, Shape};

use crate::events::Row;
use crate::faults::{Fault, Faults};
use crate::trace::trace;

mod kafka;
mod postgres;

pub(crate) use self::kafka::{Kafka, Partition, Record, Status, Topic, Transaction};
pub(crate) use self::postgres::{ParkedRow, Postgres, Request};

thread_local!(static WORLD: RefCell<Option<World>> = const { RefCell::new(None) });

pub(crate) struct World {
    pub(crate) settings: Settings,
    pub(crate) shape: Arc<Shape>,
    /// Every row of the run, including those that are not committed yet.
    pub(crate) rows: Arc<[Row]>,
    pub(crate) postgres: Postgres,
    pub(crate) kafka: Kafka,
    pub(crate) faults: Faults,
    /// How often a relay has reported a failure.
    pub(crate) failures: usize,
    /// The first promise that was broken.
    pub(crate) violation: Option<String>,
}

impl World {
    pub(crate) fn install(self) {
        WORLD.set(Some(self));
    }

    pub(crate) fn violate(&mut self, violation: String) {
        trace!("VIOLATION: {violation}");
        self.violation.get_or_insert(violation);
    }

    pub(crate) fn check(&mut self, promise: Result<(), String>) {
        promise.unwrap_or_else(|violation| self.violate(violation));
    }
}

pub(crate) fn world<T>(access: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| access(world.as_mut().expect("a run is under way")))
}

pub(crate) fn strikes(fault: Fault, weight: f64) -> bool {
    world(|world| world.faults.strikes(fault, weight))
}

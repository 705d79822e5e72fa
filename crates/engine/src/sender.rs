use std::collections::HashMap;

use outboxd_base::Result;
use outboxd_publisher::{Placement, Precautions, Publisher, Transport};
use outboxd_router::Record;

use crate::ledger::Ledger;
use crate::{KnownTopic, Progress};

/// Bounds the ledger while one partition is stalled and the others go on.
const MAX_ENTRIES: usize = 32_768;

/// A publisher, with a ledger that has an entry `E` for each of its records. The relay and replays both send
/// through one.
pub struct Sender<T: Transport, E> {
    pub publisher: Publisher<T>,
    pub ledger: Ledger<E>,
}

impl<T: Transport, E> Sender<T, E> {
    /// `known` are the topics that the pipeline has written to. The broker is never asked to create one of those
    /// that someone created by hand, since its defaults would bring it back wrong.
    pub fn new(
        transport: T,
        precautions: Precautions,
        known: HashMap<String, KnownTopic>,
        start: Progress,
    ) -> Self {
        let protected = known.into_iter().filter(|(_, topic)| !topic.on_demand).map(|(name, _)| name);
        Self { publisher: Publisher::new(transport, precautions, protected), ledger: Ledger::new(start) }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.publisher.has_room() && self.ledger.len() < MAX_ENTRIES
    }

    #[inline]
    pub fn send(
        &mut self,
        record: &Record<'_>,
        placement: Placement,
        progress: Progress,
        entry: E,
    ) -> Result<()> {
        Ok(self.publisher.send(record, placement, self.ledger.open(progress, entry))?)
    }

    /// Takes in Kafka's answers, and shows each entry that they acknowledge. After an error, only abandon.
    pub fn collect(&mut self, mut acknowledged: impl FnMut(&mut E)) -> Result<()> {
        Ok(self.publisher.poll(|ticket| _ = self.ledger.acknowledge(ticket).map(&mut acknowledged))?)
    }

    /// Stops sending, and takes in the answers that still come, so that less is repeated.
    pub async fn abandon(&mut self, mut acknowledged: impl FnMut(&mut E)) {
        self.publisher.abandon(|ticket| _ = self.ledger.acknowledge(ticket).map(&mut acknowledged)).await;
    }
}

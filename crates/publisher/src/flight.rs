use slab::Slab;

/// The records that Kafka has yet to answer for. Pure.
///
/// This is the only place where a delivery report becomes an acknowledgement.
#[derive(Debug)]
pub struct Flight<T>(Slab<(u64, T)>);

impl<T> Default for Flight<T> {
    fn default() -> Self {
        Self(Slab::new())
    }
}

impl<T> Flight<T> {
    /// Returns the slot that the record's report will name.
    #[inline]
    pub fn insert(&mut self, ticket: u64, record: T) -> usize {
        self.0.insert((ticket, record))
    }

    /// Gives the record back, and passes its ticket on only if Kafka has written it.
    #[inline]
    pub fn handle_report<E>(
        &mut self,
        slot: usize,
        outcome: Result<(), E>,
        acknowledged: impl FnOnce(u64),
    ) -> Option<(T, Result<(), E>)> {
        let (ticket, record) = self.0.try_remove(slot)?;
        Some((record, outcome.map(|()| acknowledged(ticket))))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Tickets and records, in no order.
    pub fn iter(&self) -> impl Iterator<Item = &(u64, T)> {
        self.0.iter().map(|(_, entry)| entry)
    }
}

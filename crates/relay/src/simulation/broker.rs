//! Kafka, with the client library's queues and retries.

use std::collections::VecDeque;

use fastrand::Rng;

use super::TOPICS;

pub(super) const PARTITIONS: usize = 2 * TOPICS;

pub(super) struct Broker {
    random: Rng,
    pub(super) has_topic: [bool; TOPICS],
    pub(super) takes_large: bool,
    /// Events in the order they were written.
    pub(super) written: Vec<usize>,
    /// The last belongs to the leader. What earlier ones sent may still arrive.
    producers: Vec<[Channel; PARTITIONS]>,
}

/// One producer's way to one partition.
#[derive(Default)]
struct Channel {
    /// Events and their slots.
    requests: VecDeque<(usize, usize)>,
    reports: VecDeque<(usize, Result<(), ()>)>,
    /// Only once the broker has written a record of this producer does it check sequence numbers.
    is_known: bool,
    has_gap: bool,
}

impl Broker {
    pub(super) fn new(mut random: Rng) -> Self {
        let has_topic = [true, random.bool()];
        Self { random, has_topic, takes_large: false, written: Vec::new(), producers: Vec::new() }
    }

    pub(super) fn connect(&mut self) {
        self.producers.retain(|channels| channels.iter().any(|channel| !channel.requests.is_empty()));
        self.producers.push(Default::default());
    }

    pub(super) fn produce(&mut self, partition: usize, event: usize, slot: usize) {
        self.producers.last_mut().unwrap()[partition].requests.push_back((event, slot));
    }

    /// Answers one request, of any producer and partition.
    pub(super) fn serve(&mut self, with_faults: bool) {
        let random = &mut self.random;
        let busy = self.producers.iter_mut().flatten().filter(|channel| !channel.requests.is_empty());
        let Some(channel) = random.choice(busy.collect::<Vec<_>>()) else { return };
        // A request that has to be retried may be overtaken, unless sequence numbers prevent that.
        let index = if channel.is_known { 0 } else { random.usize(..channel.requests.len()) };
        let (event, slot) = channel.requests.remove(index).unwrap();
        let (is_written, outcome) = match random.u8(..40) {
            _ if channel.has_gap && channel.is_known => (false, Err(())),
            0 if with_faults => (false, Err(())),
            // A timeout, with the answer lost.
            1 if with_faults => (true, Err(())),
            _ => (true, Ok(())),
        };
        self.written.extend(is_written.then_some(event));
        channel.is_known |= is_written;
        channel.has_gap |= !is_written;
        channel.reports.push_back((slot, outcome));
    }

    /// One of the leader's reports: in order for each partition, and in any order between them.
    pub(super) fn report(&mut self) -> Option<(usize, Result<(), ()>)> {
        let ready = self.producers.last_mut()?.iter_mut().filter(|channel| !channel.reports.is_empty());
        self.random.choice(ready.collect::<Vec<_>>())?.reports.pop_front()
    }
}

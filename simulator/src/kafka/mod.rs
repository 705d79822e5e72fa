//! A model of librdkafka's idempotent producer, below the engine's lanes.
//!
//! It keeps each partition's records until the broker has answered them, sends several batches without waiting,
//! and retries for ever. A refusal is fatal to it, as it is with the gapless guarantee.

mod broker;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use outboxd_base::Runtime;
use outboxd_publisher::{
    Blame, Error, Failure, Limits, Outgoing, Replicas, Report, TopicFacts, Transactional, Transport,
    Unavailable,
};
use tokio::sync::Notify;

pub(crate) use self::broker::expire_transactions;
use self::broker::{Answer, Batch, Sender};
use crate::events::{Id, parse_id};
use crate::faults::Fault;
use crate::network::{Kind, request};
use crate::runtime::{self, Virtual, millis, number, sleep};
use crate::trace::trace;
use crate::world::{World, strikes, world};

const LINGER: Duration = Duration::from_millis(20);
const RETRY_BACKOFF: Duration = Duration::from_millis(100);
/// A broker may forget a producer that has been idle on a partition for this long.
const IDLE: Duration = Duration::from_secs(2);

type Address = (&'static str, i32);

#[derive(Clone)]
pub(crate) struct Producer(Arc<Shared>);

struct Shared {
    sender: Sender,
    state: Mutex<State>,
    reported: Notify,
    flushed: Notify,
}

#[derive(Default)]
struct State {
    queues: BTreeMap<Address, Queue>,
    reports: Vec<Report>,
    /// Why it sends nothing more.
    fatal: Option<(Blame, &'static str)>,
}

#[derive(Default)]
struct Queue {
    /// The slot and event of each record that has no report yet.
    records: VecDeque<(usize, Id)>,
    first_sequence: u64,
    /// How many of the records are in the requests under way.
    in_flight: usize,
    is_served: bool,
    /// When the engine last took in reports with nothing left here.
    idle_since: Option<Duration>,
}

impl Producer {
    pub(crate) async fn connect(transactional_id: Option<&str>) -> Result<Self, Error> {
        let connect = |world: &mut World| {
            world.kafka.producers += 1;
            world.kafka.producers
        };
        let number = ask("connecting to Kafka", Kind::Bounded, connect).await;
        world(|world| {
            world.kafka.failed_fences += usize::from(number.is_err() && transactional_id.is_some())
        });
        let number = number?;
        let sender = Sender {
            number,
            process: runtime::current(),
            transactional_id: transactional_id.map(str::to_owned),
        };
        let (state, reported, flushed) = Default::default();
        Ok(Self(Arc::new(Shared { sender, state, reported, flushed })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    /// Sends one partition's records until none is left.
    async fn serve(self, address: Address) {
        Virtual::timeout(LINGER, self.0.flushed.notified()).await;
        while let Some(batches) = self.next_batches(address) {
            let (sender, sizes) =
                (self.0.sender.clone(), Vec::from_iter(batches.iter().map(|it| it.events.len())));
            let append = move |world: &mut World| {
                Vec::from_iter(batches.iter().map(|it| broker::append(world, &sender, address, it)))
            };
            let answers = request("a produce request", Kind::Bounded, append).await.unwrap_or_default();
            if !self.handle_answers(address, sizes.into_iter().zip(answers)) {
                sleep(RETRY_BACKOFF).await;
            }
        }
    }

    fn next_batches(&self, address: Address) -> Option<Vec<Batch>> {
        let mut state = self.state();
        let queue = state.queues.get_mut(&address)?;
        (queue.in_flight, queue.is_served) = (queue.records.len(), !queue.records.is_empty());
        let events: Vec<_> = queue.records.iter().map(|(_, id)| *id).collect();
        let size = events.len().div_ceil(number(1..4)).max(1);
        let batch = |(sequence, events): (u64, &[Id])| Batch { sequence, events: events.to_vec() };
        queue
            .is_served
            .then(|| (queue.first_sequence..).step_by(size).zip(events.chunks(size)).map(batch).collect())
    }

    /// `false` if some records have to be sent again.
    fn handle_answers(&self, address: Address, answers: impl Iterator<Item = (usize, Answer)>) -> bool {
        let mut state = self.state();
        let mut awaiting_retry = 0;
        for (size, answer) in answers {
            match answer {
                Answer::Retry => awaiting_retry += size,
                // librdkafka takes the earlier batches for written too, but has no offsets for them.
                Answer::Written => {
                    state.report(
                        address,
                        std::mem::take(&mut awaiting_retry),
                        Some((Blame::Other, "it has no offset")),
                    );
                    state.report(address, size, None);
                }
                Answer::Refused if awaiting_retry > 0 => awaiting_retry += size,
                Answer::Refused => {
                    state.report(address, size, Some((Blame::Batch, "the record is invalid")));
                    state.fatal.get_or_insert((Blame::Topic, "another record was refused"));
                }
                Answer::Fenced => _ = state.fatal.get_or_insert((Blame::Other, "the producer is fenced")),
            }
        }
        let is_done =
            state.queues.get_mut(&address).is_none_or(|queue| std::mem::take(&mut queue.in_flight) == 0);
        let fatal = state.fatal;
        drop(state);
        fatal.inspect(|cause| self.fail_queued(*cause, false));
        self.0.reported.notify_one();
        is_done
    }

    fn fail_queued(&self, (blame, reason): (Blame, &'static str), in_flight_too: bool) {
        let State { queues, reports, fatal } = &mut *self.state();
        fatal.get_or_insert((blame, reason));
        for queue in queues.values_mut() {
            queue.in_flight *= usize::from(!in_flight_too);
            reports.extend(
                queue.records.drain(queue.in_flight..).map(|(slot, _)| report(slot, Some((blame, reason)))),
            );
        }
    }
}

impl State {
    fn report(&mut self, address: Address, count: usize, failure: Option<(Blame, &str)>) {
        let Some(queue) = self.queues.get_mut(&address) else { return };
        let count = count.min(queue.in_flight);
        self.reports.extend(queue.records.drain(..count).map(|(slot, _)| report(slot, failure)));
        (queue.in_flight, queue.first_sequence) =
            (queue.in_flight - count, queue.first_sequence + count as u64);
    }
}

fn report(slot: usize, failure: Option<(Blame, &str)>) -> Report {
    let failure = failure.map(|(blame, reason)| Box::new(Failure { blame, reason: reason.to_owned() }));
    Report { slot, outcome: failure.map_or(Ok(()), Err) }
}

async fn ask<T: 'static>(
    what: &'static str,
    kind: Kind,
    effect: impl FnOnce(&mut World) -> T + 'static,
) -> Result<T, Error> {
    let unreachable =
        || Error::Unreachable { brokers: "the model".into(), reason: format!("no answer to {what}") };
    request(what, kind, effect).await.ok_or_else(unreachable)
}

impl Transport for Producer {
    type Runtime = Virtual;
    type Topic = (Self, &'static str);

    fn limits(&self) -> Limits {
        Limits { batch: 1 << 20, record: 8 << 20 }
    }

    fn open(&self, topic: &str) -> Result<Self::Topic, String> {
        let name = world(|world| world.kafka.topics.get_key_value(topic).map(|(name, _)| *name));
        Ok((self.clone(), name.ok_or("there is no such topic")?))
    }

    fn produce((this, topic): &Self::Topic, record: Outgoing<'_>, slot: usize) -> Result<(), String> {
        let id = record.headers.iter().find(|(name, _)| *name == "id").and_then(|(_, id)| parse_id(*id));
        let id = world(|world| broker::inspect(world, id, topic, record.key, record.value))?;
        if this.0.sender.transactional_id.is_none() {
            world(|world| world.check(world.may_go_unfenced(topic)));
        }
        let (address, mut state) = ((*topic, record.partition), this.state());
        if let Some((_, reason)) = state.fatal {
            return Err(reason.to_owned());
        }
        let queue = state.queues.entry(address).or_default();
        if queue.idle_since.take().is_some_and(|since| runtime::elapsed() - since > IDLE)
            && strikes(Fault::Amnesia, 1.0)
        {
            trace!("is forgotten by partition {} of {topic}", address.1);
            world(|world| world.kafka.partition(topic, address.1).sequences.remove(&this.0.sender.number));
        }
        queue.records.push_back((slot, id));
        if !std::mem::replace(&mut queue.is_served, true) {
            Virtual::detach(this.clone().serve(address));
        }
        Ok(())
    }

    fn flush(&self) {
        self.0.flushed.notify_waiters();
    }

    fn purge(&self, in_flight: bool) {
        self.fail_queued((Blame::Other, "it was purged"), in_flight);
    }

    fn is_idle(&self) -> bool {
        self.state().queues.values().all(|queue| queue.records.is_empty())
    }

    fn take_reports(&self, into: &mut Vec<Report>) {
        let mut state = self.state();
        into.append(&mut state.reports);
        for queue in state.queues.values_mut().filter(|queue| queue.records.is_empty()) {
            queue.idle_since.get_or_insert_with(runtime::elapsed);
        }
    }

    async fn reported(&self) {
        self.0.reported.notified().await;
    }

    fn trouble(&self) -> Option<String> {
        None
    }

    async fn describe(&self, topic: &str) -> Result<Result<TopicFacts, Unavailable>, Error> {
        let name = topic.to_owned();
        ask("a metadata request", Kind::Bounded, move |world| {
            let topic =
                world.kafka.topics.get(&*name).filter(|topic| topic.exists).ok_or(Unavailable::Missing)?;
            let replicas =
                |is_down| Replicas { leader: if is_down { -1 } else { 1 }, in_sync: 1, assigned: 1 };
            let settings = HashMap::from([
                (
                    "cleanup.policy".to_owned(),
                    if topic.is_compacted { "compact" } else { "delete" }.to_owned(),
                ),
                ("max.message.bytes".to_owned(), topic.max_message_bytes.to_string()),
            ]);
            Ok(TopicFacts::new(
                Some(name),
                topic.partitions.iter().map(|it| replicas(it.is_down)).collect(),
                &settings,
            ))
        })
        .await
    }

    async fn request_creation(&self, _: &str) -> Result<bool, Error> {
        Ok(false)
    }

    async fn topic_names(&self) -> Result<Vec<String>, Error> {
        let names = |world: &mut World| {
            world.kafka.topics.iter().filter(|(_, it)| it.exists).map(|(name, _)| name.to_string()).collect()
        };
        ask("a metadata request", Kind::Bounded, names).await
    }

    async fn leader_answers(&self, _: &str, _: i32) -> bool {
        sleep(millis(0..2)).await;
        true
    }
}

impl Transactional for Producer {
    async fn begin(&self, patience: Duration) -> Result<(), Error> {
        let deadline = runtime::elapsed() + patience;
        loop {
            let sender = self.0.sender.clone();
            let is_fenced = ask("fencing", Kind::Change, move |world| broker::fence(world, &sender)).await;
            if is_fenced.inspect_err(|_| world(|world| world.kafka.failed_fences += 1))? {
                return Ok(());
            } else if runtime::elapsed() > deadline {
                return Err(Error::TransactionStuck);
            }
            sleep(Duration::from_secs(2)).await;
        }
    }

    async fn last_note(&self, _: &str) -> Result<Option<Vec<u8>>, Error> {
        ask("reading the note", Kind::Unbounded, |world| world.kafka.note.clone()).await
    }

    async fn commit(&self, note: Option<(String, Vec<u8>)>) -> Result<(), Error> {
        if !self.is_idle() {
            world(|world| world.violate("a transaction was committed with records unanswered".into()));
        }
        let sender = self.0.sender.clone();
        let is_committed =
            ask("a commit", Kind::Change, move |world| broker::commit(world, &sender, note)).await?;
        if is_committed { Ok(()) } else { Err(Error::Transaction("the producer is fenced".into())) }
    }
}

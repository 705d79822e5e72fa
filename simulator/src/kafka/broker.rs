//! How the brokers take batches, fence producers and end transactions.

use std::time::Duration;

use crate::events::{Id, PAYLOAD};
use crate::faults::Fault;
use crate::runtime::{self, Process};
use crate::trace::trace;
use crate::world::{Record, Status, Transaction, World};

const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Sender {
    pub(super) number: usize,
    pub(super) process: Option<Process>,
    pub(super) transactional_id: Option<String>,
}

pub(super) struct Batch {
    pub(super) sequence: u64,
    pub(super) events: Vec<Id>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Answer {
    Written,
    Retry,
    Refused,
    Fenced,
}

/// Checks that a record which the engine hands over is a committed event, whole, and returns which.
pub(super) fn inspect(
    world: &mut World,
    id: Option<Id>,
    topic: &str,
    key: Option<&[u8]>,
    value: Option<&[u8]>,
) -> Result<Id, String> {
    let is_true = |id: &Id| {
        let row = &world.rows[*id];
        (row.topic, row.key.map(str::as_bytes), value.map(<[u8]>::len)) == (topic, key, Some(row.size))
            && value.is_some_and(|it| it.first() == PAYLOAD.first())
    };
    let Some(id) = id.filter(|id| *id < world.postgres.committed() && is_true(id)) else {
        world.violate(format!("a record with id {id:?} in topic {topic} is no event's"));
        return Err("the record is invented".into());
    };
    // A former leader cannot know of a hold.
    if world.postgres.leader == runtime::current() {
        world.check(world.respects_holds(id));
    }
    world.check(world.waits_its_turn(id));
    Ok(id)
}

pub(super) fn append(
    world: &mut World,
    sender: &Sender,
    (topic, partition): (&'static str, i32),
    batch: &Batch,
) -> Answer {
    let is_refused = |id: &Id| world.rows[*id].is_poison && !world.kafka.is_mended;
    let is_refused = batch.events.iter().any(is_refused);
    let is_fenced =
        sender.transactional_id.is_some() && transaction(world, sender).holder != Some(sender.number);
    let target = world.kafka.partition(topic, partition);
    let expected = target.sequences.get(&sender.number).copied().unwrap_or(batch.sequence);
    let answer =
        if target.is_down || batch.sequence > expected || world.faults.strikes(Fault::BusyBroker, 1.0) {
            Answer::Retry
        } else if is_fenced {
            Answer::Fenced
        } else if is_refused {
            Answer::Refused
        } else {
            let end = expected.max(batch.sequence + batch.events.len() as u64);
            world.kafka.partition(topic, partition).sequences.insert(sender.number, end);
            // The rest were written before, and their acknowledgement was lost.
            for id in batch.events.iter().skip((expected - batch.sequence) as usize) {
                let index = world.kafka.records.len();
                world.kafka.records.push(Record { id: *id, partition, status: Status::Open });
                if sender.transactional_id.is_none() {
                    show(world, index);
                } else if let Transaction { open, opened_at, .. } = transaction(world, sender)
                    && {
                        open.push(index);
                        open.len() == 1
                    }
                {
                    *opened_at = runtime::elapsed();
                }
            }
            Answer::Written
        };
    if !matches!(answer, Answer::Retry) || !world.kafka.partition(topic, partition).is_down {
        trace!(
            "{topic}/{partition} answers {answer:?} to events {:?} of relay {}",
            batch.events,
            sender.process.unwrap_or_default()
        );
    }
    answer
}

/// Aborts the open transaction, and makes `sender` the holder of its id. `false` while a marker is outstanding.
pub(super) fn fence(world: &mut World, sender: &Sender) -> bool {
    let id = sender.transactional_id.as_deref().unwrap_or_default();
    transaction(world, sender).holder = None;
    end(world, id, Status::Aborted);
    let mut awaited = std::mem::take(&mut transaction(world, sender).awaited);
    awaited.retain(|(topic, partition)| world.kafka.partition(topic, *partition).is_down);
    let is_free = awaited.is_empty();
    trace!(
        "relay {} fences {id}{}",
        sender.process.unwrap_or_default(),
        if is_free { "" } else { ", and waits for a marker" }
    );
    *transaction(world, sender) =
        Transaction { holder: is_free.then_some(sender.number), awaited, ..Transaction::default() };
    is_free
}

pub(super) fn commit(world: &mut World, sender: &Sender, note: Option<(String, Vec<u8>)>) -> bool {
    let may_commit = transaction(world, sender).holder == Some(sender.number);
    if may_commit {
        trace!("Kafka commits the transaction of relay {}", sender.process.unwrap_or_default());
        world.kafka.note = note.map(|(_, note)| note).or(world.kafka.note.take());
        end(world, sender.transactional_id.as_deref().unwrap_or_default(), Status::Visible);
    }
    may_commit
}

pub(crate) fn expire_transactions(world: &mut World) {
    let is_old =
        |it: &Transaction| !it.open.is_empty() && runtime::elapsed() - it.opened_at > TRANSACTION_TIMEOUT;
    while let Some((id, transaction)) = world.kafka.transactions.iter_mut().find(|(_, it)| is_old(it)) {
        trace!("the transaction of {id} times out");
        transaction.holder = None;
        let id = id.clone();
        end(world, &id, Status::Aborted);
    }
}

fn transaction<'a>(world: &'a mut World, sender: &Sender) -> &'a mut Transaction {
    world.kafka.transactions.entry(sender.transactional_id.clone().unwrap_or_default()).or_default()
}

fn end(world: &mut World, id: &str, status: Status) {
    let Some(mut transaction) = world.kafka.transactions.remove(id) else { return };
    for index in std::mem::take(&mut transaction.open) {
        let record = &mut world.kafka.records[index];
        record.status = status;
        let address = (world.rows[record.id].topic, record.partition);
        transaction.awaited.extend(world.kafka.partition(address.0, address.1).is_down.then_some(address));
        if status == Status::Visible {
            show(world, index);
        }
    }
    world.kafka.transactions.insert(id.to_owned(), transaction);
}

/// Lets consumers read a record.
fn show(world: &mut World, index: usize) {
    let id = world.kafka.records[index].id;
    world.check(world.may_deliver(id));
    world.kafka.records[index].status = Status::Visible;
    world.kafka.delivered.insert(id);
}

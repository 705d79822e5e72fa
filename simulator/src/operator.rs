//! What people, and the servers by themselves, do to a running pipeline.

use std::time::Duration;

use outboxd_engine::NextPublication;
use outboxd_engine::parking::{Cause, TopicHold};

use crate::events::ILLEGAL_TOPIC;
use crate::faults::Fault;
use crate::kafka::expire_transactions;
use crate::runtime::{self, chance, millis, number, pick, sleep};
use crate::trace::trace;
use crate::world::{Request, World, strikes, world};

/// The servers' own troubles and timers.
pub(crate) async fn run_servers() {
    loop {
        sleep(millis(0..2000)).await;
        world(expire_transactions);
        if chance(0.1) {
            // Other applications write to the log too.
            world(|world| world.postgres.write_log(pick(&[100, 1 << 20])));
        }
        if strikes(Fault::PartitionOutage, 1.0) {
            let (topic, partition) = world(|world| {
                let (name, topic) = world
                    .kafka
                    .topics
                    .iter()
                    .nth(number(0..world.kafka.topics.len()))
                    .expect("there are topics");
                (*name, number(0..topic.partitions.len()) as i32)
            });
            let set_down = move |is_down| {
                trace!("partition {partition} of {topic} {}", if is_down { "goes down" } else { "is back" });
                world(|world| world.kafka.partition(topic, partition).is_down = is_down);
            };
            set_down(true);
            runtime::spawn(None, async move {
                sleep(millis(0..pick(&[2_000, 15_000, 60_000]))).await;
                set_down(false);
            });
        }
        if strikes(Fault::LostSlot, 1.0)
            && let Some(connection) = world(|world| world.postgres.slot_holder.take())
        {
            trace!("Postgres frees the slot, and its reader does not know");
            runtime::spawn(None, async move {
                sleep(millis(0..20_000)).await;
                world(|world| world.postgres.close(connection));
            });
        }
    }
}

/// An operator who retries, drops, holds topics and narrows the publication, with no regard for the moment.
pub(crate) async fn meddle(until: Duration) {
    let mut holds = 0;
    while runtime::elapsed() < until {
        world(|world| match number(0..12) {
            0..3 => request(world, |_, _| chance(0.5).then_some(Request::Retry)),
            3 => request(world, |_, _| chance(0.2).then_some(Request::Drop)),
            4 | 5 => {
                holds += 1;
                let topics = chance(0.8).then(|| {
                    world.kafka.topics.keys().filter(|_| chance(0.4)).map(|it| it.to_string()).collect()
                });
                trace!("a replay holds topics {topics:?}");
                world.postgres.holds.push(TopicHold { seq: holds, topics, acknowledged: false });
            }
            6..9 => release_holds(world, 0.7),
            9 => create_topics(world),
            10 if chance(0.3) => {
                trace!("the operator narrows the publication");
                let (name, at, fingerprint) = (String::new(), world.postgres.log_end, Default::default());
                world.postgres.state.next_publication.get_or_insert(NextPublication {
                    name,
                    at,
                    fingerprint,
                });
            }
            _ => {}
        });
        sleep(millis(0..4000)).await;
    }
}

/// Mends every cause that an operator can. Then has each refused event retried, or dropped if it can never go.
pub(crate) async fn mend() {
    trace!("the operator mends everything");
    world(|world| {
        release_holds(world, 1.0);
        create_topics(world);
        world.kafka.is_mended = true;
        world.kafka.topics.values_mut().for_each(|topic| topic.max_message_bytes = 2 << 20);
    });
    loop {
        sleep(Duration::from_secs(3)).await;
        world(|world| {
            request(world, |world, row| {
                let event = &world.rows[row.id];
                let is_hopeless = event.topic == ILLEGAL_TOPIC
                    || event.key.is_none() && world.kafka.topics[event.topic].is_compacted;
                let is_waiting = row.parked.obstacle.cause == Cause::Refused && row.request.is_none();
                is_waiting.then_some(if is_hopeless { Request::Drop } else { Request::RetryMended })
            });
        });
    }
}

/// As the commands do, it leaves alone the events that the stored position has not passed, and those to be dropped.
fn request(world: &mut World, choose: impl Fn(&World, &crate::world::ParkedRow) -> Option<Request>) {
    let rows = world.postgres.parked.range(..=world.postgres.state.progress.parked);
    let rows = rows.filter(|(_, row)| row.request != Some(Request::Drop));
    for (seq, request) in Vec::from_iter(rows.filter_map(|(seq, row)| Some((*seq, choose(world, row)?)))) {
        world.postgres.parked.entry(seq).and_modify(|row| {
            trace!("the operator asks for {request:?} of event {}", row.id);
            row.request = Some(request);
        });
    }
}

fn release_holds(world: &mut World, share: f64) {
    for hold in world.postgres.holds.extract_if(.., |_| chance(share)) {
        trace!("the hold on topics {:?} ends", hold.topics);
    }
}

fn create_topics(world: &mut World) {
    for (name, topic) in world.kafka.topics.iter_mut().filter(|(_, topic)| !topic.exists) {
        trace!("the operator creates topic {name}");
        topic.exists = true;
    }
}

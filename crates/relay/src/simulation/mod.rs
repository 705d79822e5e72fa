//! A seeded simulation of at-least-once delivery.
//!
//! The decisions are the product's own: `Ledger`, `Lot`, `Pass`, `Flight` and `Lane`. Around them stand
//! a model of the loop that drives them (`leader`), of Kafka (`broker`) and of Postgres (`database`).
//! Each step is one move by one of the three or by an operator, and a crash may come between any two.
//!
//! `SEED=n` runs one schedule and prints its steps. `SCHEDULES=n` runs more of them.

mod broker;
mod database;
mod leader;

use std::collections::HashMap;

use fastrand::Rng;

use self::broker::Broker;
use self::database::{Database, Event, Request};
use self::leader::Leader;
use crate::parking::Cause;

const SCHEDULES: u64 = 2000;
const STEPS: usize = 400;
const TOPICS: usize = 2;
/// Far more than any schedule needs to come to rest.
const SETTLING_STEPS: usize = 100_000;

struct World {
    random: Rng,
    database: Database,
    broker: Broker,
    leader: Leader,
    /// The configuration now gives a topic to the events that had none.
    is_mended: bool,
    /// Whether leaders may crash and deliveries fail.
    is_rough: bool,
    may_repeat: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (database, mut broker) = (Database::default(), Broker::new(random.fork()));
        let (leader, is_rough) = (Leader::start(&database, &mut broker, false), random.u8(..4) > 0);
        Self { random, database, broker, leader, is_mended: false, is_rough, may_repeat: false }
    }

    fn restart(&mut self) {
        self.leader = Leader::start(&self.database, &mut self.broker, self.is_mended);
    }

    fn crash(&mut self) {
        self.may_repeat = true;
        self.restart();
    }

    fn step(&mut self) -> &'static str {
        let random = &mut self.random;
        match random.u16(..1000) {
            0..100 => {
                self.database.log.push(Event {
                    topic: (random.u8(..25) > 0).then(|| random.usize(..TOPICS)),
                    key: (random.u8(..10) > 0).then(|| random.u8(..4)),
                    is_large: random.u8(..20) == 0,
                });
                "commit"
            }
            100..105 => {
                self.broker.has_topic[1] ^= true;
                self.leader.topics_changed();
                "allow or forbid a topic"
            }
            105..108 => {
                self.broker.takes_large ^= true;
                "change the size limit"
            }
            108..110 => {
                self.is_mended = true;
                "mend the configuration"
            }
            110..125 => {
                let request = if random.u8(..4) == 0 { Request::Drop } else { Request::Retry };
                if let Some(seq) = random.choice(self.database.parked.keys()).copied() {
                    self.database.request(seq, request);
                }
                "request a retry or drop"
            }
            125..130 => {
                self.leader.stop();
                "stop"
            }
            130..140 if self.is_rough => {
                self.crash();
                "crash"
            }
            _ => self.work(self.is_rough),
        }
    }

    fn work(&mut self, with_faults: bool) -> &'static str {
        if self.leader.has_ended() {
            self.may_repeat |= self.leader.has_failed();
            self.restart();
            return "restart";
        }
        let leader = &mut self.leader;
        match self.random.u8(..10) {
            0..3 => {
                leader.advance(&self.database, &mut self.broker);
                "take an event"
            }
            3..6 => {
                self.broker.serve(with_faults);
                "serve a request"
            }
            6..9 => {
                leader.collect(&mut self.broker);
                "take a report"
            }
            _ => {
                leader.keep(&mut self.database);
                "mark, store or confirm"
            }
        }
    }

    fn come_to_rest(&mut self) {
        for _ in 0..SETTLING_STEPS {
            if self.leader.is_at_rest(&self.database) {
                return self.check_nothing_is_lost();
            }
            self.work(false);
        }
        panic!("the relay never came to rest");
    }

    fn check_nothing_is_lost(&self) {
        let Self { database, broker, .. } = self;
        assert!(database.confirmed <= database.stored.position, "confirmed before it was stored");
        let mut is_kept = vec![false; database.log.len()];
        let parked = database.parked.values().map(|row| &row.event);
        parked.chain(&database.dropped).chain(&broker.written).for_each(|event| is_kept[*event] = true);
        let lost = is_kept[..database.stored_events()].iter().position(|is_kept| !is_kept);
        assert_eq!(lost, None, "stored past an event that is neither in Kafka nor parked");
        let early = database.marked.iter().find(|event| !broker.written.contains(event));
        assert_eq!(early, None, "marked before it was in Kafka");
    }

    /// At rest, an event is parked only for a fault of its own or behind one of its key.
    fn check_nothing_waits_needlessly(&self) {
        let parked = &self.database.parked;
        for (seq, row) in parked {
            let (event, address) = (&self.database.log[row.event], &row.obstacle.address);
            let is_justified = match row.obstacle.cause {
                Cause::Refused => event.is_large || event.topic.is_none(),
                Cause::Topic => !self.broker.has_topic[event.topic.unwrap_or(0)],
                Cause::Held => false,
                Cause::Queued => parked.range(..seq).map(|(_, ahead)| &ahead.obstacle.address).any(|ahead| {
                    ahead.key.is_some()
                        && ahead.key == address.key
                        && (ahead.topic.is_none() || ahead.topic == address.topic)
                }),
            };
            assert!(is_justified, "event {} waits needlessly: {:?}", row.event, row.obstacle);
        }
    }

    fn check_deliveries(&self) {
        let Self { database, broker, .. } = self;
        let (mut times, mut latest) = (vec![0; database.log.len()], HashMap::new());
        for &number in broker.written.iter().filter(|event| !database.dropped.contains(event)) {
            times[number] += 1;
            if let (Event { topic, key: Some(key), .. }, 1) = (database.log[number], times[number]) {
                let before = latest.insert((topic.unwrap_or(0), key), number);
                assert!(before < Some(number), "event {number} arrived after {before:?}");
            }
        }
        for (event, times) in times.iter().enumerate().filter(|(event, _)| !database.dropped.contains(event))
        {
            assert!(*times == 1 || *times > 1 && self.may_repeat, "event {event} arrived {times} times");
            assert!(database.marked.contains(&event), "event {event} was never marked");
        }
    }
}

fn run(seed: u64, is_traced: bool) -> World {
    let mut world = World::new(seed);
    for _ in 0..STEPS {
        let step = world.step();
        if is_traced {
            let parked: Vec<_> = world.database.parked.values().map(|row| row.event).collect();
            let (stored, written) = (world.database.stored_events(), &world.broker.written);
            println!("{step:24} stored {stored}, parked {parked:?}, in Kafka {written:?}");
        }
        world.check_nothing_is_lost();
    }
    world.come_to_rest();
    world.check_nothing_waits_needlessly();

    (world.broker.has_topic, world.broker.takes_large, world.is_mended) = ([true; TOPICS], true, true);
    world.restart();
    for seq in world.database.parked.keys().copied().collect::<Vec<_>>() {
        world.database.request(seq, Request::Retry);
    }
    world.come_to_rest();
    assert!(world.database.parked.is_empty(), "events stay parked with nothing wrong");
    world.check_deliveries();
    world
}

#[test]
fn no_schedule_loses_reorders_or_strands_an_event() {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect("a number"));
    if let Some(seed) = setting("SEED") {
        run(seed, true);
        return;
    }
    let (mut parked, mut dropped, mut repeated) = (0, 0, 0);
    for seed in 0..setting("SCHEDULES").unwrap_or(SCHEDULES) {
        let Ok(World { database, broker, .. }) = std::panic::catch_unwind(|| run(seed, false)) else {
            panic!("a promise was broken; SEED={seed} shows the steps");
        };
        parked += database.stored.parked;
        dropped += database.dropped.len();
        repeated += broker.written.len().saturating_sub(database.log.len());
    }
    assert!(parked > 0 && dropped > 0 && repeated > 0, "the schedules are too tame to show anything");
}

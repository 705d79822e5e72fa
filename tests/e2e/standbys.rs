//! Several relays with one configuration.

use std::time::{Duration, Instant};

use outboxd_tests::{Config, Fixture, Process, eventually};

/// Commits an event and returns how long it took to arrive.
fn next_event_arrives(f: &Fixture) -> Duration {
    let (started, id) = (Instant::now(), f.insert("probe", "{}"));
    eventually("events to flow again", || f.kafka.read(&f.events()).iter().any(|record| record.id() == id));
    started.elapsed()
}

fn leader(f: &Fixture, relays: &[Process]) -> usize {
    eventually("a leader", || {
        let name: String = f.db.value("SELECT leader FROM outboxd.pipeline");
        relays.iter().position(|relay| name.ends_with(&format!(":{}", relay.pid())))
    })
}

/// Returns the longest pause.
fn rolling_kills(f: &Fixture, config: &Config) -> Duration {
    let mut relays = [config.start(), config.start_standby(), config.start_standby()];
    let writers = f.load().messy().start();
    let mut longest = Duration::ZERO;
    for _ in 0..6 {
        writers.wait_for_more(100);
        let leader = leader(f, &relays);
        relays[leader].kill();
        longest = longest.max(next_event_arrives(f));
        relays[leader] = config.start_standby();
    }
    writers.stop();
    // The relays are killed on return.
    f.wait_until_confirmed();
    longest
}

/// Returns the pause.
fn freeze_and_wake(f: &Fixture, config: &Config) -> Duration {
    let (mut frozen, mut standby) = (config.start(), config.start_standby());
    let writers = f.load().rate(200).start();
    writers.wait_for_more(100);
    frozen.freeze();
    let pause = next_event_arrives(f);
    assert!(standby.is_running());
    frozen.thaw();
    frozen.wait_for_log("standing by");
    writers.wait_for_more(100);
    writers.stop();
    f.wait_until_confirmed();
    assert_eq!(standby.logged("reconnecting"), 0, "the woken leader disturbed its successor");
    pause
}

#[test]
fn rolling_kills_keep_order() {
    let f = Fixture::new();
    println!("longest pause: {:?}", rolling_kills(&f, &f.config()));
    f.delivered();
}

#[test]
fn rolling_kills_repeat_nothing_in_exactly_once_mode() {
    let f = Fixture::new();
    println!("longest pause: {:?}", rolling_kills(&f, &f.config().set("delivery", "exactly-once")));
    f.delivered().exactly_once();
}

#[test]
fn a_frozen_leader_is_replaced_and_does_no_harm_when_it_wakes() {
    let f = Fixture::new();
    println!("pause: {:?}", freeze_and_wake(&f, &f.config()));
    f.delivered();
}

#[test]
fn a_frozen_leader_is_fenced_in_exactly_once_mode() {
    let f = Fixture::new();
    println!("pause: {:?}", freeze_and_wake(&f, &f.config().set("delivery", "exactly-once")));
    f.delivered().exactly_once();
}

#[test]
fn a_leader_that_cannot_reach_kafka_gives_the_slot_to_a_standby() {
    let f = Fixture::new();
    let proxy = f.kafka.proxy();
    let mut cut_off = f.config().set("kafka.brokers", proxy.address()).start();
    let mut standby = f.config().start_standby();
    f.write(100);
    f.delivered();
    proxy.refuse();
    f.write(100);
    standby.wait_for_log("streaming");
    f.delivered();
    proxy.resume();
    cut_off.wait_for_log("standing by");
}

#[test]
fn relays_that_start_together_set_up_once() {
    let f = Fixture::new();
    f.write(1000);
    let config = f.config().outbox(r#"pending = "true""#);
    let mut relays = [(); 3].map(|()| config.spawn(&["run"]));
    f.delivered();
    f.write(100);
    f.delivered().exactly_once();
    assert!(relays.iter_mut().all(Process::is_running));
    assert_eq!(relays.iter().map(|relay| relay.logged("set up")).sum::<usize>(), 1);
}

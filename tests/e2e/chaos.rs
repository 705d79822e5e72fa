//! Short runs of `scripts/chaos`, in which every kind of fault strikes once.

use std::process::Command;

use outboxd_tests::{PATIENCE, Process, Scratch};
use serde_json::Value;

fn short_run(delivery: &str, seed: &str) -> Value {
    let mut chaos = Command::new(env!("CARGO_BIN_EXE_outboxd-chaos"));
    chaos.args(["--delivery", delivery, "--seed", seed, "--faults=21", "--events=10000", "--json"]);
    let run =
        Process::spawn("chaos", &chaos, &Scratch::default()).wait_within(10 * PATIENCE).success().json()[0]
            .take();
    assert_eq!(run["faults"].as_object().unwrap().len(), 21, "{run}");
    assert!(["parked", "scheduled"].iter().all(|kind| run[kind].as_u64().unwrap() > 0), "{run}");
    assert!(run["committed"].as_u64().unwrap() >= 10_000, "{run}");
    assert_eq!([&run["missing"], &run["invented"], &run["reordered"]], [0; 3], "{run}");
    run
}

#[test]
fn no_fault_loses_or_reorders_an_event() {
    short_run("at-least-once", "1");
}

#[test]
fn no_fault_repeats_an_event_in_exactly_once_mode() {
    assert_eq!(short_run("exactly-once", "2")["repeats"], 0);
}

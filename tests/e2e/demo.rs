//! The README's first command.

use std::process::Command;

use outboxd_tests::{Process, Scratch};

#[test]
fn the_demo_loses_nothing_on_either_broker() {
    for (args, broker) in [(&[][..], "Apache Kafka"), (&["--embedded-broker"], "embedded")] {
        let mut demo = Command::new(env!("CARGO_BIN_EXE_outboxd-demo"));
        let output = Process::spawn("demo", demo.args(args), &Scratch::default()).wait().success();
        output.says(broker).says("order-2501").says("committed       7003").says("lost               0");
    }
}

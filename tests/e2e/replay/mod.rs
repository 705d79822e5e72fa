//! `checkpoints`, `replay` and `verify`.

pub(crate) mod holds;
mod kept_start;
mod log;
mod recovered;
mod table;
pub(crate) mod verify;
mod window;

use std::collections::BTreeMap;

use outboxd_tests::{Config, Fixture, Output, Record};

const MARK: &str = "outboxd-replay";
const COMPACTED: &[(&str, &str)] = &[("cleanup.policy", "compact")];

/// The newest stored position, once it is past everything committed so far.
fn checkpoint(f: &Fixture) -> String {
    f.wait_until_confirmed();
    f.config().json(&["checkpoints"])[0]["lsn"].as_str().unwrap().to_owned()
}

fn replay(config: &Config, options: &[&str]) -> Output {
    config.run(&[&["replay", "--yes", "--json"], options].concat())
}

/// Runs the command that a replay printed.
fn resume(f: &Fixture, output: &Output) -> Output {
    let command = output.json()["resume"].as_str().expect("no command to resume with").to_owned();
    let words: Vec<_> = command.split(' ').skip(1).filter(|word| !word.starts_with("--rate")).collect();
    f.outboxd(&[&words[..], &["--json"]].concat())
}

/// Commits the numbers as payloads, each in a transaction of its own.
fn insert_numbers(f: &Fixture, key: &str, numbers: impl IntoIterator<Item = u32>) {
    numbers.into_iter().for_each(|number| _ = f.insert(key, &number.to_string()));
}

fn replayed(records: &[Record]) -> Vec<Record> {
    records.iter().filter(|record| record.header(MARK).is_some()).cloned().collect()
}

fn numbers(records: &[Record]) -> Vec<u32> {
    records.iter().map(|record| record.value_text().parse().unwrap()).collect()
}

fn last_values(records: &[Record]) -> BTreeMap<&str, &str> {
    records.iter().map(|record| (record.key_text(), record.value_text())).collect()
}

/// Replaces the events' topic with an edited copy.
fn rewrite_topic(f: &Fixture, settings: &[(&str, &str)], edit: impl FnOnce(&mut Vec<Record>)) {
    let (mut records, partitions) = (f.kafka.read(&f.events()), f.kafka.leaders(&f.events()).len());
    edit(&mut records);
    f.kafka.delete_topic(&f.events());
    f.kafka.create_topic(&f.events(), partitions as i32, settings);
    f.kafka.produce(&records);
}

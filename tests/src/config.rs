//! Writing `outboxd.toml` and running the binary with it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use toml::{Table, Value};

use crate::{Output, Process, Scratch};

/// `OUTBOXD_BIN`, or else the binary that was built with the running test.
pub fn outboxd_binary() -> PathBuf {
    if let Some(path) = env::var_os("OUTBOXD_BIN") {
        return std::fs::canonicalize(path).expect("OUTBOXD_BIN names no file");
    }
    let this = env::current_exe().unwrap();
    let found = this.ancestors().skip(1).take(2).map(|dir| dir.join("outboxd")).find(|path| path.is_file());
    found.expect("outboxd is not built: use scripts/test, or cargo build -p outboxd")
}

/// A configuration file and the environment to run it in.
///
/// Paths have dots, as in `kafka.brokers`. `outbox.topic` means the last `[[outbox]]`.
#[derive(Clone)]
pub struct Config {
    root: Value,
    env: Vec<(String, String)>,
    scratch: Scratch,
}

impl Config {
    /// Exactly this TOML.
    #[track_caller]
    pub fn parse(toml: &str, scratch: &Scratch) -> Self {
        Self { root: Value::Table(Table::new()), env: Vec::new(), scratch: scratch.clone() }.with(toml)
    }

    #[track_caller]
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        let (table, key) = self.entry(path);
        table.insert(key.to_owned(), value.into());
        self
    }

    #[track_caller]
    pub fn unset(mut self, path: &str) -> Self {
        let (table, key) = self.entry(path);
        assert!(table.remove(key).is_some(), "{path} was not set");
        self
    }

    /// Merges TOML in. An `[[outbox]]` adds a table.
    #[track_caller]
    pub fn with(mut self, toml: &str) -> Self {
        merge(&mut self.root, Value::Table(toml.parse().unwrap()));
        self
    }

    /// Sets keys of the last `[[outbox]]`: `outbox(r#"after_publish = "delete""#)`.
    #[track_caller]
    pub fn outbox(mut self, toml: &str) -> Self {
        self.entry("outbox.").0.extend(toml.parse::<Table>().unwrap());
        self
    }

    /// Sets a librdkafka property.
    pub fn property(self, name: &str, value: &str) -> Self {
        self.with(&format!("kafka.properties.{name:?} = {}", Value::from(value)))
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    fn entry<'a>(&mut self, path: &'a str) -> (&mut Table, &'a str) {
        let mut steps = path.split('.');
        let key = steps.next_back().unwrap();
        let table = steps.fold(self.root.as_table_mut().unwrap(), |table, step| {
            match table.entry(step).or_insert_with(|| Table::new().into()) {
                Value::Array(tables) => tables.last_mut().and_then(Value::as_table_mut),
                other => other.as_table_mut(),
            }
            .unwrap_or_else(|| panic!("{step} is not a table"))
        });
        (table, key)
    }

    pub fn text(&self) -> String {
        toml::to_string(&self.root).unwrap()
    }

    /// Writes a new file.
    pub fn file(&self) -> PathBuf {
        self.scratch.write(&self.scratch.numbered("outboxd.toml"), self.text())
    }

    /// `outboxd ARGS --config FILE`, not yet started.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(outboxd_binary());
        command.args(args).arg("--config").arg(self.file()).envs(self.env.iter().cloned());
        command
    }

    /// Starts a command in the background.
    pub fn spawn(&self, args: &[&str]) -> Process {
        Process::spawn(
            &format!("outboxd-{}", args.first().unwrap_or(&"")),
            &self.command(args),
            &self.scratch,
        )
    }

    /// Runs a command to its end.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Output {
        self.spawn(args).wait()
    }

    /// Runs a command with `--json`. It must succeed.
    #[track_caller]
    pub fn json(&self, args: &[&str]) -> serde_json::Value {
        self.run(&[args, &["--json"]].concat()).success().json()
    }

    /// Starts `outboxd run` and waits until it streams.
    #[track_caller]
    pub fn start(&self) -> Process {
        let mut relay = self.spawn(&["run"]);
        relay.wait_for_log("streaming");
        relay
    }

    /// Starts `outboxd run` and waits until it has found another relay leading.
    #[track_caller]
    pub fn start_standby(&self) -> Process {
        let mut relay = self.spawn(&["run"]);
        relay.wait_for_log("standing by");
        relay
    }
}

fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Table(into), Value::Table(from)) => {
            for (key, value) in from {
                match into.get_mut(&key) {
                    Some(present) => merge(present, value),
                    None => drop(into.insert(key, value)),
                }
            }
        }
        (Value::Array(into), Value::Array(from)) if from.iter().any(Value::is_table) => into.extend(from),
        (into, from) => *into = from,
    }
}

//! The command line. Each command has a module with its `Args` and an `execute`.

mod check;
mod checkpoints;
mod forget;
mod init;
mod manual;
mod options;
mod parked;
mod publication;
mod recover;
#[cfg(test)]
mod reference;
mod replay;
mod run;
mod span;
mod status;
mod tail;
mod teardown;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::options::{ConfigFile, Consent, Output};
use crate::logging;

/// Relays a transactional outbox from the Postgres write-ahead log to Kafka.
#[derive(Parser)]
#[command(name = "outboxd", version, after_help = EXIT_CODES)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    file: ConfigFile,
    /// How logs are written to stderr; RUST_LOG sets their level
    #[arg(long, global = true, env = "OUTBOXD_LOG_FORMAT", value_enum, default_value = "text")]
    pub(crate) log_format: logging::Format,
}

const EXIT_CODES: &str = "Exit codes: 0 fine, 1 failed or found faults, 2 bad usage or configuration, 3 a gap that needs a person.";

#[derive(Subcommand)]
enum Command {
    /// Write outboxd.toml for an existing table or a Debezium connector, or create the standard table
    Init(Box<init::Args>),
    /// Test every precondition, and print each fault with its remedy; changes nothing
    Check(check::Args),
    /// Set up on the first start, publish what is pending, then stream
    Run,
    /// Print the records that would be sent, touching neither Kafka nor the relay's slot
    Tail(tail::Args),
    /// Look at, retry or drop the events that could not be sent
    Parked(parked::Args),
    /// Resume after a lost slot or another gap, publishing what was missed
    Recover(recover::Args),
    /// List the stored positions with their times, newest first
    Checkpoints(checkpoints::Args),
    /// Publish past events again, beside the running relay
    Replay(Box<replay::Args>),
    /// Compare the database with Kafka, event by event
    Verify(verify::Args),
    /// Show how the pipeline stands and why it is behind, whether or not a relay is up
    Status(status::Args),
    /// Manage the publication that the relay reads
    #[command(subcommand)]
    Publication(publication::Command),
    /// Let the pipeline do without an outbox, or without the events of a deleted topic
    Forget(forget::Args),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manual(manual::Args),
    /// Remove what the relay made, and nothing else
    Teardown(teardown::Args),
}

impl Cli {
    pub(crate) async fn execute(self) -> anyhow::Result<ExitCode> {
        let file = &self.file;
        match self.command {
            // These report on stdout what they find wrong, and say so in their exit code.
            Command::Check(args) => return check::execute(file, args).await,
            Command::Parked(args) => return parked::execute(file, args).await,
            Command::Recover(args) => return recover::execute(file, args).await,
            Command::Verify(args) => return verify::execute(file, args).await,
            Command::Teardown(args) => return teardown::execute(file, args).await,
            Command::Init(args) => init::execute(file, *args).await?,
            Command::Run => run::execute(file).await?,
            Command::Tail(args) => tail::execute(file, args).await?,
            Command::Checkpoints(args) => checkpoints::execute(file, args).await?,
            Command::Replay(args) => replay::execute(file, *args).await?,
            Command::Status(args) => status::execute(file, args).await?,
            Command::Publication(command) => publication::execute(file, command).await?,
            Command::Forget(args) => forget::execute(file, args).await?,
            Command::Manual(args) => manual::execute(args)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

//! The `outboxd` command.

mod commands;
mod http;
mod logging;
mod record;
mod terminal;
mod traces;

use std::process::ExitCode;

use clap::Parser;
use outboxd_base::Error;

use crate::commands::Cli;

const FAILED: u8 = 1;
const BAD_CONFIGURATION: u8 = 2;
const GAP: u8 = 3;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let format = cli.log_format;
    logging::init(format);
    run(cli).unwrap_or_else(|error| {
        logging::report(format, &error);
        ExitCode::from(exit_code(&error))
    })
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    // Whoever starts OpenSSL first decides whether it cleans up at exit, under the feet of librdkafka's threads.
    openssl::init();
    // This thread carries each event from the socket to librdkafka. The worker serves the timers and SQL.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(cli.execute());
    // A librdkafka call that waits for an unreachable broker must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn exit_code(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Error::Gap(_)) => GAP,
        Some(Error::Config(_)) => BAD_CONFIGURATION,
        _ => FAILED,
    }
}

//! Logs go to stderr, as text or as JSON lines.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) fn init(format: Format) {
    let level = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    // Libraries log query parameters and client settings at their finer levels, so payloads and secrets.
    let ours =
        filter_fn(|event| ["outboxd", "librdkafka"].iter().any(|target| event.target().starts_with(target)));
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    let lines = match format {
        Format::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    // Not per-layer filters: after a library has asked whether a level is enabled, those drop the next line.
    tracing_subscriber::registry().with(lines).with(level).with(ours).init();
}

/// The error that ends the process.
pub(crate) fn report(format: Format, error: &anyhow::Error) {
    match format {
        Format::Text => eprintln!("error: {error:#}"),
        Format::Json => tracing::error!("{error:#}"),
    }
}

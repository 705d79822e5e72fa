//! Questions to the person at the terminal, results for them, and their Ctrl-C.

use std::io::{self, IsTerminal, Write};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Fails unless the answer is yes.
pub(crate) fn insist(question: &str) -> anyhow::Result<()> {
    anyhow::ensure!(ask(question)?, "cancelled; nothing was changed");
    Ok(())
}

/// Anything but yes is no, and so is the lack of a terminal.
pub(crate) fn ask(question: &str) -> io::Result<bool> {
    let mut answer = String::new();
    if io::stdin().is_terminal() {
        eprint!("{question} [y/N] ");
        io::stdin().read_line(&mut answer)?;
    }
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// Writes a result and a line break to stdout. A reader that has gone, as `head` does, ends the process.
pub(crate) fn print(text: impl std::fmt::Display) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        outcome => Ok(outcome?),
    }
}

pub(crate) fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// A running count on stderr, if that is a terminal. It goes when it is dropped.
pub(crate) struct Counter(indicatif::ProgressBar);

impl Counter {
    pub(crate) fn new() -> Self {
        let style = indicatif::ProgressStyle::with_template("{spinner} {human_pos} {msg}, {elapsed}");
        let bar = indicatif::ProgressBar::new_spinner();
        bar.set_style(style.unwrap_or_else(|_| bar.style()));
        Self(bar)
    }

    pub(crate) fn show(&self, what: &'static str, count: u64) {
        if !self.0.is_hidden() {
            self.0.set_position(count);
            self.0.set_message(what);
        }
    }
}

/// A token that SIGTERM or SIGINT cancels. A second signal ends the process at once.
pub(crate) fn stop_signal() -> io::Result<CancellationToken> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let token = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if stop.is_cancelled() {
                std::process::exit(crate::FAILED.into());
            }
            stop.cancel();
        }
    });
    Ok(token)
}

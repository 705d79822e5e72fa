//! The story of a run, with the engine's own log woven in. It costs nothing unless it is asked for.

use std::cell::RefCell;
use std::fmt::{Arguments, Write as _};
use std::io;

use tracing::Level;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::prelude::*;

use crate::runtime;

thread_local!(static LINES: RefCell<Option<String>> = const { RefCell::new(None) });

macro_rules! trace {
    ($($text:tt)*) => {
        if $crate::trace::is_on() {
            $crate::trace::write(format_args!($($text)*));
        }
    };
}
pub(crate) use trace;

pub(crate) fn is_on() -> bool {
    LINES.with_borrow(Option::is_some)
}

pub(crate) fn write(text: Arguments<'_>) {
    let who = runtime::current().map_or(String::new(), |process| format!("relay {process}: "));
    let at = runtime::elapsed().as_secs_f64();
    LINES.with_borrow_mut(|lines| lines.as_mut().map(|lines| writeln!(lines, "{at:9.4}  {who}{text}")));
}

/// Returns what `run` does, and its trace.
pub(crate) fn record<T>(run: impl FnOnce() -> T) -> (T, String) {
    // It is global because `tracing` caches, across threads, whether anyone listens to each line.
    let log = tracing_subscriber::fmt::layer()
        .without_time()
        .with_ansi(false)
        .with_target(false)
        .with_writer(|| Log);
    let wanted = dynamic_filter_fn(|line, _| is_on() && *line.level() <= Level::INFO);
    let _ = tracing_subscriber::registry().with(log).with(wanted).try_init();
    LINES.set(Some(String::new()));
    (run(), LINES.take().unwrap_or_default())
}

struct Log;

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write(format_args!("{}", String::from_utf8_lossy(line).trim()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

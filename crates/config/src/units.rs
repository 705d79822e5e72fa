//! Durations as people write them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// Far beyond any use, and small enough to add to any clock.
const LONGEST: Duration = Duration::from_hours(100 * 366 * 24);

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error(r#"expected a duration such as "90s", "1h 30m" or "7d", of 100 years at most"#)]
pub struct DurationError;

/// Parses "90s", "1h 30m", "7d" and the like. A day is 24 hours; months and years are refused.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    if text.trim() == "0" {
        return Ok(Duration::ZERO);
    }
    let span: Span = text.trim().parse().map_err(|_| DurationError)?;
    let signed = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| DurationError)?;
    Duration::try_from(signed).ok().filter(|duration| *duration <= LONGEST).ok_or(DurationError)
}

//! Dates and times, as microseconds since 1970.

use std::io::Write;

use jiff::SignedDuration;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;

use crate::Problem;

pub(crate) const MILLISECOND: i64 = 1_000;
pub(crate) const DAY: i64 = 86_400_000_000;

const EPOCH: DateTime = jiff::civil::datetime(1970, 1, 1, 0, 0, 0, 0);
const NOT_A_TIME: Problem = "is not a time between the years 1 and 9999";

/// Reads an ISO 8601 date or time (UTC unless it has an offset), or a whole number of milliseconds.
pub(crate) fn parse(text: &[u8]) -> Result<i64, Problem> {
    if let Some(millis) = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok()) {
        return millis.checked_mul(MILLISECOND).ok_or(NOT_A_TIME);
    }
    let pieces = Pieces::parse(text).map_err(|_| NOT_A_TIME)?;
    let local = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    let offset = pieces.to_numeric_offset().map_or(0, |offset| offset.seconds());
    let since = local.duration_since(EPOCH) - SignedDuration::from_secs(offset.into());
    since.as_micros().try_into().map_err(|_| NOT_A_TIME)
}

/// Writes UTC.
pub(crate) fn write_rfc3339(micros: i64, decimals: u8, out: &mut Vec<u8>) -> Result<(), Problem> {
    let time = EPOCH.checked_add(SignedDuration::from_micros(micros)).map_err(|_| NOT_A_TIME)?;
    write!(out, "{time:.*}Z", decimals.into()).map_err(|_| NOT_A_TIME)
}

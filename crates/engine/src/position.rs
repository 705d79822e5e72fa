//! Places in the log, for checkpoints and for records.

use std::str::FromStr;

use outboxd_decoder::{Lsn, Origin};

/// A point between two events of the log. Before it lie the transactions that committed below `lsn`,
/// and the first `ordinal` events of one that committed exactly at `lsn`.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct Position {
    pub lsn: Lsn,
    pub ordinal: u32,
}

impl Position {
    pub fn before(event: &Origin) -> Self {
        Self { lsn: event.commit_lsn, ordinal: event.ordinal }
    }

    pub fn after(event: &Origin) -> Self {
        Self { lsn: event.commit_lsn, ordinal: event.ordinal.saturating_add(1) }
    }
}

impl From<Lsn> for Position {
    fn from(lsn: Lsn) -> Self {
        Self { lsn, ordinal: 0 }
    }
}

/// How far a pipeline has got through each of its sources.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
pub struct Progress {
    #[serde(flatten)]
    pub position: Position,
    /// Rows of the backfill that are done.
    #[serde(rename = "backfill_done")]
    pub backfill: u64,
    /// The number of the last event parked.
    #[serde(rename = "parked_through")]
    pub parked: i64,
}

/// The `outboxd-position` header: timeline, commit LSN and ordinal in fixed-width hexadecimal, so that
/// text order is commit order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
#[display("{}", self.encode().escape_ascii())]
pub struct EventPosition {
    pub timeline: u32,
    pub commit_lsn: Lsn,
    pub ordinal: u32,
}

impl EventPosition {
    pub const HEADER: &str = "outboxd-position";
    pub const LENGTH: usize = 34;

    #[inline]
    pub fn encode(&self) -> [u8; Self::LENGTH] {
        let mut text = [b'-'; Self::LENGTH];
        for (field, value) in
            [(0..8, self.timeline.into()), (9..25, self.commit_lsn.0), (26..34, self.ordinal.into())]
        {
            for (nibble, digit) in text[field].iter_mut().rev().enumerate() {
                *digit = b"0123456789ABCDEF"[(value >> (4 * nibble)) as usize & 15];
            }
        }
        text
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an outboxd-position; one looks like 00000001-00000016B374D848-00000000")]
pub struct InvalidPosition(String);

impl FromStr for EventPosition {
    type Err = InvalidPosition;

    fn from_str(text: &str) -> Result<Self, InvalidPosition> {
        let parse = || {
            let (timeline, rest) = text.split_once('-').filter(|_| text.len() == Self::LENGTH)?;
            let (commit_lsn, ordinal) = rest.split_once('-')?;
            Some(Self {
                timeline: u32::from_str_radix(timeline, 16).ok()?,
                commit_lsn: Lsn(u64::from_str_radix(commit_lsn, 16).ok()?),
                ordinal: u32::from_str_radix(ordinal, 16).ok()?,
            })
        };
        parse().ok_or_else(|| InvalidPosition(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn position((timeline, lsn, ordinal): (u32, u64, u32)) -> EventPosition {
        EventPosition { timeline, commit_lsn: Lsn(lsn), ordinal }
    }

    #[test]
    fn the_header_has_a_fixed_form() {
        assert_eq!(position((1, 0x16_B374_D848, 10)).to_string(), "00000001-00000016B374D848-0000000A");
        assert!("00000001-00000016B374D848-0000".parse::<EventPosition>().is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_header_parses_back_and_sorts_as_text(a in (0..3u32, any::<u64>(), any::<u32>()), b in (0..3u32, any::<u64>(), any::<u32>())) {
            let (a, b) = (position(a), position(b));
            prop_assert_eq!(a.to_string().parse(), Ok(a));
            prop_assert_eq!(a.encode().cmp(&b.encode()), a.cmp(&b));
        }
    }
}

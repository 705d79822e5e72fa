use std::error::Error;
use std::str::FromStr;

use postgres_types::{FromSql, PgLsn, Type, accepts};

/// A position in the write-ahead log. Parses and prints as Postgres does: `16/B374D848`.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    derive_more::Debug,
    derive_more::Display,
    serde::Serialize,
    serde::Deserialize,
)]
#[display("{:X}/{:X}", _0 >> 32, *_0 as u32)]
#[debug("{self}")]
#[serde(into = "String", try_from = "String")]
pub struct Lsn(pub u64);

impl Lsn {
    /// Bytes of log since `earlier`, or zero if that is later.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an LSN; one looks like 16/B374D848")]
pub struct InvalidLsn(String);

impl FromStr for Lsn {
    type Err = InvalidLsn;

    fn from_str(text: &str) -> Result<Self, InvalidLsn> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Self(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| InvalidLsn(text.to_owned()))
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

impl TryFrom<String> for Lsn {
    type Error = InvalidLsn;

    fn try_from(text: String) -> Result<Self, InvalidLsn> {
        text.parse()
    }
}

impl FromSql<'_> for Lsn {
    fn from_sql(kind: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        PgLsn::from_sql(kind, raw).map(|lsn| Self(lsn.into()))
    }

    accepts!(PG_LSN);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uses_the_servers_notation() {
        assert_eq!("16/b374D848".parse(), Ok(Lsn(0x16_B374_D848)));
        assert_eq!(Lsn(0x16_0000_0848).to_string(), "16/848");
        for wrong in ["", "16", "/1", "1/", "1/2/3", "100000000/0", "g/0"] {
            assert!(wrong.parse::<Lsn>().is_err(), "{wrong}");
        }
    }
}

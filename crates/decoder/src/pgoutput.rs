//! The logical replication messages, named as in the Postgres manual.

use crate::cursor::Cursor;
use crate::tuple::{self, Tuple};
use crate::{Lsn, Malformed};

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Begin(Begin),
    Commit {
        end_lsn: Lsn,
    },
    Relation(Relation),
    Insert {
        relation: u32,
        tuple: Tuple<'a>,
    },
    Emitted {
        transactional: bool,
        prefix: &'a [u8],
        content: &'a [u8],
    },
    /// Update, Delete, Truncate, Type or Origin, none of which is an event.
    Other,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Begin {
    pub commit_lsn: Lsn,
    /// Microseconds since the Unix epoch.
    pub committed_at: i64,
    pub xid: u32,
}

/// A table's shape, sent before its first row and again whenever it changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Relation {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    /// Name and type OID.
    pub columns: Vec<(String, u32)>,
}

impl<'a> Message<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut cursor = Cursor(bytes);
        let message = match cursor.u8("message tag")? {
            b'I' => {
                let relation = cursor.u32("Insert relation")?;
                if cursor.u8("Insert tuple marker")? != b'N' {
                    return Err(Malformed("Insert tuple marker"));
                }
                Self::Insert { relation, tuple: tuple::decode(&mut cursor.0)? }
            }
            b'B' => Self::Begin(Begin {
                commit_lsn: cursor.lsn("Begin LSN")?,
                committed_at: cursor.time("Begin time")?,
                xid: cursor.u32("Begin xid")?,
            }),
            b'C' => {
                cursor.u8("Commit flags")?;
                cursor.lsn("Commit LSN")?;
                let end_lsn = cursor.lsn("Commit end LSN")?;
                cursor.time("Commit time")?;
                Self::Commit { end_lsn }
            }
            b'R' => Self::Relation(Relation::parse(&mut cursor)?),
            b'M' => {
                let transactional = cursor.u8("Message flags")? & 1 == 1;
                cursor.lsn("Message LSN")?;
                let prefix = cursor.terminated("Message prefix")?;
                Self::Emitted { transactional, prefix, content: cursor.counted("Message content")? }
            }
            b'U' | b'D' | b'T' | b'Y' | b'O' => return Ok(Self::Other),
            _ => return Err(Malformed("message tag")),
        };
        cursor.end("bytes after the message")?;
        Ok(message)
    }
}

impl Relation {
    fn parse(cursor: &mut Cursor<'_>) -> Result<Self, Malformed> {
        let oid = cursor.u32("Relation OID")?;
        let schema = cursor.name("Relation namespace")?.to_owned();
        let name = cursor.name("Relation name")?.to_owned();
        cursor.u8("Relation replica identity")?;
        let mut columns = Vec::new();
        for _ in 0..cursor.u16("Relation column count")? {
            cursor.u8("Relation column flags")?;
            let name = cursor.name("Relation column name")?.to_owned();
            columns.push((name, cursor.u32("Relation column type")?));
            cursor.u32("Relation column modifier")?;
        }
        Ok(Self { oid, schema, name, columns })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::cursor::POSTGRES_EPOCH;

    fn samples() -> Vec<(&'static [u8], Message<'static>)> {
        let begin = Begin { commit_lsn: Lsn(0x1_0000_0002), committed_at: POSTGRES_EPOCH + 5, xid: 7 };
        let columns = vec![("id".to_owned(), 23)];
        let relation = Relation { oid: 9, schema: "public".into(), name: "outbox".into(), columns };
        vec![
            (b"B\0\0\0\x01\0\0\0\x02\0\0\0\0\0\0\0\x05\0\0\0\x07", Message::Begin(begin)),
            (
                b"C\0\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x30\0\0\0\0\0\0\0\0",
                Message::Commit { end_lsn: Lsn(0x30) },
            ),
            (
                b"R\0\0\0\x09public\0outbox\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff",
                Message::Relation(relation),
            ),
            (
                b"I\0\0\0\x09N\0\x03t\0\0\0\x0242nt\0\0\0\0",
                Message::Insert {
                    relation: 9,
                    tuple: [Some(&b"42"[..]), None, Some(b"")].into_iter().collect(),
                },
            ),
            (
                b"M\x01\0\0\0\0\0\0\0\x01app\0\0\0\0\x02\xff\0",
                Message::Emitted { transactional: true, prefix: b"app", content: b"\xff\0" },
            ),
        ]
    }

    #[test]
    fn parses_each_message() {
        for (bytes, expected) in samples() {
            assert_eq!(Message::parse(bytes), Ok(expected));
        }
    }

    #[test]
    fn truncated_or_padded_bytes_are_errors() {
        for (bytes, _) in samples() {
            for length in 0..bytes.len() {
                assert!(Message::parse(&bytes[..length]).is_err(), "{bytes:?} cut to {length}");
            }
            assert!(Message::parse(&[bytes, b"x"].concat()).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn garbled_bytes_give_an_error_or_stay_within_the_input(
            sample in 0..5usize,
            edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        ) {
            let mut bytes = samples()[sample].0.to_vec();
            for (at, byte) in edits {
                *at.get_mut(&mut bytes) = byte;
            }
            if let Ok(Message::Insert { tuple, .. }) = Message::parse(&bytes) {
                let mut again = Vec::new();
                tuple::encode(tuple.iter().copied(), &mut again);
                prop_assert!(bytes.ends_with(&again));
            }
        }

        #[test]
        fn a_tuple_survives_encoding_and_no_prefix_of_it_parses(
            values in prop::collection::vec(any::<Option<Vec<u8>>>(), 0..20),
            cut: prop::sample::Index,
        ) {
            let mut bytes = Vec::new();
            tuple::encode(values.iter().map(Option::as_deref), &mut bytes);
            let decoded = tuple::decode(&mut &bytes[..]).unwrap();
            prop_assert!(decoded.iter().copied().eq(values.iter().map(Option::as_deref)));
            prop_assert!(tuple::decode(&mut &bytes[..cut.index(bytes.len())]).is_err());
        }
    }
}

//! Text in a database that is not UTF8.
//!
//! Postgres can convert it, but one byte without a UTF-8 form then fails a whole query, or the replication
//! stream for good. So rows are read as they are stored and converted here, a value at a time.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

/// Begins a value that has no UTF-8 form, and is followed by its original bytes. UTF-8 never has this byte,
/// so the mark survives wherever a row is stored.
const UNCONVERTIBLE: u8 = 0xFF;
const LONGEST_CHARACTER: usize = 4;

/// A server encoding other than UTF8. Clones are cheap.
#[derive(Debug, Clone)]
pub struct Encoding {
    /// As Postgres calls it.
    pub name: Arc<str>,
    /// Those outside ASCII. `None` for SQL_ASCII, whose bytes Postgres passes on if they are UTF-8.
    characters: Option<Arc<HashMap<Vec<u8>, String>>>,
}

impl Encoding {
    /// `pairs` has each character's code and its UTF-8 form in hex, as in `e9=c3a9 ff=c3bf`.
    pub fn new(name: &str, pairs: &str) -> Self {
        let character = |pair: &str| {
            let (code, utf8) = pair.split_once('=')?;
            Some((hex::decode(code).ok()?, String::from_utf8(hex::decode(utf8).ok()?).ok()?))
        };
        let characters =
            (name != "SQL_ASCII").then(|| Arc::new(pairs.split(' ').filter_map(character).collect()));
        Self { name: name.into(), characters }
    }

    /// Gives what Postgres's `convert` would, or `None` where that would fail.
    pub fn decode<'a>(&self, mut bytes: &'a [u8]) -> Option<Cow<'a, str>> {
        let Some(characters) = self.characters.as_ref().filter(|_| !bytes.is_ascii()) else {
            return str::from_utf8(bytes).ok().map(Cow::Borrowed);
        };
        let mut text = String::with_capacity(bytes.len());
        while let Some((&first, rest)) = bytes.split_first() {
            if first.is_ascii() {
                text.push(first.into());
                bytes = rest;
            } else {
                let (code, character) = (1..=LONGEST_CHARACTER)
                    .find_map(|length| characters.get_key_value(bytes.get(..length)?))?;
                text.push_str(character);
                bytes = &bytes[code.len()..];
            }
        }
        Some(text.into())
    }

    /// A row's value in UTF-8, or else marked so that [`Self::is_unconvertible`] holds for it.
    pub fn value<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        match self.decode(bytes) {
            Some(Cow::Borrowed(text)) => text.as_bytes().into(),
            Some(Cow::Owned(text)) => text.into_bytes().into(),
            None => [&[UNCONVERTIBLE], bytes].concat().into(),
        }
    }

    pub fn is_unconvertible(value: &[u8]) -> bool {
        value.first() == Some(&UNCONVERTIBLE)
    }

    /// SQL that gives a column's text form without converting it, for [`Self::selected`] to read.
    pub fn select(column: &str) -> String {
        format!(
            "CASE num_nulls({column}) WHEN 0 THEN encode(convert_to(concat({column}), 'SQL_ASCII'), 'hex') END"
        )
    }

    /// The [`Self::value`] of a column that was read with [`Self::select`].
    pub fn selected(&self, hex: &str) -> Result<Vec<u8>, hex::FromHexError> {
        Ok(self.value(&hex::decode(hex)?).into_owned())
    }
}

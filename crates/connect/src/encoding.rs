//! Text in a database that is not UTF8.
//!
//! Postgres can convert it, but one byte without a UTF-8 form then fails a whole query, or the replication
//! stream for good. So rows are read as they are stored and converted here, a value at a time.
//!
//! The characters come from Postgres's own `convert`. Libraries follow the web's or glibc's tables, which
//! differ from it, and a key that is converted differently no longer finds its row.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use tokio_postgres::{Client, SimpleQueryMessage};

/// Begins a value that has no UTF-8 form, and is followed by its original bytes. UTF-8 never has this byte,
/// so the mark survives wherever a row is stored.
const UNCONVERTIBLE: u8 = 0xFF;
const LONGEST_CHARACTER: usize = 4;

/// Converting every character of a large encoding takes Postgres up to a second, so it is done once.
static KNOWN: Mutex<Vec<Encoding>> = Mutex::new(Vec::new());

/// A server encoding other than UTF8. Clones are cheap.
#[derive(Debug, Clone)]
pub struct Encoding {
    /// As Postgres calls it.
    pub name: Arc<str>,
    /// Those outside ASCII. `None` for SQL_ASCII, whose bytes Postgres passes on if they are UTF-8.
    characters: Option<Arc<HashMap<Vec<u8>, String>>>,
}

/// Has Postgres convert every character that the database can hold. Beyond single bytes, those are the
/// two-byte codes of EUC, alone or after a shift.
const CHARACTERS: &str = r"DO $$
        DECLARE
            width int := pg_encoding_max_length(pg_char_to_encoding(getdatabaseencoding()));
            code bytea;
            pairs text[] := '{}';
        BEGIN
            FOR code IN
                WITH high AS (SELECT n, decode(to_hex(n), 'hex') AS byte FROM generate_series(128, 255) n)
                SELECT byte FROM high WHERE width = 1
                UNION ALL SELECT decode(shift, 'hex') || a.byte || b.byte
                FROM unnest(string_to_array(',8f,8ea1,8ea2,8ea3,8ea4,8ea5,8ea6,8ea7', ',')) shift, high a, high b
                WHERE length(shift) / 2 + 2 <= width AND (a.n > 160 OR a.n = 142 AND shift = '') AND b.n > 160
            LOOP
                BEGIN
                    pairs := array_append(pairs,
                        encode(code, 'hex') || '=' || encode(convert(code, getdatabaseencoding(), 'UTF8'), 'hex'));
                EXCEPTION WHEN data_exception THEN
                END;
            END LOOP;
            PERFORM set_config('outboxd.characters', array_to_string(pairs, ' '), true);
        END $$; SHOW outboxd.characters";

impl Encoding {
    /// The database's encoding. `None` for UTF8.
    pub async fn of(sql: &Client) -> Result<Option<Self>, tokio_postgres::Error> {
        let name: String = sql.query_typed_one("SHOW server_encoding", &[]).await?.try_get(0)?;
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let characters = match name.as_str() {
            "UTF8" => return Ok(None),
            "SQL_ASCII" => None,
            _ if let Some(encoding) = known().iter().find(|it| *it.name == name) => {
                return Ok(Some(encoding.clone()));
            }
            _ => {
                let messages = sql.simple_query(CHARACTERS).await?;
                let pairs = messages.iter().filter_map(|message| match message {
                    SimpleQueryMessage::Row(row) => row.get(0),
                    _ => None,
                });
                let character = |pair: &str| {
                    let (code, utf8) = pair.split_once('=')?;
                    Some((hex::decode(code).ok()?, String::from_utf8(hex::decode(utf8).ok()?).ok()?))
                };
                Some(Arc::new(pairs.flat_map(|pairs| pairs.split(' ')).filter_map(character).collect()))
            }
        };
        let encoding = Self { name: name.into(), characters };
        known().extend(encoding.characters.is_some().then(|| encoding.clone()));
        Ok(Some(encoding))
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

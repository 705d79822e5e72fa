//! Rewrites the messages of a database that is not UTF8 as a UTF8 database would have sent them.

use bytes::BufMut;

use crate::cursor::Cursor;
use crate::{Encoding, Malformed, tuple};

/// Above Kafka's default record size, so that ordinary rows need no new buffer.
const RETAINED: usize = 2 << 20;

pub struct Transcoder {
    encoding: Encoding,
    out: Vec<u8>,
}

impl Transcoder {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, out: Vec::new() }
    }

    /// A value that cannot be converted is marked, as [`Encoding::value`] does. The content of a logical
    /// message stays as it is, since only its outbox knows whether it is text.
    pub fn convert<'a>(&'a mut self, message: &'a [u8]) -> Result<&'a [u8], Malformed> {
        self.out.clear();
        self.out.shrink_to(RETAINED);
        let mut cursor = Cursor(message);
        match message.first() {
            Some(b'I') => {
                self.copy(&mut cursor, 6, "Insert header")?;
                let values = tuple::decode(&mut cursor.0)?;
                let values: Vec<_> =
                    values.iter().map(|value| value.map(|it| self.encoding.value(it))).collect();
                tuple::encode(values.iter().map(Option::as_deref), &mut self.out);
            }
            Some(b'R') => {
                self.copy(&mut cursor, 5, "Relation header")?;
                self.name(&mut cursor, "Relation namespace")?;
                self.name(&mut cursor, "Relation name")?;
                self.copy(&mut cursor, 3, "Relation replica identity and column count")?;
                while !cursor.0.is_empty() {
                    self.copy(&mut cursor, 1, "Relation column flags")?;
                    self.name(&mut cursor, "Relation column name")?;
                    self.copy(&mut cursor, 8, "Relation column type and modifier")?;
                }
            }
            Some(b'M') => {
                self.copy(&mut cursor, 10, "Message header")?;
                self.out.put_slice(&self.encoding.value(cursor.terminated("Message prefix")?));
                self.out.put_u8(0);
            }
            _ => return Ok(message),
        }
        self.out.put_slice(cursor.0);
        Ok(&self.out)
    }

    fn copy(&mut self, cursor: &mut Cursor<'_>, length: usize, field: &'static str) -> Result<(), Malformed> {
        self.out.put_slice(cursor.bytes(length, field)?);
        Ok(())
    }

    /// No configuration can spell a name that has no UTF-8 form, so any stand-in will do for it.
    fn name(&mut self, cursor: &mut Cursor<'_>, field: &'static str) -> Result<(), Malformed> {
        let name = cursor.terminated(field)?;
        let name = self.encoding.decode(name).unwrap_or_else(|| name.escape_ascii().to_string().into());
        self.out.put_slice(name.as_bytes());
        self.out.put_u8(0);
        Ok(())
    }
}

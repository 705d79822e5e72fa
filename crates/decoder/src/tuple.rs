//! pgoutput's TupleData, which is also how the relay stores rows.

use bytes::BufMut;
use smallvec::SmallVec;

use crate::Malformed;
use crate::cursor::Cursor;

/// Column values in text form. `None` is NULL.
pub type Tuple<'a> = SmallVec<[Option<&'a [u8]>; 16]>;

/// Reads one tuple off the front of `bytes`.
#[inline]
pub fn decode<'a>(bytes: &mut &'a [u8]) -> Result<Tuple<'a>, Malformed> {
    let mut cursor = Cursor(bytes);
    let mut tuple = Tuple::new();
    for _ in 0..cursor.u16("tuple column count")? {
        tuple.push(match cursor.u8("tuple column kind")? {
            b't' => Some(cursor.counted("tuple column value")?),
            b'n' => None,
            // Inserts carry whole values, and binary mode is never requested.
            _ => return Err(Malformed("tuple column kind")),
        });
    }
    *bytes = cursor.0;
    Ok(tuple)
}

/// Appends a tuple. Postgres's own limits keep the count and lengths within their fields.
pub fn encode<'a>(values: impl ExactSizeIterator<Item = Option<&'a [u8]>>, out: &mut Vec<u8>) {
    out.put_u16(values.len() as u16);
    for value in values {
        match value {
            None => out.put_u8(b'n'),
            Some(value) => {
                out.put_u8(b't');
                out.put_u32(value.len() as u32);
                out.put_slice(value);
            }
        }
    }
}

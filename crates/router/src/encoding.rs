//! The plain encodings of a column's value. Each appends to `out`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::json::{self, Astral};
use crate::{Kind, Problem, array, time};

const TOO_LARGE: Problem = "is too large to encode";

fn grow(out: &mut Vec<u8>, by: usize) -> &mut [u8] {
    let start = out.len();
    out.resize(start + by, 0);
    &mut out[start..]
}

/// A value of any type as JSON.
pub(crate) fn write_json(
    kind: Kind,
    value: &[u8],
    spare: &mut Vec<u8>,
    out: &mut Vec<u8>,
) -> Result<(), Problem> {
    match kind {
        Kind::Json | Kind::Encoded | Kind::Integer => out.extend_from_slice(value),
        // NaN and Infinity are not JSON numbers, and become strings.
        Kind::Float | Kind::Numeric if value.last().is_some_and(u8::is_ascii_digit) => {
            out.extend_from_slice(value)
        }
        Kind::Boolean => write_boolean(value, out),
        Kind::Bytes => write_quoted_base64(value, out)?,
        Kind::Timestamp if let Ok(micros) = time::parse(value) => {
            out.push(b'"');
            time::write_rfc3339(micros, 6, out)?;
            out.push(b'"');
        }
        Kind::Array(&kind) => {
            array::write_json(value, spare, out, |value, out| write_json(kind, value, &mut Vec::new(), out))?;
        }
        _ => json::write_string(value, Astral::Utf8, out)?,
    }
    Ok(())
}

pub(crate) fn write_boolean(value: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(if value.starts_with(b"t") { b"true" } else { b"false" });
}

pub(crate) fn write_hex(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    hex::encode_to_slice(bytes, grow(out, bytes.len() * 2)).map_err(|_| TOO_LARGE)
}

/// The bytes that `bytea`'s text form stands for.
pub(crate) fn write_bytea(text: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    const NOT_HEX: Problem = "is not in bytea's hex form";
    let digits = text.strip_prefix(b"\\x").ok_or(NOT_HEX)?;
    hex::decode_to_slice(digits, grow(out, digits.len() / 2)).map_err(|_| NOT_HEX)
}

pub(crate) fn write_base64(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    let length = base64::encoded_len(bytes.len(), true).ok_or(TOO_LARGE)?;
    STANDARD.encode_slice(bytes, grow(out, length)).map(drop).map_err(|_| TOO_LARGE)
}

pub(crate) fn write_quoted_base64(bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    out.push(b'"');
    write_base64(bytes, out)?;
    out.push(b'"');
    Ok(())
}

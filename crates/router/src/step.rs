//! The conversions that a value passes through on its way into a record.

use std::ops::Range;

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT},
};

use crate::{
    Kind, Problem, array, debezium,
    json::{self, Astral},
    time,
};

/// One conversion, with everything that depends on the column's type already decided.
#[derive(Debug, Clone)]
pub(crate) enum Step {
    /// From `bytea`'s text form to its bytes.
    Bytea,
    /// From JSON to one of its members, still as JSON.
    Child(String),
    /// From a JSON string to its content, and from JSON's null to NULL.
    Unquote,
    Base64,
    FromBase64,
    Hex,
    Json(Kind),
    Expand,
    Compact,
    Rfc3339(u8),
    /// To a whole number of units, each this many microseconds long.
    Epoch(i64),
    Default(String),
    ConnectJson(Kind),
    ConnectText(Kind),
    ConnectDecimal,
}

pub(crate) enum Output {
    Null,
    /// A part of the input, which need not be copied.
    Part(Range<usize>),
    /// Appended to the output buffer.
    Written,
}

impl Step {
    pub(crate) fn apply(
        &self,
        input: Option<&[u8]>,
        spare: &mut Vec<u8>,
        out: &mut Vec<u8>,
    ) -> Result<Output, Problem> {
        let Some(input) = input else {
            out.extend_from_slice(match self {
                Self::Default(value) => value.as_bytes(),
                Self::Json(_) | Self::Expand | Self::ConnectJson(_) => b"null",
                _ => return Ok(Output::Null),
            });
            return Ok(Output::Written);
        };
        let unchanged = Ok(Output::Part(0..input.len()));
        match self {
            Self::Default(_) | Self::Json(Kind::Json | Kind::Encoded | Kind::Integer) => return unchanged,
            Self::Child(name) => {
                return Ok(json::child(input, name, spare)?.map_or(Output::Null, Output::Part));
            }
            Self::Unquote if input == b"null" => return Ok(Output::Null),
            Self::Unquote if !input.starts_with(b"\"") => return unchanged,
            Self::Unquote => {
                if json::unquote(input, out)?.is_some() {
                    return Ok(Output::Part(1..input.len() - 1));
                }
            }
            Self::Bytea => {
                const NOT_HEX: Problem = "is not in bytea's hex form";
                let digits = input.strip_prefix(b"\\x").ok_or(NOT_HEX)?;
                hex::decode_to_slice(digits, grow(out, digits.len() / 2)).map_err(|_| NOT_HEX)?;
            }
            Self::Hex => hex::encode_to_slice(input, grow(out, input.len() * 2)).map_err(|_| TOO_LARGE)?,
            Self::Base64 => write_base64(input, out)?,
            Self::FromBase64 => {
                // Postgres's own encode() breaks lines.
                spare.clear();
                spare.extend(input.iter().filter(|byte| !byte.is_ascii_whitespace()));
                STANDARD_PAD_INDIFFERENT.decode_vec(&spare, out).map_err(|_| "is not base64")?;
            }
            Self::Json(kind) => write_json(*kind, input, spare, out)?,
            Self::Expand => match json::validate(input) {
                Ok(()) if matches!(input.trim_ascii_start(), [b'{' | b'[', ..]) => {
                    json::write_compact(input, out)?
                }
                Err(json::TOO_DEEP) => return Err(json::TOO_DEEP),
                _ => json::write_string(input, Astral::Utf8, out)?,
            },
            Self::Compact => json::validate(input).and_then(|()| json::write_compact(input, out))?,
            Self::Rfc3339(decimals) => time::write_rfc3339(time::parse(input)?, *decimals, out)?,
            Self::Epoch(unit) => {
                out.extend_from_slice(
                    itoa::Buffer::new().format(time::parse(input)?.div_euclid(*unit)).as_bytes(),
                );
            }
            Self::ConnectJson(kind) => debezium::write_json(*kind, input, spare, out)?,
            Self::ConnectText(kind) => debezium::write_text(*kind, input, spare, out)?,
            Self::ConnectDecimal => debezium::write_variable_decimal(input, out)?,
        }
        Ok(Output::Written)
    }
}

const TOO_LARGE: Problem = "is too large to encode";

fn grow(out: &mut Vec<u8>, by: usize) -> &mut [u8] {
    let start = out.len();
    out.resize(start + by, 0);
    &mut out[start..]
}

fn write_json(kind: Kind, value: &[u8], spare: &mut Vec<u8>, out: &mut Vec<u8>) -> Result<(), Problem> {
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

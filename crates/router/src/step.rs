//! The conversions that a value passes through on its way into a record.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;

use crate::debezium::{self, Converter};
use crate::json::{self, Astral};
use crate::{Kind, Problem, encoding, time};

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
    Connect(Converter, Kind),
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
                Self::Json(_) | Self::Expand | Self::Connect(Converter::Json, _) => b"null",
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
            Self::Bytea => encoding::write_bytea(input, out)?,
            Self::Hex => encoding::write_hex(input, out)?,
            Self::Base64 => encoding::write_base64(input, out)?,
            Self::FromBase64 => {
                // Postgres's own encode() breaks lines.
                spare.clear();
                spare.extend(input.iter().filter(|byte| !byte.is_ascii_whitespace()));
                STANDARD_PAD_INDIFFERENT.decode_vec(&spare, out).map_err(|_| "is not base64")?;
            }
            Self::Json(kind) => encoding::write_json(*kind, input, spare, out)?,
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
            Self::Connect(converter, kind) => converter.write(*kind, input, spare, out)?,
            Self::ConnectDecimal => debezium::write_variable_decimal(input, out)?,
        }
        Ok(Output::Written)
    }
}

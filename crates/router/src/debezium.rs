//! The encodings of Debezium and Kafka Connect, for consumers that must not notice a switch.
//!
//! Only the `connect_*` filters lead here.

use std::io::Write;

use smallvec::SmallVec;

use crate::encoding::{write_base64, write_boolean, write_quoted_base64};
use crate::json::{self, Astral};
use crate::{Kind, Problem, array};

/// The greatest precision that a `numeric` column can declare.
const MAX_DIGITS: usize = 1000;
const NOT_A_DECIMAL: Problem = "is not a finite number of at most 1000 digits";
const NOT_A_FLOAT: Problem = "is not a floating-point number";

/// The class of Kafka Connect whose output is wanted.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Converter {
    /// `JsonConverter`
    Json,
    /// `SimpleHeaderConverter`
    Header,
}

impl Converter {
    pub(crate) fn write(
        self,
        kind: Kind,
        value: &[u8],
        spare: &mut Vec<u8>,
        out: &mut Vec<u8>,
    ) -> Result<(), Problem> {
        use Converter::{Header, Json};
        match (kind, self) {
            (Kind::Boolean, _) => write_boolean(value, out),
            // NaN and Infinity go as text.
            (Kind::Float, _) if value.last().is_some_and(u8::is_ascii_digit) => write_double(value, out)?,
            (Kind::Bytes, Json) => write_quoted_base64(value, out)?,
            (Kind::Bytes, Header) => write_base64(value, out)?,
            (Kind::Numeric, Json) => write_unscaled(value, out)?,
            (Kind::Numeric, Header) => write_big_decimal(json::ensure_utf8(value)?, out)?,
            (Kind::Array(Kind::Text | Kind::Json), Header) => {
                array::write_json(value, spare, out, write_quoted)?
            }
            (Kind::Array(&kind), _) => {
                array::write_json(value, spare, out, |value, out| {
                    self.write(kind, value, &mut Vec::new(), out)
                })?;
            }
            (Kind::Encoded | Kind::Integer, _) | (_, Header) => out.extend_from_slice(value),
            (_, Json) => json::write_string(value, Astral::Escaped, out)?,
        }
        Ok(())
    }
}

/// Unlike a JSON string, it leaves control characters as they are.
fn write_quoted(value: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    out.push(b'"');
    for &byte in value {
        out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\').into_iter().chain([byte]));
    }
    out.push(b'"');
    Ok(())
}

/// A `numeric` with no declared scale: `{"scale":1,"value":"fQ=="}` for 12.50.
pub(crate) fn write_variable_decimal(value: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    let text = json::ensure_utf8(value)?;
    let text = if text.contains('.') { text.trim_end_matches('0') } else { text };
    let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    write!(out, r#"{{"scale":{scale},"value":"#).map_err(|_| NOT_A_DECIMAL)?;
    write_unscaled(text.as_bytes(), out)?;
    out.push(b'}');
    Ok(())
}

/// The digits without their point, as quoted base64 of the shortest big-endian two's complement.
fn write_unscaled(value: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    let (negative, digits) = value.strip_prefix(b"-").map_or((false, value), |digits| (true, digits));
    if digits.len() > MAX_DIGITS + "0.".len() {
        return Err(NOT_A_DECIMAL);
    }
    // Two digits always fit a byte, and one more byte holds the sign.
    let mut bytes = SmallVec::<[u8; 512]>::from_elem(0, digits.len() / 2 + 2);
    for &digit in digits.iter().filter(|&&byte| byte != b'.') {
        let digit = char::from(digit).to_digit(10).ok_or(NOT_A_DECIMAL)?.cast_signed();
        bytes.iter_mut().rev().fold(if negative { -digit } else { digit }, |carry, byte| {
            let sum = i32::from(*byte) * 10 + carry;
            *byte = sum as u8;
            sum >> 8
        });
    }
    let mut shortest = bytes.as_slice();
    while let [0x00, 0..0x80, ..] | [0xff, 0x80..=0xff, ..] = shortest {
        shortest = &shortest[1..];
    }
    write_quoted_base64(shortest, out)
}

/// Java's `BigDecimal.toString`, which takes an exponent below 0.000001.
fn write_big_decimal(text: &str, out: &mut Vec<u8>) -> Result<(), Problem> {
    let tiny =
        text.split_once("0.").filter(|(sign, _)| matches!(*sign, "" | "-")).and_then(|(sign, fraction)| {
            // Of a zero, the last digit counts.
            let zeros = fraction.find(|digit| digit != '0').or(fraction.len().checked_sub(1))?;
            (zeros >= 6).then_some((sign, zeros + 1, fraction.get(zeros..)?.split_at_checked(1)?))
        });
    match tiny {
        None => write!(out, "{text}"),
        Some((sign, exponent, (first, ""))) => write!(out, "{sign}{first}E-{exponent}"),
        Some((sign, exponent, (first, rest))) => write!(out, "{sign}{first}.{rest}E-{exponent}"),
    }
    .map_err(|_| NOT_A_DECIMAL)
}

/// Java's `Double.toString`: always a decimal point, and an exponent outside 0.001 to 10,000,000.
fn write_double(value: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    let number: f64 = json::ensure_utf8(value)?.parse().map_err(|_| NOT_A_FLOAT)?;
    let start = out.len();
    let plain = number == 0.0 || (1e-3..1e7).contains(&number.abs());
    if plain { write!(out, "{number}") } else { write!(out, "{number:E}") }.map_err(|_| NOT_A_FLOAT)?;
    if !out[start..].contains(&b'.') {
        let end = memchr::memchr(b'E', &out[start..]).map_or(out.len(), |at| start + at);
        out.splice(end..end, *b".0");
    }
    Ok(())
}

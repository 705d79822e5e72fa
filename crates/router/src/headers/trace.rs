//! Finds the trace context that a row carries, so that the trace goes on in Kafka.

use super::{Pieces, members};
use crate::compile::Compiler;
use crate::expression::Piece;
use crate::{HeadersFrom, Mapping, MappingError, Template, array};

/// The W3C trace context. The state means nothing without the parent.
const TRACE: [&str; 2] = ["traceparent", "tracestate"];
/// Where outbox libraries keep the trace context.
const TRACE_COLUMNS: [&str; 5] = ["traceparent", "tracestate", "headers", "metadata", "tracingspancontext"];

#[derive(Debug, Clone, Copy)]
pub(super) enum Carrier {
    /// The column is this header's value.
    Header(&'static str),
    /// The column is a JSON object or Java properties text.
    Map,
}

/// The columns that may hold a context, by index.
pub(super) fn columns(
    mapping: &Mapping,
    compiler: Compiler<'_>,
) -> Result<Vec<(usize, Carrier)>, MappingError> {
    let mut indexes = match &mapping.trace_from {
        Some(names) => names.iter().map(|name| compiler.index(name)).collect::<Result<Vec<_>, _>>()?,
        None => TRACE_COLUMNS
            .iter()
            .filter_map(|usual| compiler.find(|name| name.eq_ignore_ascii_case(usual)))
            .collect(),
    };
    // `headers_from` sends all of that column already.
    if let Some(HeadersFrom::Object(sent)) = &mapping.headers_from {
        indexes.retain(|&index| compiler.names(index).all(|name| *sent != Template::column(name)));
    }
    let carrier = |index: usize| {
        let header =
            TRACE.into_iter().find(|name| compiler.names(index).any(|it| it.eq_ignore_ascii_case(name)));
        (index, header.map_or(Carrier::Map, Carrier::Header))
    };
    Ok(indexes.into_iter().map(carrier).collect())
}

/// Adds the trace headers that the record still lacks. A broken context never holds an event back.
pub(super) fn add<'a>(carrier: Carrier, text: &'a [u8], out: &mut Vec<u8>, headers: &mut Pieces<'a>) {
    let mut add = |name: Piece<'a>, value: Option<Piece<'a>>, out: &[u8]| {
        let wanted = name.resolve(out);
        if value.is_some()
            && TRACE.iter().any(|trace| trace.as_bytes() == wanted)
            && headers.iter().all(|(present, _)| present.resolve(out) != wanted)
        {
            headers.push((name, value));
        }
    };
    match carrier {
        Carrier::Header(name) => add(Piece::Borrowed(name.as_bytes()), Some(Piece::Borrowed(text)), out),
        Carrier::Map if text.len() < TRACE[0].len() => {}
        Carrier::Map if text.trim_ascii_start().starts_with(b"{") => {
            let _ = members(text, out, |bytes, _| Piece::Borrowed(bytes), add);
        }
        Carrier::Map => {
            for line in text.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"trace")) {
                let Some(at) = memchr::memchr(b'=', line) else { continue };
                let start = out.len();
                array::unescape(line[at + 1..].trim_ascii(), out);
                add(Piece::Borrowed(line[..at].trim_ascii()), Some(Piece::since(start, out)), out);
            }
        }
    }
}

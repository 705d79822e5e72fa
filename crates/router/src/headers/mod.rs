//! A record's headers after `id`: the configured ones, those that the row names, then the trace context.

mod trace;

use smallvec::SmallVec;

use self::trace::Carrier;
use crate::array::{Element, Elements};
use crate::compile::Compiler;
use crate::expression::{Expression, Piece};
use crate::template::Filter;
use crate::{HeadersFrom, Id, Kind, Mapping, MappingError, Problem, Scratch, json};

pub(crate) const ID: &str = "id";
const RESERVED_PREFIX: &[u8] = b"outboxd-";

pub(crate) type Pieces<'a> = SmallVec<[(Piece<'a>, Option<Piece<'a>>); 16]>;

#[derive(Debug, Clone)]
pub(crate) struct HeaderRules {
    configured: Vec<Configured>,
    from_row: Option<FromRow>,
    traces: Vec<(usize, Carrier)>,
}

#[derive(Debug, Clone)]
struct Configured {
    name: String,
    value: Expression,
    omit_null: bool,
}

#[derive(Debug, Clone)]
enum FromRow {
    Object(Expression),
    Arrays { names: usize, values: usize },
}

fn is_reserved(name: &[u8]) -> bool {
    name == ID.as_bytes()
        || name.get(..RESERVED_PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(RESERVED_PREFIX))
}

impl HeaderRules {
    pub(crate) fn compile(mapping: &Mapping, compiler: Compiler<'_>) -> Result<Self, MappingError> {
        let mut configured = Vec::new();
        for (name, template) in mapping.headers.iter().filter(|(_, template)| !compiler.is_absent(template)) {
            let repeats_id = name == ID && matches!(&mapping.id, Id::Template(id) if id == template);
            if is_reserved(name.as_bytes()) && !repeats_id {
                return Err(compiler
                    .invalid(format!("cannot set {name:?}: `id` and `outboxd-*` are the relay's own")));
            }
            configured.push(Configured {
                name: name.clone(),
                value: compiler.template(template)?.expression,
                omit_null: template.fields().any(|field| field.filters.contains(&Filter::OmitNull)),
            });
        }
        let from_row = mapping.headers_from.as_ref();
        let from_row =
            from_row.map(|from| FromRow::compile(from, Compiler { setting: "headers_from", ..compiler }));
        let traces = trace::columns(mapping, Compiler { setting: "trace_from", ..compiler })?;
        Ok(Self { configured, from_row: from_row.transpose()?, traces })
    }

    pub(crate) fn evaluate<'a>(
        &'a self,
        row: &[Option<&'a [u8]>],
        scratch: &mut Scratch,
        headers: &mut Pieces<'a>,
    ) -> Result<(), String> {
        for Configured { name, value, omit_null } in &self.configured {
            let value =
                value.evaluate(row, scratch).map_err(|reason| format!("header {name:?}: {reason}"))?;
            if value.is_some() || !omit_null {
                headers.push((Piece::Borrowed(name.as_bytes()), value));
            }
        }
        if let Some(from_row) = &self.from_row {
            let accept = |name: &[u8]| {
                !is_reserved(name) && self.configured.iter().all(|it| it.name.as_bytes() != name)
            };
            from_row
                .evaluate(row, scratch, headers, accept)
                .map_err(|reason| format!("headers_from: {reason}"))?;
        }
        for &(index, carrier) in &self.traces {
            if let Some(text) = row[index] {
                trace::add(carrier, text, &mut scratch.out, headers);
            }
        }
        Ok(())
    }
}

impl FromRow {
    fn compile(from: &HeadersFrom, compiler: Compiler<'_>) -> Result<Self, MappingError> {
        let array = |name: &str| {
            let index = compiler.index(name)?;
            let is_array = matches!(Kind::of(compiler.columns[index].type_oid), Kind::Array(_));
            is_array
                .then_some(index)
                .ok_or_else(|| compiler.invalid(format!("needs {name:?} to be a text array")))
        };
        match from {
            HeadersFrom::Arrays { names, values } => {
                Ok(Self::Arrays { names: array(names)?, values: array(values)? })
            }
            HeadersFrom::Object(template) => match compiler.template(template)? {
                object if object.kind.can_hold_json() => Ok(Self::Object(object.expression)),
                _ => Err(compiler.invalid("needs a json, jsonb or text column that holds an object")),
            },
        }
    }

    fn evaluate<'a>(
        &'a self,
        row: &[Option<&'a [u8]>],
        scratch: &mut Scratch,
        headers: &mut Pieces<'a>,
        accept: impl Fn(&[u8]) -> bool,
    ) -> Result<(), String> {
        let add = |name: Piece<'a>, value, out: &[u8]| {
            if accept(name.resolve(out)) {
                headers.push((name, value));
            }
        };
        match self {
            Self::Object(object) => match object.evaluate(row, scratch)? {
                None => Ok(()),
                Some(Piece::Borrowed(text)) => {
                    members(text, &mut scratch.out, |bytes, _| Piece::Borrowed(bytes), add)
                }
                Some(Piece::Written { start, .. }) => {
                    scratch.stage_from(start);
                    members(&scratch.stage, &mut scratch.out, Piece::append, add)
                }
            },
            Self::Arrays { names, values } => pairs(row[*names], row[*values], &mut scratch.out, add),
        }
        .map_err(|problem| format!("the value {problem}"))
    }
}

/// Hands each member of an object to `add`. `keep` makes a piece of a part of `text`.
fn members<'t, 'a>(
    text: &'t [u8],
    out: &mut Vec<u8>,
    keep: impl Fn(&'t [u8], &mut Vec<u8>) -> Piece<'a>,
    mut add: impl FnMut(Piece<'a>, Option<Piece<'a>>, &[u8]),
) -> Result<(), Problem> {
    // PHP and Lua write an empty map as [].
    if matches!(text.trim_ascii(), b"" | b"null" | b"[]") {
        return Ok(());
    }
    let content = |string, out: &mut Vec<u8>| -> Result<Piece<'a>, Problem> {
        let start = out.len();
        Ok(json::unquote(string, out)?.map_or(Piece::since(start, out), |bytes| keep(bytes, out)))
    };
    json::for_each_member(text, |name, value| {
        let name = content(name, out)?;
        let value = match &text[value] {
            b"null" => None,
            string @ [b'"', ..] => Some(content(string, out)?),
            other => Some(keep(other, out)),
        };
        add(name, value, out);
        Ok(())
    })
}

fn pairs<'a>(
    names: Option<&[u8]>,
    values: Option<&[u8]>,
    out: &mut Vec<u8>,
    mut add: impl FnMut(Piece<'a>, Option<Piece<'a>>, &[u8]),
) -> Result<(), Problem> {
    let mut names = Elements::new(names.unwrap_or(b"{}"))?;
    let mut values = Elements::new(values.unwrap_or(b"{}"))?;
    loop {
        let mut write = |element: Element<'_>| {
            let start = out.len();
            element.write(out);
            Piece::since(start, out)
        };
        match (names.next(), values.next()) {
            (None, None) => return Ok(()),
            (Some(Some(name)), Some(value)) => {
                let (name, value) = (write(name), value.map(write));
                add(name, value, out);
            }
            (Some(None), _) => return Err("has a null header name"),
            _ => return Err("has names and values of different counts"),
        }
    }
}

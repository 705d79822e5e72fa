//! A mapping bound to one table shape.

use crate::compile::Compiler;
use crate::expression::{Expression, Piece};
use crate::headers::{self, HeaderRules, Pieces};
use crate::topic::TopicRule;
use crate::{
    Accepted, Column, Headers, Kind, Mapping, MappingError, Partitioner, Record, Scratch, Template,
    Unroutable, time,
};

/// Turns rows of one shape into records. Compile a new one when the table's columns change.
#[derive(Debug, Clone)]
pub struct Router {
    width: usize,
    /// A column's index and type, and what it must hold.
    filter: Vec<(usize, u32, Accepted)>,
    id: Expression,
    topic: TopicRule,
    key: Expression,
    value: Expression,
    tombstone: Option<(Expression, Kind)>,
    headers: HeaderRules,
    partition: Expression,
    partitioner: Partitioner,
    timestamp: Expression,
}

impl Mapping {
    /// Resolves every column and checks every type, so that mistakes show before the first row.
    pub fn compile(&self, columns: &[Column]) -> Result<Router, MappingError> {
        self.compile_with_aliases(columns, &[])
    }

    /// Compiles for a table in which columns have been renamed. `aliases` has, for each column, the names
    /// that it has gone by. A name in the mapping means the column that has it now or, if none does, the
    /// column with that alias. Ids depend only on a column's first alias, so a rename does not change them.
    pub fn compile_with_aliases(
        &self,
        columns: &[Column],
        aliases: &[Vec<String>],
    ) -> Result<Router, MappingError> {
        let setting = |setting| Compiler { columns, aliases, setting };
        let typed = |name, template: &Option<Template>, fits: fn(Kind) -> bool, wanted: &str| {
            let Some(template) = template else { return Ok(Expression::Null) };
            let value = setting(name).template(template)?;
            let constant = matches!(&value.expression, Expression::Literal(text) if number(text).is_none());
            if constant || !fits(value.kind) {
                return Err(setting(name).invalid(format!("needs {wanted}, such as \"{{column}}\"")));
            }
            Ok(value.expression)
        };
        let filter = self.filter.iter().map(|(name, accepted)| {
            let index = setting("filter").index(name)?;
            Ok((index, columns[index].type_oid, accepted.clone()))
        });
        let tombstone = self.tombstone_if_empty.as_ref().map(|it| setting("tombstone_if_empty").template(it));
        let is_number = |kind| matches!(kind, Kind::Integer | Kind::Numeric | Kind::Text);
        Ok(Router {
            width: columns.len(),
            filter: filter.collect::<Result<_, _>>()?,
            id: setting("id").id(&self.id)?,
            topic: TopicRule::compile(self, setting("topic"))?,
            key: self.key.as_ref().map_or(Ok(Expression::Null), |key| setting("key").content(key))?,
            value: setting("value").content(&self.value)?,
            tombstone: tombstone.transpose()?.map(|value| (value.expression, value.kind)),
            headers: HeaderRules::compile(self, setting("headers"))?,
            partition: typed("partition", &self.partition, is_number, "an integer")?,
            partitioner: self.partitioner,
            timestamp: typed("timestamp", &self.timestamp, Kind::can_hold_time, "a time or milliseconds")?,
        })
    }
}

/// Everything in a record besides its address.
struct Body<'a> {
    value: Option<Piece<'a>>,
    partition: Option<i32>,
    timestamp: Option<i64>,
}

impl Router {
    /// The topic, where it does not depend on the row.
    pub fn fixed_topic(&self) -> Option<&str> {
        self.topic.fixed.as_deref()
    }

    /// Gives `None` for a row that the filter passes over.
    pub fn route<'a>(
        &'a self,
        row: &[Option<&'a [u8]>],
        scratch: &'a mut Scratch,
    ) -> Result<Option<Record<'a>>, Unroutable> {
        if row.len() != self.width {
            let reason = format!("the row has {} columns where {} were described", row.len(), self.width);
            return Err(Unroutable { reason, id: None, topic: None, key: None });
        }
        if !self.filter.iter().all(|(index, type_oid, accepted)| accepted.matches(*type_oid, row[*index])) {
            return Ok(None);
        }
        scratch.reset();
        // Each is worked out whatever becomes of the others: a parked event holds back its topic and key.
        let id = self.id.evaluate(row, scratch);
        let topic = self.topic.evaluate(row, scratch);
        let key = self.key.evaluate(row, scratch);
        let mut pieces = Pieces::new();
        let body = self.body(row, scratch, &mut pieces);

        let out = scratch.out.as_slice();
        let bytes = |piece: Option<Piece<'a>>| piece.map(|piece| piece.resolve(out));
        // Topics are ASCII by now, and header names come from text.
        let name = |piece: Piece<'a>| str::from_utf8(piece.resolve(out)).unwrap_or_default();
        let reason = match (&id, &topic, &key, body) {
            (Ok(id), Ok(topic), Ok(key), Ok(body)) => {
                let id = bytes(*id).unwrap_or_default();
                let mut headers = Headers::new();
                headers.push((headers::ID, Some(id)));
                headers.extend(pieces.iter().map(|&(header, value)| (name(header), bytes(value))));
                return Ok(Some(Record {
                    id,
                    topic: name(*topic),
                    key: bytes(*key),
                    value: bytes(body.value),
                    headers,
                    partition: body.partition,
                    partitioner: self.partitioner,
                    timestamp: body.timestamp,
                }));
            }
            (Err(reason), ..) => format!("id: {reason}"),
            (_, Err(reason), ..) => format!("topic: {reason}"),
            (_, _, Err(reason), _) => format!("key: {reason}"),
            (.., Err(reason)) => reason,
        };
        Err(Unroutable {
            reason,
            id: bytes(id.ok().flatten()).map(Vec::from),
            topic: topic.ok().map(|topic| name(topic).into()),
            key: bytes(key.ok().flatten()).map(Vec::from),
        })
    }

    fn body<'a>(
        &'a self,
        row: &[Option<&'a [u8]>],
        scratch: &mut Scratch,
        headers: &mut Pieces<'a>,
    ) -> Result<Body<'a>, String> {
        let evaluate = |setting: &str, expression: &'a Expression, scratch: &mut Scratch| {
            expression.evaluate(row, scratch).map_err(|reason| format!("{setting}: {reason}"))
        };
        let tombstone = match &self.tombstone {
            None => false,
            Some((watched, kind)) => evaluate("tombstone_if_empty", watched, scratch)?.is_none_or(|piece| {
                *kind != Kind::Bytes && piece.resolve(&scratch.out).trim_ascii().is_empty()
            }),
        };
        let value = if tombstone { None } else { evaluate("value", &self.value, scratch)? };
        self.headers.evaluate(row, scratch, headers)?;
        let partition = evaluate("partition", &self.partition, scratch)?.map(|piece| {
            let partition = number(piece.resolve(&scratch.out)).and_then(|number| i32::try_from(number).ok());
            partition.ok_or("partition: the value is not a partition number")
        });
        // Kafka cannot carry a time before 1970, so such an event goes with the time of sending.
        let timestamp = evaluate("timestamp", &self.timestamp, scratch)?
            .and_then(|piece| time::parse(piece.resolve(&scratch.out)).ok())
            .filter(|micros| *micros >= 0);
        Ok(Body {
            value,
            partition: partition.transpose()?,
            timestamp: timestamp.map(|it| it / time::MILLISECOND),
        })
    }
}

fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

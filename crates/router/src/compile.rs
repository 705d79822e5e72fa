//! Binds templates to a table's columns and checks their types.

use crate::debezium::Converter;
use crate::expression::Expression;
use crate::step::Step;
use crate::template::{Field, Filter, Part};
use crate::{Column, Content, Id, Kind, MappingError, Template, time};

/// The type of a column that refers to a large object, also beneath the domain `lo`.
const OID: u32 = 26;

/// Compiles the templates of one setting.
#[derive(Clone, Copy)]
pub(crate) struct Compiler<'c> {
    pub(crate) columns: &'c [Column],
    /// See [`Mapping::compile_with_aliases`](crate::Mapping::compile_with_aliases).
    pub(crate) aliases: &'c [Vec<String>],
    pub(crate) setting: &'static str,
}

/// An expression with what is known about its result.
pub(crate) struct Typed {
    pub(crate) expression: Expression,
    pub(crate) kind: Kind,
    /// Names the value in errors.
    subject: String,
}

impl Typed {
    fn text(expression: Expression) -> Self {
        Self { expression, kind: Kind::Text, subject: "the text".into() }
    }

    fn then(self, step: Step, kind: Kind) -> Self {
        let expression =
            Expression::Apply { input: self.expression.into(), step, subject: self.subject.clone() };
        Self { expression, kind, ..self }
    }

    fn json(self) -> Self {
        let kind = self.kind;
        self.then(Step::Json(kind), Kind::Encoded)
    }

    fn required(self) -> Expression {
        Expression::Required { input: self.expression.into(), subject: self.subject }
    }
}

impl<'c> Compiler<'c> {
    pub(crate) fn invalid(self, reason: impl Into<String>) -> MappingError {
        MappingError::Invalid { setting: self.setting, reason: reason.into() }
    }

    /// The column whose name passes `test` or, failing that, the newest one with such an alias.
    pub(crate) fn find(self, test: impl Fn(&str) -> bool) -> Option<usize> {
        let by_alias = || self.aliases.iter().rposition(|names| names.iter().any(|name| test(name)));
        self.columns.iter().position(|column| test(&column.name)).or_else(by_alias)
    }

    /// Every name of a column, beginning with the one that ids are based on.
    pub(crate) fn names(self, index: usize) -> impl Iterator<Item = &'c String> {
        self.aliases.get(index).into_iter().flatten().chain([&self.columns[index].name])
    }

    fn first_name(self, index: usize) -> &'c String {
        self.names(index).next().unwrap_or(&self.columns[index].name)
    }

    pub(crate) fn index(self, column: &str) -> Result<usize, MappingError> {
        self.find(|name| name == column).ok_or_else(|| MappingError::UnknownColumn {
            setting: self.setting,
            column: column.into(),
            columns: self.columns.iter().map(|known| known.name.clone()).collect(),
        })
    }

    /// Whether the template reads an optional column that this table lacks.
    pub(crate) fn is_absent(self, template: &Template) -> bool {
        template.fields().any(|field| field.optional && self.index(&field.column).is_err())
    }

    /// A lone placeholder keeps its type and its NULL; anything else is text.
    pub(crate) fn template(self, template: &Template) -> Result<Typed, MappingError> {
        match template.parts.as_slice() {
            [Part::Field(field)] => self.field(field),
            _ => self.join(template, |typed| typed.expression).map(Typed::text),
        }
    }

    /// For the id and the topic, where a NULL anywhere would change the meaning.
    pub(crate) fn required(self, template: &Template) -> Result<Expression, MappingError> {
        self.join(template, Typed::required)
    }

    pub(crate) fn id(self, id: &Id) -> Result<Expression, MappingError> {
        let indexes = 0..self.columns.len();
        let digested: Vec<usize> = match id {
            Id::Template(template) if template.fields().next().is_none() => {
                return Err(self.invalid("is the same for every event; put the column in braces: {id}"));
            }
            Id::Template(template) => return self.required(template),
            Id::Digest(columns) => columns.iter().map(|name| self.index(name)).collect::<Result<_, _>>()?,
            Id::Automatic { except } => {
                let ids = indexes.clone().filter(|index| self.first_name(*index).eq_ignore_ascii_case("id"));
                if let Some(name) =
                    ids.map(|index| &self.columns[index].name).min_by_key(|name| *name != "id")
                {
                    return self.required(&Template::column(name));
                }
                let is_excepted = |name: &String| except.iter().any(|word| word.eq_ignore_ascii_case(name));
                indexes.filter(|index| !self.names(*index).any(is_excepted)).collect()
            }
        };
        if digested.is_empty() {
            return Err(self.invalid("needs at least one column"));
        }
        let mut digested: Vec<_> =
            digested.into_iter().map(|index| (self.first_name(index).clone(), index)).collect();
        digested.sort();
        Ok(Expression::Digest(digested))
    }

    pub(crate) fn content(self, content: &Content) -> Result<Expression, MappingError> {
        match content {
            Content::Template(template) => Ok(self.template(template)?.expression),
            _ => {
                let mut parts = Vec::new();
                self.document(content, &mut parts)?;
                Ok(Expression::Concat(parts))
            }
        }
    }

    fn document(self, content: &Content, parts: &mut Vec<Expression>) -> Result<(), MappingError> {
        match content {
            Content::Literal(json) => push_literal(parts, json.as_bytes()),
            Content::Template(template) => parts.push(match template.parts.as_slice() {
                [Part::Field(field)] => {
                    let filters = [field.filters.as_slice(), &[Filter::Json]].concat();
                    self.field(&Field { filters, ..field.clone() })?.expression
                }
                _ => self.template(template)?.json().expression,
            }),
            Content::Array(items) => {
                push_literal(parts, b"[");
                for (index, item) in items.iter().enumerate() {
                    push_literal(parts, if index > 0 { b"," } else { b"" });
                    self.document(item, parts)?;
                }
                push_literal(parts, b"]");
            }
            Content::Object(members) => {
                push_literal(parts, b"{");
                let absent = |member: &Content| matches!(member, Content::Template(it) if self.is_absent(it));
                for (index, (name, member)) in
                    members.iter().filter(|(_, member)| !absent(member)).enumerate()
                {
                    let mut key = if index > 0 { vec![b','] } else { Vec::new() };
                    crate::json::write_string(name.as_bytes(), crate::json::Astral::Utf8, &mut key)
                        .map_err(|problem| self.invalid(problem))?;
                    key.push(b':');
                    push_literal(parts, &key);
                    self.document(member, parts)?;
                }
                push_literal(parts, b"}");
            }
        }
        Ok(())
    }

    fn join(self, template: &Template, finish: fn(Typed) -> Expression) -> Result<Expression, MappingError> {
        let parts = template.parts.iter().map(|part| match part {
            Part::Text(text) => Ok(Expression::Literal(text.clone().into())),
            Part::Field(field) => self.field(field).map(finish),
        });
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        Ok(<[_; 1]>::try_from(parts).map_or_else(Expression::Concat, |[only]| only))
    }

    fn field(self, field: &Field) -> Result<Typed, MappingError> {
        let subject = format!("column {:?}", field.column);
        let mut value = match self.index(&field.column) {
            Ok(index) if self.would_send_large_object_number(index, field) => {
                return Err(self.invalid(format!(
                    "uses {subject}, which is of type oid: it holds the number of a large object, whose content \
                     is not in the log. Have the application store the content itself (in JPA, remove @Lob), and \
                     change the column with ALTER COLUMN ... TYPE bytea USING lo_get(...). If the pipeline has \
                     already run, then start it afresh with `outboxd teardown --force`. To send the number, add \
                     the filter |text"
                )));
            }
            Ok(index) => Typed {
                expression: Expression::Column(index),
                kind: Kind::of(self.columns[index].type_oid),
                subject,
            },
            Err(_) if field.optional => return Ok(self.absent(field)),
            Err(error) => return Err(error),
        };
        if value.kind == Kind::Bytes {
            value = value.then(Step::Bytea, Kind::Bytes);
        }
        for name in &field.path {
            if !value.kind.can_hold_json() {
                return Err(
                    self.invalid(format!("has a path into {}, which cannot hold JSON", value.subject))
                );
            }
            value = value.then(Step::Child(name.clone()), Kind::Encoded);
            value.subject = format!("member {name:?} of {}", value.subject);
        }
        let wants_json =
            matches!(field.filters.first(), Some(Filter::Json | Filter::Compact | Filter::ConnectJson));
        if !field.path.is_empty() && !wants_json {
            value = value.then(Step::Unquote, Kind::Text);
        }
        field.filters.iter().try_fold(value, |value, filter| self.filter(value, filter))
    }

    fn would_send_large_object_number(self, index: usize, field: &Field) -> bool {
        self.columns[index].type_oid == OID
            && matches!(self.setting, "value" | "key" | "headers")
            && !field.filters.contains(&Filter::Text)
    }

    /// A missing column has no type to check, so it is NULL or its default whatever the other filters say.
    fn absent(self, field: &Field) -> Typed {
        field.filters.iter().fold(Typed::text(Expression::Null), |value, filter| match filter {
            Filter::Default(default) => value.then(Step::Default(default.clone()), Kind::Text),
            Filter::Json | Filter::Expand | Filter::ConnectJson => value.json(),
            _ => value,
        })
    }

    fn filter(self, value: Typed, filter: &Filter) -> Result<Typed, MappingError> {
        let kind = value.kind;
        let (fits, step, result) = match filter {
            Filter::OmitNull if self.setting == "headers" => return Ok(value),
            Filter::OmitNull => return Err(self.invalid("cannot use omit_null, which is for headers")),
            Filter::Text => return Ok(Typed { kind: Kind::Text, ..value }),
            Filter::Default(default) => (true, Step::Default(default.clone()), kind),
            Filter::Base64 => (true, Step::Base64, Kind::Text),
            Filter::Hex => (true, Step::Hex, Kind::Text),
            Filter::FromBase64 => (matches!(kind, Kind::Text | Kind::Bytes), Step::FromBase64, Kind::Bytes),
            Filter::Json => (true, Step::Json(kind), Kind::Encoded),
            Filter::Expand => (kind.can_hold_json(), Step::Expand, Kind::Encoded),
            Filter::Compact => (kind.can_hold_json(), Step::Compact, Kind::Encoded),
            Filter::Rfc3339(decimals) => (kind.can_hold_time(), Step::Rfc3339(*decimals), Kind::Text),
            Filter::EpochDays => (kind.can_hold_time(), Step::Epoch(time::DAY), Kind::Integer),
            Filter::EpochMillis => (kind.can_hold_time(), Step::Epoch(time::MILLISECOND), Kind::Integer),
            Filter::EpochMicros => (kind.can_hold_time(), Step::Epoch(1), Kind::Integer),
            Filter::ConnectJson => (true, Step::Connect(Converter::Json, kind), Kind::Encoded),
            Filter::ConnectText => (true, Step::Connect(Converter::Header, kind), Kind::Text),
            Filter::ConnectDecimal => (kind == Kind::Numeric, Step::ConnectDecimal, Kind::Encoded),
        };
        if !fits {
            return Err(self.invalid(format!(
                "applies {} to {}, whose type does not suit it",
                filter.name(),
                value.subject
            )));
        }
        Ok(value.then(step, result))
    }
}

fn push_literal(parts: &mut Vec<Expression>, bytes: &[u8]) {
    match parts.last_mut() {
        Some(Expression::Literal(last)) => last.extend_from_slice(bytes),
        _ => parts.push(Expression::Literal(bytes.into())),
    }
}

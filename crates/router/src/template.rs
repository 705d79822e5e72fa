//! The template language: text with `{column.json.path|filter}` placeholders.

use std::mem::discriminant;
use std::str::FromStr;

/// Bounds the depth of a compiled placeholder.
const MAX_STEPS: usize = 64;
const PUNCTUATION: [char; 8] = ['{', '}', '.', '|', '?', '"', '(', ')'];

/// A parsed template. It knows nothing of any table yet.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("{text:?}")]
pub struct Template {
    text: String,
    pub(crate) parts: Vec<Part>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Part {
    Text(String),
    Field(Field),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Field {
    pub(crate) column: String,
    /// `{column?}`: the table may lack the column.
    pub(crate) optional: bool,
    pub(crate) path: Vec<String>,
    pub(crate) filters: Vec<Filter>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Filter {
    Base64,
    FromBase64,
    Hex,
    Text,
    Json,
    Expand,
    Compact,
    /// With this many decimals.
    Rfc3339(u8),
    EpochDays,
    EpochMillis,
    EpochMicros,
    OmitNull,
    Default(String),
    ConnectJson,
    ConnectText,
    ConnectDecimal,
}

const FILTERS: [(&str, Filter); 15] = [
    ("base64", Filter::Base64),
    ("from_base64", Filter::FromBase64),
    ("hex", Filter::Hex),
    ("text", Filter::Text),
    ("json", Filter::Json),
    ("expand", Filter::Expand),
    ("compact", Filter::Compact),
    ("rfc3339", Filter::Rfc3339(6)),
    ("epoch_days", Filter::EpochDays),
    ("epoch_millis", Filter::EpochMillis),
    ("epoch_micros", Filter::EpochMicros),
    ("omit_null", Filter::OmitNull),
    ("connect_json", Filter::ConnectJson),
    ("connect_text", Filter::ConnectText),
    ("connect_decimal", Filter::ConnectDecimal),
];

impl Filter {
    pub(crate) fn name(&self) -> &'static str {
        FILTERS
            .iter()
            .find(|(_, filter)| discriminant(filter) == discriminant(self))
            .map_or("default", |(name, _)| name)
    }
}

/// Why a template or a topic rewrite cannot be parsed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error(
        "a placeholder is malformed: write {{column}}, {{column.path}} or {{column|filter}}, and {{{{ or }}}} for a brace"
    )]
    Malformed,
    #[error("unknown filter {0:?}; the filters are {names}", names = Template::filter_names().collect::<Vec<_>>().join(", "))]
    UnknownFilter(String),
    #[error(r#"the filters with an argument are default("text") and rfc3339(0) to rfc3339(6)"#)]
    Argument,
    #[error("a placeholder may have {MAX_STEPS} path members and filters at most")]
    TooLong,
    #[error("the pattern is not a valid regular expression: {0}")]
    Pattern(String),
    #[error("the replacement names {0:?}, which is not a group of the pattern")]
    UnknownGroup(String),
}

impl Template {
    /// The template `{name}`.
    pub fn column(name: &str) -> Self {
        let field = Field { column: name.into(), ..Field::default() };
        Self { text: format!("{{{}}}", Self::quote_name(name)), parts: vec![Part::Field(field)] }
    }

    /// A column or member name as it is written inside a placeholder.
    pub fn quote_name(name: &str) -> String {
        if name.is_empty() || name.contains(PUNCTUATION) || name.trim() != name {
            format!("\"{}\"", name.replace('"', "\"\""))
        } else {
            name.into()
        }
    }

    /// Plain text as it is written in a template.
    pub fn escape(text: &str) -> String {
        text.replace('{', "{{").replace('}', "}}")
    }

    pub fn filter_names() -> impl Iterator<Item = &'static str> {
        FILTERS.into_iter().map(|(name, _)| name).chain(["default"])
    }

    /// The columns that the template reads.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.fields().map(|field| field.column.as_str())
    }

    /// The column, if the template gives it whole and unchanged.
    pub fn lone_column(&self) -> Option<&str> {
        match self.parts.as_slice() {
            [Part::Field(field)] if field.path.is_empty() && field.filters.is_empty() => Some(&field.column),
            _ => None,
        }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = &Field> {
        self.parts.iter().filter_map(|part| match part {
            Part::Field(field) => Some(field),
            Part::Text(_) => None,
        })
    }
}

impl FromStr for Template {
    type Err = TemplateError;

    fn from_str(text: &str) -> Result<Self, TemplateError> {
        let mut parser = Parser(text);
        let mut parts = Vec::new();
        while !parser.0.is_empty() {
            let literal = parser.literal();
            if !literal.is_empty() {
                parts.push(Part::Text(literal));
            } else if parser.eat("{") {
                parts.push(Part::Field(parser.field()?));
            } else {
                return Err(TemplateError::Malformed);
            }
        }
        Ok(Self { text: text.into(), parts })
    }
}

/// Holds the text still to be read.
struct Parser<'t>(&'t str);

impl<'t> Parser<'t> {
    fn eat(&mut self, token: &str) -> bool {
        self.0.strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<(), TemplateError> {
        self.eat(token).then_some(()).ok_or(TemplateError::Malformed)
    }

    fn until(&mut self, stops: &[char]) -> &'t str {
        let (head, rest) = self.0.split_at(self.0.find(stops).unwrap_or(self.0.len()));
        self.0 = rest;
        head
    }

    fn literal(&mut self) -> String {
        let mut text = String::new();
        loop {
            text += self.until(&['{', '}']);
            if self.eat("{{") {
                text.push('{');
            } else if self.eat("}}") {
                text.push('}');
            } else {
                return text;
            }
        }
    }

    fn field(&mut self) -> Result<Field, TemplateError> {
        let mut field = Field { column: self.name()?, optional: self.eat("?"), ..Field::default() };
        while self.eat(".") {
            field.path.push(self.name()?);
        }
        while self.eat("|") {
            field.filters.push(self.filter()?);
        }
        self.expect("}")?;
        if field.path.len() + field.filters.len() > MAX_STEPS {
            return Err(TemplateError::TooLong);
        }
        Ok(field)
    }

    fn filter(&mut self) -> Result<Filter, TemplateError> {
        let name = self.name()?;
        if self.eat("(") {
            let argument = self.name()?;
            self.expect(")")?;
            return match (name.as_str(), argument.parse()) {
                ("default", _) => Ok(Filter::Default(argument)),
                ("rfc3339", Ok(decimals @ 0..=6)) => Ok(Filter::Rfc3339(decimals)),
                _ => Err(TemplateError::Argument),
            };
        } else if name == "default" {
            return Err(TemplateError::Argument);
        }
        let known = FILTERS.into_iter().find(|(known, _)| *known == name);
        known.map(|(_, filter)| filter).ok_or(TemplateError::UnknownFilter(name))
    }

    /// A bare word, or any text in double quotes with `""` for a quote.
    fn name(&mut self) -> Result<String, TemplateError> {
        self.0 = self.0.trim_start();
        if !self.eat("\"") {
            let word = self.until(&PUNCTUATION).trim_end();
            return if word.is_empty() { Err(TemplateError::Malformed) } else { Ok(word.into()) };
        }
        let mut name = String::new();
        loop {
            name += self.until(&['"']);
            self.expect("\"")?;
            if !self.eat("\"") {
                return Ok(name);
            }
            name.push('"');
        }
    }
}

//! The template that gives the bytes which Debezium and a converter make of a column.
//!
//! Debezium first maps the column to a Connect type, then a converter writes that type out. Whatever is not known
//! to come out the same is refused.

use outboxd_router::Kind;

use super::settings::Settings;
use crate::{Column, Value};

pub(super) const TEXT: u32 = 25;
const UUID: u32 = 2950;
const TIMESTAMPTZ: u32 = 1184;
/// `text`, `char`, `varchar`.
const STRINGS: [u32; 3] = [TEXT, 1042, 1043];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    String,
    /// The default for headers.
    SimpleHeader,
    Json {
        schemas: bool,
    },
    /// Passes bytes, and has no delegate for anything else.
    Bytes,
}

#[derive(Debug, Clone)]
pub(super) struct Converter {
    /// The setting that chose it.
    pub(super) setting: String,
    pub(super) format: Format,
    /// Bytes bypass `format`.
    passes_bytes: bool,
    numeric_decimals: bool,
    /// The one set-up in which a column's default is sent for NULL.
    defaults_for_null: bool,
}

impl Converter {
    /// `role` is key, value or header.
    pub(super) fn read(settings: &mut Settings, role: &str) -> Self {
        let setting = format!("{role}.converter");
        // A converter's options count only where its class is named.
        let in_connector = settings.connector.contains_key(&setting);
        let mut take = |suffix: &str| {
            let key = format!("{setting}{suffix}");
            if in_connector { settings.take(&key) } else { settings.take_from_worker(&key) }
        };
        let class = take("");
        let short = |class: &str| {
            class.rsplit('.').next().unwrap_or_default().trim_end_matches("Converter").to_owned()
        };
        let passes_bytes = class
            .as_deref()
            .is_some_and(|class| matches!(&*short(class), "ByteArray" | "BinaryData" | "ByteBuffer"));
        let (class, options) = match take(".delegate.converter.type").filter(|_| passes_bytes) {
            Some(delegate) => (Some(delegate), ".delegate.converter.type"),
            None => (class, ""),
        };
        let mut option = |name: &str, value: &str| {
            take(&format!("{options}.{name}")).is_some_and(|it| it.eq_ignore_ascii_case(value))
        };
        let schemas = !option("schemas.enable", "false");
        let numeric_decimals = option("decimal.format", "numeric");
        let defaults_for_null = option("replace.null.with.default", "false");
        let utf8 =
            take(".converter.encoding").is_none_or(|name| name.replace('-', "").eq_ignore_ascii_case("utf8"));
        let is_stock = |class: &&str| {
            !class.contains('.')
                || class.starts_with("org.apache.kafka.")
                || class.starts_with("io.debezium.")
        };
        let format = match class.as_deref().filter(is_stock).map(short).as_deref() {
            Some("String") if utf8 => Format::String,
            Some("Json") => Format::Json { schemas },
            Some("SimpleHeader") => Format::SimpleHeader,
            Some("ByteArray" | "BinaryData" | "ByteBuffer") => Format::Bytes,
            _ if class.is_none() && role == "header" => Format::SimpleHeader,
            _ => {
                settings.refuse(&setting, match class {
                    Some(class) => format!("outboxd cannot write what {class} writes with these options"),
                    None => "not set here, and it decides the bytes and the partition; give the worker's properties \
                             with --worker FILE, or add it to this file".into(),
                });
                Format::Json { schemas: false }
            }
        };
        Self { setting, format, passes_bytes, numeric_decimals, defaults_for_null }
    }
}

/// The setting at fault, and why.
pub(super) type Refusal = (String, String);

/// How Debezium is told to map types.
pub(super) struct Modes {
    binary: String,
    decimal: String,
    time: String,
}

/// What a converter is handed.
#[derive(Clone, Copy, PartialEq)]
enum Mapped {
    String,
    /// Written as Postgres writes it.
    Number,
    /// A boolean or a float, which Java spells in its own way.
    Primitive,
    Bytes,
    Decimal,
    /// A structure or an array.
    Compound,
}

impl Modes {
    pub(super) fn read(settings: &mut Settings) -> Self {
        let mut mode = |key, default| settings.take_or(key, default).to_lowercase();
        Self {
            binary: mode("binary.handling.mode", "bytes"),
            decimal: mode("decimal.handling.mode", "precise"),
            time: mode("time.precision.mode", "adaptive"),
        }
    }

    /// The filters that bring a column to its Connect type. `asker` is the setting that uses the column.
    fn map(&self, column: &Column, asker: &str) -> Result<(String, Mapped), Refusal> {
        let refuse = |setting: &str| {
            Err((
                setting.into(),
                format!(
                    "outboxd cannot write column {} ({}) as Debezium would",
                    column.sql, column.type_name
                ),
            ))
        };
        // Postgres keeps a numeric's scale, which may be negative, in the low 11 bits.
        let negative_scale = column.modifier.is_some_and(|modifier| (modifier - 4) & 0x400 != 0);
        let (filters, mapped) = match column.kind() {
            Kind::Json => ("", Mapped::String),
            Kind::Text if column.is_enum || column.type_oid == UUID || STRINGS.contains(&column.type_oid) => {
                ("", Mapped::String)
            }
            Kind::Text if ["citext", "xml", "inet", "cidr"].contains(&column.type_name.as_str()) => {
                ("", Mapped::String)
            }
            Kind::Integer => ("", Mapped::Number),
            Kind::Boolean | Kind::Float => ("", Mapped::Primitive),
            Kind::Bytes => match self.binary.as_str() {
                "bytes" => ("", Mapped::Bytes),
                "base64" => ("|base64", Mapped::String),
                "hex" => ("|hex", Mapped::String),
                _ => return refuse("binary.handling.mode"),
            },
            Kind::Numeric => match self.decimal.as_str() {
                "string" => ("|text", Mapped::String),
                "precise" if column.modifier.is_none() => ("|connect_decimal", Mapped::Compound),
                "precise" if !negative_scale => ("", Mapped::Decimal),
                _ => return refuse("decimal.handling.mode"),
            },
            Kind::Timestamp if column.type_oid == TIMESTAMPTZ => {
                let filter = format!("|rfc3339({})", column.modifier.unwrap_or(6));
                return Ok((filter, Mapped::String));
            }
            Kind::Timestamp | Kind::Date if !self.time.starts_with("adaptive") => {
                return refuse("time.precision.mode");
            }
            Kind::Timestamp if column.modifier.is_some_and(|digits| digits <= 3) => {
                ("|epoch_millis", Mapped::Number)
            }
            Kind::Timestamp => ("|epoch_micros", Mapped::Number),
            Kind::Date => ("|epoch_days", Mapped::Number),
            Kind::Array(Kind::Text | Kind::Integer | Kind::Boolean) => ("", Mapped::Compound),
            _ => return refuse(asker),
        };
        Ok((filters.into(), mapped))
    }

    /// The filters that give the converter's bytes, leaving any schema aside.
    pub(super) fn filters(
        &self,
        column: &Column,
        converter: &Converter,
        asker: &str,
    ) -> Result<String, Refusal> {
        let (mapping, mapped) = self.map(column, asker)?;
        let writing = match (converter.format, mapped) {
            (_, Mapped::Bytes) if converter.passes_bytes => "",
            (Format::Json { .. }, Mapped::Decimal) if converter.numeric_decimals => "|json",
            (Format::Json { .. }, _) => "|connect_json",
            (Format::SimpleHeader, Mapped::Bytes | Mapped::Compound)
            | (_, Mapped::Primitive | Mapped::Decimal) => "|connect_text",
            (_, Mapped::Compound) => return Err(debug_form(converter)),
            _ => "",
        };
        let default = column
            .constant_default()
            .filter(|_| converter.defaults_for_null && mapped == Mapped::String && mapping.is_empty());
        let default = default.map(|text| format!("|default(\"{}\")", text.replace('"', "\"\"")));
        Ok(format!("{}{mapping}{writing}", default.unwrap_or_default()))
    }

    /// A key or a value that is one column.
    pub(super) fn whole(
        &self,
        column: &Column,
        converter: &Converter,
        asker: &str,
    ) -> Result<Value, Refusal> {
        let filters = self.filters(column, converter, asker)?;
        let template = Value::text(column.placeholder(&filters));
        if converter.format != (Format::Json { schemas: true }) || filters.is_empty() {
            return Ok(template);
        }
        let schema =
            self.schema(column).ok_or_else(|| no_schema(converter, &format!("column {}", column.sql)))?;
        Ok(Value::table([("schema", schema), ("payload", template)]))
    }

    /// The filters that give a column as text, before any converter.
    pub(super) fn as_string(&self, column: &Column) -> Option<String> {
        self.map(column, "").ok().filter(|(_, mapped)| *mapped == Mapped::String).map(|(filters, _)| filters)
    }

    /// The schema that `JsonConverter` puts before each value. In a key, every byte of it moves the partition.
    fn schema(&self, column: &Column) -> Option<Value> {
        // The last is what Debezium reports for a default that is computed.
        let (kind, name, computed) = match column.type_oid {
            21 => ("int16", None, "0"),
            23 => ("int32", None, "0"),
            20 => ("int64", None, "0"),
            UUID => ("string", Some("io.debezium.data.Uuid"), "00000000-0000-0000-0000-000000000000"),
            114 | 3802 => ("string", Some("io.debezium.data.Json"), "{}"),
            17 if column.default.is_none() => {
                (if self.binary == "bytes" { "bytes" } else { "string" }, None, "")
            }
            oid if STRINGS.contains(&oid) => ("string", None, ""),
            _ => return None,
        };
        let mut schema = vec![("type", Value::text(kind)), ("optional", Value::bare(column.nullable))];
        if let Some(name) = name {
            schema.extend([("name", Value::text(name)), ("version", Value::bare(1))]);
        }
        if column.default.is_some() {
            let default = column.constant_default().unwrap_or(computed.into());
            let quoted = Value::text(outboxd_router::Template::escape(&default));
            schema.push(("default", if kind == "string" { quoted } else { Value::bare(default) }));
        }
        Some(Value::table(schema))
    }
}

pub(super) fn debug_form(converter: &Converter) -> Refusal {
    let detail = "it has no stable form for a structure (StringConverter prints Struct{...}); use JsonConverter without schemas";
    (converter.setting.clone(), detail.into())
}

pub(super) fn no_schema(converter: &Converter, what: &str) -> Refusal {
    (
        format!("{}.schemas.enable", converter.setting),
        format!("outboxd cannot write Connect's schema for {what}"),
    )
}

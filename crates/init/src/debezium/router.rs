//! The Outbox Event Router's settings, as `[[outbox]]` sections.

use std::sync::LazyLock;

use outboxd_router::{Rewrite, Template};
use regex::Regex;

use super::{
    encoding::{Converter, Format, Modes, Refusal, TEXT, debug_form, no_schema},
    settings::{Settings, Verdict},
};
use crate::{Column, Section, Table, Value};

const DEFAULT_PATTERN: &str = "(?<routedByValue>.*)";
const PLACEMENT: &str = "table.fields.additional.placement";
const EXPAND: &str = "table.expand.json.payload";

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Header,
    Envelope,
    Partition,
}

struct Placement {
    column: String,
    place: Place,
    alias: String,
}

/// A column's name, with the setting that gives it.
struct Named {
    setting: String,
    column: String,
}

pub(super) struct EventRouter {
    /// `transforms.<name>.`
    prefix: String,
    id: Named,
    key: Named,
    payload: Named,
    route: Named,
    timestamp: Option<Named>,
    trace: String,
    pattern: String,
    replacement: Vec<Token>,
    placements: Vec<Placement>,
    ignore_missing: bool,
    tombstones: bool,
    expand: bool,
    modes: Modes,
    key_converter: Converter,
    value_converter: Converter,
    header_converter: Converter,
}

enum Token {
    Text(String),
    Group(String),
}

impl EventRouter {
    pub(super) fn read(settings: &mut Settings, name: &str) -> Self {
        let prefix = format!("transforms.{name}.");
        let key = |name: &str| format!("{prefix}{name}");
        let mut named =
            |name, default| Named { column: settings.take_or(&key(name), default), setting: key(name) };
        let router = Self {
            id: named("table.field.event.id", "id"),
            key: named("table.field.event.key", "aggregateid"),
            payload: named("table.field.event.payload", "payload"),
            route: named("route.by.field", "aggregatetype"),
            timestamp: Some(named("table.field.event.timestamp", ""))
                .filter(|named| !named.column.is_empty()),
            trace: named("tracing.span.context.field", "tracingspancontext").column,
            pattern: settings.take_or(&key("route.topic.regex"), DEFAULT_PATTERN),
            replacement: tokens(
                &settings.take_or(&key("route.topic.replacement"), "outbox.event.${routedByValue}"),
            ),
            placements: placements(settings, &key(PLACEMENT)),
            ignore_missing: settings
                .take_or(&key("table.field.additional.missing"), "")
                .eq_ignore_ascii_case("ignore")
                | settings
                    .take_or(&key("table.fields.additional.error.on.missing"), "")
                    .eq_ignore_ascii_case("false"),
            tombstones: settings.take_flag(&key("route.tombstone.on.empty.payload")),
            expand: settings.take_flag(&key(EXPAND)),
            modes: Modes::read(settings),
            key_converter: Converter::read(settings, "key"),
            value_converter: Converter::read(settings, "value"),
            header_converter: Converter::read(settings, "header"),
            prefix: prefix.clone(),
        };
        if router.expand {
            let detail = "every member and digit is kept, where Debezium drops nulls and empty arrays and rounds numbers";
            settings.note(&key(EXPAND), Verdict::Translated, detail);
        }
        let replacement = router.replacement(|group| format!("{{{group}}}")).parse::<Template>();
        if let Err(error) = replacement.and_then(|replacement| Rewrite::new(&router.pattern, &replacement)) {
            let at_fault = if Regex::new(&router.pattern).is_ok() {
                "route.topic.replacement"
            } else {
                "route.topic.regex"
            };
            settings.refuse(&key(at_fault), error.to_string());
        }
        if router.header_converter.format == (Format::Json { schemas: true }) {
            let (setting, detail) = no_schema(&router.header_converter, "headers");
            settings.refuse(&setting, detail);
        }
        router
    }

    /// Whether the table has the columns that every event needs.
    pub(super) fn fits(&self, table: &Table) -> bool {
        [&self.id, &self.payload, &self.route].iter().all(|named| table.column(&named.column).is_some())
    }

    /// The columns that reach a record.
    pub(super) fn columns(&self) -> impl Iterator<Item = &str> {
        let named = [&self.id, &self.key, &self.payload, &self.route].into_iter().chain(&self.timestamp);
        named.map(|named| named.column.as_str()).chain(self.placements.iter().map(|it| it.column.as_str()))
    }

    pub(super) fn table_section(&self, table: &Table) -> Result<Section, Refusal> {
        let find = |Named { setting, column }: &Named| {
            table
                .column(column)
                .ok_or_else(|| (setting.clone(), format!("{} has no column {column:?}", table.name)))
        };
        let mut section = Section::default();
        section.set("table", Value::text(&table.name), "");
        let id = find(&self.id)?;
        let filters = self.modes.filters(id, &self.header_converter, &self.id.setting)?;
        section.set("id", Value::text(id.placeholder(&filters)), "");
        self.topic(&find(&self.route)?.placeholder(""), &mut section);
        section.set("key", self.modes.whole(find(&self.key)?, &self.key_converter, &self.key.setting)?, "");

        let asker = format!("{}{PLACEMENT}", self.prefix);
        let placed = |placement: &Placement, converter: Option<&Converter>| {
            // A column that may appear later has no type yet.
            let (column, optional) =
                match find(&Named { setting: asker.clone(), column: placement.column.clone() }) {
                    Err(_) if self.ignore_missing => (&Column::new(&placement.column, TEXT), "?"),
                    found => (found?, ""),
                };
            let filters =
                converter.map(|converter| self.modes.filters(column, converter, &asker)).transpose()?;
            Ok(column.placeholder(&format!("{optional}{}", filters.unwrap_or_default())))
        };
        let payload = find(&self.payload)?;
        let as_string = self.modes.as_string(payload);
        let expanded = as_string
            .as_ref()
            .filter(|_| self.expand)
            .map(|filters| payload.placeholder(&format!("{filters}|expand")));
        let value = match expanded {
            None if !self.has_envelope() => {
                self.modes.whole(payload, &self.value_converter, &self.payload.setting)?
            }
            Some(expanded) => self.structured(expanded, placed)?,
            None => {
                let filters = self.modes.filters(payload, &self.value_converter, &self.payload.setting)?;
                self.structured(payload.placeholder(&filters), placed)?
            }
        };
        section.set("value", value, "");
        if self.tombstones {
            section.set(
                "tombstone_if_empty",
                Value::text(payload.placeholder(&as_string.unwrap_or_default())),
                "",
            );
        }
        self.headers_and_partition(&mut section, placed)?;
        if let Some(timestamp) = &self.timestamp {
            section.set("timestamp", Value::text(find(timestamp)?.placeholder("")), "");
        }
        let trace = table.column(&self.trace).map(|column| Value::text(&column.name));
        section.set("trace_from", Value::list(trace), "");
        Ok(section)
    }

    /// For logical decoding messages whose JSON content has the members that a row would have.
    pub(super) fn message_section(&self, prefix: &str) -> Result<Section, Refusal> {
        let member = |name: &str, converter: Option<&Converter>| {
            let is_json = converter.is_some_and(|converter| matches!(converter.format, Format::Json { .. }));
            format!(
                "{{content.{}{}}}",
                Template::quote_name(name),
                if is_json { "|json|compact" } else { "" }
            )
        };
        let converters = [&self.key_converter, &self.value_converter];
        if let Some(converter) = converters.iter().find(|it| it.format == (Format::Json { schemas: true })) {
            return Err(no_schema(converter, "a decoded message"));
        }
        let mut section = Section::default();
        section.set("messages", Value::text(prefix), "");
        section.set("id", Value::text(member(&self.id.column, Some(&self.header_converter))), "");
        self.topic(&member(&self.route.column, None), &mut section);
        let allowed = Value::list([Value::text(self.replacement(|_| "*".into()))]);
        section.set("allowed_topics", allowed, "any role can emit a message: narrow this if you can");
        let key_filter =
            if matches!(self.key_converter.format, Format::Json { .. }) { "|connect_json" } else { "" };
        let key = format!("{{content.{}{key_filter}}}", Template::quote_name(&self.key.column));
        section.set("key", Value::text(key), "");
        let placed =
            |placement: &Placement, converter: Option<&Converter>| Ok(member(&placement.column, converter));
        let value = if self.expand {
            self.structured(
                format!("{{content.{}|expand}}", Template::quote_name(&self.payload.column)),
                placed,
            )?
        } else if self.has_envelope() {
            self.structured(member(&self.payload.column, Some(&self.value_converter)), placed)?
        } else {
            Value::text(member(&self.payload.column, Some(&self.value_converter)))
        };
        section.set("value", value, "");
        if self.tombstones {
            section.set("tombstone_if_empty", Value::text(member(&self.payload.column, None)), "");
        }
        self.headers_and_partition(&mut section, placed)?;
        if let Some(timestamp) = &self.timestamp {
            section.set("timestamp", Value::text(member(&timestamp.column, None)), "");
        }
        Ok(section)
    }

    fn replacement(&self, group: impl Fn(&str) -> String) -> String {
        let token = |token: &Token| match token {
            Token::Text(text) => Template::escape(text),
            Token::Group(name) => group(name),
        };
        self.replacement.iter().map(token).collect()
    }

    fn topic(&self, route: &str, section: &mut Section) {
        if self.pattern == DEFAULT_PATTERN {
            return section.set("topic", Value::text(self.replacement(|_| route.into())), "");
        }
        section.set("topic", Value::text(route), "");
        let replacement = self.replacement(|group| format!("{{{group}}}"));
        let rewrite = [("pattern", Value::text(&self.pattern)), ("replacement", Value::text(replacement))];
        section.set("topic_rewrite", Value::table(rewrite), "");
    }

    fn placed_in(&self, place: Place) -> impl Iterator<Item = &Placement> {
        self.placements.iter().filter(move |placement| placement.place == place)
    }

    fn has_envelope(&self) -> bool {
        self.placed_in(Place::Envelope).next().is_some()
    }

    /// An expanded payload or an envelope, which only schemaless JSON can carry.
    fn structured(
        &self,
        payload: String,
        placed: impl Fn(&Placement, Option<&Converter>) -> Result<String, Refusal>,
    ) -> Result<Value, Refusal> {
        let cause = format!("{}{}", self.prefix, if self.expand { EXPAND } else { PLACEMENT });
        let with_cause = |(setting, detail)| (setting, format!("with {cause}, {detail}"));
        match self.value_converter.format {
            Format::Json { schemas: false } => {}
            Format::Json { .. } => return Err(with_cause(no_schema(&self.value_converter, "a structure"))),
            _ => return Err(with_cause(debug_form(&self.value_converter))),
        }
        if !self.has_envelope() {
            return Ok(Value::text(payload));
        }
        let mut members = vec![("payload", Value::text(payload))];
        for placement in self.placed_in(Place::Envelope) {
            if members.iter().any(|(name, _)| *name == placement.alias) {
                return Err((
                    format!("{}{PLACEMENT}", self.prefix),
                    "the envelope has two members of one name".into(),
                ));
            }
            members.push((&placement.alias, Value::text(placed(placement, Some(&self.value_converter))?)));
        }
        Ok(Value::table(members))
    }

    fn headers_and_partition(
        &self,
        section: &mut Section,
        placed: impl Fn(&Placement, Option<&Converter>) -> Result<String, Refusal>,
    ) -> Result<(), Refusal> {
        let mut headers = Vec::new();
        let mut repeats = false;
        for placement in self.placed_in(Place::Header) {
            if placement.alias == "id" && placement.column != self.id.column {
                return Err((
                    format!("{}{PLACEMENT}", self.prefix),
                    "header `id` is the event's identity".into(),
                ));
            }
            repeats |= headers.iter().any(|(name, _)| *name == &placement.alias);
            headers.push((&placement.alias, Value::text(placed(placement, Some(&self.header_converter))?)));
        }
        if repeats {
            section.set("headers", Value::list(headers.into_iter().map(|header| Value::table([header]))), "");
        } else if !headers.is_empty() {
            section.set("headers", Value::table(headers), "");
        }
        if let Some(placement) = self.placed_in(Place::Partition).last() {
            section.set("partition", Value::text(placed(placement, None)?), "");
        }
        Ok(())
    }
}

fn placements(settings: &mut Settings, key: &str) -> Vec<Placement> {
    let parse = |item: &String| {
        let mut parts = item.split(':');
        let column = parts.next()?;
        let place = match parts.next()?.trim().to_lowercase().as_str() {
            "header" => Place::Header,
            "envelope" => Place::Envelope,
            "partition" => Place::Partition,
            _ => return None,
        };
        Some(Placement { column: column.into(), place, alias: parts.next().unwrap_or(column).into() })
    };
    settings.take_list(key).iter().map(parse).collect::<Option<_>>().unwrap_or_else(|| {
        settings.refuse(
            key,
            "expected column:header, column:envelope or column:partition, with an optional :alias",
        );
        Vec::new()
    })
}

/// Splits a Java replacement: `$1` and `${name}` are groups, and a backslash quotes.
fn tokens(replacement: &str) -> Vec<Token> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?s)\$\{([^}]*)\}|\$([0-9])|\\?(.)").expect("a valid pattern"));
    let token = |found: regex::Captures<'_>| match found.get(1).or(found.get(2)) {
        Some(group) => Token::Group(group.as_str().into()),
        None => Token::Text(found[3].into()),
    };
    TOKEN.captures_iter(replacement).map(token).collect()
}

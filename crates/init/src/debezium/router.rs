//! The Outbox Event Router's settings.

mod sections;

use std::sync::LazyLock;

use outboxd_router::{Rewrite, Template};
use regex::Regex;

use super::encoding::{Converter, Format, Modes, no_schema};
use super::settings::{Settings, Translation};
use crate::Table;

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
            settings.note(&key(EXPAND), Translation::Translated, detail);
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

    fn replacement(&self, group: impl Fn(&str) -> String) -> String {
        let token = |token: &Token| match token {
            Token::Text(text) => Template::escape(text),
            Token::Group(name) => group(name),
        };
        self.replacement.iter().map(token).collect()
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

//! The `[[outbox]]` sections that give the router's records.

use outboxd_router::Template;

use super::{DEFAULT_PATTERN, EXPAND, EventRouter, Named, PLACEMENT, Place, Placement};
use crate::debezium::encoding::{Converter, Format, Refusal, TEXT, debug_form, no_schema};
use crate::{Column, Section, Table, Value};

impl EventRouter {
    pub(in crate::debezium) fn table_section(&self, table: &Table) -> Result<Section, Refusal> {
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
    pub(in crate::debezium) fn message_section(&self, prefix: &str) -> Result<Section, Refusal> {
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

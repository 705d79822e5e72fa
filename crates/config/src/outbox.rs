//! The `[[outbox]]` sections.

use std::collections::BTreeMap;

use outboxd_router::{Accepted, Content, HeadersFrom, Id, Mapping, Partitioner, Rewrite, Template};
use toml::de::DeValue;

use crate::document::{Entry, Section};
use crate::{AfterPublish, Error, Outbox, Prune, Source, keys};

const TABLE_ONLY: [&str; 5] = ["pending", "order_by", "deliver_at", "after_publish", "prune"];

pub(crate) fn all(entry: &Entry<'_>) -> Result<Vec<Outbox>, Error> {
    let mut outboxes = Vec::<Outbox>::new();
    for entry in entry.list(|entry| Ok(entry.clone()))? {
        let outbox = outbox(&entry.section(keys::OUTBOX)?)?;
        if outboxes.iter().any(|earlier| earlier.source == outbox.source) {
            return Err(entry.error("repeats the table or prefix of an earlier one; each may appear once"));
        }
        outboxes.push(outbox);
    }
    if outboxes.is_empty() { Err(entry.error("is empty")) } else { Ok(outboxes) }
}

fn outbox(section: &Section<'_>) -> Result<Outbox, Error> {
    let source = match (section.get("table"), section.get("messages")) {
        (Some(table), None) => Source::Table(table.text()?),
        (None, Some(prefix)) => Source::Messages(prefix.text()?),
        (Some(_), Some(prefix)) => return Err(prefix.error("cannot be set together with `table`")),
        (None, None) => {
            return Err(section.entry.error("needs `table`, or `messages` for events with no table"));
        }
    };
    let after_publish = section.optional("after_publish", after_publish)?.unwrap_or_default();
    let mapping = mapping(section, &source, &after_publish)?;
    if let (Source::Table(_), Some(entry)) = (&source, section.get("binary")) {
        return Err(entry.error("applies to messages; in a table, bytes belong in a bytea column"));
    }
    if let Source::Messages(prefix) = &source {
        if let Some(entry) = TABLE_ONLY.iter().find_map(|key| section.get(key)) {
            return Err(entry.error("applies to a table, and messages have none"));
        }
        let senders_choose =
            mapping.topic.columns().any(|column| column != "prefix" || prefix == Source::ANY_PREFIX);
        if senders_choose && mapping.allowed_topics.is_none() {
            return Err(section.required("topic")?.error(
                r#"comes from the message, which any role can emit; add allowed_topics = ["orders", "billing.*"]"#,
            ));
        }
    }
    if let (Some(entry), AfterPublish::Keep) = (section.get("deliver_at"), &after_publish) {
        return Err(entry.error(
            "needs `pending` and `after_publish`: a row waits in its table, so only its marker can show that it has been sent",
        ));
    }
    let pending = |entry: &Entry<'_>| if entry.value.is_bool() { entry.scalar() } else { entry.text() };
    Ok(Outbox {
        source,
        binary: section.optional("binary", Entry::boolean)?.unwrap_or(false),
        mapping,
        pending: section.optional("pending", pending)?,
        order_by: section.optional("order_by", Entry::text)?,
        deliver_at: section.optional("deliver_at", Entry::text)?,
        after_publish,
        prune: section.optional("prune", prune)?,
    })
}

fn mapping(section: &Section<'_>, source: &Source, after_publish: &AfterPublish) -> Result<Mapping, Error> {
    let names = |entry: &Entry<'_>| entry.list(Entry::text);
    let payload = if matches!(source, Source::Table(_)) { "payload" } else { "content" };
    Ok(Mapping {
        filter: section.optional("filter", filter)?.unwrap_or_default(),
        id: section
            .optional("id", id)?
            .unwrap_or_else(|| Id::Automatic { except: marker_words(after_publish) }),
        topic: template(section.required("topic")?)?,
        topic_rewrite: section.optional("topic_rewrite", rewrite)?,
        allowed_topics: section.optional("allowed_topics", names)?,
        key: section.optional("key", content)?,
        value: section.optional("value", content)?.unwrap_or(Content::Template(Template::column(payload))),
        tombstone_if_empty: section.optional("tombstone_if_empty", column)?,
        headers: section.optional("headers", |entry| entry.list(headers))?.unwrap_or_default().concat(),
        headers_from: section.optional("headers_from", headers_from)?,
        trace_from: section.optional("trace_from", names)?,
        partition: section.optional("partition", |entry| {
            if entry.value.is_str() { column(entry) } else { template(entry) }
        })?,
        partitioner: section
            .optional("partitioner", |it| it.one_of(&Partitioner::NAMES))?
            .unwrap_or_default(),
        timestamp: section.optional("timestamp", column)?,
    })
}

/// Every word in the `SET` clause, and so every column that marking changes.
fn marker_words(after_publish: &AfterPublish) -> Vec<String> {
    let AfterPublish::Set(clause) = after_publish else { return Vec::new() };
    let bare = clause.split(|it: char| !it.is_alphanumeric() && it != '_');
    let quoted = clause.split('"').skip(1).step_by(2);
    bare.chain(quoted).filter(|word| !word.is_empty()).map(String::from).collect()
}

fn template(entry: &Entry<'_>) -> Result<Template, Error> {
    entry.scalar()?.parse().map_err(|cause| entry.invalid(cause))
}

/// A template, or a bare column name, for keys where constant text would mean nothing.
fn column(entry: &Entry<'_>) -> Result<Template, Error> {
    let text = entry.text()?;
    if text.contains('{') { template(entry) } else { Ok(Template::column(&text)) }
}

fn id(entry: &Entry<'_>) -> Result<Id, Error> {
    if entry.value.is_array() {
        entry.list(Entry::text).map(Id::Digest)
    } else {
        template(entry).map(Id::Template)
    }
}

fn content(entry: &Entry<'_>) -> Result<Content, Error> {
    match entry.value {
        DeValue::String(_) => template(entry).map(Content::Template),
        DeValue::Array(_) => entry.list(content).map(Content::Array),
        DeValue::Table(_) => each(entry, content).map(Content::Object),
        DeValue::Float(number) if !number.as_str().ends_with(|it: char| it.is_ascii_digit()) => {
            Err(entry.expected("a finite number"))
        }
        _ => entry.scalar().map(Content::Literal),
    }
}

fn each<T, C: FromIterator<(String, T)>>(
    table: &Entry<'_>,
    read: fn(&Entry<'_>) -> Result<T, Error>,
) -> Result<C, Error> {
    table.members()?.iter().map(|(name, entry)| Ok((name.to_string(), read(entry)?))).collect()
}

fn headers(entry: &Entry<'_>) -> Result<Vec<(String, Template)>, Error> {
    each(entry, |header| {
        if header.value.is_table() {
            return Err(header.expected(r#"a template; put a name with dots in quotes: "a.b" = "{column}""#));
        }
        template(header)
    })
}

fn headers_from(entry: &Entry<'_>) -> Result<HeadersFrom, Error> {
    if !entry.value.is_table() {
        return column(entry).map(HeadersFrom::Object);
    }
    let arrays = entry.section(&["names", "values"])?;
    Ok(HeadersFrom::Arrays {
        names: arrays.required("names")?.text()?,
        values: arrays.required("values")?.text()?,
    })
}

fn filter(entry: &Entry<'_>) -> Result<BTreeMap<String, Accepted>, Error> {
    if !entry.value.is_table() {
        return Err(
            entry.expected(r#"a table of columns and accepted values, such as { kind = ["a", "b"] }"#)
        );
    }
    each(entry, |column| {
        let values = column.list(filter_value)?;
        if values.is_empty() {
            return Err(column.error("accepts no value, so no row would be sent"));
        }
        let null = values.contains(&None);
        Ok(Accepted { values: values.into_iter().flatten().collect(), null, ignores_case: false })
    })
}

/// `None` for NULL, which TOML has no word for.
fn filter_value(entry: &Entry<'_>) -> Result<Option<String>, Error> {
    match entry.value {
        DeValue::Boolean(value) => Ok(Some(if *value { "t" } else { "f" }.into())),
        DeValue::Table(_) if entry.section(&["null"])?.required("null")?.boolean()? => Ok(None),
        DeValue::Table(_) => Err(entry.expected("a value, or { null = true } for NULL")),
        _ => entry.scalar().map(Some),
    }
}

fn rewrite(entry: &Entry<'_>) -> Result<Rewrite, Error> {
    let section = entry.section(&["pattern", "replacement"])?;
    let replacement = template(section.required("replacement")?)?;
    Rewrite::new(&section.required("pattern")?.text()?, &replacement).map_err(|cause| entry.invalid(cause))
}

fn after_publish(entry: &Entry<'_>) -> Result<AfterPublish, Error> {
    if entry.value.is_table() {
        return entry.section(&["set"])?.required("set")?.text().map(AfterPublish::Set);
    }
    let choices = [("keep", AfterPublish::Keep), ("delete", AfterPublish::Delete)];
    entry.scalar()?;
    entry
        .one_of(&choices)
        .map_err(|_| entry.expected(r#""keep", "delete" or { set = "published_at = now()" }"#))
}

fn prune(entry: &Entry<'_>) -> Result<Prune, Error> {
    let section = entry.section(&["column", "after"])?;
    Ok(Prune { column: section.required("column")?.text()?, after: section.required("after")?.duration()? })
}

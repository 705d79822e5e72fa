//! Which tables, columns and messages the connector captures.

use outboxd_config::Source;
use regex::{RegexSet, RegexSetBuilder};

use super::router::EventRouter;
use super::settings::{Settings, Translation};
use crate::Table;

/// A setting's list of patterns, each of which must match a whole name.
fn patterns(settings: &mut Settings, key: &str) -> Option<RegexSet> {
    let list = Some(settings.take_list(key)).filter(|list| !list.is_empty())?;
    let set =
        RegexSetBuilder::new(list.iter().map(|it| format!(r"\A(?:{it})\z"))).case_insensitive(true).build();
    set.inspect_err(|_| settings.refuse(key, "it holds a regular expression that outboxd cannot read")).ok()
}

/// A pair of include and exclude lists.
fn lists(settings: &mut Settings, subject: &str) -> impl Fn(&str) -> bool + use<> {
    let mut read =
        |suffixes: [&str; 2]| suffixes.iter().find_map(|it| patterns(settings, &format!("{subject}.{it}")));
    let (include, exclude) = (read(["include.list", "whitelist"]), read(["exclude.list", "blacklist"]));
    move |name| {
        include.as_ref().is_none_or(|it| it.is_match(name))
            && !exclude.as_ref().is_some_and(|it| it.is_match(name))
    }
}

/// The captured tables that the router turns into events. `chosen` is the user's pick.
pub(super) fn outboxes<'t>(
    settings: &mut Settings,
    router: &EventRouter,
    router_name: &str,
    tables: &'t [Table],
    chosen: Option<&str>,
) -> Vec<&'t Table> {
    let (schema_listed, table_listed) = (lists(settings, "schema"), lists(settings, "table"));
    let routed = predicate(settings, router_name);
    if let Some(chosen) = chosen {
        return tables.iter().filter(|table| table.name == chosen).collect();
    }
    let signals = settings.connector.get("signal.data.collection").cloned();
    let captured = tables.iter().filter(|table| {
        let listed =
            |name: &String| table_listed(name) && schema_listed(name.split('.').next().unwrap_or_default());
        table.plain_names.iter().any(|name| listed(name) && Some(name) != signals.as_ref())
    });
    let (routed, bypassing): (Vec<_>, Vec<_>) =
        captured.partition(|table| table.plain_names.iter().any(|it| routed(it)));
    if let Some(table) = bypassing.first() {
        let detail = format!(
            "the connector also streams the changes of {}, which outboxd does not; to move the outbox alone, name it with --table",
            table.name
        );
        settings.refuse(&format!("transforms.{router_name}.predicate"), detail);
    }
    // A lone table is taken even if it lacks a column, so that the refusal names that column.
    let lone = routed.len() == 1;
    routed.into_iter().filter(|table| lone || router.fits(table)).collect()
}

/// Whether a table's changes pass through the router.
fn predicate(settings: &mut Settings, router_name: &str) -> impl Fn(&str) -> bool + use<> {
    let key = format!("transforms.{router_name}.predicate");
    let negate = settings.take_flag(&format!("transforms.{router_name}.negate"));
    let prefix = ["topic.prefix", "database.server.name"].iter().find_map(|key| settings.connector.get(*key));
    let prefix = prefix.cloned().unwrap_or_default();
    let pattern = settings.take(&key).and_then(|name| {
        let class = settings.take_or(&format!("predicates.{name}.type"), "");
        if class.ends_with("RecordIsTombstone") && negate {
            return None;
        }
        let pattern = settings
            .take(&format!("predicates.{name}.pattern"))
            .filter(|_| class.ends_with("TopicNameMatches"));
        pattern.and_then(|it| regex::Regex::new(&format!(r"\A(?:{it})\z")).ok()).or_else(|| {
            settings.refuse(&key, "outboxd cannot tell which records it lets through");
            None
        })
    });
    move |table| {
        pattern.as_ref().is_none_or(|pattern| pattern.is_match(&format!("{prefix}.{table}")) != negate)
    }
}

/// Refuses where Debezium hides or alters a column that outboxd would send whole.
pub(super) fn ensure_columns_untouched(settings: &mut Settings, router: &EventRouter, tables: &[&Table]) {
    let of = |table: &&Table| {
        let present = router.columns().filter(|name| table.column(name).is_some());
        present
            .flat_map(|column| table.plain_names.first().map(|name| format!("{name}.{column}")))
            .collect::<Vec<_>>()
    };
    let sent: Vec<_> = tables.iter().flat_map(of).collect();
    let hiding = ["column.mask.", "column.truncate.", "column.exclude.list", "column.blacklist"];
    for (key, _) in settings.unread() {
        let hides = hiding.iter().any(|prefix| key.starts_with(prefix));
        if !hides && key != "column.include.list" && key != "column.whitelist" {
            continue;
        }
        let Some(listed) = patterns(settings, &key) else { continue };
        match sent.iter().find(|column| listed.is_match(column) == hides) {
            Some(column) => settings.refuse(&key, format!("outboxd would send {column} as it is stored")),
            None => settings.note(&key, Translation::WithoutEffect, "it touches no column that is sent"),
        }
    }
}

/// The prefixes of the logical decoding messages that become events.
pub(super) fn message_prefixes(settings: &mut Settings, decoded: bool) -> Vec<String> {
    const INCLUDE: &str = "message.prefix.include.list";
    const EXCLUDE: &str = "message.prefix.exclude.list";
    let (included, excluded) = (settings.take_list(INCLUDE), settings.take_list(EXCLUDE));
    if excluded == [".*"] {
        return Vec::new();
    }
    if !decoded {
        let detail =
            "Debezium copies pg_logical_emit_message calls to <topic.prefix>.message, and outboxd does not";
        let verdict = if included.is_empty() { Translation::Unsupported } else { Translation::Refused };
        settings.note(INCLUDE, verdict, detail);
        return Vec::new();
    }
    if !excluded.is_empty() {
        settings.refuse(EXCLUDE, format!("list the wanted prefixes in {INCLUDE} instead"));
    }
    if included.is_empty() || included == [".*"] {
        return vec![Source::ANY_PREFIX.into()];
    }
    let prefixes: Vec<_> = included.iter().map(|pattern| pattern.replace(r"\.", ".")).collect();
    if prefixes.iter().any(|prefix| prefix.contains(['*', '+', '?', '[', '(', '|', '\\', '^', '$', '{'])) {
        settings.refuse(INCLUDE, "list the prefixes themselves, not patterns");
    }
    prefixes
}

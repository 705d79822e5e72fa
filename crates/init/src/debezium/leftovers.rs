//! The verdict on settings that the translation did not read.

use super::settings::{Settings, Verdict};

/// Matched as prefixes, in order.
const KNOWN: &[(&[&str], Verdict, &str)] = &[
    (&["converters", "post.processors"], Verdict::Refused, "custom code may change records"),
    (
        &["topic.creation."],
        Verdict::Unsupported,
        "create new topics beforehand, or the broker's defaults apply",
    ),
    (&["provide.transaction.metadata"], Verdict::Unsupported, "no transaction topic or headers are written"),
    (&["database."], Verdict::Unsupported, "add its equivalent to postgres.url yourself"),
    (
        &["heartbeat.", "topic.heartbeat."],
        Verdict::WithoutEffect,
        "an idle outbox holds no WAL without heartbeats",
    ),
    (&["errors.", "event.processing."], Verdict::WithoutEffect, "an event that cannot be sent is parked"),
    (&["extended.headers.enabled"], Verdict::WithoutEffect, "no __debezium.* header is sent"),
    (&["tombstones.on.delete", "skip.messages."], Verdict::WithoutEffect, ONLY_INSERTS),
    (
        &["key.converter.", "value.converter.", "header.converter."],
        Verdict::WithoutEffect,
        "not read for this converter",
    ),
    (
        &[
            "admin.",
            "column.propagate.",
            "config.",
            "consumer.",
            "custom.metric.",
            "datatype.propagate.",
            "flush.lsn.",
            "hstore.",
            "include.",
            "incremental.",
            "interval.",
            "lsn.flush.",
            "max.",
            "message.key.columns",
            "name",
            "notification.",
            "offset",
            "plugin.name",
            "poll.",
            "predicates",
            "publication.",
            "publish.via.",
            "replica.identity.",
            "retriable.",
            "schema.",
            "signal.",
            "slot.",
            "snapshot.",
            "status.",
            "table.ignore.builtin",
            "tasks.",
            "topic.",
            "transaction.boundary",
            "unavailable.",
            "xmin.",
        ],
        Verdict::WithoutEffect,
        "",
    ),
];
const ONLY_INSERTS: &str = "only inserts are events, so updates and deletes are ignored";

/// `router` is the event router's own prefix.
pub(super) fn judge(settings: &mut Settings, router: &str) {
    for (key, value) in settings.unread() {
        let (verdict, detail) = match key.strip_prefix(router) {
            Some("table.op.invalid.behavior" | "debezium.op.invalid.behavior") => {
                (Verdict::WithoutEffect, ONLY_INSERTS)
            }
            Some("table.json.payload.null.behavior") => {
                (Verdict::WithoutEffect, "null members are always kept")
            }
            Some("table.field.event.type" | "table.field.event.schema.version") => {
                (Verdict::WithoutEffect, "")
            }
            Some(option) if option.starts_with("tracing.") => (Verdict::WithoutEffect, ""),
            Some(_) => {
                (Verdict::Refused, "not a router setting that outboxd knows; remove it if it has no effect")
            }
            None if key.starts_with("transforms.") => (Verdict::WithoutEffect, "not read"),
            None if key == "skipped.operations" && value.split(',').any(|it| it.trim() == "c") => {
                (Verdict::Refused, "it skips the inserts")
            }
            None if key == "skipped.operations" => (Verdict::WithoutEffect, ONLY_INSERTS),
            None if value.is_empty()
                || value.eq_ignore_ascii_case("false")
                || key == "database.server.name" =>
            {
                (Verdict::WithoutEffect, "")
            }
            None => KNOWN
                .iter()
                .find(|(prefixes, ..)| prefixes.iter().any(|prefix| key.starts_with(prefix)))
                .map_or((Verdict::Unsupported, "not known to outboxd, and not carried over"), |it| {
                    (it.1, it.2)
                }),
        };
        settings.note(&key, verdict, detail);
    }
}

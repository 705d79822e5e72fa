//! The verdict on settings that the translation did not read.

use super::settings::{Settings, Translation};

/// Matched as prefixes, in order.
const KNOWN: &[(&[&str], Translation, &str)] = &[
    (&["converters", "post.processors"], Translation::Refused, "custom code may change records"),
    (
        &["topic.creation."],
        Translation::Unsupported,
        "create new topics beforehand, or the broker's defaults apply",
    ),
    (
        &["provide.transaction.metadata"],
        Translation::Unsupported,
        "no transaction topic or headers are written",
    ),
    (&["database."], Translation::Unsupported, "add its equivalent to postgres.url yourself"),
    (
        &["heartbeat.", "topic.heartbeat."],
        Translation::WithoutEffect,
        "an idle outbox holds no WAL without heartbeats",
    ),
    (&["errors.", "event.processing."], Translation::WithoutEffect, "an event that cannot be sent is parked"),
    (&["extended.headers.enabled"], Translation::WithoutEffect, "no __debezium.* header is sent"),
    (&["tombstones.on.delete", "skip.messages."], Translation::WithoutEffect, ONLY_INSERTS),
    (
        &["key.converter.", "value.converter.", "header.converter."],
        Translation::WithoutEffect,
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
        Translation::WithoutEffect,
        "",
    ),
];
const ONLY_INSERTS: &str = "only inserts are events, so updates and deletes are ignored";

/// `router` is the event router's own prefix.
pub(super) fn judge(settings: &mut Settings, router: &str) {
    for (key, value) in settings.unread() {
        let (verdict, detail) = match key.strip_prefix(router) {
            Some("table.op.invalid.behavior" | "debezium.op.invalid.behavior") => {
                (Translation::WithoutEffect, ONLY_INSERTS)
            }
            Some("table.json.payload.null.behavior") => {
                (Translation::WithoutEffect, "null members are always kept")
            }
            Some("table.field.event.type" | "table.field.event.schema.version") => {
                (Translation::WithoutEffect, "")
            }
            Some(option) if option.starts_with("tracing.") => (Translation::WithoutEffect, ""),
            Some(_) => (
                Translation::Refused,
                "not a router setting that outboxd knows; remove it if it has no effect",
            ),
            None if key.starts_with("transforms.") => (Translation::WithoutEffect, "not read"),
            None if key == "skipped.operations" && value.split(',').any(|it| it.trim() == "c") => {
                (Translation::Refused, "it skips the inserts")
            }
            None if key == "skipped.operations" => (Translation::WithoutEffect, ONLY_INSERTS),
            None if value.is_empty()
                || value.eq_ignore_ascii_case("false")
                || key == "database.server.name" =>
            {
                (Translation::WithoutEffect, "")
            }
            None => KNOWN
                .iter()
                .find(|(prefixes, ..)| prefixes.iter().any(|prefix| key.starts_with(prefix)))
                .map_or((Translation::Unsupported, "not known to outboxd, and not carried over"), |it| {
                    (it.1, it.2)
                }),
        };
        settings.note(&key, verdict, detail);
    }
}

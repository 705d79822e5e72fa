//! Every key of the file, and what to say about one that is not among them.

pub(crate) type Keys = &'static [&'static str];

pub(crate) const TOP: Keys =
    &["name", "delivery", "postgres", "kafka", "http", "replay", "parking", "outbox"];
pub(crate) const POSTGRES: Keys = &[
    "url",
    "password",
    "password_file",
    "password_command",
    "slot",
    "publication",
    "auto_recover",
    "share_state",
    "catch_up_workers",
];
pub(crate) const KAFKA: Keys =
    &["brokers", "properties", "password_file", "password_command", "token_file", "token_command"];
pub(crate) const HTTP: Keys = &["listen"];
pub(crate) const REPLAY: Keys = &["window", "window_size"];
pub(crate) const PARKING: Keys = &["enabled", "max_events", "max_size", "topic_grace"];
pub(crate) const OUTBOX: Keys = &[
    "table",
    "messages",
    "binary",
    "filter",
    "id",
    "topic",
    "topic_rewrite",
    "allowed_topics",
    "key",
    "value",
    "tombstone_if_empty",
    "headers",
    "headers_from",
    "trace_from",
    "partition",
    "partitioner",
    "timestamp",
    "pending",
    "order_by",
    "deliver_at",
    "after_publish",
    "prune",
];

/// Each section's heading and keys. The top level has an empty heading.
pub const SECTIONS: [(&str, &[&str]); 7] = [
    ("", TOP),
    ("[postgres]", POSTGRES),
    ("[kafka]", KAFKA),
    ("[http]", HTTP),
    ("[replay]", REPLAY),
    ("[parking]", PARKING),
    ("[[outbox]]", OUTBOX),
];

/// Points from an unknown key to the one most likely meant.
pub(crate) fn advice(unknown: &str, known: Keys) -> String {
    const ALIKE: f64 = 0.7;
    let likeness = |key| (strsim::jaro_winkler(&unknown.to_lowercase(), key), key);
    let nearest = known.iter().copied().map(likeness).max_by(|a, b| a.0.total_cmp(&b.0));
    let advice = match (SECTIONS.iter().find(|(_, keys)| keys.contains(&unknown)), nearest) {
        (Some(("", _)), _) => "it belongs at the top of the file, before any section".into(),
        (Some((heading, _)), _) => format!("it belongs under {heading}"),
        (None, Some((likeness, key))) if likeness >= ALIKE => format!("the nearest known key is `{key}`"),
        (None, _) => format!("the known keys are {}", known.join(", ")),
    };
    if known == KAFKA {
        return format!(r#"{advice}. A property such as "sasl.password" goes under [kafka.properties]"#);
    }
    advice
}

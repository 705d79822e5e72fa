//! A connector's settings, and the account of what became of each.

use std::collections::BTreeMap;
use std::fmt;

use outboxd_router::printable;

use crate::Error;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Translation {
    Translated,
    WithoutEffect,
    /// Not carried over, though records stay the same.
    Unsupported,
    /// Records would differ.
    Refused,
}

/// What became of one setting. It never holds the value, which may be a secret.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Finding {
    pub setting: String,
    pub verdict: Translation,
    pub detail: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Translation::Translated => "translated",
            Translation::WithoutEffect => "without effect",
            Translation::Unsupported | Translation::Refused => "unsupported",
        };
        let separator = if self.detail.is_empty() { "" } else { ": " };
        f.write_str(&printable(&format!("{verdict:15} {}{separator}{}", self.setting, self.detail)))
    }
}

pub(super) type Properties = BTreeMap<String, String>;

/// Reads the REST body with `name` and `config`, a bare JSON map, or Java properties.
pub(super) fn parse(text: &str, what: &str) -> Result<Properties, Error> {
    let unfit = |problem: String| Error::Unfit(format!("the {what} file {problem}"));
    // No property starts so, and JSON with a comment or a code fence above it gets JSON's error.
    if !text.trim_start().starts_with(['{', '[', '/', '`']) {
        // Kafka Connect takes these files as Latin-1, and editors save UTF-8, so either may be meant.
        let is_unclear = |line: &str| !line.is_ascii() && !line.trim_start().starts_with(['#', '!']);
        if let Some(index) = text.lines().position(is_unclear) {
            return Err(unfit(format!(
                "has a character outside ASCII at line {}, which Kafka Connect would read as Latin-1; \
                 write it as \\uXXXX, or give the settings as JSON",
                index + 1
            )));
        }
        let properties = java_properties::read(text.as_bytes()).map_err(|error| {
            unfit(format!("is not a valid .properties file at line {}", error.line_number().unwrap_or(1)))
        })?;
        return Ok(properties.into_iter().map(|(key, value)| (key, value.trim().into())).collect());
    }
    let json: serde_json::Value =
        serde_json::from_str(text).map_err(|error| unfit(format!("is not valid JSON: {error}")))?;
    let members = json.get("config").unwrap_or(&json).as_object();
    let members = members.ok_or_else(|| unfit("must hold one JSON object of settings".into()))?;
    let set = members.iter().filter(|(_, value)| !value.is_null());
    Ok(set
        .map(|(key, value)| (key.clone(), value.as_str().map_or(value.to_string(), |it| it.trim().into())))
        .collect())
}

#[derive(Default)]
pub(super) struct Settings {
    pub(super) connector: Properties,
    pub(super) worker: Properties,
    findings: BTreeMap<String, (Translation, String)>,
}

impl Settings {
    pub(super) fn new(connector: Properties, worker: Properties) -> Self {
        Self { connector, worker, ..Self::default() }
    }

    /// A connector setting, which now counts as translated.
    pub(super) fn take(&mut self, key: &str) -> Option<String> {
        let value = self.connector.get(key).cloned()?;
        self.note(key, Translation::Translated, "");
        Some(value)
    }

    pub(super) fn take_or(&mut self, key: &str, default: &str) -> String {
        self.take(key).filter(|value| !value.is_empty()).unwrap_or(default.into())
    }

    pub(super) fn take_flag(&mut self, key: &str) -> bool {
        self.take(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(super) fn take_list(&mut self, key: &str) -> Vec<String> {
        let list = self.take(key).unwrap_or_default();
        list.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
    }

    pub(super) fn take_from_worker(&mut self, key: &str) -> Option<String> {
        let value = self.worker.get(key).cloned()?;
        self.note(&format!("{key} (worker)"), Translation::Translated, "");
        Some(value)
    }

    /// Of several verdicts on one setting, the gravest stands.
    pub(super) fn note(&mut self, key: &str, verdict: Translation, detail: impl Into<String>) {
        let (known, text) = self.findings.entry(key.into()).or_insert((verdict, String::new()));
        if verdict > *known || (verdict == *known && text.is_empty()) {
            (*known, *text) = (verdict, detail.into());
        }
    }

    pub(super) fn refuse(&mut self, key: &str, detail: impl Into<String>) {
        self.note(key, Translation::Refused, detail);
    }

    /// The connector's settings that have no verdict yet.
    pub(super) fn unread(&self) -> Vec<(String, String)> {
        self.connector.clone().into_iter().filter(|(key, _)| !self.findings.contains_key(key)).collect()
    }

    pub(super) fn findings(&self) -> Vec<Finding> {
        let findings = self.findings.clone().into_iter();
        let mut findings: Vec<_> =
            findings.map(|(setting, (verdict, detail))| Finding { setting, verdict, detail }).collect();
        findings.sort_by_key(|finding| finding.verdict);
        findings
    }
}

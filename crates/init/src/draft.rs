//! A configuration file in the making, with the reason for each line.

use std::collections::BTreeSet;
use std::fmt;

use outboxd_router::printable;

/// A TOML value, already written out.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Value(String);

impl Value {
    /// Text to be taken literally, even if it holds `${`.
    pub fn text(text: impl AsRef<str>) -> Self {
        Self::expanded(text.as_ref().replace("${", "$${"))
    }

    /// Text whose `${NAME}` references are to be expanded.
    pub fn expanded(text: impl Into<String>) -> Self {
        Self(toml::Value::String(text.into()).to_string())
    }

    pub fn variable(name: &str) -> Self {
        Self::expanded(format!("${{{name}}}"))
    }

    /// A number or a boolean.
    pub(crate) fn bare(value: impl ToString) -> Self {
        Self(value.to_string())
    }

    pub(crate) fn pruning(column: &str) -> Self {
        Self::table([("column", Self::text(column)), ("after", Self::text("7d"))])
    }

    pub(crate) fn list(items: impl IntoIterator<Item = Self>) -> Self {
        Self(format!("[{}]", items.into_iter().map(|item| item.0).collect::<Vec<_>>().join(", ")))
    }

    pub(crate) fn table<K: AsRef<str>>(members: impl IntoIterator<Item = (K, Self)>) -> Self {
        let members =
            members.into_iter().map(|(name, value)| format!("{} = {}", key(name.as_ref()), value.0));
        Self(format!("{{ {} }}", members.collect::<Vec<_>>().join(", ")))
    }
}

fn key(name: &str) -> String {
    let bare = !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it));
    if bare { name.into() } else { serde_json::Value::from(name).to_string() }
}

#[derive(Debug, Clone, Default)]
pub struct Section {
    lines: Vec<Line>,
}

#[derive(Debug, Clone)]
struct Line {
    key: String,
    value: Value,
    comment: String,
    /// An inactive line is written as a comment, for the user to take up.
    active: bool,
}

impl Section {
    /// Adds a line, or replaces the one with this key.
    pub fn set(&mut self, key: &str, value: Value, comment: impl Into<String>) {
        self.put(Line { key: key.into(), value, comment: comment.into(), active: true });
    }

    pub(crate) fn suggest(&mut self, key: &str, value: Value, comment: &str) {
        self.put(Line { key: key.into(), value, comment: comment.into(), active: false });
    }

    pub(crate) fn suggest_pruning(&mut self, column: &str) {
        self.suggest("prune", Value::pruning(column), "to delete delivered rows after a while");
    }

    pub fn has(&self, key: &str) -> bool {
        self.lines.iter().any(|line| line.active && line.key == key)
    }

    pub(crate) fn remove(&mut self, key: &str) {
        self.lines.retain(|line| line.key != key);
    }

    fn put(&mut self, line: Line) {
        self.remove(&line.key);
        self.lines.push(line);
        // As the manual lists them.
        let known = outboxd_config::SECTIONS.iter().flat_map(|(_, keys)| keys.iter());
        self.lines.sort_by_key(|line| known.clone().position(|key| *key == line.key));
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in &self.lines {
            let setting =
                format!("{}{} = {}", if line.active { "" } else { "# " }, key(&line.key), line.value.0);
            match printable(&line.comment) {
                comment if comment.is_empty() => writeln!(f, "{setting}")?,
                comment if setting.len() <= 44 => writeln!(f, "{setting:44} # {comment}")?,
                comment => writeln!(f, "# {comment}\n{setting}")?,
            }
        }
        Ok(())
    }
}

/// Displays as the file.
#[derive(Debug, Clone, Default)]
pub struct Draft {
    pub top: Section,
    pub postgres: Section,
    pub kafka: Section,
    pub properties: Section,
    pub http: Section,
    pub outboxes: Vec<Section>,
}

impl Draft {
    /// The environment variables that the file refers to.
    pub(crate) fn variables(&self) -> BTreeSet<String> {
        let text = self.to_string().replace("$${", "");
        text.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0.into())).collect()
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# Written by `outboxd init`. docs/configuration.md explains every key.")?;
        write!(f, "{}\n[postgres]\n{}\n[kafka]\n{}", self.top, self.postgres, self.kafka)?;
        if !self.properties.lines.is_empty() {
            write!(f, "\n[kafka.properties]\n{}", self.properties)?;
        }
        if !self.http.lines.is_empty() {
            write!(f, "\n[http]\n{}", self.http)?;
        }
        self.outboxes.iter().try_for_each(|outbox| write!(f, "\n[[outbox]]\n{outbox}"))
    }
}

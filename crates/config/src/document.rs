//! Typed access to parsed TOML, with `${VAR}` expanded and every error placed on its line.
//!
//! Serde is not used because its errors quote values, and because header and member order matters.

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use toml::de::{DeTable, DeValue};

use crate::Error;
use crate::keys::{self, Keys};

pub(crate) struct Document<'d> {
    pub(crate) text: &'d str,
    pub(crate) origin: &'d Path,
    pub(crate) variable: &'d dyn Fn(&str) -> Option<String>,
}

impl Document<'_> {
    pub(crate) fn read<T>(&self, read: fn(Entry<'_>) -> Result<T, Error>) -> Result<T, Error> {
        let table = DeTable::parse(self.text).map_err(|error| {
            let at = error.span().map(|span| span.start);
            let line = at.and_then(|at| self.text.lines().nth(self.line(at) - 1));
            let hint = line.and_then(hint).map(|hint| format!(" ({hint})")).unwrap_or_default();
            self.error(at, format!("invalid TOML: {}{hint}", error.message()))
        })?;
        read(Entry {
            document: self,
            name: String::new(),
            at: None,
            value: &DeValue::Table(table.into_inner()),
        })
    }

    fn error(&self, at: Option<usize>, message: String) -> Error {
        Error { file: self.origin.into(), line: at.map(|at| self.line(at)), message }
    }

    fn line(&self, at: usize) -> usize {
        self.text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1
    }

    /// One pass, so that nothing inside a variable's value is expanded again.
    fn expand(&self, mut text: &str) -> Result<String, String> {
        const LITERAL: &str = "write $${ for a literal ${";
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once("${") {
            expanded += before;
            if before.ends_with('$') {
                expanded.push('{');
                text = after;
                continue;
            }
            let Some((name, rest)) = after.split_once('}').filter(|(name, _)| is_name(name)) else {
                return Err(format!("has a ${{ that does not start a ${{NAME}}; {LITERAL}"));
            };
            expanded += &(self.variable)(name)
                .ok_or(format!("needs environment variable {name}, which is not set"))?;
            text = rest;
        }
        Ok(expanded + text)
    }
}

/// The likely mistake in a line that is not TOML.
fn hint(line: &str) -> Option<String> {
    // Word processors and web pages put these in place of spaces and quotes.
    let typographic = ['\u{a0}', '\u{200b}', '‘', '’', '“', '”'];
    if let Some(found) = line.chars().find(|it| typographic.contains(it)) {
        return Some(format!("found U+{:04X}; use plain quotes and spaces", u32::from(found)));
    }
    match line.split_once('=')?.1.trim_start() {
        value if value.starts_with('$') => Some(r#"put a variable in quotes: "${NAME}""#.into()),
        value if value.starts_with('"') && value.contains('\\') => {
            Some("in single quotes, a backslash stands for itself".into())
        }
        _ => None,
    }
}

/// A value with its dotted name and its place in the file.
#[derive(Clone)]
pub(crate) struct Entry<'d> {
    pub(crate) document: &'d Document<'d>,
    name: String,
    at: Option<usize>,
    pub(crate) value: &'d DeValue<'d>,
}

impl<'d> Entry<'d> {
    pub(crate) fn error(&self, problem: impl Display) -> Error {
        let subject = if self.name.is_empty() { "the file".into() } else { format!("`{}`", self.name) };
        self.document.error(self.at, format!("{subject} {problem}"))
    }

    pub(crate) fn invalid(&self, cause: impl Display) -> Error {
        self.error(format_args!("is invalid: {cause}"))
    }

    pub(crate) fn expected(&self, wanted: &str) -> Error {
        self.error(format_args!("must be {wanted}"))
    }

    /// The members in the order they were written.
    pub(crate) fn members(&self) -> Result<Vec<(&'d str, Self)>, Error> {
        let table = self.value.as_table().ok_or_else(|| self.expected("a table"))?;
        let dot = if self.name.is_empty() { "" } else { "." };
        let mut members: Vec<(&str, Self)> = Vec::new();
        for (key, value) in table {
            let name = format!("{}{dot}{:.64}", self.name, key.get_ref().escape_debug().to_string());
            members.push((
                key.get_ref(),
                Self { name, at: Some(key.span().start), value: value.get_ref(), ..*self },
            ));
        }
        members.sort_by_key(|(_, member)| member.at);
        Ok(members)
    }

    pub(crate) fn section(&self, known: Keys) -> Result<Section<'d>, Error> {
        let members = self.members()?;
        if let Some((key, member)) = members.iter().find(|(key, _)| !known.contains(key)) {
            let message = format!("unknown key `{}`; {}", member.name, keys::advice(key, known));
            return Err(self.document.error(member.at, message));
        }
        Ok(Section { entry: self.clone(), members })
    }

    /// The items of an array. Any other value is a list of one.
    pub(crate) fn list<T>(&self, read: impl Fn(&Self) -> Result<T, Error>) -> Result<Vec<T>, Error> {
        let Some(items) = self.value.as_array() else { return Ok(vec![read(self)?]) };
        let item = |at, value| Self { at: Some(at), value, ..self.clone() };
        items.iter().map(|it| read(&item(it.span().start, it.get_ref()))).collect()
    }

    pub(crate) fn string(&self) -> Result<String, Error> {
        let text = self.value.as_str().ok_or_else(|| self.expected("a string in quotes"))?;
        let text = self.document.expand(text).map_err(|problem| self.error(problem))?;
        if text.contains('\0') { Err(self.error("holds a NUL character")) } else { Ok(text) }
    }

    /// A string that is not blank.
    pub(crate) fn text(&self) -> Result<String, Error> {
        let text = self.string()?;
        match self.value.as_str().unwrap_or_default().trim() {
            _ if !text.trim().is_empty() => Ok(text),
            "" => Err(self.error("is empty")),
            variable => Err(self.error(format_args!("is empty, since {variable:.64} is; give that a value"))),
        }
    }

    /// Where a server is. That usually comes from the environment, with the mistakes of shells and env files.
    pub(crate) fn address(&self) -> Result<String, Error> {
        match self.text()?.trim() {
            text if text.starts_with('$') => Err(self.error("starts with $; write a variable as ${NAME}")),
            text if text.starts_with(['"', '\'']) => {
                Err(self.error("starts with a quote, perhaps from an env file; remove the quotes there"))
            }
            text => Ok(text.into()),
        }
    }

    /// A string, number or boolean, as text.
    pub(crate) fn scalar(&self) -> Result<String, Error> {
        match self.value {
            DeValue::String(_) => self.string(),
            DeValue::Boolean(value) => Ok(value.to_string()),
            DeValue::Float(value) => Ok(value.as_str().trim_start_matches('+').into()),
            DeValue::Integer(value) => i128::from_str_radix(value.as_str(), value.radix())
                .map(|value| value.to_string())
                .map_err(|cause| self.invalid(cause)),
            _ => Err(self.expected("a string, a number or a boolean")),
        }
    }

    /// Parses a scalar, so that a number or a boolean can come from `${VAR}` too.
    pub(crate) fn parsed<T: FromStr>(&self, wanted: &str) -> Result<T, Error> {
        self.scalar()?.parse().map_err(|_| self.expected(wanted))
    }

    pub(crate) fn boolean(&self) -> Result<bool, Error> {
        self.parsed("true or false")
    }

    pub(crate) fn size(&self) -> Result<u64, Error> {
        self.parsed::<bytesize::ByteSize>(r#"a size such as "512MiB" or "2GiB""#).map(|size| size.as_u64())
    }

    pub(crate) fn duration(&self) -> Result<Duration, Error> {
        crate::parse_duration(&self.scalar()?).map_err(|cause| self.invalid(cause))
    }

    pub(crate) fn one_of<T: Clone>(&self, choices: &[(&str, T)]) -> Result<T, Error> {
        let text = self.scalar()?;
        let chosen = choices.iter().find(|(name, _)| *name == text).map(|(_, choice)| choice.clone());
        let names = || choices.iter().map(|(name, _)| format!("{name:?}")).collect::<Vec<_>>();
        chosen.ok_or_else(|| self.expected(&names().join(" or ")))
    }

    pub(crate) fn path(&self) -> Result<std::path::PathBuf, Error> {
        Ok(self.document.origin.parent().unwrap_or(Path::new("")).join(self.text()?))
    }
}

/// A table whose keys are all known.
pub(crate) struct Section<'d> {
    pub(crate) entry: Entry<'d>,
    members: Vec<(&'d str, Entry<'d>)>,
}

impl<'d> Section<'d> {
    pub(crate) fn get(&self, key: &str) -> Option<&Entry<'d>> {
        self.members.iter().find(|(name, _)| *name == key).map(|(_, entry)| entry)
    }

    pub(crate) fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Entry<'d>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.get(key).map(read).transpose()
    }

    pub(crate) fn required(&self, key: &str) -> Result<&Entry<'d>, Error> {
        self.get(key).ok_or_else(|| self.entry.error(format_args!("needs `{key}`")))
    }
}

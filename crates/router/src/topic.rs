//! Topic names: rewriting, legality and the allow-list.

use std::sync::{Arc, Mutex, PoisonError};

use regex::bytes::{CaptureLocations, Regex, RegexSet};

use crate::compile::Compiler;
use crate::expression::{Expression, Piece};
use crate::template::Part;
use crate::{Mapping, MappingError, Scratch, Template, TemplateError};

const LEGAL: &str = "a topic name is 1 to 249 letters, digits, dots, underscores and hyphens";

/// Whether Kafka accepts `name` for a topic.
pub fn is_legal_topic(name: &[u8]) -> bool {
    (1..=249).contains(&name.len()) && !matches!(name, b"." | b"..") && name.iter().all(is_legal_byte)
}

fn is_legal_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-')
}

/// Replaces a topic that matches a pattern as a whole, and leaves any other as it is.
#[derive(Debug, Clone)]
pub struct Rewrite {
    pattern: Regex,
    replacement: Vec<Replacement>,
    /// Kept so that matching allocates nothing.
    groups: Arc<Mutex<CaptureLocations>>,
}

#[derive(Debug, Clone)]
enum Replacement {
    Text(String),
    Group(usize),
}

impl Rewrite {
    /// The replacement's placeholders name the pattern's groups: `{1}`, `{domain}`.
    pub fn new(pattern: &str, replacement: &Template) -> Result<Self, TemplateError> {
        // Alone first, since wrapping could balance a stray parenthesis.
        let pattern = Regex::new(pattern).and_then(|_| Regex::new(&format!(r"\A(?:{pattern})\z"))).map_err(
            |error| {
                let message = error.to_string();
                TemplateError::Pattern(
                    message.lines().last().unwrap_or_default().trim_start_matches("error: ").into(),
                )
            },
        )?;
        let group = |name: &str| {
            let numbered = name.parse().ok().filter(|index| *index < pattern.captures_len());
            numbered.or_else(|| pattern.capture_names().position(|known| known == Some(name)))
        };
        let replacement = replacement.parts.iter().map(|part| match part {
            Part::Text(text) => Ok(Replacement::Text(text.clone())),
            Part::Field(field) if !field.path.is_empty() || !field.filters.is_empty() => {
                Err(TemplateError::Malformed)
            }
            Part::Field(field) => group(&field.column)
                .map(Replacement::Group)
                .ok_or(TemplateError::UnknownGroup(field.column.clone())),
        });
        let replacement = replacement.collect::<Result<_, _>>()?;
        Ok(Self { groups: Arc::new(Mutex::new(pattern.capture_locations())), pattern, replacement })
    }

    fn apply<'a>(&self, topic: Piece<'a>, scratch: &mut Scratch) -> Piece<'a> {
        let Scratch { out, spare, .. } = scratch;
        let name = topic.resolve(out);
        let mut groups = self.groups.lock().unwrap_or_else(PoisonError::into_inner);
        if self.pattern.captures_read(&mut groups, name).is_none() {
            return topic;
        }
        spare.clear();
        for part in &self.replacement {
            spare.extend_from_slice(match part {
                Replacement::Text(text) => text.as_bytes(),
                Replacement::Group(index) => groups.get(*index).map_or(&[], |(start, end)| &name[start..end]),
            });
        }
        Piece::append(spare, out)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct TopicRule {
    name: Expression,
    rewrite: Option<Rewrite>,
    allowed: Option<RegexSet>,
    /// The topic, where it does not depend on the row.
    pub(crate) fixed: Option<String>,
}

impl TopicRule {
    pub(crate) fn compile(mapping: &Mapping, compiler: Compiler<'_>) -> Result<Self, MappingError> {
        let illegal =
            |part: &Part| matches!(part, Part::Text(text) if !text.as_bytes().iter().all(is_legal_byte));
        if mapping.topic_rewrite.is_none() && mapping.topic.parts.iter().any(illegal) {
            return Err(compiler.invalid(format!("can never be legal: {LEGAL}")));
        }
        let allowed = mapping.allowed_topics.as_ref().map(|names| {
            RegexSet::new(
                names.iter().map(|name| format!(r"\A{}\z", regex::escape(name).replace(r"\*", ".*"))),
            )
            .map_err(|_| Compiler { setting: "allowed_topics", ..compiler }.invalid("is too long"))
        });
        let mut rule = Self {
            name: compiler.required(&mapping.topic)?,
            rewrite: mapping.topic_rewrite.clone(),
            allowed: allowed.transpose()?,
            fixed: None,
        };
        if mapping.topic.fields().next().is_none() {
            let mut scratch = Scratch::default();
            let name = rule
                .evaluate(&[], &mut scratch)
                .map_err(|reason| compiler.invalid(format!("is unusable: {reason}")))?;
            rule.fixed = Some(String::from_utf8_lossy(name.resolve(&scratch.out)).into_owned());
        }
        Ok(rule)
    }

    /// Gives a legal and allowed name.
    pub(crate) fn evaluate<'a>(
        &'a self,
        row: &[Option<&'a [u8]>],
        scratch: &mut Scratch,
    ) -> Result<Piece<'a>, String> {
        if let Some(name) = &self.fixed {
            return Ok(Piece::Borrowed(name.as_bytes()));
        }
        let mut topic = self.name.evaluate(row, scratch)?.unwrap_or(Piece::Borrowed(b""));
        if let Some(rewrite) = &self.rewrite {
            topic = rewrite.apply(topic, scratch);
        }
        let name = topic.resolve(&scratch.out);
        if !is_legal_topic(name) {
            // Not quoted: a mistaken mapping may have put a payload here.
            return Err(format!("the name is not legal: {LEGAL}"));
        }
        if self.allowed.as_ref().is_some_and(|allowed| !allowed.is_match(name)) {
            return Err(format!("{} is not in allowed_topics", name.escape_ascii()));
        }
        Ok(topic)
    }
}

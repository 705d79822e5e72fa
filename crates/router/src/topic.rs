//! Topic names: their legality and the allow-list.

use regex::bytes::RegexSet;

use crate::compile::Compiler;
use crate::expression::{Expression, Piece};
use crate::template::Part;
use crate::{Mapping, MappingError, Rewrite, Scratch};

const LEGAL: &str = "a topic name is 1 to 249 letters, digits, dots, underscores and hyphens";

/// Whether Kafka accepts `name` for a topic.
pub fn is_legal_topic(name: &[u8]) -> bool {
    (1..=249).contains(&name.len()) && !matches!(name, b"." | b"..") && name.iter().all(is_legal_byte)
}

fn is_legal_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-')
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

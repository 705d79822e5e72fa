//! Renames topics by a pattern.

use std::sync::Arc;

use parking_lot::Mutex;
use regex::bytes::{CaptureLocations, Regex};

use crate::expression::Piece;
use crate::template::Part;
use crate::{Scratch, Template, TemplateError};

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

    pub(crate) fn apply<'a>(&self, topic: Piece<'a>, scratch: &mut Scratch) -> Piece<'a> {
        let Scratch { out, spare, .. } = scratch;
        let name = topic.resolve(out);
        let mut groups = self.groups.lock();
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

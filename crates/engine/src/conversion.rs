//! Routes the events of a database that is not UTF8, and refuses those that have no UTF-8 form.

use outboxd_decoder::Encoding;
use outboxd_router::{Column, Record, Router, Row, Scratch, Unroutable};

/// A table's values were converted as they were read, and those that could not be are marked. A message's
/// content is converted only here, so that a parked one can still be sent as bytes.
pub struct Conversion {
    pub encoding: Encoding,
    pub content: Content,
}

/// What a message holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// The event is a table's row.
    Absent,
    Text,
    Bytes,
}

impl Conversion {
    #[cold]
    pub(crate) fn route<'a>(
        &self,
        router: &'a Router,
        columns: &[Column],
        row: &[Option<&'a [u8]>],
        scratch: &'a mut Scratch,
        converted: &'a mut String,
    ) -> Result<Option<Record<'a>>, Unroutable> {
        let (mut row, name): (Row<'a>, _) = (row.iter().copied().collect(), &self.encoding.name);
        let values = if self.content == Content::Absent { &row[..] } else { &row[..row.len().min(1)] };
        let marked = values.iter().position(|value| value.is_some_and(Encoding::is_unconvertible));
        let mut fault = marked.and_then(|index| columns.get(index)).map(|column| {
            format!(
                "column {:?} holds a byte that has no UTF-8 form in encoding {name}; write the event again with \
                 valid text, and drop this one",
                column.name
            )
        });
        if let (Content::Text, [_prefix, Some(content)]) = (self.content, &mut row[..]) {
            // Postgres's text never holds a zero.
            match self.encoding.decode(content).filter(|text| !text.contains('\0')) {
                Some(text) => {
                    *converted = text.into_owned();
                    *content = converted.as_bytes();
                }
                None => {
                    fault = Some(format!(
                        "the message holds a byte that has no UTF-8 form as text in encoding {name}; if these messages \
                         are bytes, set binary = true and retry, or else emit it again with valid text and drop this one"
                    ));
                }
            }
        }
        // The row is routed all the same, since a parked event holds back its topic and key.
        let refusal = match (router.route(&row, scratch), fault) {
            (Ok(Some(Record { id, topic, key, .. })), Some(reason)) => {
                Unroutable { reason, id: Some(id.into()), topic: Some(topic.into()), key: key.map(Vec::from) }
            }
            (Err(unroutable), fault) => {
                Unroutable { reason: fault.unwrap_or(unroutable.reason), ..unroutable }
            }
            (routed, _) => return routed,
        };
        // The reason is stored in the database, whose encoding may lack a character that it quotes.
        let ascii = |it: char| if it.is_ascii() { it.to_string() } else { it.escape_unicode().to_string() };
        Err(Unroutable { reason: refusal.reason.chars().map(ascii).collect(), ..refusal })
    }
}

//! Which column holds the payload.

use outboxd_router::Kind;

use super::HEADERS;
use crate::{Column, Table};

/// Names that mean the payload, likeliest first.
pub(super) const NAMES: &[&str] = &[
    "payload",
    "eventpayload",
    "messagepayload",
    "kafkavalue",
    "serializedevent",
    "contentjson",
    "eventdata",
    "eventbody",
    "messagebody",
];
/// Names that tables also use for other things, such as an amount or the text of an error.
const VAGUE_NAMES: &[&str] = &["value", "body", "content", "data", "message"];
/// A word in the name of a JSON column that is not the payload.
const OTHER_JSON: &[&str] = &["header", "metadata", "option", "propert", "error", "trac"];

/// The columns that may be the payload, likeliest first. It is a safe guess only if there is one.
pub(super) fn candidates(table: &Table) -> Vec<&Column> {
    if let Some(column) = table.find(NAMES) {
        return vec![column];
    }
    let is_other = |word: &str| HEADERS.contains(&word) || OTHER_JSON.iter().any(|it| word.contains(it));
    let is_document = |column: &&Column| {
        let word = column.word();
        word.ends_with("payload") || (column.kind() == Kind::Json && !is_other(&word))
    };
    let mut documents: Vec<_> = table.columns.iter().filter(is_document).collect();
    match table.find(VAGUE_NAMES) {
        Some(named) if matches!(named.kind(), Kind::Json | Kind::Bytes) => return vec![named],
        named => documents.extend(named),
    }
    documents
}

//! Where a table is partitioned by its marker, marking moves the row, and the log shows that as an
//! insert. The statement therefore writes notices to the log, by which the feed tells a moved row from an
//! event that a trigger has inserted meanwhile:
//!
//! ```text
//! "each"   insert   insert   "row 1f0c 77ab"   insert   "row 90d2 77ab"   "moved 2"
//! opens    event    moved                      moved                      closes
//! ```
//!
//! Postgres evaluates `RETURNING` straight after it has written a row, so the notice from there follows the
//! moved row with nothing between. The notice lists digests of the row's values, because a publication's
//! row filter may have left the moved row out, and the insert before the notice is then an event.

use std::sync::Arc;

use outboxd_base::Result;
use outboxd_connect::quote_ident;
use outboxd_decoder::Lsn;
use outboxd_engine::OwnedEvent;
use sha2::{Digest, Sha256};

use crate::catalog::{Generated, Table};

/// The prefix of every notice.
pub(crate) const NOTICE: &str = "outboxd:marking";

/// A condition that always holds, and writes the opening notice once, before any row passes it.
pub(super) fn opening() -> String {
    format!("(SELECT pg_logical_emit_message(true, '{NOTICE}', 'each'::text)) IS NOT NULL")
}

/// An item for `RETURNING` that writes a notice if the row has left the partition `origin`.
pub(super) fn each_row(table: &Table, origin: &str) -> String {
    let name = &table.name;
    let logged =
        table.attributes.iter().filter(|it| !it.is_dropped && it.generated != Some(Generated::Virtual));
    let digests = logged.map(|attribute| {
        let value = format!("convert_to(concat({name}.{}), 'UTF8')", quote_ident(&attribute.column.name));
        format!(" || ' ' || left(encode(sha256({value}), 'hex'), 16)")
    });
    format!(
        "CASE WHEN {name}.tableoid <> {origin} THEN pg_logical_emit_message(true, '{NOTICE}', 'row'{}) END",
        digests.collect::<String>()
    )
}

/// Like [`opening`], for the closing notice, which is written once all of `changed` have moved.
pub(super) fn closing(changed: &str) -> String {
    format!(
        "(SELECT pg_logical_emit_message(true, '{NOTICE}', 'moved ' || count(*)) FROM {changed}) IS NOT NULL"
    )
}

/// What a notice says about the inserts around it.
pub(crate) enum Notice<'a> {
    /// Each moved row will be followed by a [`Self::Row`].
    Opening,
    /// The digests of the row that has just been moved.
    Row(&'a str),
    Closing,
    /// Version 0.1 gave only the table's OID or name. All of its rows before the closing notice count as moved.
    Table(&'a str),
}

impl<'a> Notice<'a> {
    pub(crate) fn parse(content: &'a [u8]) -> Self {
        let content = str::from_utf8(content).unwrap_or_default();
        match content.split_once(' ').unwrap_or((content, "")) {
            ("each", _) => Self::Opening,
            ("row", digests) => Self::Row(digests),
            ("moved", _) => Self::Closing,
            _ => Self::Table(content),
        }
    }
}

/// The moves of the marking statement that the feed is reading.
pub(crate) struct Moves {
    pub(crate) commit_lsn: Lsn,
    /// The outbox that a [`Notice::Table`] named.
    pub(crate) whole_outbox: Option<Arc<str>>,
}

/// Whether this is the row that a [`Notice::Row`] describes. The publication may send only some columns.
pub(crate) fn is_among(row: &OwnedEvent, digests: &str) -> Result<bool> {
    let is_listed = |value| digests.contains(&hex::encode(&Sha256::digest(value)[..8]));
    Ok(row.event()?.row.into_iter().flatten().all(is_listed))
}

//! Which of a database's tables may be its outbox.

use super::{marker, payload};
use crate::Table;

/// The tables that have an outbox's name and a payload. If there is only one, it is the outbox.
pub(crate) fn likely_outboxes(tables: &[Table]) -> Vec<&str> {
    // Libraries keep locks and cursors in tables of similar names.
    let has_content =
        |table: &Table| !payload::candidates(table).is_empty() || table.name.ends_with(".outbox");
    names(tables, |table| has_outbox_name(table) && has_content(table))
}

/// The tables beside which a new outbox must not be created unasked.
pub(crate) fn possible_outboxes(tables: &[Table]) -> Vec<&str> {
    names(tables, |table| has_outbox_name(table) || has_outbox_columns(table))
}

fn names(tables: &[Table], is_wanted: impl Fn(&Table) -> bool) -> Vec<&str> {
    tables.iter().filter(|table| is_wanted(table)).map(|table| table.name.as_str()).collect()
}

fn has_outbox_name(table: &Table) -> bool {
    let name = table.name.to_lowercase().replace(['"', '_'], "");
    name.contains("outbox")
        || [".eventpublication", "eventuate.message", "cap.published"].iter().any(|it| name.ends_with(it))
}

/// A payload, and a sign that the rows are events on their way somewhere.
fn has_outbox_columns(table: &Table) -> bool {
    let is_addressed = table.find(&["topic", "kafkatopic", "destinationtopic", "aggregateid"]).is_some();
    let is_event = table.find(&["eventtype", "messagetype", "eventname"]).is_some();
    let is_marked = table.columns.iter().any(|column| {
        (marker::marks_sending(column) && (is_event || table.find(payload::NAMES).is_some()))
            || (marker::is_status(column) && is_event)
    });
    !payload::candidates(table).is_empty() && (is_addressed || is_marked)
}

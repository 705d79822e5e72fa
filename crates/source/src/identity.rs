//! Tells whether a row of a table, of the log or among the parked events is one and the same event.

use std::hash::Hash;

use outboxd_engine::Event;
use outboxd_router::{Scratch, Unroutable};
use xxhash_rust::xxh3::Xxh3Default;

use crate::Outbox;

pub type Identity = [u8; 16];

/// Goes by the record, because rows are marked and keys can be used again. `None` if the row gives no event.
pub fn of_event(Event { shape, row, .. }: &Event<'_>, scratch: &mut Scratch) -> Option<Identity> {
    match shape.router.route(row, scratch) {
        Ok(record) => record.map(|it| digest((&shape.outbox, it.id, it.topic, it.key, it.value))),
        Err(Unroutable { id, topic, key, .. }) => Some(digest((&shape.outbox, id, topic, key))),
    }
}

/// For a row that does not fit the mapping. `None` if the table has no key, or the row lacks it.
pub fn of_key(outbox: &Outbox, Event { shape, row, .. }: &Event<'_>) -> Option<Identity> {
    let key = &outbox.table.as_ref().filter(|table| !table.key.is_empty())?.key;
    let value = |name: &String| *row.get(shape.columns.iter().position(|column| column.name == *name)?)?;
    Some(digest((&outbox.name, key.iter().map(value).collect::<Option<Vec<_>>>()?)))
}

fn digest(parts: impl Hash) -> Identity {
    let mut hasher = Xxh3Default::new();
    parts.hash(&mut hasher);
    hasher.digest128().to_be_bytes()
}

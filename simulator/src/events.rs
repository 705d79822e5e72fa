//! The rows that the application writes. An event is known by its number, which follows commit order.

use std::sync::Arc;

use outboxd_engine::{Event, Place, RowKey, Shape};
use outboxd_router::{Accepted, Column, Content, Mapping, Template};

pub(crate) type Id = usize;

/// No topic can have this name, so such an event is parked without one.
pub(crate) const ILLEGAL_TOPIC: &str = "no such name";
pub(crate) static PAYLOAD: [u8; 1 << 20] = [b'x'; 1 << 20];
const TEXT: u32 = 25;

pub(crate) struct Row {
    id: String,
    pub(crate) topic: &'static str,
    pub(crate) key: Option<&'static str>,
    pub(crate) size: usize,
    /// The mapping's filter leaves it out.
    pub(crate) is_filtered: bool,
    /// The broker refuses it for a reason that no metadata shows, until someone mends that.
    pub(crate) is_poison: bool,
    /// It is not due at its commit, so only a sweep sends it.
    pub(crate) is_scheduled: bool,
}

impl Row {
    pub(crate) fn new(id: Id, topic: &'static str, key: Option<&'static str>, size: usize) -> Self {
        Self {
            id: id.to_string(),
            topic,
            key,
            size,
            is_filtered: false,
            is_poison: false,
            is_scheduled: false,
        }
    }

    pub(crate) fn event<'a>(&'a self, shape: &'a Arc<Shape>, place: Place) -> Event<'a> {
        let kind = if self.is_filtered { "draft" } else { "event" };
        let texts = [Some(self.id.as_str()), Some(kind), Some(self.topic), self.key];
        let row = texts.into_iter().map(|text| text.map(str::as_bytes)).chain([Some(&PAYLOAD[..self.size])]);
        Event { shape, row: row.collect(), place }
    }
}

/// Reads an `id` column or header.
pub(crate) fn parse_id(text: Option<&[u8]>) -> Option<Id> {
    str::from_utf8(text?).ok()?.parse().ok()
}

/// The outbox, routed by the real router.
pub(crate) fn shape(marks: bool) -> Arc<Shape> {
    let column = |name: &str| Column { name: name.to_owned(), type_oid: TEXT };
    let columns = Arc::<[_]>::from(["id", "kind", "topic", "key", "payload"].map(column));
    let mapping = Mapping {
        key: Some(Content::Template(Template::column("key"))),
        filter: [("kind".to_owned(), Accepted { values: vec!["event".into()], ..Accepted::default() })]
            .into(),
        ..Mapping::new(Template::column("topic"))
    };
    let (outbox, router) = (Arc::<str>::from("outbox"), mapping.compile(&columns).expect("the mapping fits"));
    let key = RowKey { outbox: outbox.clone(), layout: columns.clone(), indexes: vec![0], is_unique: true };
    Arc::new(Shape { outbox, columns, router, key: Some(Arc::new(key)), marks, conversion: None })
}

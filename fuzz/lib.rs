//! Reaches the router's parsers, which are private, through a mapping of one column, `c`.

use outboxd_router::{Column, Content, Mapping, Router, Scratch, Template};

pub const TEXT: u32 = 25;
pub const TEXT_ARRAY: u32 = 1009;
/// bool, bytea, int8, text, float8, text[], date, timestamptz, numeric[], numeric and jsonb.
pub const TYPES: [u32; 11] = [16, 17, 20, TEXT, 701, TEXT_ARRAY, 1082, 1184, 1231, 1700, 3802];

pub fn mapping(value: Template) -> Mapping {
    Mapping { value: Content::Template(value), ..Mapping::new("topic".parse().unwrap()) }
}

pub fn compile(mapping: &Mapping, type_oid: u32) -> Option<Router> {
    mapping.compile(&[Column { name: "c".into(), type_oid }]).ok()
}

/// The record's value, unless that is null or the row gives no record.
pub fn render(router: &Router, column: &[u8]) -> Option<Vec<u8>> {
    router.route(&[Some(column)], &mut Scratch::default()).ok()??.value.map(Vec::from)
}

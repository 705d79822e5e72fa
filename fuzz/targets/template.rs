//! A template on the first line, applied to the rest as a column of each type.

#![no_main]

use outboxd_fuzz::{TYPES, compile, mapping, render};
use outboxd_router::Template;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (template, column) = text.split_once('\n').unwrap_or((text, ""));
    let escaped = Template::escape(template).parse().expect("escaped text is a template");
    assert_eq!(Template::columns(&escaped).count(), 0);
    // Each filter may double its input.
    if template.matches('|').count() > 8 {
        return;
    }
    for template in [template.to_owned(), format!("{{c{template}}}")] {
        let Ok(mapping) = template.parse().map(mapping) else { continue };
        for router in TYPES.iter().filter_map(|type_oid| compile(&mapping, *type_oid)) {
            render(&router, column.as_bytes());
        }
    }
});

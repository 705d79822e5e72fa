//! The JSON scanner, against serde_json.

#![no_main]

use std::sync::LazyLock;

use outboxd_fuzz::{TEXT, compile, mapping, render};
use outboxd_router::{HeadersFrom, Router, Template};
use serde_json::Value;

static ROUTERS: LazyLock<[Router; 5]> = LazyLock::new(|| {
    ["{c|compact}", "{c.a.0|json}", "{c.a}", "{c|expand}", "{c}"].map(|template| {
        let mut mapping = mapping(template.parse().unwrap());
        mapping.headers_from = (template == "{c}").then(|| HeadersFrom::Object(Template::column("c")));
        compile(&mapping, TEXT).unwrap()
    })
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [compact, path, ..] = ROUTERS.each_ref().map(|router| render(router, text.as_bytes()));
    let parse = |bytes: Option<Vec<u8>>| serde_json::from_slice::<Value>(&bytes?).ok();
    match serde_json::from_str::<Value>(text) {
        Ok(document) => {
            let element = document.get("a").and_then(|a| a.get(0).or(a.get("0")));
            assert_eq!(parse(path).unwrap_or_default(), element.cloned().unwrap_or_default());
            assert_eq!(parse(compact), Some(document));
        }
        // serde_json also refuses valid JSON: deep nesting, huge numbers and lone surrogates.
        Err(_) => assert!(compact.is_none() || serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()),
    }
});

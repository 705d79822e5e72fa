//! Postgres's text form of arrays: any input is safe, and a well-formed one reads back.

#![no_main]

use std::sync::LazyLock;

use outboxd_fuzz::{TEXT_ARRAY, compile, mapping};
use outboxd_router::{HeadersFrom, Router, Scratch};

static ROUTER: LazyLock<Router> = LazyLock::new(|| {
    let mut mapping = mapping("{c|json}".parse().unwrap());
    mapping.headers_from = Some(HeadersFrom::Arrays { names: "c".into(), values: "c".into() });
    compile(&mapping, TEXT_ARRAY).unwrap()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut scratch = Scratch::default();
    let _ = ROUTER.route(&[Some(text.as_bytes())], &mut scratch);

    let elements: Vec<_> = text.split('\n').map(|element| format!("x{element}")).collect();
    let quote = |element: &String| format!("\"{}\"", element.replace('\\', r"\\").replace('"', "\\\""));
    let array = format!("{{{}}}", elements.iter().map(quote).collect::<Vec<_>>().join(","));
    let row = [Some(array.as_bytes())];
    if let Ok(Some(record)) = ROUTER.route(&row, &mut scratch) {
        let headers = record.headers.iter().filter(|(name, _)| name.starts_with('x'));
        assert!(headers.copied().eq(elements.iter().map(|it| (it.as_str(), Some(it.as_bytes())))));
    }
});

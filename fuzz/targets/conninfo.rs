//! Connection URLs and keyword strings. They are parsed, and never dialled.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    for prefix in ["", "postgres://"] {
        let _ = outboxd_connect::Database::parse_with(&format!("{prefix}{text}"), |_| None);
    }
});

//! `outboxd.toml`: whole files, and the keys of an `[[outbox]]`. Loading opens no file and runs no command.

#![no_main]

use std::path::Path;

use outboxd_config::Config;

const START: &str =
    "postgres.url = 'dbname=db'\nkafka.brokers = 'broker'\n[[outbox]]\ntable = 't'\ntopic = 't'\n";

libfuzzer_sys::fuzz_target!(|text: &str| {
    let variable = |name: &str| (name == "A").then(|| "1".to_owned());
    for text in [text, &format!("{START}{text}")] {
        let _ = Config::parse_with(text, Path::new("outboxd.toml"), &variable);
    }
});

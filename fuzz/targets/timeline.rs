//! Timeline history files, and the positions in them.

#![no_main]

use outboxd_decoder::{History, Lsn};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(history) = History::parse(5, text) {
        assert!(history.shared_until(history.timeline_at(Lsn(0x100))).is_some());
    }
    if let Ok(lsn) = text.parse::<Lsn>() {
        assert_eq!(lsn.to_string().parse::<Lsn>().ok(), Some(lsn));
    }
});

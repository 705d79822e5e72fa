//! Replication messages, the pgoutput messages inside them, and stored tuples.

#![no_main]

use outboxd_decoder::pgoutput::Message;
use outboxd_decoder::wire::ServerMessage;
use outboxd_decoder::{Sequencer, tuple};

libfuzzer_sys::fuzz_target!(|frames: Vec<&[u8]>| {
    let mut sequencer = Sequencer::default();
    for frame in frames {
        let data = match ServerMessage::parse(frame) {
            Ok(ServerMessage::XLogData { data, .. }) => data,
            _ => frame,
        };
        if let Ok(message) = Message::parse(data) {
            let _ = sequencer.handle_message(message);
        }
        let (mut rest, mut encoded) = (frame, Vec::new());
        if let Ok(values) = tuple::decode(&mut rest) {
            tuple::encode(values.into_iter(), &mut encoded);
            assert_eq!([&encoded, rest].concat(), frame);
        }
    }
});

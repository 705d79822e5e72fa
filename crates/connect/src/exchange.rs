//! Follows the bytes of an SQL connection, to know whether the server owes an answer. Pure.
//!
//! `tokio-postgres` does not tell. But the protocol ends each request with a Sync or a Query message, and
//! each answer with ReadyForQuery, so it is enough to count those.

use tokio::time::Instant;

#[derive(Debug, Default)]
pub(crate) struct Exchange {
    sent: Tags,
    received: Tags,
    unanswered: usize,
    /// False while our own side is too slow to take what has arrived.
    is_reading: bool,
    last_moved: Option<Instant>,
}

impl Exchange {
    pub(crate) fn handle_sent(&mut self, bytes: &[u8], now: Instant) {
        self.last_moved = Some(now);
        self.sent.scan(bytes, |tag| self.unanswered += usize::from(matches!(tag, b'S' | b'Q')));
    }

    pub(crate) fn handle_received(&mut self, bytes: &[u8], now: Instant) {
        (self.last_moved, self.is_reading) = (Some(now), false);
        // After CopyInResponse the server ignores the Sync that was sent with the COPY, and waits for data.
        self.received.scan(bytes, |tag| {
            self.unanswered = self.unanswered.saturating_sub(usize::from(matches!(tag, b'Z' | b'G')));
        });
    }

    /// Records that a read found nothing, and waits for the socket.
    pub(crate) fn handle_blocked_read(&mut self) {
        self.is_reading = true;
    }

    pub(crate) fn silent_since(&self) -> Option<Instant> {
        let is_waiting = self.unanswered > 0 || self.sent.is_inside_message();
        self.last_moved.filter(|_| is_waiting && self.is_reading)
    }
}

/// Finds the tag of each message in a stream that arrives in pieces of any size.
#[derive(Debug, Default)]
struct Tags {
    header: [u8; 5],
    header_length: usize,
    body_left: usize,
}

impl Tags {
    fn scan(&mut self, mut bytes: &[u8], mut found: impl FnMut(u8)) {
        while let Some((&byte, rest)) = bytes.split_first() {
            if self.body_left > 0 {
                let skipped = self.body_left.min(bytes.len());
                (self.body_left, bytes) = (self.body_left - skipped, &bytes[skipped..]);
                continue;
            }
            self.header[self.header_length] = byte;
            (self.header_length, bytes) = ((self.header_length + 1) % self.header.len(), rest);
            if self.header_length == 0 {
                let [tag, length @ ..] = self.header;
                self.body_left = (u32::from_be_bytes(length) as usize).saturating_sub(length.len());
                found(tag);
            }
        }
    }

    fn is_inside_message(&self) -> bool {
        self.header_length > 0 || self.body_left > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(tags: &str) -> Vec<u8> {
        tags.bytes().flat_map(|tag| [tag, 0, 0, 0, 6, b'S', b'Z']).collect()
    }

    #[test]
    fn an_answer_is_owed_until_each_request_has_one_however_the_bytes_are_split() {
        let steps = [
            ("CSPBES", "3Z", true),
            ("", "12D", true),
            ("", "CZ", false),
            ("BES", "2G", false),
            ("dcS", "", true),
            ("", "CZ", false),
        ];
        for piece in 1..20 {
            let now = Instant::now();
            let mut exchange = Exchange::default();
            for (sent, received, is_owed) in steps {
                messages(sent).chunks(piece).for_each(|bytes| exchange.handle_sent(bytes, now));
                messages(received).chunks(piece).for_each(|bytes| exchange.handle_received(bytes, now));
                exchange.handle_blocked_read();
                assert_eq!(exchange.silent_since().is_some(), is_owed, "after {sent} and {received}");
            }
        }
    }

    #[test]
    fn a_client_that_does_not_take_its_rows_is_not_waiting() {
        let now = Instant::now();
        let mut exchange = Exchange::default();
        exchange.handle_sent(&messages("Q"), now);
        exchange.handle_received(&messages("TD"), now);
        assert_eq!(exchange.silent_since(), None);
    }
}

//! Gives each event its place in commit order, and says which positions lie between transactions.

use crate::pgoutput::{Begin, Message, Relation};
use crate::tuple::Tuple;
use crate::{Lsn, Malformed};

/// Where an event stands in the log. The same on every reading of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Origin {
    pub commit_lsn: Lsn,
    /// Counts the transaction's inserts and messages from zero, wanted or not.
    pub ordinal: u32,
    pub xid: u32,
    /// Microseconds since the Unix epoch.
    pub committed_at: i64,
}

#[derive(Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "inserts are the common case and must not allocate")]
pub enum Change<'a> {
    Relation(Relation),
    Insert {
        relation: u32,
        tuple: Tuple<'a>,
        origin: Origin,
    },
    Message {
        prefix: &'a [u8],
        content: &'a [u8],
        origin: Origin,
    },
    /// Every transaction whose commit LSN is below this one has been passed on whole.
    Reached(Lsn),
    /// A message with no bearing on events or positions.
    Nothing,
}

/// Feed it every message and keepalive of one stream, in order.
#[derive(Debug, Default)]
pub struct Sequencer {
    next: Option<Origin>,
}

impl Sequencer {
    #[inline]
    pub fn handle_message<'a>(&mut self, message: Message<'a>) -> Result<Change<'a>, Malformed> {
        Ok(match message {
            Message::Insert { relation, tuple } => Change::Insert { relation, tuple, origin: self.count()? },
            Message::Emitted { transactional: true, prefix, content } => {
                Change::Message { prefix, content, origin: self.count()? }
            }
            Message::Begin(Begin { commit_lsn, committed_at, xid }) => {
                if self.next.replace(Origin { commit_lsn, ordinal: 0, xid, committed_at }).is_some() {
                    return Err(Malformed("Begin inside a transaction"));
                }
                Change::Nothing
            }
            Message::Commit { end_lsn } => {
                self.next.take().ok_or(Malformed("Commit outside a transaction"))?;
                Change::Reached(end_lsn)
            }
            Message::Relation(relation) => Change::Relation(relation),
            // A non-transactional message arrives even if its transaction rolled back.
            Message::Emitted { transactional: false, .. } | Message::Other => Change::Nothing,
        })
    }

    /// A keepalive inside a transaction says nothing about that transaction's remaining rows.
    pub fn handle_keepalive<'a>(&self, wal_end: Lsn) -> Change<'a> {
        if self.next.is_none() { Change::Reached(wal_end) } else { Change::Nothing }
    }

    /// When the transaction being read committed.
    pub fn committed_at(&self) -> Option<i64> {
        self.next.map(|origin| origin.committed_at)
    }

    #[inline]
    fn count(&mut self) -> Result<Origin, Malformed> {
        let next = self.next.as_mut().ok_or(Malformed("event outside a transaction"))?;
        let origin = *next;
        next.ordinal = next.ordinal.checked_add(1).ok_or(Malformed("over 2^32 events in a transaction"))?;
        Ok(origin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BEGIN: Begin = Begin { commit_lsn: Lsn(100), committed_at: 0, xid: 1 };

    fn emitted(transactional: bool) -> Message<'static> {
        Message::Emitted { transactional, prefix: b"p", content: b"" }
    }

    #[test]
    fn keepalives_count_only_between_transactions() {
        let mut sequencer = Sequencer::default();
        assert_eq!(sequencer.handle_keepalive(Lsn(90)), Change::Reached(Lsn(90)));
        sequencer.handle_message(Message::Begin(BEGIN)).unwrap();
        assert_eq!(sequencer.handle_keepalive(Lsn(100)), Change::Nothing);
        let commit = sequencer.handle_message(Message::Commit { end_lsn: Lsn(110) });
        assert_eq!(commit, Ok(Change::Reached(Lsn(110))));
    }

    #[test]
    fn inserts_and_transactional_messages_share_the_ordinals() {
        let mut sequencer = Sequencer::default();
        assert_eq!(sequencer.handle_message(emitted(false)), Ok(Change::Nothing));
        assert!(sequencer.handle_message(emitted(true)).is_err());
        sequencer.handle_message(Message::Begin(BEGIN)).unwrap();
        sequencer.handle_message(emitted(true)).unwrap();
        sequencer.handle_message(Message::Other).unwrap();
        let insert = sequencer.handle_message(Message::Insert { relation: 1, tuple: Tuple::new() });
        assert!(matches!(insert, Ok(Change::Insert { origin: Origin { ordinal: 1, .. }, .. })));
    }
}

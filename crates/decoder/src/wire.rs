//! The streaming replication messages that travel inside CopyData.

use bytes::BufMut;

use crate::cursor::Cursor;
use crate::{Lsn, Malformed};

#[derive(Debug, PartialEq, Eq)]
pub enum ServerMessage<'a> {
    /// `sent_at` is the server's clock, in microseconds since the Unix epoch.
    XLogData {
        sent_at: i64,
        data: &'a [u8],
    },
    Keepalive {
        wal_end: Lsn,
        reply_requested: bool,
    },
}

impl<'a> ServerMessage<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut cursor = Cursor(bytes);
        match cursor.u8("CopyData tag")? {
            b'w' => {
                cursor.lsn("XLogData start")?;
                cursor.lsn("XLogData end")?;
                Ok(Self::XLogData { sent_at: cursor.time("XLogData time")?, data: cursor.0 })
            }
            b'k' => {
                let wal_end = cursor.lsn("keepalive end")?;
                cursor.time("keepalive time")?;
                Ok(Self::Keepalive { wal_end, reply_requested: cursor.u8("keepalive flag")? != 0 })
            }
            _ => Err(Malformed("CopyData tag")),
        }
    }
}

/// A standby status update. Only `flushed` moves the slot, and zero leaves it alone.
pub struct StatusUpdate {
    pub received: Lsn,
    pub flushed: Lsn,
    pub reply_requested: bool,
}

impl StatusUpdate {
    /// The whole CopyData frame.
    pub fn frame(&self) -> Vec<u8> {
        let mut frame = vec![b'd', 0, 0, 0, 38, b'r'];
        frame.put_u64(self.received.0);
        frame.put_u64(self.flushed.0);
        frame.put_u64(self.flushed.0);
        // The client's clock is only displayed, and zero shows as NULL.
        frame.put_i64(0);
        frame.put_u8(self.reply_requested.into());
        frame
    }
}

//! One backend that decodes slices on a slot of its own.

use std::ops::Range;
use std::time::Duration;

use outboxd_connect::quote_literal;
use outboxd_decoder::Lsn;
use postgres_protocol::message::backend::{COPY_DATA_TAG, Message};
use tokio::sync::mpsc::Sender;
use tokio::time::timeout;

use crate::connection::{field, publication_names};
use crate::frames::Frames;
use crate::{Connection, Error};

/// How long a worker waits for Postgres, or for its reader. A call holds a snapshot and a temporary file until its
/// result has been read, and a reader that is this slow gains nothing from slices.
const PATIENCE: Duration = Duration::from_secs(30);
/// Each call reads the log again from the slot's `restart_lsn`, which an open transaction holds back. From this many
/// bytes on, that costs more than slices gain.
pub const LONGEST_REREAD: u64 = 1280 << 20;

pub struct Worker {
    connection: Connection,
    /// As an SQL literal.
    slot: String,
}

impl Worker {
    /// Slices consume `slot`, which must not stand past the first of them. With `keeps_encoding`, Postgres sends
    /// text as it is stored.
    pub async fn new(
        mut connection: Connection,
        slot: &str,
        publication: &str,
        keeps_encoding: bool,
    ) -> Result<Self, Error> {
        // The name may not be ASCII, so it has to be sent while Postgres still converts.
        connection.query(&format!("SET outboxd.publication = {}", publication_names(publication))).await?;
        if keeps_encoding {
            connection.stop_converting().await?;
        }
        Ok(Self { connection, slot: quote_literal(slot) })
    }

    /// Passes on the transactions that commit in `slice`, and perhaps the next one, as rows of a binary COPY.
    pub(super) async fn decode(mut self, slice: Range<Lsn>, rows: Sender<Frames>) -> Result<Self, Error> {
        patiently(self.skip_to(slice.start)).await?;
        let copy = format!(
            "COPY (SELECT data FROM pg_logical_slot_get_binary_changes({}, '{}', NULL, 'proto_version', '1',
                'publication_names', current_setting('outboxd.publication'), 'messages', 'true')) TO STDOUT (FORMAT binary)",
            self.slot, slice.end
        );
        patiently(self.connection.send(copy)).await?;
        let (Connection { wire, frames, .. }, mut is_complete) = (&mut self.connection, false);
        while !is_complete {
            let room = timeout(PATIENCE, rows.reserve()).await.ok().and_then(Result::ok);
            let room = room.ok_or(Error::Unread(PATIENCE))?;
            patiently(frames.fill(&mut wire.socket)).await?;
            while let Some(frame) = frames.next()? {
                is_complete = frame.tag != COPY_DATA_TAG
                    && matches!(frames.message(&frame)?, Some(Message::ReadyForQuery(_)));
            }
            if let Some(read) = frames.take_read() {
                room.send(read);
            }
        }
        Ok(self)
    }

    async fn skip_to(&mut self, start: Lsn) -> Result<(), Error> {
        let (mut restart, confirmed) = self.positions().await?;
        // The last slice ended with a whole record, which can reach past `start`.
        if confirmed < start {
            restart = self.advance(start).await?;
            // An advance moves `restart_lsn` only to the first point at which decoding could start. If it has met
            // one, a second advance moves it to the last.
            if restart > confirmed {
                restart = self.advance(start).await?;
            }
        }
        if start.since(restart) > LONGEST_REREAD { Err(Error::HeldBack) } else { Ok(()) }
    }

    /// Gives the new `restart_lsn`.
    async fn advance(&mut self, to: Lsn) -> Result<Lsn, Error> {
        self.connection.query(&format!("SELECT pg_replication_slot_advance({}, '{to}')", self.slot)).await?;
        Ok(self.positions().await?.0)
    }

    async fn positions(&mut self) -> Result<(Lsn, Lsn), Error> {
        let query = "SELECT restart_lsn, confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name =";
        let row = self.connection.query(&format!("{query} {}", self.slot)).await?;
        Ok((field(&row, 0)?, field(&row, 1)?))
    }
}

async fn patiently<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(PATIENCE, request).await.map_err(|_| Error::Silent(PATIENCE))?
}

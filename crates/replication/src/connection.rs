//! The replication commands, one function each.

use std::str::FromStr;
use std::time::{Duration, Instant};

use fallible_iterator::FallibleIterator;
use outboxd_connect::{Database, Wire, quote_ident, quote_literal};
use outboxd_decoder::{Encoding, History, Lsn, System, Transcoder};
use postgres_protocol::message::backend::Message;
use tokio::io::AsyncWriteExt;

use crate::feedback::SENDER_TIMEOUT;
use crate::frames::Frames;
use crate::{Error, Stream};

const COPY_BOTH_RESPONSE: u8 = b'W';
const SYNTAX_ERROR: &str = "42601";

/// A replication connection that is not streaming yet.
pub struct Connection {
    pub(crate) wire: Wire,
    pub(crate) frames: Frames,
    system: System,
    application_name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SlotKind {
    /// Vanishes with the connection, or at its first error.
    Temporary,
    Permanent,
    /// Permanent, and copied to standbys. Needs Postgres 17.
    Failover,
}

#[derive(Debug)]
pub struct CreatedSlot {
    pub name: String,
    /// The stream holds exactly the transactions that the snapshot does not.
    pub consistent_point: Lsn,
    /// For `SET TRANSACTION SNAPSHOT`. Valid until this connection's next command.
    pub snapshot: String,
}

type Row = Vec<Option<String>>;

impl Connection {
    pub async fn open(database: &Database, application_name: &str) -> Result<Self, Error> {
        let timeout = SENDER_TIMEOUT.as_millis().to_string();
        let mut wire = database.replication(application_name, &[("wal_sender_timeout", &timeout)]).await?;
        let mut frames = Frames::default();

        let row = match query(&mut wire, &mut frames, "IDENTIFY_SYSTEM").await {
            Err(error) if error.code() == Some(SYNTAX_ERROR) => return Err(Error::Pooler),
            row => row?,
        };

        let timeline = field(&row, 1)?;
        let file: String = match timeline {
            1 => String::new(),
            _ => field(&query(&mut wire, &mut frames, &format!("TIMELINE_HISTORY {timeline}")).await?, 1)?,
        };
        let system = System {
            id: field(&row, 0)?,
            history: History::parse(timeline, &file).map_err(|malformed| Error::garbled(malformed.0))?,
            flushed: field(&row, 2)?,
        };
        Ok(Self { wire, frames, system, application_name: application_name.to_owned() })
    }

    pub fn application_name(&self) -> &str {
        &self.application_name
    }

    pub fn system(&self) -> &System {
        &self.system
    }

    /// The walsender's process id.
    pub fn pid(&self) -> i32 {
        self.wire.walsender.pid()
    }

    /// Runs SQL or a replication command, and returns the last row of its result, if any, as text.
    pub async fn query(&mut self, command: &str) -> Result<Row, Error> {
        query(&mut self.wire, &mut self.frames, command).await
    }

    /// Waits for every write transaction that is open now, in any database, to end.
    pub async fn create_slot(&mut self, name: &str, kind: SlotKind) -> Result<CreatedSlot, Error> {
        let options = match kind {
            SlotKind::Temporary => "TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
            SlotKind::Permanent => "LOGICAL pgoutput EXPORT_SNAPSHOT",
            SlotKind::Failover => "LOGICAL pgoutput (SNAPSHOT 'export', FAILOVER true)",
        };
        let row = self.query(&format!("CREATE_REPLICATION_SLOT {} {options}", quote_ident(name))).await?;
        Ok(CreatedSlot {
            name: name.to_owned(),
            consistent_point: field(&row, 1)?,
            snapshot: field(&row, 2)?,
        })
    }

    /// Takes the slot and streams the transactions that commit at or after `from`. Postgres starts
    /// at the slot's own position instead if that is later, and does not say so. With the database's
    /// `encoding`, text is converted here and not by Postgres.
    pub async fn start(
        mut self,
        slot: &str,
        publication: &str,
        from: Lsn,
        encoding: Option<Encoding>,
    ) -> Result<Stream, Error> {
        let round_trip = self.round_trip().await?;
        // Messages are always requested, because they count towards the ordinals.
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {from} (proto_version '1', publication_names {}, messages 'true')",
            quote_ident(slot),
            publication_names(publication),
        );

        let command = match encoding {
            Some(_) => {
                let convert =
                    format!("SELECT encode(convert_to({}, 'SQL_ASCII'), 'hex')", quote_literal(&command));
                let converted: String = field(&self.query(&convert).await?, 0)?;
                self.stop_converting().await?;
                hex::decode(converted).map_err(|_| Error::garbled("converted command"))?
            }
            None => command.into_bytes(),
        };
        query(&mut self.wire, &mut self.frames, command).await?;
        Ok(Stream::new(self.wire, self.frames, round_trip, encoding.map(Transcoder::new)))
    }

    /// Has Postgres send text as it is stored. It then expects commands in the database's encoding too.
    pub(crate) async fn stop_converting(&mut self) -> Result<(), Error> {
        self.query("SET client_encoding = 'SQL_ASCII'").await.map(drop)
    }

    /// Leaves the answer to the caller.
    pub(crate) async fn send(&mut self, command: String) -> Result<(), Error> {
        send(&mut self.wire, command.as_bytes()).await
    }

    /// The best of a few, since a busy machine delays some.
    async fn round_trip(&mut self) -> Result<Duration, Error> {
        let mut best = Duration::MAX;
        for _ in 0..4 {
            let asked = Instant::now();
            self.query("").await?;
            best = best.min(asked.elapsed());
        }
        Ok(best)
    }
}

/// The value of pgoutput's option, as an SQL literal.
pub(crate) fn publication_names(publication: &str) -> String {
    quote_literal(&quote_ident(publication))
}

async fn send(wire: &mut Wire, command: &[u8]) -> Result<(), Error> {
    // The library's own Query message takes only UTF-8.
    let request = [b"Q", &(command.len() as u32 + 5).to_be_bytes()[..], command, b"\0"].concat();
    wire.socket.write_all(&request).await?;
    Ok(wire.socket.flush().await?)
}

async fn query(wire: &mut Wire, frames: &mut Frames, command: impl AsRef<[u8]>) -> Result<Row, Error> {
    send(wire, command.as_ref()).await?;
    let mut row = Row::new();
    loop {
        let Some(frame) = frames.next()? else {
            frames.fill(&mut wire.socket).await?;
            continue;
        };
        if frame.tag == COPY_BOTH_RESPONSE {
            return Ok(row);
        }
        match frames.message(&frame)? {
            Some(Message::ReadyForQuery(_)) => return Ok(row),
            Some(Message::DataRow(body)) => {
                let text = |range| String::from_utf8_lossy(&body.buffer()[range]).into_owned();
                row = body.ranges().map(|range| Ok(range.map(text))).collect()?;
            }
            _ => {}
        }
    }
}

pub(crate) fn field<T: FromStr>(row: &Row, index: usize) -> Result<T, Error> {
    row.get(index)
        .and_then(|value| value.as_ref()?.parse().ok())
        .ok_or_else(|| Error::garbled("replication command result"))
}

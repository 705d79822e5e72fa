use std::pin::Pin;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::SinkExt;
use outboxd_base::{Error, Result};
use tokio_postgres::types::{IsNull, ToSql, Type};
use tokio_postgres::{Client, CopyInSink};

/// The signature, no flags and no extension.
const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const PIECE: usize = 64 << 10;

/// A binary `COPY FROM STDIN` that sends a large value in pieces. The library's own writer would
/// copy it twice, and the connection would keep a buffer of its size for good.
pub(crate) struct CopyIn {
    sink: Pin<Box<CopyInSink<Bytes>>>,
    buffer: BytesMut,
}

impl CopyIn {
    pub(crate) async fn begin(sql: &Client, statement: &str) -> Result<Self> {
        Ok(Self { sink: Box::pin(sql.copy_in(statement).await?), buffer: HEADER.into() })
    }

    /// Writes a row of `fields`, and after them one `bytea` of any size.
    pub(crate) async fn write(&mut self, fields: &[(&(dyn ToSql + Sync), Type)], last: &[u8]) -> Result<()> {
        self.buffer.put_u16(fields.len() as u16 + 1);
        for (value, kind) in fields {
            let start = self.buffer.len() + 4;
            self.buffer.put_i32(-1);
            let written = value.to_sql_checked(kind, &mut self.buffer);
            if let IsNull::No =
                written.map_err(|error| Error::Failed(format!("cannot park an event: {error}")))?
            {
                let length = (self.buffer.len() - start) as u32;
                self.buffer[start - 4..start].copy_from_slice(&length.to_be_bytes());
            }
        }
        self.buffer.put_u32(last.len() as u32);
        for piece in last.chunks(PIECE) {
            self.buffer.put_slice(piece);
            if self.buffer.len() >= PIECE {
                self.sink.send(self.buffer.split().freeze()).await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn finish(mut self) -> Result<()> {
        self.buffer.put_i16(-1);
        self.sink.send(self.buffer.freeze()).await?;
        self.sink.as_mut().finish().await?;
        Ok(())
    }
}

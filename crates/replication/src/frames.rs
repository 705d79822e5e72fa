//! Splits the server's bytes into protocol frames, in place.

use std::ops::Range;

use bytes::BytesMut;
use outboxd_connect::ServerError;
use postgres_protocol::message::backend::{Header, Message};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::Error;

const BUFFER: usize = 256 << 10;
/// Postgres builds no message larger than 1 GiB.
const LARGEST_FRAME: usize = (1 << 30) + 1024;
const HEADER: usize = 5;

#[derive(Default)]
pub(crate) struct Frames {
    buffer: Vec<u8>,
    /// Where the first frame not yet handed out begins.
    start: usize,
}

pub(crate) struct Frame {
    pub(crate) tag: u8,
    range: Range<usize>,
}

impl Frames {
    pub(crate) fn len(&self) -> usize {
        self.buffer.len()
    }

    /// The tag and whole length of the next frame, once its header is in.
    #[inline]
    fn peek(&self) -> Result<Option<(u8, usize)>, Error> {
        match Header::parse(&self.buffer[self.start..]) {
            Ok(None) => Ok(None),
            Ok(Some(header)) if header.len() as usize <= LARGEST_FRAME => {
                Ok(Some((header.tag(), header.len() as usize + 1)))
            }
            _ => Err(Error::garbled("frame length")),
        }
    }

    #[inline]
    fn peek_whole(&self) -> Result<Option<(u8, usize)>, Error> {
        Ok(self.peek()?.filter(|(_, length)| *length <= self.buffer.len() - self.start))
    }

    pub(crate) fn has_next(&self) -> Result<bool, Error> {
        Ok(self.peek_whole()?.is_some())
    }

    /// The next buffered frame. It stays readable until the next `fill`.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Frame>, Error> {
        Ok(self.peek_whole()?.map(|(tag, length)| {
            self.start += length;
            Frame { tag, range: self.start - length..self.start }
        }))
    }

    #[inline]
    pub(crate) fn body(&self, frame: &Frame) -> &[u8] {
        &self.buffer[frame.range.start + HEADER..frame.range.end]
    }

    /// Splits off the frames that have been handed out since the last `fill`, to be read again.
    pub(crate) fn take_read(&mut self) -> Option<Self> {
        let rest = (self.start > 0).then(|| self.buffer.split_off(std::mem::take(&mut self.start)))?;
        Some(Self { buffer: std::mem::replace(&mut self.buffer, rest), start: 0 })
    }

    /// Parses a frame of the ordinary protocol. ErrorResponse becomes an error, and notices are dealt with.
    pub(crate) fn message(&self, frame: &Frame) -> Result<Option<Message>, Error> {
        match Message::parse(&mut BytesMut::from(&self.buffer[frame.range.clone()]))? {
            Some(Message::ErrorResponse(body)) => {
                Err(Error::Server(ServerError::from_fields(body.fields())?.into()))
            }
            Some(Message::NoticeResponse(body)) => {
                handle_notice(ServerError::from_fields(body.fields())?).map(|()| None)
            }
            message => Ok(message),
        }
    }

    /// Reads once. Cancel safe.
    pub(crate) async fn fill(&mut self, socket: &mut (impl AsyncRead + Unpin)) -> Result<(), Error> {
        self.buffer.drain(..self.start);
        self.start = 0;
        let wanted = self.peek()?.map_or(0, |(_, length)| length).max(self.buffer.len() + 1).max(BUFFER);
        // Grow for a large row, and give the memory back after it.
        self.buffer.shrink_to(wanted);
        self.buffer.reserve_exact(wanted - self.buffer.len());
        match socket.read_buf(&mut self.buffer).await? {
            0 => Err(Error::Closed),
            _ => Ok(()),
        }
    }
}

/// Postgres 18 only warns when it cannot load the publication, and then drops the rows. The text
/// is localised, so every such warning is fatal but the one about a lagging standby.
fn handle_notice(notice: ServerError) -> Result<(), Error> {
    if notice.code == "55000" && notice.routine.as_deref() != Some("StandbySlotsHaveCaughtup") {
        return Err(Error::PublicationMissing(notice.message));
    }
    tracing::warn!(warning = notice.message, detail = notice.detail, "Postgres warns");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_large_frame_arrives_whole_and_its_memory_is_returned() {
        let large = vec![7; 3 * BUFFER];
        let bytes = [b"d", &(large.len() as u32 + 4).to_be_bytes()[..], &large, b"c\0\0\0\x04"].concat();
        let (mut frames, mut socket, mut seen) = (Frames::default(), &bytes[..], Vec::new());
        while frames.fill(&mut socket).await.is_ok() {
            while let Some(frame) = frames.next().unwrap() {
                seen.push((frame.tag, frames.body(&frame).to_vec()));
            }
        }
        assert_eq!(seen, [(b'd', large), (b'c', Vec::new())]);
        assert_eq!(frames.buffer.capacity(), BUFFER);
    }

    #[tokio::test]
    async fn an_impossible_length_is_refused_before_allocating() {
        for header in [b"d\x7f\xff\xff\xff", b"d\xff\xff\xff\xff", b"d\0\0\0\x03"] {
            let mut frames = Frames::default();
            frames.fill(&mut &header[..]).await.unwrap();
            assert!(frames.next().is_err());
        }
    }
}

//! Hands a finished login to `tokio-postgres`.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use outboxd_base::postgres::describe;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;
use tokio_postgres::{Client, Config, NoTls};
use tokio_util::task::AbortOnDropHandle;

use crate::exchange::Exchange;
use crate::{Error, Socket};

/// The client works for as long as the task lives, and reports its traffic to `exchange`.
pub(crate) async fn adopt(
    socket: Socket,
    exchange: Arc<Mutex<Exchange>>,
) -> Result<(Client, AbortOnDropHandle<()>), Error> {
    let stream = Handover { socket, greeting: GREETING, exchange };
    let adopted = Config::new().user("unsent").connect_raw(stream, NoTls).await;
    let failed =
        |error| Error::Connect(vec![("the server".into(), io::Error::other(describe(&error)).into())]);
    let (client, connection) = adopted.map_err(failed)?;
    let driver = tokio::spawn(async move {
        if let Err(error) = connection.await {
            tracing::debug!(cause = describe(&error), "sql connection ended");
        }
    });
    Ok((client, AbortOnDropHandle::new(driver)))
}

/// `AuthenticationOk`, then `ReadyForQuery`.
const GREETING: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

/// `tokio-postgres` insists on logging in. This drops its start-up message and answers as a server
/// that needs no password would; from then on it is the socket.
struct Handover {
    socket: Socket,
    greeting: &'static [u8],
    exchange: Arc<Mutex<Exchange>>,
}

impl AsyncRead for Handover {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.greeting.is_empty() {
            return Pin::new(&mut self.greeting).poll_read(cx, buf);
        }
        let before = buf.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(cx, buf);
        match read {
            Poll::Pending => self.exchange.lock().handle_blocked_read(),
            Poll::Ready(_) => self.exchange.lock().handle_received(&buf.filled()[before..], Instant::now()),
        }
        read
    }
}

impl AsyncWrite for Handover {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if !self.greeting.is_empty() {
            return Poll::Ready(Ok(buf.len()));
        }
        let written = ready!(Pin::new(&mut self.socket).poll_write(cx, buf))?;
        self.exchange.lock().handle_sent(&buf[..written], Instant::now());
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

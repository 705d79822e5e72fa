//! A connection for SQL: a finished login, handed to `tokio-postgres`.

use std::collections::HashMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, NoTls, Row, Statement};

use crate::{Backend, Database, Link, Socket, describe};

/// A [`Client`] on the primary. Dropping it closes the socket, even in the middle of a query.
/// It also closes by itself when its link has died, so no query waits for ever for an answer that cannot come.
#[derive(Debug)]
pub struct Sql {
    client: Client,
    link: Link,
    version: u32,
    statements: Mutex<HashMap<String, Statement>>,
    driver: AbortHandle,
    watchdog: Option<AbortHandle>,
}

impl Sql {
    pub(crate) async fn adopt(socket: Socket, backend: Backend, version: u32) -> io::Result<Self> {
        let link = Link::new(backend);
        let stream = Handover { socket, greeting: GREETING, link: link.clone() };
        let adopted = Config::new().user("unsent").connect_raw(stream, NoTls).await;
        let (client, connection) = adopted.map_err(|error| io::Error::other(describe(&error)))?;
        let driver = tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(cause = describe(&error), "sql connection ended");
            }
        });
        Ok(Self {
            client,
            link,
            version,
            statements: Mutex::default(),
            driver: driver.abort_handle(),
            watchdog: None,
        })
    }

    /// Has the connection close when its link dies.
    pub(crate) fn watched(mut self) -> Self {
        let (link, driver) = (self.link.clone(), self.driver.clone());
        let watchdog = tokio::spawn(async move {
            link.died().await;
            tracing::warn!(
                backend = link.backend.pid,
                "a connection to Postgres has stopped answering, so it is dropped"
            );
            driver.abort();
        });
        self.watchdog = Some(watchdog.abort_handle());
        self
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    /// The database, pinned to the host and address that this connection reached.
    pub fn server(&self) -> &Database {
        &self.link.backend.server
    }

    /// The server's version as a number: 150018 is 15.18.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// As [`Client::query`], for a query that is repeated: it is parsed once, and Postgres may keep its plan.
    pub async fn query_cached(
        &self,
        query: &str,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<Row>, tokio_postgres::Error> {
        let statements = || self.statements.lock().unwrap_or_else(PoisonError::into_inner);
        let known = statements().get(query).cloned();
        let statement = match known {
            Some(statement) => statement,
            None => {
                let statement = self.client.prepare(query).await?;
                statements().insert(query.to_owned(), statement.clone());
                statement
            }
        };
        self.client.query(&statement, parameters).await
    }
}

impl Deref for Sql {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Sql {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

impl Drop for Sql {
    fn drop(&mut self) {
        self.driver.abort();
        self.watchdog.iter().for_each(AbortHandle::abort);
    }
}

/// `AuthenticationOk`, then `ReadyForQuery`.
const GREETING: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

/// `tokio-postgres` insists on logging in. This drops its start-up message and answers as a server
/// that needs no password would; from then on it is the socket.
struct Handover {
    socket: Socket,
    greeting: &'static [u8],
    link: Link,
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
            Poll::Pending => self.link.exchange().handle_blocked_read(),
            Poll::Ready(_) => self.link.exchange().handle_received(&buf.filled()[before..], Instant::now()),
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
        self.link.exchange().handle_sent(&buf[..written], Instant::now());
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

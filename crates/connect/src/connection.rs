//! The two kinds of connection: for SQL, and for replication.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row, Statement};
use tokio_util::task::AbortOnDropHandle;

use crate::{Backend, Database, Error, Link, Socket, handover};

/// A replication connection that is ready for its first command.
#[derive(Debug)]
pub struct Wire {
    pub socket: Socket,
    pub walsender: Backend,
}

/// A [`Client`] on the primary. Dropping it closes the socket, even in the middle of a query.
/// It also closes by itself when its link has died, so no query waits for ever for an answer that cannot come.
#[derive(Debug, derive_more::Deref, derive_more::DerefMut)]
pub struct Sql {
    #[deref]
    #[deref_mut]
    client: Client,
    link: Link,
    version: u32,
    statements: Mutex<HashMap<String, Statement>>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Database {
    /// Connects to the first host that is a primary.
    pub async fn sql(&self, application_name: &str) -> Result<Sql, Error> {
        let (socket, session, server) = self.find_primary(application_name, None).await?;
        let link = Link { backend: Backend { server, pid: session.pid }, exchange: Default::default() };
        let (client, driver) = handover::adopt(socket, link.exchange.clone()).await?;
        let watchdog = tokio::spawn(link.clone().close_when_dead(driver.abort_handle()));
        let _tasks = [driver, AbortOnDropHandle::new(watchdog)];
        Ok(Sql { client, link, version: session.version, statements: Mutex::default(), _tasks })
    }

    /// Opens a logical replication connection to the first host that is a primary.
    pub async fn replication(
        &self,
        application_name: &str,
        settings: &[(&str, &str)],
    ) -> Result<Wire, Error> {
        let (socket, session, server) = self.find_primary(application_name, Some(settings)).await?;
        Ok(Wire { socket, walsender: Backend { server, pid: session.pid } })
    }
}

impl Sql {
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
        let known = self.statements.lock().get(query).cloned();
        let statement = match known {
            Some(statement) => statement,
            None => {
                let statement = self.client.prepare(query).await?;
                self.statements.lock().insert(query.to_owned(), statement.clone());
                statement
            }
        };
        self.client.query(&statement, parameters).await
    }
}

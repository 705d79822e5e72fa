//! SQL for tests. Values come back as the text that psql would show.

use std::any::type_name;
use std::pin::pin;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use tokio_postgres::{Client, Error, NoTls, SimpleQueryMessage};

use crate::{Postgres, Proxy, block_on, eventually};

/// One connection, for when several calls must share a transaction.
pub struct Session {
    /// For parameters and COPY, with `block_on`.
    pub client: Client,
}

impl Session {
    pub fn connect(url: &str) -> Result<Self, Error> {
        block_on(async {
            let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
            tokio::spawn(connection);
            Ok(Self { client })
        })
    }

    pub fn try_execute(&self, sql: &str) -> Result<(), Error> {
        block_on(self.client.batch_execute(sql))
    }

    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.for_each(sql, |_| {});
    }

    /// Streams the rows, so there may be millions.
    #[track_caller]
    pub fn for_each(&self, sql: &str, mut visit: impl FnMut(&[Option<&str>])) {
        let result: Result<(), Error> = block_on(async {
            let mut messages = pin!(self.client.simple_query_raw(sql).await?);
            while let Some(message) = messages.next().await {
                if let SimpleQueryMessage::Row(row) = message? {
                    visit(&(0..row.len()).map(|index| row.get(index)).collect::<Vec<_>>());
                }
            }
            Ok(())
        });
        if let Err(error) = result {
            let reason = error.as_db_error().map_or_else(|| error.to_string(), ToString::to_string);
            panic!("{reason}\nin: {sql:.2000}");
        }
    }

    /// Every row, with NULL as an empty string.
    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        self.for_each(sql, |row| rows.push(row.iter().map(|value| value.unwrap_or("").to_owned()).collect()));
        rows
    }

    /// The first column of every row.
    #[track_caller]
    pub fn column(&self, sql: &str) -> Vec<String> {
        self.rows(sql).into_iter().map(|mut row| row.swap_remove(0)).collect()
    }

    /// The only value of the only row.
    #[track_caller]
    pub fn value<T: FromStr>(&self, sql: &str) -> T {
        let column = self.column(sql);
        let [text] = &column[..] else { panic!("{} rows, not one, from: {sql}", column.len()) };
        let Ok(value) = text.parse() else { panic!("{text:?} is no {}, from: {sql}", type_name::<T>()) };
        value
    }
}

/// A database, as its superuser. Calls outlast a restart of the server; see `Session` for each.
#[derive(Clone)]
pub struct Database {
    pub name: String,
    link: Arc<Mutex<Link>>,
}

struct Link {
    address: String,
    idle: Option<Arc<Session>>,
}

impl Database {
    pub(crate) fn new(address: &str, name: &str) -> Self {
        Self {
            name: name.to_owned(),
            link: Arc::new(Mutex::new(Link { address: address.to_owned(), idle: None })),
        }
    }

    /// Points this handle and its clones at another server.
    pub(crate) fn move_to(&self, server: &Postgres) {
        *self.link.lock().unwrap() = Link { address: server.address(), idle: None };
    }

    pub fn url(&self) -> String {
        self.url_as("postgres")
    }

    /// `login` is `user` or `user:password`.
    pub fn url_as(&self, login: &str) -> String {
        format!("postgres://{login}@{}/{}", self.link.lock().unwrap().address, self.name)
    }

    pub fn url_via(&self, proxy: &Proxy) -> String {
        format!("postgres://postgres@{}/{}", proxy.address(), self.name)
    }

    /// A connection of its own.
    #[track_caller]
    pub fn session(&self) -> Session {
        match Session::connect(&self.url()) {
            Ok(session) => session,
            Err(error) => panic!("cannot connect to {}: {error:?}", self.url()),
        }
    }

    #[track_caller]
    fn connected(&self) -> Arc<Session> {
        let known = self.link.lock().unwrap().idle.clone();
        if let Some(session) = known.filter(|session| session.try_execute("").is_ok()) {
            return session;
        }
        let session = Arc::new(self.session());
        self.link.lock().unwrap().idle = Some(session.clone());
        session
    }

    #[track_caller]
    pub fn try_execute(&self, sql: &str) -> Result<(), Error> {
        self.connected().try_execute(sql)
    }

    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.connected().execute(sql);
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<Vec<String>> {
        self.connected().rows(sql)
    }

    #[track_caller]
    pub fn column(&self, sql: &str) -> Vec<String> {
        self.connected().column(sql)
    }

    #[track_caller]
    pub fn value<T: FromStr>(&self, sql: &str) -> T {
        self.connected().value(sql)
    }

    /// `count("outbox WHERE published_at IS NULL")`
    #[track_caller]
    pub fn count(&self, from: &str) -> u64 {
        self.value(&format!("SELECT count(*) FROM {from}"))
    }

    /// Whether an SQL condition is true.
    #[track_caller]
    pub fn holds(&self, condition: &str) -> bool {
        self.value::<String>(&format!("SELECT ({condition})")) == "t"
    }

    /// Waits until an SQL condition is true.
    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        eventually(condition, || self.holds(condition));
    }

    /// Makes the cluster's log longer by about 16 MiB for each, with nothing in it to decode.
    #[track_caller]
    pub fn skip_segments(&self, count: u32) {
        self.execute(&format!(
            "SELECT pg_logical_emit_message(false, 'filler', ''), pg_switch_wal() FROM generate_series(1, {count})"
        ));
    }

    /// The end of WAL: past every commit so far.
    #[track_caller]
    pub fn lsn(&self) -> String {
        self.value("SELECT pg_current_wal_lsn()")
    }
}

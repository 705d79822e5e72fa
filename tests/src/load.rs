//! Writers that fill the standard table and keep a ledger for the checker.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use tokio_postgres::Error;
use tokio_postgres::error::Severity;

use crate::{Database, PATIENCE, Session, block_on, eventually};

const COLUMNS: &str = "(id, aggregate_type, aggregate_id, event_type, payload, created_at)";

/// Events have the keys `key-0` and up, and the payload `{"rank": N, "padding": "xx…"}`,
/// where the rank rises in each key's commit order.
#[derive(Clone)]
pub struct Load {
    db: Database,
    table: String,
    topics: Vec<String>,
    keys: u32,
    rows: u64,
    padding: u32,
    writers: u64,
    rate: Option<u64>,
    limit: u64,
    copy: bool,
    messy: bool,
    seed: u64,
}

impl Load {
    /// One writer, 10 rows a transaction, 50 keys.
    pub fn new(db: &Database, topic: &str) -> Self {
        Self {
            db: db.clone(),
            table: "outbox".to_owned(),
            topics: vec![topic.to_owned()],
            keys: 50,
            rows: 10,
            padding: 0,
            writers: 1,
            rate: None,
            limit: u64::MAX,
            copy: false,
            messy: false,
            seed: 1,
        }
    }

    /// Another table with the standard columns.
    pub fn table(self, table: &str) -> Self {
        Self { table: table.to_owned(), ..self }
    }

    /// Each key goes to one of these.
    pub fn topics(self, topics: &[impl AsRef<str>]) -> Self {
        Self { topics: topics.iter().map(|topic| topic.as_ref().to_owned()).collect(), ..self }
    }

    pub fn keys(self, keys: u32) -> Self {
        Self { keys, ..self }
    }

    /// Rows in each transaction.
    pub fn rows(self, rows: u64) -> Self {
        Self { rows, ..self }
    }

    /// Bytes added to each payload.
    pub fn padding(self, padding: u32) -> Self {
        Self { padding, ..self }
    }

    pub fn writers(self, writers: u64) -> Self {
        Self { writers, ..self }
    }

    /// Events a second, over all writers. `start` defaults to 500, `write` to no limit.
    pub fn rate(self, rate: u64) -> Self {
        Self { rate: Some(rate), ..self }
    }

    /// Writers stop by themselves after this many events.
    pub fn limit(self, limit: u64) -> Self {
        Self { limit, ..self }
    }

    /// Writes with COPY.
    pub fn copy(self) -> Self {
        Self { copy: true, ..self }
    }

    /// Four writers that mix in COPY, rolled-back transactions and rolled-back savepoints.
    pub fn messy(self) -> Self {
        Self { messy: true, writers: 4, ..self }
    }

    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Commits this many events and returns.
    #[track_caller]
    pub fn write(self, events: u64) {
        self.limit(events).spawn().finish();
    }

    /// Writes in the background, through restarts and failovers, until stopped.
    #[track_caller]
    pub fn start(self) -> Writers {
        Self { rate: self.rate.or(Some(500)), ..self }.spawn()
    }

    #[track_caller]
    fn spawn(self) -> Writers {
        if !self.db.holds("to_regclass('load.ledger') IS NOT NULL") {
            self.db.execute(include_str!("load.sql"));
        }
        let (progress, start) = (Arc::new(Progress::default()), Instant::now());
        let spawn = |writer| {
            let (load, progress) = (self.clone(), progress.clone());
            let random = fastrand::Rng::with_seed(self.seed.wrapping_mul(1000).wrapping_add(writer));
            thread::spawn(move || load.run(random, &progress, start))
        };
        Writers { threads: (0..self.writers).map(spawn).collect(), progress }
    }

    fn run(&self, mut random: fastrand::Rng, progress: &Progress, start: Instant) {
        let mut session = None;
        loop {
            let first = progress.claimed.fetch_add(self.rows, Relaxed);
            let rows = self.rows.min(self.limit.saturating_sub(first));
            if rows == 0 {
                return;
            }
            let due =
                start + Duration::from_secs_f64(self.rate.map_or(0.0, |rate| first as f64 / rate as f64));
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let attempts_began = Instant::now();
            loop {
                if progress.stopped.load(Relaxed) {
                    return;
                }
                let connected = session.take().map_or_else(|| Session::connect(&self.db.url()), Ok);
                match connected.and_then(|open| self.transaction(&open, rows, &mut random).map(|()| open)) {
                    Ok(open) => break session = Some(open),
                    Err(error) => {
                        let refused =
                            error.as_db_error().and_then(|e| e.parsed_severity()) == Some(Severity::Error);
                        assert!(
                            !refused && attempts_began.elapsed() < 2 * PATIENCE,
                            "a writer failed: {error:?}"
                        );
                        thread::sleep(Duration::from_millis(100));
                    }
                }
            }
            progress.committed.fetch_add(rows, Relaxed);
        }
    }

    fn transaction(&self, session: &Session, rows: u64, random: &mut fastrand::Rng) -> Result<(), Error> {
        let Self { table, keys, padding, .. } = self;
        let (topics, seed) = (self.topics.join("$$, $$"), random.u32(..));
        let events = |doomed: bool| {
            format!(
                "SELECT * FROM load.events(ARRAY[$${topics}$$], {keys}, {seed}, {rows}, {padding}, {doomed})"
            )
        };
        let insert = |doomed| format!("INSERT INTO {table} {COLUMNS} {}", events(doomed));
        let (kept, doomed) = (insert(false), insert(true));
        match self.messy.then(|| random.u8(..10)) {
            Some(0) => session.try_execute(&format!("BEGIN; {doomed}; ROLLBACK; {kept}")),
            Some(1) => session.try_execute(&format!(
                "BEGIN; SAVEPOINT a; {doomed}; ROLLBACK TO a; {kept}; SAVEPOINT b; {doomed}; ROLLBACK TO b; COMMIT"
            )),
            style if self.copy || style == Some(2) => block_on(async {
                let client = &session.client;
                client.batch_execute("BEGIN").await?;
                let lines = client.copy_out(&format!("COPY ({}) TO STDOUT", events(false))).await?;
                let lines: Vec<Bytes> = lines.try_collect().await?;
                let mut sink = pin!(client.copy_in::<_, Bytes>(&format!("COPY {table} {COLUMNS} FROM STDIN")).await?);
                sink.send(lines.concat().into()).await?;
                sink.finish().await?;
                client.batch_execute("COMMIT").await
            }),
            _ => session.try_execute(&kept),
        }
    }
}

#[derive(Default)]
struct Progress {
    claimed: AtomicU64,
    committed: AtomicU64,
    stopped: AtomicBool,
}

/// A running load. It stops on drop.
pub struct Writers {
    threads: Vec<JoinHandle<()>>,
    progress: Arc<Progress>,
}

impl Writers {
    /// Events known to be committed. The ledger also has those whose connection died during the commit.
    pub fn committed(&self) -> u64 {
        self.progress.committed.load(Relaxed)
    }

    /// Waits until this many more events are committed.
    #[track_caller]
    pub fn wait_for_more(&self, events: u64) {
        let target = self.committed() + events;
        eventually("the writers to commit more", || self.committed() >= target);
    }

    /// Lets open transactions end, and returns `committed`.
    #[track_caller]
    pub fn stop(self) -> u64 {
        self.progress.stopped.store(true, Relaxed);
        self.finish()
    }

    /// Waits for the writers to reach their limit, and returns `committed`.
    #[track_caller]
    pub fn finish(mut self) -> u64 {
        for thread in self.threads.drain(..) {
            assert!(thread.join().is_ok(), "a writer failed");
        }
        self.committed()
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.progress.stopped.store(true, Relaxed);
        if !thread::panicking() {
            self.threads.drain(..).for_each(|thread| thread.join().expect("a writer failed"));
        }
    }
}

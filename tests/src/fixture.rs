//! What one test owns: a database, a topic prefix and a folder.

use std::process::Command;
use std::time::Duration;

use crate::{
    Checker, Config, Database, Kafka, Load, Output, PATIENCE, Poller, Postgres, Process, Record, Report,
    Scratch, Session, eventually, outboxd_binary,
};

/// On the shared servers, dropping it removes the database with its slots, the roles whose names
/// start with `name`, and the topics whose names contain it.
pub struct Fixture {
    /// Unique. It names the database and the relay, and so the slot and the publication.
    pub name: String,
    pub db: Database,
    pub postgres: Postgres,
    pub kafka: Kafka,
    /// The working directory of every command.
    pub dir: Scratch,
}

impl Fixture {
    /// On the shared servers, with the standard table.
    #[expect(clippy::new_without_default, reason = "a default should not create a database")]
    pub fn new() -> Self {
        Self::on(Postgres::shared(), Kafka::shared())
    }

    /// On the shared servers, with no table.
    pub fn empty() -> Self {
        Self::empty_on(Postgres::shared(), Kafka::shared())
    }

    /// Like `new`, on a Postgres that nothing else uses.
    pub fn with_own_postgres() -> Self {
        Self::on(Postgres::start(), Kafka::shared())
    }

    pub fn on(postgres: Postgres, kafka: Kafka) -> Self {
        let fixture = Self::empty_on(postgres, kafka);
        fixture.db.execute(include_str!("../../sql/outbox.sql"));
        fixture
    }

    pub fn empty_on(postgres: Postgres, kafka: Kafka) -> Self {
        let name = format!("t{:010x}", fastrand::u64(..1 << 40));
        postgres.admin().execute(&format!("CREATE DATABASE {name}"));
        Self { db: postgres.database(&name), name, postgres, kafka, dir: Scratch::default() }
    }

    /// Goes on with a promoted standby or a restored copy. Running writers follow.
    pub fn move_to(&mut self, postgres: Postgres) {
        self.db.move_to(&postgres);
        let old = std::mem::replace(&mut self.postgres, postgres);
        if old.is_shared() {
            old.drop_database(&self.name);
        }
    }

    /// The full name of one of this test's topics.
    pub fn topic(&self, name: &str) -> String {
        format!("{}.{name}", self.name)
    }

    /// The topic that `write`, `load` and `insert` use.
    pub fn events(&self) -> String {
        self.topic("events")
    }

    /// This test's topics that exist.
    pub fn topics(&self) -> Vec<String> {
        let prefix = self.topic("");
        self.kafka.topics().into_iter().filter(|topic| topic.starts_with(&prefix)).collect()
    }

    /// `minimal_config`, with time for a busy shared broker to create a topic before its events are parked.
    pub fn config(&self) -> Config {
        let config = self.minimal_config();
        if self.kafka.is_shared() { config.set("parking.topic_grace", "1m") } else { config }
    }

    /// Relays the standard table, with `event_type` as the topic and `aggregate_id` as the key.
    pub fn minimal_config(&self) -> Config {
        let outbox =
            r#"outbox = [{ table = "public.outbox", topic = "{event_type}", key = "{aggregate_id}" }]"#;
        Config::parse(outbox, &self.dir)
            .set("name", self.name.as_str())
            .set("postgres.url", self.db.url())
            .set("kafka.brokers", self.kafka.brokers())
    }

    /// Starts `outboxd ARGS` in `dir`, without `--config`, and with `DATABASE_URL` and
    /// `KAFKA_BROKERS` set to this test's.
    pub fn spawn(&self, args: &[&str]) -> Process {
        let mut command = Command::new(outboxd_binary());
        command.args(args).env("DATABASE_URL", self.db.url()).env("KAFKA_BROKERS", self.kafka.brokers());
        Process::spawn("outboxd", &command, &self.dir)
    }

    /// Like `spawn`, to its end.
    #[track_caller]
    pub fn outboxd(&self, args: &[&str]) -> Output {
        self.spawn(args).wait()
    }

    pub fn load(&self) -> Load {
        Load::new(&self.db, &self.events())
    }

    /// Commits this many events, ten to a transaction.
    #[track_caller]
    pub fn write(&self, events: u64) {
        self.load().write(events);
    }

    /// Commits one event and returns its id.
    #[track_caller]
    pub fn insert(&self, key: &str, payload: &str) -> String {
        self.insert_for(&self.events(), key, payload)
    }

    #[track_caller]
    pub fn insert_for(&self, topic: &str, key: &str, payload: &str) -> String {
        self.db.value(&format!("{} RETURNING id", insert_statement(topic, key, payload)))
    }

    /// The statement that `insert` runs, for a transaction of the test's own.
    pub fn insert_sql(&self, key: &str, payload: &str) -> String {
        insert_statement(&self.events(), key, payload)
    }

    /// Inserts an event in a transaction that stays open.
    #[track_caller]
    pub fn begin_insert(&self, key: &str, payload: &str) -> Session {
        let session = self.db.session();
        session.execute(&format!("BEGIN; {}", self.insert_sql(key, payload)));
        session
    }

    /// The records of `events`, by partition and offset, once there are at least `count`.
    #[track_caller]
    pub fn records(&self, count: usize) -> Vec<Record> {
        self.kafka.wait_for(&self.events(), count)
    }

    /// A poller with an interval of 100 ms.
    pub fn poller(&self) -> Poller {
        Poller::start(&self.db, self.kafka.client_config(), Duration::from_millis(100))
    }

    /// Knows all that a `Load` committed, with its order, and all other rows now in `outbox`.
    #[track_caller]
    pub fn checker(&self) -> Checker {
        Checker::from_query(&self.db, &self.committed_events())
    }

    fn committed_events(&self) -> String {
        let sources = [
            ("load.ledger", "SELECT id::text, key, rank FROM load.ledger"),
            ("outbox", "SELECT id::text, NULL, NULL::bigint FROM outbox WHERE aggregate_type <> 'load'"),
        ];
        let exists = |table| self.db.holds(&format!("to_regclass('{table}') IS NOT NULL"));
        let queries: Vec<_> =
            sources.iter().filter(|(table, _)| exists(table)).map(|(_, query)| *query).collect();
        queries.join(" UNION ALL ")
    }

    /// Compares `checker` with this test's topics as they are now. Stop any writers first.
    #[track_caller]
    pub fn check(&self) -> Report {
        self.compare(Duration::ZERO)
    }

    /// Waits for every committed event, and asserts that none is invented or out of order.
    /// Stop any writers first.
    #[track_caller]
    pub fn delivered(&self) -> Report {
        self.compare(PATIENCE).assert_clean()
    }

    /// Asserts that exactly this many events are missing. Those of a Kafka transaction become
    /// readable only a moment after its commit, so it waits for the others.
    #[track_caller]
    pub fn delivered_all_but(&self, missing: u64) {
        let report = eventually("the other events", || Some(self.check()).filter(|it| it.missing <= missing));
        assert_eq!(report.missing, missing, "{report}");
    }

    #[track_caller]
    fn compare(&self, patience: Duration) -> Report {
        let mut checker = self.checker();
        let mut report = checker.read(&self.kafka, patience, || self.topics());
        if report.missing > 0 {
            // The checker keeps only hashes.
            let mut missing = Vec::new();
            self.db.session().for_each(&self.committed_events(), |row| {
                if missing.len() < 5 && row[0].is_some_and(|id| checker.is_missing(id)) {
                    missing.push(format!(
                        "missing: {}",
                        row.iter().flatten().copied().collect::<Vec<_>>().join(" ")
                    ));
                }
            });
            report.examples.extend(missing);
        }
        report
    }

    /// The slot's confirmed position.
    #[track_caller]
    pub fn confirmed(&self) -> String {
        self.db.value(&format!("SELECT confirmed_flush_lsn FROM {}", self.slot()))
    }

    /// Waits until the slot has passed everything committed so far.
    #[track_caller]
    pub fn wait_until_confirmed(&self) {
        self.db.wait_until(&format!(
            "SELECT confirmed_flush_lsn >= '{}' FROM {}",
            self.db.lsn(),
            self.slot()
        ));
    }

    /// Waits until Postgres has sent the relay everything committed so far.
    #[track_caller]
    pub fn wait_until_read(&self) {
        let sender = format!("pg_stat_replication WHERE pid = (SELECT active_pid FROM {})", self.slot());
        self.db.wait_until(&format!("(SELECT sent_lsn FROM {sender}) >= '{}'", self.db.lsn()));
    }

    /// Waits until Postgres has noticed that no relay holds the slot, and has finished any move of the
    /// replay window's.
    #[track_caller]
    pub fn wait_until_slot_is_free(&self) {
        let window = format!("pg_replication_slots WHERE slot_name = '{}_replay' AND active", self.name);
        self.db.wait_until(&format!(
            "SELECT NOT active AND NOT EXISTS (SELECT FROM {window}) FROM {}",
            self.slot()
        ));
    }

    fn slot(&self) -> String {
        format!("pg_replication_slots WHERE slot_name = '{}'", self.name)
    }
}

fn insert_statement(topic: &str, key: &str, payload: &str) -> String {
    format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
         VALUES ('test', $v${key}$v$, $v${topic}$v$, $v${payload}$v$)"
    )
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let clean_up = || {
            if self.postgres.is_shared() {
                self.postgres.drop_database(&self.name);
            }
            if self.kafka.is_shared() {
                self.kafka.delete_topics_containing(&self.name);
            }
        };
        // On this thread, a second panic would abort every test.
        let cleaned = std::thread::scope(|scope| scope.spawn(clean_up).join());
        assert!(cleaned.is_ok() || std::thread::panicking(), "could not clean up");
    }
}

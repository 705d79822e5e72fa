//! Backlogs: rows in the table and in WAL, behind a slot that each contestant gets a copy of.

use std::sync::OnceLock;
use std::time::Duration;

use outboxd_tests::{Checker, Fixture};

use crate::arena::Arena;

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) events: u64,
    /// About the length of a payload as JSON text.
    pub(crate) bytes: u32,
    pub(crate) rows_per_transaction: u64,
    pub(crate) topics: u32,
    pub(crate) keys: u32,
    /// The payload column's type.
    pub(crate) payload: &'static str,
    /// The key comes from a JSON path, and the value wraps the payload with other columns.
    pub(crate) envelope: bool,
    pub(crate) tls: bool,
    /// Rows written to another table with each event.
    pub(crate) other_rows: u64,
    /// Added to the links to Postgres and to Kafka.
    pub(crate) round_trip: Duration,
    /// The outbox is partitioned by `created_at`, and its rows fill the newest of these partitions.
    pub(crate) table_partitions: u32,
    /// Outboxes, of which all but the first stay empty.
    pub(crate) tables: u32,
    /// Further rows, which wait for a time that never comes.
    pub(crate) waiting: u64,
    /// A major version other than the one that the scripts choose.
    pub(crate) postgres: Option<u32>,
}

impl Workload {
    pub(crate) const STANDARD: Self = Self {
        events: 1_000_000,
        bytes: 400,
        rows_per_transaction: 10,
        topics: 1,
        keys: 10_000,
        payload: "jsonb",
        envelope: false,
        tls: false,
        other_rows: 0,
        round_trip: Duration::ZERO,
        table_partitions: 0,
        tables: 1,
        waiting: 0,
        postgres: None,
    };

    pub(crate) fn further_tables(&self) -> impl Iterator<Item = String> {
        (1..self.tables).map(|number| format!("outbox_{number}"))
    }

    /// Replaces the standard table by one with a partition for each day up to that of the rows.
    fn partitioning(&self) -> String {
        format!(
            "ALTER TABLE outbox RENAME TO plain;
             CREATE TABLE outbox (LIKE plain INCLUDING DEFAULTS, PRIMARY KEY (id, created_at)) PARTITION BY RANGE (created_at);
             DROP TABLE plain;
             CREATE INDEX ON outbox (deliver_at, created_at) WHERE published_at IS NULL;
             DO $$ BEGIN FOR day IN 1..{} LOOP
                 EXECUTE format('CREATE TABLE day_%s PARTITION OF outbox FOR VALUES FROM (%L) TO (%L)',
                     day, date '2026-01-02' - day, date '2026-01-03' - day);
             END LOOP; END $$",
            self.table_partitions
        )
    }

    pub(crate) fn partitions(&self) -> i32 {
        if self.topics == 1 { 12 } else { 1 }
    }

    /// Makes `bodies`: order documents, enough of them that a batch does not compress against itself.
    fn bodies(&self) -> String {
        let items = self.bytes.saturating_sub(100).div_ceil(60);
        format!(
            "CREATE UNLOGGED TABLE bodies (n int PRIMARY KEY, body jsonb);
             ALTER TABLE bodies ALTER body SET STORAGE EXTERNAL;
             INSERT INTO bodies
             SELECT n, jsonb_build_object('status', 'placed', 'customer', left(md5(n::text), 24), 'items', (
                 SELECT coalesce(jsonb_agg(jsonb_build_object(
                     'sku', left(md5(n || '.' || i), 16), 'quantity', 1 + (n + i) % 9,
                     'price', ((n * 7919 + i * 104729) % 50000 / 100.0)::numeric(5, 2))), '[]')
                 FROM generate_series(1, {items}) i))
             FROM generate_series(0, {}) n;
             ANALYZE bodies",
            self.distinct_bodies() - 1
        )
    }

    pub(crate) fn distinct_bodies(&self) -> u32 {
        (8_000_000 / self.bytes).min(20_000)
    }

    /// Ids and `created_at` rise with commit order.
    fn fill(&self, topic_prefix: &str) -> String {
        let Self { events, rows_per_transaction: rows, topics, keys, other_rows, .. } = self;
        let document = "body || jsonb_build_object('order', 'order-' || key)";
        let payload = match self.payload {
            "bytea" => format!("convert_to(({document})::text, 'UTF8')"),
            other => format!("({document})::{other}"),
        };
        format!(
            "DO $$ BEGIN FOR low IN 1..{events} BY {rows} LOOP
                 INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload, created_at)
                 SELECT (lpad(to_hex(i), 12, '0') || left(md5(i::text), 20))::uuid, 'order', 'order-' || key,
                        '{topic_prefix}' || key % {topics},
                        (SELECT {payload} FROM bodies WHERE n = i % {}),
                        timestamptz '2026-01-01' + i * interval '1 microsecond'
                 FROM generate_series(low::bigint, least(low + {rows} - 1, {events})) i,
                      LATERAL (SELECT i * 7919 % {keys} AS key) chosen;
                 IF {other_rows} > 0 THEN
                     INSERT INTO other SELECT repeat(md5(i::text), 6) FROM generate_series(1, {rows} * {other_rows}) i;
                 END IF;
                 COMMIT;
             END LOOP; END $$",
            self.distinct_bodies()
        )
    }
}

pub(crate) const PUBLICATION: &str = "bench";
const ORIGINAL_SLOT: &str = "original";

pub(crate) struct Backlog {
    pub(crate) workload: Workload,
    pub(crate) fixture: Fixture,
    pub(crate) topics: Vec<String>,
    pub(crate) start_lsn: String,
    pub(crate) end_lsn: String,
    pub(crate) written_by_init: OnceLock<String>,
    checker: Checker,
}

impl Backlog {
    pub(crate) fn write(arena: &Arena, workload: Workload) -> Self {
        let fixture = Fixture::on(arena.postgres.clone(), arena.kafka.clone());
        let db = fixture.db.session();
        db.execute(&workload.bodies());
        db.execute(&format!("ALTER TABLE outbox ALTER payload TYPE {} USING NULL", workload.payload));
        if workload.table_partitions > 0 {
            db.execute(&workload.partitioning());
        }
        db.execute(&format!(
            "CREATE TABLE other (note text);
             CREATE PUBLICATION {PUBLICATION} FOR TABLE outbox WITH (publish = 'insert', publish_via_partition_root = true)"
        ));
        for table in workload.further_tables() {
            db.execute(&format!(
                "CREATE TABLE {table} (LIKE outbox INCLUDING ALL); ALTER PUBLICATION {PUBLICATION} ADD TABLE {table}"
            ));
        }
        db.execute(&crate::schedule::waiting_rows(workload.waiting));
        let start_lsn = db.value(&format!(
            "SELECT lsn FROM pg_create_logical_replication_slot('{ORIGINAL_SLOT}', 'pgoutput')"
        ));
        db.execute("SET synchronous_commit = off; SET plan_cache_mode = force_generic_plan; SET jit = off");
        db.execute(&workload.fill(&fixture.topic("")));
        let end_lsn = db.value("SELECT pg_current_wal_insert_lsn()");
        let topics = (0..workload.topics).map(|number| fixture.topic(&number.to_string())).collect();
        let checker = committed(&fixture);
        // Leaves no writing for the timed part.
        db.execute("VACUUM ANALYZE outbox");
        db.execute("CHECKPOINT");
        Self { workload, fixture, topics, start_lsn, end_lsn, written_by_init: OnceLock::new(), checker }
    }

    /// Empty topics, and no slot but the original.
    pub(crate) fn reset(&self) {
        let Fixture { db, kafka, name, .. } = &self.fixture;
        let others = format!("pg_replication_slots WHERE slot_name <> '{ORIGINAL_SLOT}'");
        db.wait_until(&format!("NOT EXISTS (SELECT FROM {others} AND active)"));
        db.execute(&format!("SELECT pg_drop_replication_slot(slot_name) FROM {others}"));
        db.execute("DROP SCHEMA IF EXISTS outboxd CASCADE");
        kafka.delete_topics_containing(name);
        self.create_topics();
    }

    pub(crate) fn empty_topics(&self) {
        self.topics.iter().for_each(|topic| self.fixture.kafka.delete_topic(topic));
        self.create_topics();
    }

    fn create_topics(&self) {
        self.fixture.kafka.create_topics(&self.topics, self.workload.partitions(), &[]);
    }

    /// A slot at the start of the backlog, under a new name.
    pub(crate) fn copy_slot(&self) -> String {
        let name = unique_name();
        self.fixture
            .db
            .execute(&format!("SELECT pg_copy_logical_replication_slot('{ORIGINAL_SLOT}', '{name}')"));
        name
    }

    /// Panics unless every event is in Kafka, once and in order.
    pub(crate) fn assert_arrived(&self) {
        self.checker.clone().delivered_to(&self.fixture.kafka, &self.topics).exactly_once();
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let Fixture { postgres, kafka, name, .. } = &self.fixture;
            postgres.drop_database(name);
            kafka.delete_topics_containing(name);
        }
    }
}

pub(crate) fn unique_name() -> String {
    format!("run_{:08x}", fastrand::u32(..))
}

/// The rows now in the table.
pub(crate) fn committed(fixture: &Fixture) -> Checker {
    let sql = "SELECT id, aggregate_id, (extract(epoch FROM created_at) * 1e6)::bigint FROM outbox WHERE aggregate_type <> 'timer'";
    Checker::from_query(&fixture.db, sql)
}

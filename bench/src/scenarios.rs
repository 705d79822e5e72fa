//! What is measured, and on whom.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Contestant {
    /// outboxd with its defaults
    Outboxd,
    /// outboxd with Kafka transactions
    ExactlyOnce,
    /// outboxd with /metrics fetched every second
    Scraped,
    /// outboxd as `init` configures it, setting published_at
    Marking,
    /// outboxd's first start on a full table
    Backfill,
    /// The same as `init` configures it, setting published_at
    MarkingBackfill,
    /// outboxd with rows that all come due at one moment
    Scheduled,
    /// outboxd replay, from WAL
    Replay,
    /// outboxd verify, from the table
    Verify,
    /// outboxd-client enqueuing, one event a transaction
    Enqueue,
    /// outboxd-client consuming through the inbox
    Consume,
    DebeziumTuned,
    DebeziumDefault,
    /// FOR UPDATE SKIP LOCKED, 100 rows a batch, 100 ms interval
    Poller,
    /// pg_recvlogical to /dev/null
    PgRecvlogical,
    /// Postgres decoding for no client: the ceiling for one slot
    Decoding,
}

use Contestant::*;

impl Contestant {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Outboxd => "outboxd",
            ExactlyOnce => "outboxd, exactly-once",
            Scraped => "outboxd, scraped",
            Marking => "outboxd, marking",
            Backfill => "outboxd backfill",
            MarkingBackfill => "outboxd backfill, marking",
            Scheduled => "outboxd, scheduled",
            Replay => "outboxd replay",
            Verify => "outboxd verify",
            Enqueue => "client, enqueue",
            Consume => "client, consume",
            DebeziumTuned => "Debezium, tuned",
            DebeziumDefault => "Debezium, default",
            Poller => "poller",
            PgRecvlogical => "pg_recvlogical",
            Decoding => "decoding alone",
        }
    }

    pub(crate) fn is_ours(self) -> bool {
        self < DebeziumTuned
    }

    pub(crate) fn is_debezium(self) -> bool {
        matches!(self, DebeziumTuned | DebeziumDefault)
    }

    /// It changes the rows, or adds log that a replay would have to read too. The next run needs a new backlog.
    pub(crate) fn spoils_backlog(self) -> bool {
        matches!(self, Backfill | Marking | MarkingBackfill | Scheduled | Enqueue | Consume | Poller)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Drain,
    FirstEvent,
    /// At this many events a second.
    Latency(u32),
    Idle,
}

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) kind: Kind,
    pub(crate) workload: Workload,
    pub(crate) contestants: &'static [Contestant],
}

/// In the order they run. Large payloads come last, because the Connect worker keeps the heap they need.
#[rustfmt::skip]
pub(crate) const ALL: &[Scenario] = {
    const STANDARD: Workload = Workload::STANDARD;
    const VARIANT: Workload = Workload { events: 300_000, ..STANDARD };
    const SMALL: Workload = Workload { events: 500_000, rows_per_transaction: 1, ..STANDARD };
    const DUEL: &[Contestant] = &[Outboxd, DebeziumTuned];
    const TRIO: &[Contestant] = &[Outboxd, DebeziumTuned, PgRecvlogical];
    const LIVE: &[Contestant] = &[Outboxd, ExactlyOnce, DebeziumTuned, DebeziumDefault, Poller];
    const fn drain(name: &'static str, about: &'static str, workload: Workload, contestants: &'static [Contestant]) -> Scenario {
        Scenario { name, about, kind: Kind::Drain, workload, contestants }
    }
    const fn live(name: &'static str, about: &'static str, kind: Kind, contestants: &'static [Contestant]) -> Scenario {
        Scenario { name, about, kind, workload: Workload { events: 100, ..STANDARD }, contestants }
    }
    &[
        drain("drain", "400-byte jsonb, 10 rows a transaction, 10,000 keys, 12 partitions", STANDARD,
            &[Outboxd, ExactlyOnce, Scraped, Replay, Verify, DebeziumTuned, DebeziumDefault, PgRecvlogical, Decoding, Backfill]),
        drain("small-transactions", "1 row a transaction", SMALL, TRIO),
        live("latency-100", "100 events a second", Kind::Latency(100), LIVE),
        live("latency-200", "200 events a second", Kind::Latency(200), &[Outboxd, Marking, DebeziumTuned]),
        live("latency-2000", "2,000 events a second", Kind::Latency(2000), LIVE),
        Scenario { workload: Workload { events: 100, waiting: 10_000_000, ..STANDARD }, ..live("waiting", "latency-200 beside 10,000,000 rows that wait", Kind::Latency(200), &[Marking]) },
        live("idle", "no events", Kind::Idle, &[Marking]),
        Scenario { workload: Workload { events: 100, tables: 200, ..STANDARD }, ..live("idle-200", "no events in 200 tables", Kind::Idle, &[Marking]) },
        live("start", "a cold process to its first event", Kind::FirstEvent, DUEL),
        drain("marking", "rows are marked as published", VARIANT, &[Marking, DebeziumTuned, Poller]),
        drain("marking-partitions", "the same in a table of 1,000 partitions", Workload { table_partitions: 1000, ..VARIANT }, &[Marking]),
        drain("scheduled", "rows that come due at once", Workload { events: 100_000, ..STANDARD }, &[Scheduled, MarkingBackfill]),
        drain("client", "one connection, one commit an event", Workload { events: 10_000, ..STANDARD }, &[Enqueue, Consume]),
        drain("large-transactions", "100,000 rows a transaction", Workload { rows_per_transaction: 100_000, ..VARIANT }, DUEL),
        drain("one-transaction", "all rows in one transaction", Workload { rows_per_transaction: 1_000_000, ..STANDARD }, TRIO),
        drain("payload-100", "100-byte payloads", Workload { bytes: 100, ..VARIANT }, DUEL),
        drain("topics-200", "200 topics of 1 partition", Workload { topics: 200, ..VARIANT }, DUEL),
        drain("hot-key", "one key", Workload { keys: 1, ..VARIANT }, DUEL),
        drain("bytea", "bytea payloads", Workload { payload: "bytea", ..VARIANT }, DUEL),
        drain("json", "drain with a json column", Workload { payload: "json", ..STANDARD }, DUEL),
        drain("envelope", "key from a JSON path, payload in an envelope", Workload { envelope: true, ..VARIANT }, DUEL),
        drain("tls", "TLS to Postgres and to Kafka", Workload { tls: true, ..VARIANT }, DUEL),
        drain("busy", "4 rows in another table for each event", Workload { other_rows: 4, ..VARIANT }, DUEL),
        drain("round-trip-1", "1 ms more to Postgres and to Kafka", Workload { round_trip: Duration::from_millis(1), ..VARIANT }, DUEL),
        drain("round-trip-20", "20 ms more to Postgres and to Kafka", Workload { round_trip: Duration::from_millis(20), ..VARIANT }, DUEL),
        drain("postgres-18", "drain on Postgres 18", Workload { postgres: Some(18), ..STANDARD }, DUEL),
        drain("postgres-18-small", "small-transactions on Postgres 18", Workload { postgres: Some(18), ..SMALL }, DUEL),
        drain("payload-4k", "4 kB payloads", Workload { events: 50_000, bytes: 4000, ..STANDARD }, DUEL),
        drain("payload-4k-json", "the same in a json column", Workload { events: 50_000, bytes: 4000, payload: "json", ..STANDARD }, DUEL),
        drain("payload-100k", "100 kB payloads", Workload { events: 2000, bytes: 100_000, ..STANDARD }, DUEL),
        drain("backfill", "five times the rows of drain", Workload { events: 5_000_000, ..STANDARD }, &[Outboxd, Backfill]),
        drain("tenfold", "ten times the rows of drain", Workload { events: 10_000_000, ..STANDARD }, &[Outboxd, Verify]),
    ]
};

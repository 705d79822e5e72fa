//! Wherever the log is cut, slices give what the stream gives.

use std::collections::HashMap;

use outboxd_connect::{Database, server_encoding};
use outboxd_decoder::pgoutput::Relation;
use outboxd_decoder::{Change, Lsn, Origin};
use outboxd_replication::{Connection, Plan, Slices, Worker};
use outboxd_tests::{Fixture, Kafka, Postgres, block_on};

const PUBLICATION: &str = "Ré's";

#[derive(Debug, PartialEq)]
struct Event {
    origin: Origin,
    /// `None` for a message.
    relation: Option<Relation>,
    values: Vec<Option<Vec<u8>>>,
    /// The first position that was reported after it.
    followed_by: Option<Lsn>,
}

#[derive(Default)]
struct Reading {
    relations: HashMap<u32, Relation>,
    events: Vec<Event>,
    reached: Lsn,
}

impl Reading {
    fn take(&mut self, change: Change<'_>) {
        let (origin, relation, values) = match change {
            Change::Insert { relation, tuple, origin } => {
                (origin, Some(self.relations[&relation].clone()), tuple.to_vec())
            }
            Change::Message { prefix, content, origin } => (origin, None, vec![Some(prefix), Some(content)]),
            Change::Relation(relation) => return drop(self.relations.insert(relation.oid, relation)),
            Change::Reached(lsn) => {
                let unfollowed = self.events.iter_mut().rev().take_while(|event| event.followed_by.is_none());
                unfollowed.for_each(|event| event.followed_by = Some(lsn));
                self.reached = self.reached.max(lsn);
                return;
            }
            Change::Nothing => return,
        };
        assert!(origin.commit_lsn >= self.reached, "{origin:?} came after position {}", self.reached);
        let values = values.into_iter().map(|value| value.map(<[u8]>::to_vec)).collect();
        self.events.push(Event { origin, relation, values, followed_by: None });
    }
}

/// Overlapping transactions with everything that the log can hold between their rows.
fn write_history(f: &Fixture, random: &mut fastrand::Rng) {
    let sessions = [(); 4].map(|()| f.db.session());
    sessions.iter().for_each(|session| session.execute("BEGIN"));
    for step in 0..600 {
        let number = random.usize(..sessions.len());
        let insert = |size| {
            format!(
                "INSERT INTO t{number} (a) SELECT string_agg('é' || md5(n::text), '') FROM generate_series(0, {size}) n"
            )
        };
        sessions[number].execute(&match random.u8(..40) {
            0..12 => insert(random.u32(..10)),
            12..14 => insert(random.u32(..2000)),
            14..17 => format!("SELECT pg_logical_emit_message({}, 'p', 'm{step}')", random.bool()),
            17..19 => format!("SAVEPOINT s; {}; ROLLBACK TO s", insert(1)),
            19..21 => format!("SAVEPOINT s; {}; RELEASE s", insert(1)),
            21 => format!("ALTER TABLE t{number} ADD c{step} int DEFAULT {step}"),
            22..24 => "INSERT INTO other SELECT generate_series(1, 100)".to_owned(),
            // A checkpoint logs the running transactions, which lets a slot's `restart_lsn` move.
            24..26 => "CHECKPOINT".to_owned(),
            26..28 => "ROLLBACK; BEGIN".to_owned(),
            28..30 => {
                sessions[number].execute("PREPARE TRANSACTION 'x'");
                f.db.execute("INSERT INTO other VALUES (0)");
                sessions[number].execute("COMMIT PREPARED 'x'");
                "BEGIN".to_owned()
            }
            _ => "COMMIT; BEGIN".to_owned(),
        });
    }
    sessions.iter().for_each(|session| session.execute("COMMIT"));
}

async fn copy_of_slot(server: &Database) -> (Connection, String) {
    let mut connection = Connection::open(server, "test").await.unwrap();
    let name = format!("copy_{}", connection.pid());
    connection
        .query(&format!("SELECT pg_copy_logical_replication_slot('original', '{name}', true)"))
        .await
        .unwrap();
    (connection, name)
}

#[test]
fn any_slicing_gives_the_streams_events_and_positions() {
    let postgres = Postgres::start();
    for (seed, encoding) in [(1, "UTF8"), (2, "LATIN1")] {
        let (f, mut random) =
            (Fixture::empty_on(postgres.clone(), Kafka::shared()), fastrand::Rng::with_seed(seed));
        postgres.drop_database(&f.name);
        postgres.admin().execute(&format!(
            "CREATE DATABASE {} TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'",
            f.name
        ));
        (0..4).for_each(|number| f.db.execute(&format!("CREATE TABLE t{number} (a text)")));
        f.db.execute(&format!(
            "CREATE TABLE other (n int); CREATE PUBLICATION \"{PUBLICATION}\" FOR TABLE t0, t1, t2, t3"
        ));
        let start: Lsn =
            f.db.value("SELECT lsn FROM pg_create_logical_replication_slot('original', 'pgoutput')");
        write_history(&f, &mut random);
        let end: Lsn = f.db.value("SELECT pg_current_wal_flush_lsn()");

        block_on(async {
            let server = Database::parse(&f.db.url()).unwrap();
            let encoding = server_encoding(&server.sql("test").await.unwrap()).await.unwrap();
            let (connection, slot) = copy_of_slot(&server).await;
            let mut stream = connection.start(&slot, PUBLICATION, start, encoding.clone()).await.unwrap();
            let mut streamed = Reading::default();
            while streamed.reached < end {
                stream.fill().await.unwrap();
                while let Some(change) = stream.poll_change().unwrap() {
                    streamed.take(change);
                }
            }
            assert!(streamed.events.len() > 150, "{}", streamed.events.len());

            for case in 0..60 {
                // The first cuts fall just around a commit record, and in most cases they are a few bytes apart.
                let commit = streamed.events[random.usize(..streamed.events.len())].origin.commit_lsn;
                let from = if case % 4 == 0 { start } else { Lsn(commit.0 - random.u64(..40)) };
                let first = 1 << random.u32(..if case % 4 == 0 { 20 } else { 5 });
                let plan = Plan::new(from..end, first, end.since(start) / random.u64(1..12));
                let (mut workers, count) = (Vec::new(), random.usize(1..=4));
                for _ in 0..count {
                    let (connection, slot) = copy_of_slot(&server).await;
                    workers
                        .push(Worker::new(connection, &slot, PUBLICATION, encoding.is_some()).await.unwrap());
                }
                let (mut slices, mut sliced) =
                    (Slices::start(workers, plan.clone(), encoding.clone()), Reading::default());
                // The stream has usually got some way into the slices when they take over.
                let overtaken = streamed.events[random.usize(..streamed.events.len())].followed_by.unwrap();
                let from = if case % 3 == 0 { from.max(overtaken) } else { from };
                slices.skip_to(from);
                while slices.fill().await.unwrap() {
                    while let Some(change) = slices.poll_change().unwrap() {
                        sliced.take(change);
                    }
                }
                let expected = streamed.events.iter().filter(|event| event.origin.commit_lsn >= from);
                assert!(
                    sliced.events.iter().eq(expected),
                    "seed {seed}, case {case}: {count} workers, {plan:?}"
                );
                assert!(sliced.reached >= end);
            }
        });
        postgres.drop_database(&f.name);
    }
}

//! The SQL and the Rust client that applications use at both ends.

use std::ffi::CString;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

use outboxd_client::{
    Error, Event, HandlerError, Inbox, NewEvent, Outcome, cancel, enqueue, schedule, schema,
};
use outboxd_tests::*;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{Offset, TopicPartitionList};
use tokio::task::JoinHandle;
use tokio_postgres::Transaction;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

fn fixture() -> Fixture {
    let f = Fixture::new();
    f.db.execute(&[schema::ENQUEUE, schema::INBOX].concat());
    f.db.execute("CREATE TABLE effects (seq serial, id text); CREATE TABLE broken (id text)");
    f
}

fn inbox(f: &Fixture) -> Inbox {
    block_on(Inbox::new(f.db.session().client, &f.name)).unwrap().retry_delays([Duration::ZERO; 2])
}

fn event(id: &str) -> Event {
    Event { id: id.into(), topic: "events".into(), ..Event::default() }
}

/// Has an effect and emits a follow-up, then fails if the event is listed in `broken`.
async fn handle(tx: &Transaction<'_>, event: &Event) -> Result<(), HandlerError> {
    tx.execute("INSERT INTO effects (id) VALUES ($1)", &[&event.id]).await?;
    let payload: serde_json::Value = event.json()?;
    enqueue(tx, NewEvent { aggregate_type: "test", aggregate_id: &event.id, event_type: "next", payload })
        .await?;
    match tx.execute("SELECT FROM broken WHERE id = $1", &[&event.id]).await? {
        0 => Ok(()),
        _ => Err("out of \0 order".into()),
    }
}

/// A consumer of the fixture's topic, until it is dropped.
struct Worker(JoinHandle<Error>);

impl Worker {
    fn start(f: &Fixture) -> Self {
        let (mut inbox, mut kafka, topic) = (inbox(f), f.kafka.client_config(), f.events());
        kafka.set("auto.commit.interval.ms", "10").set("enable.auto.offset.store", "true");
        let consume = async move { inbox.consume(&kafka, &[&topic], handle).await.unwrap_err() };
        block_on(async { Self(tokio::spawn(consume)) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn record(f: &Fixture, key: &str, id: &str) -> Record {
    let traceparent = format!("00-{TRACE}-b7ad6b7169203331-01");
    let headers = vec![("id".into(), Some(id.into())), ("traceparent".into(), Some(traceparent.into()))];
    Record {
        topic: f.events(),
        key: Some(key.into()),
        value: Some("[1]".into()),
        headers,
        ..Record::default()
    }
}

fn effects(f: &Fixture) -> String {
    f.db.column("SELECT id FROM effects ORDER BY seq").join(" ")
}

fn committed_offset(f: &Fixture) -> Offset {
    let group: BaseConsumer = f.kafka.client_config().set("group.id", &f.name).create().unwrap();
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition(&f.events(), 0);
    group.committed_offsets(partitions, PATIENCE).unwrap().elements()[0].offset()
}

#[test]
fn the_sql_in_the_guide_returns_what_it_says() {
    let f = Fixture::new();
    let guide = include_str!("../../docs/applications.md");
    let examples: String =
        guide.split("```sql").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
    let promised: Vec<_> =
        examples.lines().filter_map(|line| Some(line.split_once("-- returns ")?.1)).collect();
    let script = f.dir.write("guide.sql", [schema::ENQUEUE, schema::INBOX, &examples].concat());
    let mut psql = f.postgres.program("psql");
    psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", &f.db.url(), "-f"]).arg(script);
    let output = Process::spawn("psql", &psql, &f.dir).wait().success();
    assert!(!promised.is_empty());
    assert_eq!(output.stdout.lines().collect::<Vec<_>>(), promised);
}

#[test]
fn events_of_one_transaction_keep_their_order_in_the_table_and_roll_back_with_it() {
    let f = fixture();
    let fifty = "SELECT outbox_enqueue('t', n::text, 'e', NULL) FROM generate_series(1, 50) n";
    f.db.execute(&format!("BEGIN; {fifty}; ROLLBACK; {fifty}"));
    let expected: Vec<_> = (1..=50).map(|n| n.to_string()).collect();
    assert_eq!(f.db.column("SELECT aggregate_id FROM outbox ORDER BY created_at, id"), expected);
    let error = f.db.try_execute("SELECT outbox_enqueue('t', 'k', 'e', '{}', '[]')").unwrap_err();
    assert_eq!(error.as_db_error().unwrap().message(), "headers must be a JSON object");
}

#[test]
fn pruning_keeps_every_claim_that_a_replay_could_need() {
    let f = fixture();
    f.db.execute(
        "INSERT INTO inbox SELECT n, 'c', now() - n * interval '24h' + '1h' FROM generate_series(1, 20) n",
    );
    for too_short in ["'1 hour'", "NULL", "'2 days', '-1 day'"] {
        assert!(f.db.try_execute(&format!("SELECT inbox_prune({too_short})")).is_err(), "{too_short}");
    }
    let prune = || f.db.value::<u32>("SELECT inbox_prune('3 days', batch => 6)");
    assert_eq!([prune(), prune(), prune()], [6, 4, 0]);
    assert_eq!(f.db.value::<u32>("SELECT max(event_id::int) FROM inbox"), 10);
}

#[test]
fn an_older_version_waits_for_a_newer_one_and_then_loses() {
    let f = fixture();
    let newer = f.db.session();
    newer.execute("BEGIN; SELECT inbox_advance('a', 'c', 2)");
    std::thread::scope(|scope| {
        let older = scope.spawn(|| f.db.session().value::<String>("SELECT inbox_advance('a', 'c', 1)"));
        wait_until_blocked(&f, 1);
        newer.execute("COMMIT");
        assert_eq!(older.join().unwrap(), "f");
    });
    assert!(f.db.holds("inbox_advance('a', 'other', 1) AND inbox_advance('a', 'c', 3)"));
}

fn wait_until_blocked(f: &Fixture, sessions: u64) {
    let blocked = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    eventually("sessions to block", || f.db.count(blocked) == sessions);
}

#[test]
fn two_workers_racing_on_one_event_apply_it_once() {
    let f = fixture();
    let gate = f.db.session();
    gate.execute("BEGIN; LOCK effects");
    let outcomes = std::thread::scope(|scope| {
        let workers =
            [(); 2].map(|()| scope.spawn(|| block_on(inbox(&f).apply(&event("a"), &handle)).unwrap()));
        // One is in its handler, and the other at the claim.
        wait_until_blocked(&f, 2);
        gate.execute("COMMIT");
        workers.map(|worker| worker.join().unwrap())
    });
    assert!(outcomes.contains(&Outcome::Applied) && outcomes.contains(&Outcome::Duplicate), "{outcomes:?}");
    assert_eq!((effects(&f).as_str(), f.db.count("outbox")), ("a", 1));
}

#[test]
fn a_handler_is_retried_and_an_error_that_it_swallows_still_counts() {
    let f = fixture();
    let (mut inbox, calls) = (inbox(&f), AtomicU32::new(0));
    let flaky = async |tx: &Transaction<'_>, event: &Event| {
        handle(tx, event).await?;
        if calls.fetch_add(1, Ordering::Relaxed) < 2 { Err("not yet".into()) } else { Ok(()) }
    };
    assert_eq!(block_on(inbox.apply(&event("a"), &flaky)).unwrap(), Outcome::Applied);

    let careless = async |tx: &Transaction<'_>, _: &Event| {
        let _ = tx.batch_execute("SELECT 1 / 0").await;
        Ok(())
    };
    assert_eq!(block_on(inbox.apply(&event("b"), &careless)).unwrap(), Outcome::Parked);
    assert_eq!(block_on(inbox.apply(&event("b"), &handle)).unwrap(), Outcome::Parked);
    assert!(f.db.value::<String>("SELECT error FROM inbox_parked").contains("transaction is aborted"));
    assert_eq!((effects(&f).as_str(), f.db.count("outbox"), f.db.count("inbox")), ("a", 1, 1));
}

#[test]
fn a_failed_event_holds_back_only_its_key_until_it_is_retried_or_dropped() {
    let f = fixture();
    f.db.execute("INSERT INTO broken VALUES ('a1'), ('b1')");
    let long_key: String = std::iter::repeat_with(fastrand::alphanumeric).take(10_000).collect();
    let keyed = [("a", "a1"), (&long_key, "b1"), ("a", "a2"), (&long_key, "b2"), ("a", "a3"), ("c", "c1")];
    let records = keyed.map(|(key, id)| record(&f, key, id));
    f.kafka.produce(&records);
    f.kafka.produce(&records);
    f.kafka.produce(&[Record { headers: vec![("null".into(), None)], ..record(&f, "d", "") }]);
    let _worker = Worker::start(&f);
    eventually("every offset to be committed", || committed_offset(&f) == Offset::Offset(13));
    assert_eq!(effects(&f), "c1");
    let parked =
        f.db.column("SELECT concat_ws(': ', event_id, left(error, 15)) FROM inbox_parked ORDER BY seq");
    let nameless = format!("{}/0/12: no `id` header ", f.events());
    assert_eq!(parked, [r"a1: out of \0 order", r"b1: out of \0 order", "a2", "b2", "a3", &nameless]);

    f.db.execute("DELETE FROM broken; UPDATE inbox_parked SET error = NULL WHERE event_id = 'a1'");
    eventually("the first key to be released", || effects(&f) == "c1 a1 a2 a3");
    f.db.execute("DELETE FROM inbox_parked WHERE error IS NOT NULL");
    eventually("the second key to be released", || f.db.count("inbox_parked") == 0);
    assert_eq!(effects(&f), "c1 a1 a2 a3 b2");
    let follow_ups = format!("outbox WHERE payload = '[1]' AND headers->>'traceparent' LIKE '00-{TRACE}-%'");
    assert_eq!((f.db.count(&follow_ups), f.db.count("outbox")), (5, 5));
}

#[test]
fn a_header_name_that_is_not_utf_8_does_not_stop_the_consumer() {
    use rdkafka::bindings::{rd_kafka_producev, rd_kafka_vtype_t::*};
    let f = fixture();
    f.kafka.create_topic(&f.events(), 1, &[]);
    let producer: BaseProducer = f.kafka.client_config().create().unwrap();
    let topic = CString::new(f.events()).unwrap();
    // SAFETY: each argument has the type that its tag requires, and is copied. The crate takes only UTF-8 names.
    #[allow(unsafe_code)]
    #[rustfmt::skip]
    unsafe {
        rd_kafka_producev(
            producer.client().native_ptr(),
            RD_KAFKA_VTYPE_TOPIC, topic.as_ptr(),
            RD_KAFKA_VTYPE_HEADER, c"\xff".as_ptr(), c"".as_ptr(), 0_isize,
            RD_KAFKA_VTYPE_HEADER, c"id".as_ptr(), c"a".as_ptr(), 1_isize,
            RD_KAFKA_VTYPE_END,
        )
    };
    producer.flush(PATIENCE).unwrap();
    let _worker = Worker::start(&f);
    eventually("the event to take effect", || effects(&f) == "a");
}

#[test]
fn a_lost_database_neither_parks_the_event_nor_commits_its_offset() {
    let f = fixture();
    f.kafka.produce(&[record(&f, "k", "a")]);
    let mut worker = Worker::start(&f);
    eventually("the first offset to be committed", || committed_offset(&f) == Offset::Offset(1));

    let gate = f.db.session();
    gate.execute("BEGIN; LOCK effects");
    f.kafka.produce(&[record(&f, "k", "b")]);
    wait_until_blocked(&f, 1);
    f.db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
         WHERE datname = current_database() AND wait_event_type = 'Lock'",
    );
    assert!(matches!(block_on(&mut worker.0).unwrap(), Error::Postgres(_)));
    gate.execute("COMMIT");
    assert_eq!((committed_offset(&f), f.db.count("inbox_parked")), (Offset::Offset(1), 0));

    let _worker = Worker::start(&f);
    eventually("the event to be delivered again", || effects(&f) == "a b");
}

#[test]
fn a_database_without_the_inbox_is_reported_at_the_start() {
    let f = Fixture::empty();
    assert!(matches!(block_on(Inbox::new(f.db.session().client, "c")), Err(Error::Schema(_))));
}

#[test]
fn an_event_can_be_cancelled_until_its_time() {
    let f = fixture();
    let mut session = f.db.session();
    let outcomes = block_on(async {
        let (transaction, mut outcomes) = (session.client.transaction().await.unwrap(), Vec::new());
        let event = NewEvent { aggregate_type: "t", aggregate_id: "k", event_type: "e", payload: 1 };
        for time in [SystemTime::now() + Duration::from_secs(3600), SystemTime::UNIX_EPOCH] {
            let id = schedule(&transaction, event, time).await.unwrap();
            outcomes.push(cancel(&transaction, id).await.unwrap());
        }
        transaction.commit().await.map(|()| outcomes).unwrap()
    });
    assert_eq!(outcomes, [true, false]);
    assert_eq!(f.db.column("SELECT extract(epoch FROM deliver_at)::int FROM outbox"), ["0"]);
}

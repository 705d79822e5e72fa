//! The whole saga, as processes, on real Postgres and Kafka.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use outboxd_client::schema;
use outboxd_tests::*;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};

const SERVICES: [&str; 4] = ["payment", "fraud", "ledger", "notification"];
const CONSUMES: [&[&str]; 4] = [OUTCOMES, &["received"], &["approved"], OUTCOMES];
const OUTCOMES: &[&str] = &["settled", "rejected", "failed"];
const EMITTERS: usize = 3;
const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/outboxd.toml");
const SLOW: Duration = Duration::from_secs(240);

struct Saga {
    /// In the order of `SERVICES`.
    services: [Fixture; 4],
    port: u16,
}

impl Saga {
    /// The topics have fixed names, so the broker is its own. Also returns the services, then the relays.
    fn start() -> (Self, Vec<Process>) {
        let kafka = Kafka::start();
        let services = SERVICES.map(|name| {
            let f = Fixture::on(Postgres::shared(), kafka.clone());
            let own =
                fs::read_to_string(format!("{}/schema/{name}.sql", env!("CARGO_MANIFEST_DIR"))).unwrap();
            f.db.execute(&[schema::ENQUEUE, schema::INBOX, &own].concat());
            f
        });
        for event in ["received", "approved", "settled", "rejected", "failed"] {
            kafka.create_topic(&topic(event), 3, &[]);
        }
        let saga = Self { services, port: free_port() };
        let mut processes: Vec<_> = (0..SERVICES.len() + EMITTERS).map(|index| saga.spawn(index)).collect();
        for relay in &mut processes[SERVICES.len()..] {
            relay.wait_for_log("streaming");
        }
        (saga, processes)
    }

    fn spawn(&self, index: usize) -> Process {
        let f = &self.services[index % SERVICES.len()];
        let Some(&name) = SERVICES.get(index) else { return f.spawn(&["run", "--config", CONFIG]) };
        let mut command = Command::new(env!("CARGO_BIN_EXE_outboxd-payments"));
        command.env("DATABASE_URL", f.db.url()).env("KAFKA_BROKERS", f.kafka.brokers()).arg(name);
        command.args((name == "payment").then(|| format!("--listen=127.0.0.1:{}", self.port)));
        Process::spawn(name, &command, &f.dir)
    }

    /// Repeats the request until the service answers, as a real client would.
    fn pay(&self, key: &str, order: &Value, trace: &str) -> (u16, String) {
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
        eventually("the payment service to answer", || {
            let request = agent.post(format!("http://127.0.0.1:{}/payment", self.port));
            let request = request.header("x-idempotency-key", key).header("content-type", "application/json");
            let request = request.header("traceparent", format!("00-{trace}-b7ad6b7169203331-01"));
            let mut response = request.send(order.to_string()).ok()?;
            Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
        })
    }

    fn wait_until_ended(&self, payments: u64) {
        let [payment, .., notification] = &self.services;
        eventually_within(SLOW, "every payment to end", || {
            payment.db.count("payments WHERE state <> 'pending'") >= payments
                && notification.db.count("notifications") >= payments
        });
    }

    /// Waits until every service has committed the offset of every record in its topics.
    fn wait_until_consumed(&self) {
        let kafka = &self.services[0].kafka;
        for (name, events) in SERVICES.into_iter().zip(CONSUMES) {
            let mut ends = TopicPartitionList::new();
            for topic in events.iter().map(|event| topic(event)) {
                for (partition, end) in (0..).zip(kafka.end_offsets(&topic)).filter(|&(_, end)| end > 0) {
                    ends.add_partition_offset(&topic, partition, Offset::Offset(end)).unwrap();
                }
            }
            let group: BaseConsumer = kafka.client_config().set("group.id", name).create().unwrap();
            eventually_within(SLOW, &format!("{name} to consume everything"), || {
                group.committed_offsets(ends.clone(), PATIENCE).unwrap().to_topic_map() == ends.to_topic_map()
            });
        }
    }

    fn records(&self, event: &str) -> Vec<Record> {
        self.services[0].kafka.read(&topic(event))
    }

    /// A digest of every application table of every service.
    fn digest(&self) -> Vec<String> {
        let tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1";
        let of_service = |f: &Fixture| -> Vec<String> {
            let digest = |table| {
                f.db.value(&format!(
                    "SELECT concat('{table} ', md5(string_agg(t::text, '' ORDER BY t::text))) FROM {table} t"
                ))
            };
            f.db.column(tables).into_iter().map(digest).collect()
        };
        self.services.iter().flat_map(of_service).collect()
    }
}

fn topic(event: &str) -> String {
    format!("payment.{event}.v1")
}

#[test]
fn each_ending_follows_one_trace_and_a_repeated_request_makes_one_payment() {
    let (saga, _processes) = Saga::start();
    let cases = [
        ("alice", 2500, "settled", &["received", "approved", "settled"][..]),
        ("alice", 5_000_000, "rejected", &["received", "rejected"]),
        ("carol", 100, "compensated", &["received", "approved", "failed"]),
    ];
    for (number, (payer, cents, state, hops)) in (1..).zip(cases) {
        let (order, trace) =
            (json!({ "payer": payer, "payee": "bob", "cents": cents }), format!("{number:032x}"));
        let (status, answer) = saga.pay(state, &order, &trace);
        assert_eq!((status, saga.pay(state, &order, &trace)), (202, (202, answer.clone())));
        saga.wait_until_ended(number);

        let id = serde_json::from_str::<Value>(&answer).unwrap()["id"].as_str().unwrap().to_owned();
        let (_, shown) = http_get(saga.port, &format!("/payment/{id}")).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&shown).unwrap()["state"], state);
        let mut spans = BTreeSet::new();
        for hop in hops {
            let record = saga.records(hop).into_iter().find(|record| record.key_text() == id).unwrap();
            let traceparent = record.header("traceparent").unwrap().to_owned();
            assert!(traceparent.starts_with(&format!("00-{trace}-")), "{hop}: {traceparent}");
            assert!(spans.insert(traceparent), "{hop} has no span of its own");
        }
        let notified = format!("SELECT trace_id FROM notifications WHERE payment_id = '{id}'");
        assert_eq!(saga.services[3].db.column(&notified), [trace]);
    }

    let order = |cents: i64| json!({ "payer": "alice", "payee": "bob", "cents": cents });
    assert_eq!(saga.pay("settled", &order(1), "").0, 409);
    assert_eq!(saga.pay("", &order(1), "").0, 400);
    assert_eq!(saga.pay("negative", &order(-1), "").0, 400);
    assert_eq!(saga.services[0].db.count("payments"), 3);
}

#[test]
fn two_thousand_payments_survive_random_kills_and_a_full_replay() {
    const PAYMENTS: u64 = 2000;
    const KILLS: u64 = 28;
    let (saga, mut processes) = Saga::start();
    let [payment, fraud, ledger, notification] = &saga.services;
    let total = || ledger.db.value::<i64>("SELECT sum(cents) FROM accounts");
    let opening_total = total();

    thread::scope(|scope| {
        let customers = scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            for number in 0..PAYMENTS {
                let [payer, payee] = [(); 2].map(|()| random.choice(["alice", "bob", "carol"]));
                let cents = if number % 10 == 0 { 2_000_000 } else { random.i64(1..50_000) };
                let order = json!({ "payer": payer, "payee": payee, "cents": cents });
                assert_eq!(saga.pay(&number.to_string(), &order, "").0, 202);
            }
        });
        // Kills are paced by the work done in all services, so that they are spread over all of it.
        let progress =
            || payment.db.count("payments") + ledger.db.count("inbox") + notification.db.count("inbox");
        let mut victims: Vec<_> = (0..processes.len()).cycle().take(KILLS as usize).collect();
        fastrand::Rng::with_seed(2).shuffle(&mut victims);
        for (kill, victim) in (1..).zip(victims) {
            eventually_within(SLOW, "more work to be done", || progress() >= kill * PAYMENTS * 5 / 2 / KILLS);
            processes[victim].kill();
            processes[victim] = saga.spawn(victim);
        }
        customers.join().unwrap();
    });
    saga.wait_until_ended(PAYMENTS);

    let ids = |f: &Fixture, column, from| f.db.column(&format!("SELECT {column} FROM {from} ORDER BY 1"));
    let all = ids(payment, "id", "payments");
    assert_eq!(all.len() as u64, PAYMENTS);
    assert_eq!(ids(fraud, "payment_id", "reviews"), all);
    assert_eq!(ids(notification, "payment_id", "notifications"), all);
    for (state, f, event) in
        [("settled", ledger, "settled"), ("rejected", fraud, "rejected"), ("compensated", ledger, "failed")]
    {
        let ended = payment.db.column(&format!("SELECT id FROM payments WHERE state = '{state}' ORDER BY 1"));
        let emitted =
            format!("SELECT aggregate_id::uuid FROM outbox WHERE event_type = '{}' ORDER BY 1", topic(event));
        assert!(ended.len() >= 100, "only {} were {state}", ended.len());
        assert_eq!(f.db.column(&emitted), ended);
    }
    assert_eq!(total(), opening_total);
    // A transfer made twice would keep the total, but not each balance. Carol began with nothing.
    let carols = "SELECT sum(cents * ((payee = 'carol')::int - (payer = 'carol')::int)) FROM payments
                  WHERE state = 'settled'";
    assert_eq!(
        ledger.db.column("SELECT cents FROM accounts WHERE name = 'carol'"),
        payment.db.column(carols)
    );

    let sent = || -> i64 {
        let topics = payment.kafka.topics().into_iter().filter(|topic| topic.starts_with("payment."));
        topics.flat_map(|topic| payment.kafka.end_offsets(&topic)).sum()
    };
    let (before, sent_before) = (saga.digest(), sent());
    for f in &saga.services[..EMITTERS] {
        let checkpoints = f.outboxd(&["checkpoints", "--json", "--config", CONFIG]).success().json();
        let first = first_position(&checkpoints);
        f.outboxd(&["replay", "--from-lsn", first, "--yes", "--config", CONFIG]).success();
    }
    let events: u64 = saga.services.iter().map(|f| f.db.count("outbox")).sum();
    assert!(sent() - sent_before >= events as i64, "the replay left events out");
    saga.wait_until_consumed();
    assert_eq!(saga.digest(), before);
    assert!(saga.services.iter().all(|f| f.db.count("inbox_parked") == 0));
}

fn first_position(checkpoints: &Value) -> &str {
    let positions =
        checkpoints.as_array().unwrap().iter().map(|checkpoint| checkpoint["lsn"].as_str().unwrap());
    let halves =
        |lsn: &&str| lsn.split('/').map(|half| u32::from_str_radix(half, 16).unwrap()).collect::<Vec<_>>();
    positions.min_by_key(halves).unwrap()
}

#[test]
fn the_demo_shows_all_three_endings() {
    let mut demo = Command::new(repository().join("scripts/demo"));
    demo.arg("payments").env("OUTBOXD_BIN", outboxd_binary());
    let output = Process::spawn("demo", &demo, &Scratch::default()).wait_within(SLOW).success();
    let output =
        output.says("2500 cents: settled").says("5000000 cents: rejected").says("100 cents: compensated");
    output.says("again: 3 payments").says("alice 97500, bob 102500, carol 0");
}

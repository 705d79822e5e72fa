//! The broker refuses a batch while later ones are on their way.
//!
//! Two of these tests first show the fault with a bare idempotent producer. If one fails there, the
//! broker or librdkafka has changed, and the publisher's first-record rule may no longer be needed.

use std::time::Duration;

use outboxd_tests::{Fixture, Kafka, Postgres, Proxy, Record, block_on, eventually, throughout};
use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

/// Time for a request to reach a broker whose answers are held back.
const A_MOMENT: Duration = Duration::from_millis(500);

/// Enough that on three brokers partition 0 shares its leader, and so its connection, with another.
const PARTITIONS: i32 = 6;

struct BareProducer(FutureProducer, String);

impl BareProducer {
    /// Knows the topic and has its producer id, but has never written to partition 0.
    fn new(proxy: &Proxy, topic: &str) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", proxy.address()).set("linger.ms", "0").set("batch.num.messages", "1");
        config
            .set("enable.idempotence", "true")
            .set("enable.gapless.guarantee", "true")
            .set("message.timeout.ms", "0");
        let producer = Self(config.create().unwrap(), topic.to_owned());
        for partition in 1..PARTITIONS {
            block_on(producer.send(partition, "warm")).unwrap().unwrap();
        }
        producer
    }

    fn send(&self, partition: i32, value: &str) -> DeliveryFuture {
        self.0.send_result(FutureRecord::<(), _>::to(&self.1).partition(partition).payload(value)).unwrap()
    }
}

/// Partition 0 starts with a record, since the broker does check sequence numbers on one that was never written.
fn create_topic(kafka: &Kafka, topic: &str) {
    kafka.create_topic(topic, PARTITIONS, &[]);
    kafka.produce(&[Record { topic: topic.to_owned(), value: Some(b"0".into()), ..Record::default() }]);
}

fn partition_zero(kafka: &Kafka, topic: &str) -> Vec<String> {
    let records = kafka.read(topic).into_iter().filter(|record| record.partition == 0);
    records.map(|record| record.value_text().chars().take(5).collect()).collect()
}

/// A relay that knows the topic, and has never written to partition 0.
fn relay_through(f: &Fixture, proxy: &Proxy) -> outboxd_tests::Process {
    f.db.execute("ALTER TABLE outbox ADD part int");
    let relay = f.config().set("kafka.brokers", proxy.address()).set("outbox.partition", "{part}").start();
    (1..PARTITIONS).for_each(|partition| insert(f, partition, "'-1'"));
    f.wait_until_confirmed();
    relay
}

fn insert(f: &Fixture, partition: i32, payload: &str) {
    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, part)
         VALUES ('test', 'k{partition}', '{}', {payload}, {partition})",
        f.events()
    ));
}

#[test]
fn a_record_is_not_taken_as_delivered_because_a_later_one_was() {
    let f = Fixture::on(Postgres::shared(), Kafka::builder().brokers(3).start());
    let proxy = f.kafka.proxy();
    // The first record meets a broker that has lost the partition, the second the same broker once it has it back.
    let race = |topic: &str, send: &mut dyn FnMut(&str)| {
        proxy.stall_replies();
        f.kafka.move_leaders(topic);
        throughout(A_MOMENT, "the new leader to stay", || f.kafka.end_offsets(topic)[0] == 1);
        send("1");
        throughout(A_MOMENT, "the first record to be refused", || f.kafka.end_offsets(topic)[0] == 1);
        f.kafka.move_leaders(topic);
        f.kafka.move_leaders(topic);
        throughout(A_MOMENT, "the old leader to stay", || f.kafka.end_offsets(topic)[0] == 1);
        send("2");
    };

    let topic = f.topic("bare");
    create_topic(&f.kafka, &topic);
    let (bare, mut reports) = (BareProducer::new(&proxy, &topic), Vec::new());
    race(&topic, &mut |value| reports.push(bare.send(0, value)));
    eventually("the second record to be written", || f.kafka.end_offsets(&topic)[0] == 2);
    proxy.resume();
    let offsets: Vec<_> =
        reports.into_iter().map(|report| block_on(report).unwrap().unwrap().offset).collect();
    assert!(
        offsets[0] < 0 && offsets[1] == 1,
        "both are reported as delivered, the first without an offset: {offsets:?}"
    );
    assert_eq!(partition_zero(&f.kafka, &topic), ["0", "2"]);

    create_topic(&f.kafka, &f.events());
    let _relay = relay_through(&f, &proxy);
    race(&f.events(), &mut |value| insert(&f, 0, &format!("'{value}'")));
    throughout(A_MOMENT, "the second record to wait", || f.kafka.end_offsets(&f.events())[0] == 1);
    proxy.resume();
    f.wait_until_confirmed();
    assert_eq!(partition_zero(&f.kafka, &f.events()), ["0", "1", "2"]);
}

#[test]
fn a_later_record_does_not_overtake_one_that_the_broker_refused() {
    let f = Fixture::new();
    let proxy = f.kafka.proxy();
    let lower_limit = |topic: &str| {
        f.kafka.alter_topic(topic, &[("max.message.bytes", "1000")]);
        proxy.stall_replies();
    };

    let topic = f.topic("bare");
    create_topic(&f.kafka, &topic);
    let bare = BareProducer::new(&proxy, &topic);
    lower_limit(&topic);
    let reports = [bare.send(0, &"x".repeat(5000)), bare.send(0, "2")];
    eventually("the second record to overtake", || partition_zero(&f.kafka, &topic) == ["0", "2"]);
    proxy.resume();
    let [first, _] = reports;
    assert!(block_on(first).unwrap().is_err());

    create_topic(&f.kafka, &f.events());
    let _relay = relay_through(&f, &proxy);
    lower_limit(&f.events());
    insert(&f, 0, "(SELECT to_jsonb(string_agg(md5(n::text), '')) FROM generate_series(1, 200) n)");
    throughout(A_MOMENT, "the first record to be refused", || partition_zero(&f.kafka, &f.events()) == ["0"]);
    insert(&f, 0, "'2'");
    throughout(A_MOMENT, "the second record to wait", || partition_zero(&f.kafka, &f.events()) == ["0"]);
    proxy.resume();
    f.db.wait_until("(SELECT count(*) FROM outboxd.parked) = 2");
    assert_eq!(partition_zero(&f.kafka, &f.events()), ["0"]);
}

/// The mock broker has no admin requests, so this also covers a broker that tells nothing about its topics.
struct Mock(MockCluster<'static, rdkafka::producer::DefaultProducerContext>);

impl Mock {
    fn new(f: &Fixture) -> Self {
        let cluster = MockCluster::new(2).unwrap();
        cluster.create_topic(&f.events(), 4, 1).unwrap();
        (0..4).for_each(|partition| {
            cluster.partition_leader(&f.events(), partition, Some(partition.min(1) + 1)).unwrap()
        });
        Self(cluster)
    }

    fn config(&self, f: &Fixture) -> outboxd_tests::Config {
        f.config().set("kafka.brokers", self.0.bootstrap_servers()).set("outbox.partition", "{part}")
    }

    fn records_in(&self, f: &Fixture, partition: i32) -> i64 {
        use rdkafka::consumer::{BaseConsumer, Consumer};
        let consumer: BaseConsumer =
            ClientConfig::new().set("bootstrap.servers", self.0.bootstrap_servers()).create().unwrap();
        eventually("the offsets", || {
            consumer.fetch_watermarks(&f.events(), partition, Duration::from_secs(2)).ok()
        })
        .1
    }
}

fn stored_events(f: &Fixture, since: &str) -> bool {
    f.db.holds(&format!(
        "(SELECT lsn FROM outboxd.pipeline) >= '{since}' OR '{}'::pg_lsn >= '{since}'",
        f.confirmed()
    ))
}

#[test]
fn a_stalled_partition_holds_the_slot_while_the_others_flow() {
    let f = Fixture::new();
    f.db.execute("ALTER TABLE outbox ADD part int");
    let mock = Mock::new(&f);
    let mut relay = mock.config(&f).start();
    insert(&f, 1, "'1'");
    f.wait_until_confirmed();

    mock.0.broker_down(1).unwrap();
    insert(&f, 0, "'2'");
    let stalled = f.db.lsn();
    insert(&f, 1, "'3'");
    eventually("the other partition to flow", || mock.records_in(&f, 1) == 2);
    throughout(Duration::from_secs(2), "the position to wait", || !stored_events(&f, &stalled));
    relay.kill();

    mock.0.broker_up(1).unwrap();
    let _relay = mock.config(&f).start();
    eventually("the stalled event to arrive", || mock.records_in(&f, 0) == 1);
}

#[test]
fn a_delivery_that_times_out_and_then_fails_for_good_is_never_confirmed() {
    let f = Fixture::new();
    f.db.execute("ALTER TABLE outbox ADD part int");
    let mock = Mock::new(&f);
    // With parking, the event would be stored in Postgres, and its position rightly confirmed.
    let mut relay = mock.config(&f).set("parking.enabled", false).start();
    insert(&f, 1, "'1'");
    f.wait_until_confirmed();

    mock.0.broker_down(1).unwrap();
    insert(&f, 0, "'2'");
    let failed = f.db.lsn();
    relay.wait_for_log("acknowledged nothing");
    assert!(!stored_events(&f, &failed));

    mock.0
        .request_errors(RDKafkaApiKey::Produce, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_POLICY_VIOLATION; 1000]);
    mock.0.broker_up(1).unwrap();
    relay.wait_for_nth_log(relay.logged("did not take a record") + 3, "did not take a record");
    assert!(!stored_events(&f, &failed));
    assert_eq!(mock.records_in(&f, 0), 0);

    mock.0.clear_request_errors(RDKafkaApiKey::Produce);
    f.wait_until_confirmed();
    assert_eq!(mock.records_in(&f, 0), 1);
}

#[test]
fn the_events_of_a_leader_that_never_answers_are_parked_until_it_does() {
    let f = Fixture::new();
    f.db.execute("ALTER TABLE outbox ADD part int");
    let mock = Mock::new(&f);
    let _relay = mock.config(&f).start();
    insert(&f, 1, "'1'");
    f.wait_until_confirmed();

    mock.0.broker_down(1).unwrap();
    insert(&f, 0, "'2'");
    f.wait_until_confirmed();
    assert_eq!(f.db.count("outboxd.parked WHERE reason LIKE 'partition 0 %'"), 1);
    mock.0.broker_up(1).unwrap();
    eventually("the parked event to arrive", || mock.records_in(&f, 0) == 1);
}

//! What `scripts/demo` shows.

use std::ops::RangeInclusive;

use clap::Parser;
use outboxd_tests::{Checker, Fixture, Isolation, Kafka, Postgres, Reader};
use rdkafka::mocking::MockCluster;

#[derive(Parser)]
struct Options {
    /// Use librdkafka's embedded broker, for want of Apache Kafka
    #[arg(long)]
    embedded_broker: bool,
}

const SHOP: &str = "
    CREATE TABLE orders (id int PRIMARY KEY, status text NOT NULL);

    CREATE PROCEDURE sell(topic text, first int, last int) LANGUAGE plpgsql AS $$
    DECLARE steps text[] := '{placed,paid,shipped}';
    BEGIN
        FOR n IN first..last LOOP
            FOR step IN 1..3 LOOP
                INSERT INTO orders VALUES (n, steps[step]) ON CONFLICT (id) DO UPDATE SET status = excluded.status;
                INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
                VALUES ('order', 'order-' || n, topic, jsonb_build_object('step', step, 'status', steps[step]));
                IF step = 2 AND n % 10 = 0 THEN ROLLBACK; EXIT; END IF;
                COMMIT;
            END LOOP;
        END LOOP;
    END $$";

const COMMITTED: &str = "SELECT id, aggregate_id, payload ->> 'step' FROM outbox";

fn main() {
    let embedded = Options::parse().embedded_broker.then(|| MockCluster::new(1).unwrap());
    let (kafka, broker) = match &embedded {
        Some(mock) => (Kafka::at(&mock.bootstrap_servers()), "librdkafka's embedded stand-in for Kafka"),
        None => (Kafka::shared(), "Apache Kafka"),
    };
    let f = Fixture::on(Postgres::shared(), kafka);
    let topic = f.topic("orders");
    let sell = |orders: RangeInclusive<u32>| {
        f.db.session().execute(&format!("CALL sell('{topic}', {}, {})", orders.start(), orders.end()));
    };
    let mut reader = f.kafka.reader(Isolation::ReadCommitted);
    f.db.execute(SHOP);
    println!("Postgres {} and {broker} are running. This is outboxd.toml:\n", f.postgres.major_version());
    f.minimal_config().text().lines().for_each(|line| println!("    {line}"));

    let mut relay = f.minimal_config().start();
    println!(
        "\n1. The relay streams. Each change to an order commits with its event, which reaches Kafka:\n"
    );
    sell(1..=2);
    show(&mut reader, &topic, 6);

    println!("\n2. Orders pour in, and one payment in ten is rolled back. Midway, the relay gets kill -9.");
    std::thread::scope(|scope| {
        scope.spawn(|| sell(3..=2000));
        reader.wait_for(&[&topic], 500);
        relay.kill();
    });
    sell(2001..=2500);
    let arrived = Checker::from_query(&f.db, COMMITTED).read(&f.kafka, Default::default(), || f.topics());
    println!(
        "   With no relay, {} of {} committed events wait in Postgres.",
        arrived.missing, arrived.committed
    );

    println!("\n3. A new relay catches up, and then new events flow again:\n");
    let mut relay = f.minimal_config().start();
    Checker::from_query(&f.db, COMMITTED).delivered_to(&f.kafka, &[&topic]);
    reader.read(&[&topic]);
    sell(2501..=2501);
    show(&mut reader, &topic, 3);
    relay.stop();

    let tally = Checker::from_query(&f.db, COMMITTED).delivered_to(&f.kafka, &[&topic]);
    println!("\n4. Postgres and Kafka, compared id by id:\n");
    println!("    committed      {:>5}", tally.committed);
    println!("    rolled back    {:>5}", f.db.count("orders WHERE status = 'placed'"));
    println!("    lost           {:>5}", tally.missing);
    println!("    invented       {:>5}", tally.invented);
    println!("    out of order   {:>5}", tally.reordered);
    println!("    repeated       {:>5}   (after the kill, each with its first id)", tally.repeats);
}

fn show(reader: &mut Reader, topic: &str, count: usize) {
    for record in reader.wait_for(&[topic], count) {
        println!("    {}  {:<34} id={}", record.key_text(), record.value_text(), record.id());
    }
}

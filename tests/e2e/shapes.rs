//! Tables that people already run, from `init` to records in Kafka and marks in the table.

use outboxd_tests::{Fixture, Record};

use crate::init::{run_written, written};

/// In the SQL, each row is numbered: 1 was sent by the old relay, 2 is pending, and 3 comes while streaming.
#[derive(Default)]
struct Shape {
    create: &'static str,
    /// Inserts a pending row. `#` stands for its number.
    insert: &'static str,
    /// What the old relay does with every pending row.
    old_relay: &'static str,
    /// The flags that `init` must ask for, with their values.
    asks: &'static [[&'static str; 2]],
    topic: &'static str,
    /// `key value headers`, with `#` for the number.
    record: &'static str,
    /// Holds once everything is sent.
    marked: &'static str,
}

fn describe(record: &Record) -> String {
    let text = |bytes: &Option<Vec<u8>>| {
        bytes.as_ref().map_or("null".into(), |it| String::from_utf8_lossy(it).into_owned())
    };
    let headers = record.headers.iter().filter(|(name, _)| !name.starts_with("outboxd-"));
    let headers: Vec<_> = headers.map(|(name, value)| format!("{name}={}", text(value))).collect();
    format!("{} {} {}", text(&record.key), text(&record.value), headers.join(","))
}

impl Shape {
    /// Gives the records of rows 2 and 3.
    fn relay(&self) -> (Fixture, Vec<Record>) {
        let f = Fixture::empty();
        let insert = |number: &str| f.db.execute(&self.insert.replace('#', number));
        f.db.execute(self.create);
        insert("1");
        f.db.execute(self.old_relay);
        insert("2");
        if !self.asks.is_empty() {
            let output = f.outboxd(&["init"]).exited(2);
            let asked: Vec<_> =
                output.stderr.split_whitespace().filter(|word| word.starts_with("--")).collect();
            assert_eq!(
                asked,
                self.asks.iter().map(|[flag, _]| *flag).collect::<Vec<_>>(),
                "{}",
                output.stderr
            );
        }
        f.outboxd(&[&["init"], self.asks.as_flattened()].concat()).success();
        let mut relay = run_written(&f);
        insert("3");
        f.wait_until_confirmed();
        f.kafka.wait_for(&f.topic(self.topic), 2);
        f.db.wait_until(self.marked);
        relay.stop();
        assert_eq!(f.topics(), [f.topic(self.topic)]);
        let mut records = f.kafka.read(&f.topic(self.topic));
        records.sort_by_key(|record| record.value.clone());
        (f, records)
    }

    fn check(&self) -> Fixture {
        let (f, records) = self.relay();
        let found: Vec<_> = records.iter().map(describe).collect();
        assert_eq!(found, ["2", "3"].map(|number| self.record.replace('#', number)), "{}", written(&f));
        f
    }
}

#[test]
fn timestamp_marker() {
    Shape {
        create: "CREATE TABLE outbox (id uuid PRIMARY KEY, aggregate_type text, aggregate_id uuid, event_type text,
                                      payload jsonb, created_at timestamptz DEFAULT now(), published_at timestamptz);
                 CREATE INDEX ON outbox (created_at) WHERE published_at IS NULL",
        insert: "INSERT INTO outbox VALUES ('00000000-0000-0000-0000-00000000000#', 'order',
                                            'aaaaaaaa-0000-0000-0000-000000000000', 'created', '[#]')",
        old_relay: "UPDATE outbox SET published_at = now()",
        topic: "created",
        record: "aaaaaaaa-0000-0000-0000-000000000000 [#] id=00000000-0000-0000-0000-00000000000#",
        marked: "SELECT count(published_at) = 3 FROM outbox",
        ..Shape::default()
    }
    .check();
}

#[test]
fn state_marker() {
    Shape {
        create: "CREATE TABLE outbox (event_id text PRIMARY KEY, aggregate_id text, aggregate_version int,
                                      payload jsonb, state text NOT NULL DEFAULT 'pending')",
        insert: "INSERT INTO outbox VALUES ('e#', 'k', #, '[#]')",
        old_relay: "UPDATE outbox SET state = 'sent'",
        asks: &[["--topic", "orders"]],
        topic: "orders",
        record: "k [#] id=e#,aggregate_version=#",
        marked: "SELECT every(state = 'sent') FROM outbox",
    }
    .check();
}

#[test]
fn debezium() {
    Shape {
        create:
            "CREATE TABLE outbox (id bigint PRIMARY KEY, aggregatetype varchar(255), aggregateid varchar(255),
                                      type varchar(255), payload jsonb)",
        insert: "INSERT INTO outbox VALUES (#, 'order', 'k', 'Created', '[#]')",
        old_relay: "SELECT",
        asks: &[["--pending", "id > 1"]],
        topic: "outbox.event.order",
        record: "k [#] id=#",
        marked: "SELECT count(*) = 3 FROM outbox",
    }
    .check();
}

#[test]
fn spring_modulith() {
    Shape {
        create: "CREATE TABLE event_publication (id text PRIMARY KEY, listener_id text, event_type text,
                     serialized_event text, publication_date timestamptz, completion_date timestamptz, status text)",
        insert: "INSERT INTO event_publication SELECT listener || #, listener, 'com.shop.Paid', '[#]', now(), NULL,
                     'PUBLISHED' FROM unnest('{kafka,mail}'::text[]) listener",
        old_relay: "UPDATE event_publication SET completion_date = now(), status = 'COMPLETED'",
        asks: &[["--filter", "listener_id=kafka"], ["--topic", "payments"]],
        topic: "payments",
        record: "null [#] id=kafka#",
        marked: "SELECT array_agg(id ORDER BY id) = '{mail2,mail3}' FROM event_publication
                 WHERE completion_date IS NULL OR status <> 'COMPLETED'",
    }
    .check();
}

#[test]
fn tomorrow_one() {
    Shape {
        create: "CREATE TABLE outbox_kafka (id bigint PRIMARY KEY, created timestamp, processed timestamp,
                                            topic varchar(128), key varchar(128), value bytea, headers jsonb);
                 CREATE TABLE outbox_kafka_lock (id text PRIMARY KEY, owner_id text)",
        insert: r#"INSERT INTO outbox_kafka VALUES (#, now(), NULL, 'orders', 'k', '\x003#', '{"x-source": "shop"}')"#,
        old_relay: "UPDATE outbox_kafka SET processed = now()",
        topic: "orders",
        record: "k \0# id=#,x-source=shop",
        marked: "SELECT count(processed) = 3 FROM outbox_kafka",
        ..Shape::default()
    }
    .check();
}

#[test]
fn outbox2kafka_with_no_id_or_primary_key() {
    let (_f, records) = Shape {
        create: "CREATE TABLE outbox (aggregate_id varchar(255), event_type varchar(255), payload text, metadata text,
                                      occurred_on timestamptz, processed_date timestamptz)",
        insert: r#"INSERT INTO outbox VALUES ('k', 'orders', 'p#', '{"by": "me"}', now())"#,
        old_relay: "UPDATE outbox SET processed_date = now()",
        topic: "orders",
        marked: "SELECT count(processed_date) = 3 FROM outbox",
        ..Shape::default()
    }
    .relay();
    let [second, third] = records.as_slice() else { panic!("{records:?}") };
    assert_eq!(describe(second), format!("k p2 id={},by=me", second.id()));
    assert_eq!(describe(third), format!("k p3 id={},by=me", third.id()));
    assert_ne!(second.id(), third.id());
}

#[test]
fn eventuate() {
    Shape {
        create: "CREATE SCHEMA eventuate;
                 CREATE TABLE eventuate.message (id varchar(1000) PRIMARY KEY, destination text, headers text,
                     payload text, published smallint DEFAULT 0, message_partition smallint, creation_time bigint)",
        insert: r#"INSERT INTO eventuate.message VALUES ('m#', 'orders', '{"PARTITION_ID": "k"}', '{"n": #}')"#,
        old_relay: "UPDATE eventuate.message SET published = 1",
        topic: "orders",
        record: r#"k {"payload":"{\"n\": #}","headers":{"PARTITION_ID":"k"}} id=m#"#,
        marked: "SELECT every(published = 1) FROM eventuate.message",
        ..Shape::default()
    }
    .check();
}

#[test]
fn cap_with_quoted_names_and_delayed_rows() {
    let f = Shape {
        create: r#"CREATE SCHEMA cap;
                   CREATE TABLE cap.published ("Id" bigint PRIMARY KEY, "Name" varchar(200), "Content" text,
                       "Added" timestamp, "ExpiresAt" timestamp, "StatusName" varchar(50))"#,
        insert: r#"INSERT INTO cap.published VALUES
                       (#, 'orders', '{"Headers":{"cap-kafka-key":"k"},"Value":{"n":#}}', now(), NULL, 'Scheduled'),
                       (-#, 'later', '{}', now(), NULL, 'Delayed')"#,
        old_relay: r#"UPDATE cap.published SET "StatusName" = 'Succeeded' WHERE "Id" > 0"#,
        topic: "orders",
        record: r#"k {"n":#} id=#,cap-kafka-key=k"#,
        marked: r#"SELECT every(("StatusName" = 'Succeeded') = ("Id" > 0)) FROM cap.published"#,
        ..Shape::default()
    }
    .check();
    assert!(written(&f).contains("\npartitioner = \"crc32\""));
}

#[test]
fn goharvest_with_header_arrays() {
    Shape {
        create:
            "CREATE TABLE outbox (id bigserial PRIMARY KEY, create_time timestamptz, kafka_topic varchar(249),
                     kafka_key varchar(100), kafka_value varchar(10000), kafka_header_keys text[],
                     kafka_header_values text[], leader_id uuid)",
        insert: r#"INSERT INTO outbox VALUES (#, now(), 'orders', 'k', 'v#', '{a,b}', ARRAY['x "y"', ''])"#,
        old_relay: "DELETE FROM outbox",
        topic: "orders",
        record: r#"k v# id=#,a=x "y",b="#,
        marked: "NOT EXISTS (SELECT FROM outbox)",
        ..Shape::default()
    }
    .check();
}

#[test]
fn watermill_forwarder_with_a_base64_payload() {
    Shape {
        create: r#"CREATE TABLE watermill_outbox ("offset" serial PRIMARY KEY, uuid varchar(36), payload json,
                       metadata json, acked boolean NOT NULL DEFAULT false, created_at timestamptz DEFAULT now())"#,
        insert: r#"INSERT INTO watermill_outbox (uuid, payload) VALUES ('outer', json_build_object('destination_topic',
                       'orders', 'uuid', 'u#', 'payload', encode('v#', 'base64'), 'metadata', '{"a": "b"}'::json))"#,
        old_relay: "UPDATE watermill_outbox SET acked = true",
        topic: "orders",
        record: "null v# id=u#,_watermill_message_uuid=u#,a=b",
        marked: "SELECT every(acked) FROM watermill_outbox",
        ..Shape::default()
    }
    .check();
}

#[test]
fn eventferry_with_a_numeric_status() {
    Shape {
        create: "CREATE TABLE outbox (id bigint GENERATED ALWAYS AS IDENTITY, topic text, aggregate_id text,
                                      partition_key text, payload jsonb, headers jsonb, status smallint DEFAULT 0)",
        insert: "INSERT INTO outbox (topic, aggregate_id, partition_key, payload) VALUES ('orders', 'a', 'k', '[#]')",
        old_relay: "UPDATE outbox SET status = 2",
        asks: &[["--pending", "status = 0"], ["--after-publish", "status = 2"]],
        topic: "orders",
        record: "k [#] id=#",
        marked: "SELECT every(status = 2) FROM outbox",
    }
    .check();
}

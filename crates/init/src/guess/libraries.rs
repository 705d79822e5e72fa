//! Tables of outbox libraries whose conventions cannot be read from names alone.

use super::{Guess, json_object};
use crate::{Flag, Value};

impl Guess<'_> {
    pub(super) fn library(&mut self) {
        let recognizers = [
            Self::debezium,
            Self::spring_modulith,
            Self::eventuate,
            Self::cap,
            Self::goharvest,
            Self::watermill,
        ];
        recognizers.iter().find_map(|recognize| recognize(self));
    }

    fn debezium(&mut self) -> Option<()> {
        let route =
            self.table.column("aggregatetype").filter(|_| self.table.has_all(&["aggregateid", "type"]))?;
        let comment = "Debezium's default; --from-debezium also carries over the encodings";
        self.template("topic", format!("outbox.event.{}", route.placeholder("")), comment);
        Some(())
    }

    fn spring_modulith(&mut self) -> Option<()> {
        let table = self.table;
        let (listener, completed) = (table.find(&["listenerid"])?, table.find(&["completiondate"])?);
        let example = format!("{}={}", listener.name, table.sampled(listener).next().unwrap_or("LISTENER"));
        self.ask(
            Flag::Filter,
            "Spring Modulith writes one row for each listener: whose rows go to Kafka?",
            example,
        );
        self.ask(Flag::Topic, "Spring Modulith's table names no topic: where do events go?", "orders");
        // Its status PUBLISHED means not yet completed.
        self.pending(format!("{} IS NULL", completed.sql));
        let status = table.find(&["status"]).map(|status| format!(", {} = 'COMPLETED'", status.sql));
        self.mark(format!("{} = now(){}", completed.sql, status.unwrap_or_default()));
        Some(())
    }

    fn eventuate(&mut self) -> Option<()> {
        let table = Some(self.table)
            .filter(|table| table.has_all(&["destination", "published", "messagepartition"]))?;
        let (payload, headers) = (table.find(&["payload"])?, table.find(&["headers"])?);
        let envelope = [
            ("payload", Value::text(payload.placeholder("|text"))),
            ("headers", Value::text(headers.placeholder("|expand"))),
        ];
        self.set("value", Value::table(envelope), "the envelope that Eventuate's consumers expect");
        self.template("key", headers.placeholder(".PARTITION_ID"), "as Eventuate");
        self.section.remove("headers_from");
        Some(())
    }

    fn cap(&mut self) -> Option<()> {
        let table = self.table;
        let [name, content, status, expires] =
            ["name", "content", "statusname", "expiresat"].map(|it| table.find(&[it]));
        let (name, content, status, expires) = (name?, content?, status?, expires?);
        self.template("topic", name.placeholder(""), "as CAP");
        self.template("key", content.placeholder(".Headers.cap-kafka-key"), "as CAP");
        self.template("value", content.placeholder(".Value|json"), "as CAP");
        self.template("headers_from", content.placeholder(".Headers"), "as CAP");
        self.template("partitioner", "crc32", "CAP produces through librdkafka");
        let undelayed = Value::list(["Scheduled", "Failed", "Succeeded"].map(Value::text));
        self.set(
            "filter",
            Value::table([(&status.name, undelayed)]),
            "delayed messages are left to CAP's scheduler",
        );
        self.mark(format!("{} = 'Succeeded', {} = now() + interval '1 day'", status.sql, expires.sql));
        if !status.present.iter().any(|value| value == "Failed") {
            self.pending(format!("{} = 'Scheduled'", status.sql));
        }
        Some(())
    }

    fn goharvest(&mut self) -> Option<()> {
        self.table.has_all(&["kafkatopic", "kafkaheaderkeys", "leaderid"]).then_some(())?;
        self.template("partitioner", "crc32", "goharvest produces through librdkafka");
        self.template("pending", "true", "goharvest deletes what it has sent");
        self.template("after_publish", "delete", "as goharvest");
        Some(())
    }

    /// Watermill's forwarder wraps each message in an envelope, which only the rows show.
    fn watermill(&mut self) -> Option<()> {
        let payload = self.table.find(&["payload"])?;
        let envelope = json_object(self.table.sampled(payload).next()?)?;
        ["destination_topic", "uuid", "payload"]
            .iter()
            .all(|name| envelope.contains_key(*name))
            .then_some(())?;
        for (key, path) in [
            ("id", ".uuid"),
            ("topic", ".destination_topic"),
            ("value", ".payload|from_base64"),
            ("headers_from", ".metadata"),
        ] {
            self.template(key, payload.placeholder(path), "from the forwarder's envelope");
        }
        let uuid = Value::table([("_watermill_message_uuid", Value::text(payload.placeholder(".uuid")))]);
        self.set("headers", uuid, "where Watermill's consumers look for the id");
        self.template("partitioner", "fnv1a", "Watermill produces through Sarama");
        Some(())
    }
}

//! The real Debezium, on a standalone Kafka Connect worker.

use serde_json::{Value, json};

use crate::net::{LOOPBACK, http};
use crate::process::{run, server_script};
use crate::{Fixture, Kafka, Process, Scratch, eventually, free_port, http_get};

/// The versions of Kafka and Debezium that the scripts install.
pub fn java_versions() -> String {
    run(&mut server_script("versions")).trim_end().to_owned()
}

pub struct Connect {
    pub process: Process,
    port: u16,
}

impl Connect {
    /// Starts a worker with string converters, and waits until it takes connectors.
    pub fn start(kafka: &Kafka) -> Self {
        run(&mut server_script("connect-install"));
        let (scratch, port) = (Scratch::default(), free_port());
        let properties = format!(
            "bootstrap.servers={}
             listeners=http://{LOOPBACK}:{port}
             key.converter=org.apache.kafka.connect.storage.StringConverter
             value.converter=org.apache.kafka.connect.storage.StringConverter
             offset.storage.file.filename=offsets
             plugin.discovery=service_load",
            kafka.brokers()
        );
        let file = scratch.write("worker.properties", properties);
        let mut process = Process::spawn("connect", server_script("connect").arg(file), &scratch);
        process
            .wait_until("its REST API", |_| http_get(port, "/health").filter(|(status, _)| *status == 200));
        Self { process, port }
    }

    /// Creates a connector. It may not be streaming yet: see `Connector::wait_until_streaming`.
    #[track_caller]
    pub fn add(&self, name: &str, config: &Value) -> Connector {
        let answer = http("PUT", self.port, &format!("/connectors/{name}/config"), &config.to_string());
        assert!(matches!(answer, Some((201, _))), "Connect refused the connector: {answer:?}");
        let slot = config["slot.name"].as_str().unwrap_or("debezium").to_owned();
        Connector { port: self.port, path: format!("/connectors/{name}"), slot }
    }
}

pub struct Connector {
    port: u16,
    path: String,
    slot: String,
}

impl Connector {
    /// Panics, with the Java stack trace, if the connector has failed.
    #[track_caller]
    pub fn assert_healthy(&self) {
        let (_, status) = http_get(self.port, &format!("{}/status", self.path)).expect("Connect is gone");
        assert!(!status.contains("FAILED"), "the connector failed: {status}");
    }

    #[track_caller]
    pub fn wait_until_streaming(&self, fixture: &Fixture) {
        let streaming = format!(
            "pg_replication_slots JOIN pg_stat_replication ON pid = active_pid
             WHERE slot_name = '{}' AND state IN ('catchup', 'streaming')",
            self.slot
        );
        eventually("Debezium to stream", || {
            self.assert_healthy();
            fixture.db.count(&streaming) == 1
        });
    }

    /// Deletes the connector, which stops it cleanly and leaves its slot.
    #[track_caller]
    pub fn stop(self) {
        let answer = http("DELETE", self.port, &self.path, "");
        assert!(matches!(answer, Some((204, _))), "Connect did not delete the connector: {answer:?}");
    }
}

impl Fixture {
    /// A connector's `config` that routes the standard table as `Fixture::config` does,
    /// on a slot and a publication named as the relay's are.
    pub fn debezium_config(&self) -> Value {
        json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": self.postgres.host,
            "database.port": self.postgres.port.to_string(),
            "database.user": "postgres",
            "database.password": "unused",
            "database.dbname": self.name,
            "plugin.name": "pgoutput",
            "slot.name": self.name,
            "publication.name": self.name,
            "topic.prefix": self.name,
            "table.include.list": "public.outbox",
            "snapshot.mode": "no_data",
            "key.converter": "org.apache.kafka.connect.storage.StringConverter",
            "value.converter": "org.apache.kafka.connect.storage.StringConverter",
            "transforms": "outbox",
            "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
            "transforms.outbox.table.field.event.key": "aggregate_id",
            "transforms.outbox.route.by.field": "event_type",
            "transforms.outbox.route.topic.replacement": "${routedByValue}",
        })
    }
}

//! Translating a connector: its file formats, its connections, and what is refused.

use outboxd_init::{Answers, Column, Connector, Error, Slot, Surroundings, Table, Translation};
use serde_json::json;

const CONNECTOR: &str = r"
# The shop's outbox
connector.class = io.debezium.connector.postgresql.PostgresConnector
database.hostname = db.internal
database.user = relay
database.password = hunter2
database.dbname = shop
topic.prefix = shop
transforms = outbox
transforms.outbox.type = \
    io.debezium.transforms.outbox.EventRouter
";
const WORKER: &str = r#"
bootstrap.servers=kafka:9093
key.converter=org.apache.kafka.connect.storage.StringConverter
value.converter=org.apache.kafka.connect.json.JsonConverter
value.converter.schemas.enable=false
producer.security.protocol=SASL_SSL
producer.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required username="me" password="hunter2";
"#;

fn database(plugin: Option<&str>) -> Surroundings {
    let table = |name: &str, columns: &[&str]| Table {
        generated: Vec::new(),
        name: name.into(),
        plain_names: vec![name.into()],
        columns: columns
            .iter()
            .map(|&name| Column { name: name.into(), type_oid: 25, ..Column::default() })
            .collect(),
        samples: Vec::new(),
    };
    Surroundings {
        tables: vec![
            table("public.orders", &["id"]),
            table("public.outbox", &["id", "aggregatetype", "aggregateid", "payload"]),
        ],
        slot: plugin.map(|plugin| Slot { plugin: plugin.into() }),
        publication_exists: true,
    }
}

/// The file, or the settings that are refused.
fn translate(connector: &str, worker: Option<&str>, plugin: Option<&str>) -> Result<String, Vec<String>> {
    let mut connector = Connector::parse(connector, worker).unwrap();
    match connector.translate(&database(plugin), &Answers::new()) {
        Ok(findings) => {
            assert!(!format!("{findings:?}{}", connector.draft).contains("hunter2"));
            Ok(connector.draft.to_string())
        }
        Err(Error::Refused(findings)) => Err(findings
            .into_iter()
            .filter(|it| it.verdict == Translation::Refused)
            .map(|it| it.setting)
            .collect()),
        Err(error) => panic!("{error}"),
    }
}

fn with(settings: &str) -> Result<String, Vec<String>> {
    translate(&format!("{CONNECTOR}{settings}"), Some(WORKER), Some("pgoutput"))
}

#[test]
fn the_connections_slot_and_worker_converters_carry_over() {
    let expected = toml::toml! {
        [postgres]
        url = "host=db.internal dbname=shop user=relay"
        password = "${DATABASE_PASSWORD}"
        slot = "debezium"
        publication = "dbz_publication"
        [kafka]
        brokers = "kafka:9093"
        [kafka.properties]
        "security.protocol" = "SASL_SSL"
        "sasl.username" = "me"
        "sasl.password" = "${KAFKA_PASSWORD}"
        [[outbox]]
        table = "public.outbox"
        id = "{id}"
        topic = "outbox.event.{aggregatetype}"
        key = "{aggregateid}"
        value = "{payload|connect_json}"
        trace_from = []
    };
    assert_eq!(with("").unwrap().parse(), Ok(expected));
}

#[test]
fn every_file_format_gives_the_same() {
    let config = json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": "db.internal", "database.user": "relay", "database.password": "hunter2",
        "database.dbname": "shop", "tasks.max": 1, "tombstones.on.delete": false, "slot.name": null,
        "transforms": "outbox", "transforms.outbox.type": "io.debezium.transforms.outbox.EventRouter",
    });
    let rest = json!({ "name": "outbox", "config": config, "tasks": [] });
    for text in [config.to_string(), format!("\n{rest:#}"), CONNECTOR.replace('\n', "\r\n")] {
        assert_eq!(translate(&text, Some(WORKER), Some("pgoutput")), with(""), "{text}");
    }
}

#[test]
fn properties_whose_encoding_is_unclear_are_refused() {
    let Err(error) = Connector::parse(&format!("database.dbname=café\n{CONNECTOR}"), None) else { panic!() };
    assert!(error.to_string().contains("outside ASCII at line 1"), "{error}");
    assert!(with("# café\ndatabase.dbname=caf\\u00e9").unwrap().contains("dbname=café"));
}

#[test]
fn references_to_the_environment_are_kept() {
    let file = with("database.password=${env:PG_SECRET}\ndatabase.hostname=${env:PG_HOST}").unwrap();
    assert!(file.contains(r#"password = "${PG_SECRET}""#) && file.contains("host=${PG_HOST} "), "{file}");
    assert!(with("database.password=${file:/run/secrets:pg}").unwrap().contains("${DATABASE_PASSWORD}"));
}

#[test]
fn a_converter_named_on_the_connector_takes_no_option_from_the_worker() {
    assert!(
        with("value.converter=org.apache.kafka.connect.json.JsonConverter")
            .unwrap()
            .contains("value = { schema =")
    );
}

#[test]
fn unknown_converters_and_a_foreign_slot_are_refused() {
    assert_eq!(translate(CONNECTOR, None, None).unwrap_err(), ["key.converter", "value.converter"]);
    assert_eq!(translate(CONNECTOR, Some(WORKER), Some("decoderbufs")).unwrap_err(), ["plugin.name"]);
}

#[test]
fn settings_that_would_change_records_are_refused_by_name() {
    for settings in [
        "value.converter=io.confluent.connect.avro.AvroConverter",
        "key.converter=io.apicurio.registry.utils.converter.JsonConverter",
        "transforms.mask.type=org.apache.kafka.connect.transforms.MaskField$Value\ntransforms=outbox,mask",
        "column.mask.with.8.chars=public.outbox.payload",
        "column.include.list=public.outbox.(id|payload)",
        "converters=custom",
        "slot.drop.on.stop=true",
        "skipped.operations=c,u",
        "producer.override.partitioner.class=com.shop.ByRegion",
        "transforms.outbox.route.topic.regex=(?<routedByValue>(?!x).*)",
        "transforms.outbox.route.topic.replacement=${nope}",
        "transforms.outbox.table.field.event.key=nope\ntable.include.list=public.outbox",
        "transforms.outbox.table.field.event.payload.id=aggregateid",
        "message.prefix.include.list=audit",
        "transforms.outbox.predicate=p\npredicates.p.type=TopicNameMatches\npredicates.p.pattern=shop.public.outbox",
    ] {
        assert_eq!(with(settings).unwrap_err(), [settings.split('=').next().unwrap()]);
    }
}

#[test]
fn settings_that_leave_records_alone_are_not() {
    let harmless =
        "column.mask.with.8.chars=public.orders.card\nheartbeat.interval.ms=1000\nsome.future.setting=1";
    assert_eq!(with(harmless), with(""));
}

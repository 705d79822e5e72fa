//! Turns the `[kafka]` section into librdkafka settings.

use outboxd_config::Kafka;
use outboxd_publisher::Error;
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::KafkaError;
use secrecy::ExposeSecret;

use crate::Context;

/// Properties that the promises rest on: the name, the values that are safe, and what another breaks.
/// The first safe value is the one used.
const FIXED: &[(&str, &[&str], &str)] = &[
    ("acks", &["all", "-1"], "an acknowledged event could be lost with its broker"),
    ("request.required.acks", &["all", "-1"], "an acknowledged event could be lost with its broker"),
    ("enable.idempotence", &["true"], "retries could repeat and reorder events"),
    ("enable.gapless.guarantee", &["true"], "later events could overtake a refused one"),
    ("message.timeout.ms", &["0"], "later events could overtake one that timed out"),
    ("delivery.timeout.ms", &["0"], "later events could overtake one that timed out"),
    ("retries", &["2147483647"], "later events could overtake one that ran out of retries"),
    ("message.send.max.retries", &["2147483647"], "later events could overtake one that ran out of retries"),
    ("delivery.report.only.error", &["false"], "no acknowledgement would arrive"),
    ("queuing.strategy", &["fifo"], "events would be reordered"),
];

/// Properties that the relay sets itself, with what to use instead.
const MANAGED: &[(&str, &str)] = &[
    ("bootstrap.servers", "set kafka.brokers"),
    ("metadata.broker.list", "set kafka.brokers"),
    ("transactional.id", "set delivery = \"exactly-once\""),
    ("partitioner", "set partitioner in [[outbox]]"),
    ("queue.buffering.max.messages", "the relay bounds its own queue"),
    ("queue.buffering.max.kbytes", "the relay bounds its own queue"),
];

/// Defaults that properties may replace, each under all of its names.
const PRODUCER_DEFAULTS: &[(&[&str], &str)] = &[
    // It applies only to a backlog, since a relay that has caught up flushes at once.
    (&["linger.ms", "queue.buffering.max.ms"], "25"),
    (&["compression.type", "compression.codec"], "lz4"),
    // Each topic's own limit is checked before sending.
    (&["message.max.bytes"], "1000000000"),
    (&["queue.buffering.max.kbytes"], "2147483647"),
    (&["retry.backoff.ms"], "20"),
    // Records for a deleted topic must fail, and not wait for another topic of the same name.
    (&["topic.metadata.propagation.max.ms"], "3000"),
];

const CLIENT_DEFAULTS: &[(&[&str], &str)] = &[
    (&["client.id"], "outboxd"),
    (&["socket.keepalive.enable"], "true"),
    (&["reconnect.backoff.max.ms"], "2000"),
    (&["enable.metrics.push"], "false"),
];

const PROTOCOL: &str = "security.protocol";
const AUTO_CREATE: &str = "allow.auto.create.topics";

/// How to reach and log in to a Kafka cluster.
#[derive(Clone, Debug)]
pub struct Cluster {
    kafka: Kafka,
    /// Whether asking about a missing topic has the broker create it.
    creates_topics: bool,
}

impl Cluster {
    /// Refuses unknown properties, and those that would break a promise.
    pub fn new(kafka: &Kafka) -> Result<Self, Error> {
        for (property, value) in &kafka.properties {
            ensure_safe(property, value.expose_secret())?;
            ClientConfig::new().set(property, value.expose_secret()).create_native_config().map_err(
                |error| {
                    let reason = match error {
                        // librdkafka's wording may quote the value, which may be a secret.
                        KafkaError::ClientConfig(_, reason, _, value) => {
                            reason.replace(&format!("\"{value}\""), "given")
                        }
                        _ => "it holds a zero byte".to_owned(),
                    };
                    Error::Config(format!(
                        "kafka.properties: {property:?} is not valid for librdkafka: {reason}"
                    ))
                },
            )?;
        }
        ensure_credentials_are_used(kafka)?;
        Ok(Self { kafka: kafka.clone(), creates_topics: false })
    }

    pub fn brokers(&self) -> &str {
        &self.kafka.brokers
    }

    /// A consumer for assigned partitions; it joins no group and stores no offsets. Reads the password
    /// afresh, so it may block. With a token, poll it before any other call.
    pub fn consumer(&self, settings: &[(&str, &str)]) -> Result<BaseConsumer<Context>, Error> {
        let mut config = self.client_config(&[])?;
        let own = [
            ("group.id", "outboxd"),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("fetch.wait.max.ms", "10"),
        ];
        for (property, value) in own.iter().chain(settings) {
            config.set(*property, *value);
        }
        config.create_with_context(self.context()).map_err(creation_error)
    }

    pub(crate) fn producer_config(&self, transactional_id: Option<&str>) -> Result<ClientConfig, Error> {
        let mut config = self.client_config(PRODUCER_DEFAULTS)?;
        for (property, safe, _) in FIXED {
            config.set(*property, safe[0]);
        }
        if let Some(id) = transactional_id {
            // A failed record aborts its whole transaction, so nothing can overtake it.
            config
                .remove("message.timeout.ms")
                .remove("delivery.timeout.ms")
                .remove("enable.gapless.guarantee");
            config.set("transactional.id", id);
        }
        Ok(config)
    }

    /// The settings for a client that has the broker create topics, unless the properties forbid that.
    pub(crate) fn creating_topics(&self) -> Option<Self> {
        let mut given = ClientConfig::new();
        given.set(
            AUTO_CREATE,
            self.kafka.properties.get(AUTO_CREATE).map_or("true", |value| value.expose_secret()),
        );
        // librdkafka knows several spellings of a boolean, and reads back only one.
        let is_allowed = given.create_native_config().ok()?.get(AUTO_CREATE).ok()? == "true";
        is_allowed.then(|| Self { creates_topics: true, ..self.clone() })
    }

    pub(crate) fn context(&self) -> Context {
        Context::new(self.kafka.token.clone())
    }

    fn client_config(&self, defaults: &[(&[&str], &str)]) -> Result<ClientConfig, Error> {
        let mut config = ClientConfig::new();
        config.set_log_level(RDKafkaLogLevel::Debug).set("bootstrap.servers", &self.kafka.brokers);
        for (names, value) in CLIENT_DEFAULTS.iter().chain(defaults) {
            if !names.iter().any(|name| self.kafka.properties.contains_key(*name)) {
                config.set(names[0], *value);
            }
        }
        for (property, value) in &self.kafka.properties {
            config.set(property, value.expose_secret());
        }
        config.set(AUTO_CREATE, self.creates_topics.to_string());
        if let Some(source) = &self.kafka.password {
            let password = source.read().map_err(|error| match error.is_transient() {
                true => Error::Unreachable {
                    brokers: self.kafka.brokers.clone(),
                    reason: format!("no password: {error}"),
                },
                false => Error::Config(format!("Kafka password: {error}")),
            })?;
            config.set("sasl.password", password.expose_secret());
        }
        Ok(config)
    }
}

pub(crate) fn creation_error(error: KafkaError) -> Error {
    let reason = match error {
        KafkaError::ClientCreation(reason) => reason,
        KafkaError::ClientConfig(_, _, property, _) => format!("{property} has an invalid value"),
        _ => "a value holds a zero byte".to_owned(),
    };
    Error::Config(format!("the Kafka settings do not work together: {reason}; see [kafka.properties]"))
}

/// librdkafka would ignore them, and connect anonymously and in the clear.
fn ensure_credentials_are_used(kafka: &Kafka) -> Result<(), Error> {
    let secured = kafka.properties.keys().any(|name| name.starts_with("ssl.") || name.starts_with("sasl."));
    if (secured || kafka.password.is_some() || kafka.token.is_some())
        && !kafka.properties.contains_key(PROTOCOL)
    {
        return Err(Error::Config(format!(
            "[kafka] has TLS or SASL settings, which do nothing over plain text; set {PROTOCOL:?} in \
             [kafka.properties] to \"ssl\", \"sasl_ssl\" or \"sasl_plaintext\""
        )));
    }
    Ok(())
}

fn ensure_safe(property: &str, value: &str) -> Result<(), Error> {
    // librdkafka also takes topic properties under this prefix.
    let name = property.strip_prefix("topic.").unwrap_or(property);
    let fixed = FIXED.iter().find(|(fixed, safe, _)| *fixed == name && !safe.contains(&value));
    let managed = MANAGED.iter().find(|(managed, _)| *managed == name);
    match fixed.map(|(_, _, harm)| harm).or(managed.map(|(_, instead)| instead)) {
        Some(why) => Err(Error::Config(format!("kafka.properties: remove {property:?}: {why}"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(property: &str, value: &str) -> Result<Cluster, Error> {
        let properties = [(property.to_owned(), value.into())].into();
        Cluster::new(&Kafka { brokers: "localhost:1".into(), properties, password: None, token: None })
    }

    #[test]
    fn unsafe_and_unknown_properties_are_refused_by_name() {
        for (property, value) in
            [("acks", "1"), ("topic.request.required.acks", "0"), ("transactional.id", "x"), ("linger", "5")]
        {
            assert!(cluster(property, value).unwrap_err().to_string().contains(property));
        }
        assert!(cluster("acks", "all").is_ok());
    }

    #[test]
    fn security_settings_without_a_protocol_are_refused() {
        for property in ["ssl.ca.location", "sasl.password"] {
            assert!(cluster(property, "x").unwrap_err().to_string().contains(PROTOCOL));
        }
    }

    #[test]
    fn an_invalid_value_is_not_echoed() {
        let message = cluster("security.protocol", "hunter2").unwrap_err().to_string();
        assert!(!message.contains("hunter2"), "{message}");
    }

    #[test]
    fn a_property_replaces_a_default_under_either_name() {
        let config = cluster("compression.codec", "zstd").unwrap().producer_config(None).unwrap();
        assert_eq!(config.create_native_config().unwrap().get("compression.codec").unwrap(), "zstd");
    }
}

//! How the connector reaches Postgres and Kafka. Passwords become `${NAME}` references.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::settings::{Settings, Translation};
use crate::{Draft, Value};

const DATABASE_PASSWORD: &str = "DATABASE_PASSWORD";
/// Debezium's `database.*` settings with libpq's keywords.
const KEYWORDS: [(&str, &str); 8] = [
    ("hostname", "host"),
    ("port", "port"),
    ("dbname", "dbname"),
    ("user", "user"),
    ("sslmode", "sslmode"),
    ("sslrootcert", "sslrootcert"),
    ("sslcert", "sslcert"),
    ("sslkey", "sslkey"),
];

/// The values that the connector's file gives for variables that the draft refers to.
pub(crate) type Secrets = BTreeMap<String, String>;

/// The value in our syntax. `None` where it needs a config provider other than the environment.
fn with_variables(value: &str) -> Option<String> {
    static ENV: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$\{(?:env:)?(\w+)\}").expect("a valid pattern"));
    (!ENV.replace_all(value, "").contains("${")).then(|| ENV.replace_all(value, "$${$1}").into())
}

fn secret(value: &str, name: &str, secrets: &mut Secrets) -> Value {
    let is_reference = value.starts_with("${") && value.ends_with('}');
    if let Some(reference) = with_variables(value).filter(|_| is_reference) {
        return Value::expanded(reference);
    }
    if !is_reference {
        secrets.insert(name.into(), value.into());
    }
    Value::variable(name)
}

pub(super) fn postgres(settings: &mut Settings, draft: &mut Draft, secrets: &mut Secrets) {
    let mut pairs = Some(Vec::new()).filter(|_| settings.connector.contains_key("database.hostname"));
    for (setting, keyword) in KEYWORDS {
        let key = format!("database.{setting}");
        let Some(value) = settings.take(&key).filter(|value| !value.is_empty()) else { continue };
        let Some(value) = with_variables(&value) else {
            settings.note(
                &key,
                Translation::Unsupported,
                "it comes from a config provider, so --postgres stands in",
            );
            pairs = None;
            continue;
        };
        let plain = !value.contains([' ', '\'', '\\']);
        let value =
            if plain { value } else { format!("'{}'", value.replace('\\', r"\\").replace('\'', r"\'")) };
        pairs.iter_mut().for_each(|pairs| pairs.push(format!("{keyword}={value}")));
    }
    let password = settings.take("database.password").filter(|password| !password.is_empty());
    let Some(pairs) = pairs else { return };
    draft.postgres.set("url", Value::expanded(pairs.join(" ")), "");
    if let Some(password) = password {
        draft.postgres.set("password", secret(&password, DATABASE_PASSWORD, secrets), "");
    }
}

pub(super) fn kafka(settings: &mut Settings, draft: &mut Draft, secrets: &mut Secrets) {
    // Property to the name it is reported under, and its value. The connector overrides the worker.
    let mut producer = BTreeMap::new();
    let brokers = settings.worker.get("bootstrap.servers");
    producer.extend(
        brokers.map(|it| ("bootstrap.servers".into(), ("bootstrap.servers (worker)".into(), it.clone()))),
    );
    for (source, prefix, suffix) in
        [(&settings.worker, "producer.", " (worker)"), (&settings.connector, "producer.override.", "")]
    {
        for (key, value) in source {
            producer.extend(
                key.strip_prefix(prefix).map(|it| (it.to_owned(), (format!("{key}{suffix}"), value.clone()))),
            );
        }
    }
    let store_is = |store: &str, kind: &str| {
        let stated = producer.get(&format!("ssl.{store}.type"));
        stated.is_some_and(|(_, stated): &(String, String)| stated.eq_ignore_ascii_case(kind))
    };
    for (name, (key, value)) in &producer {
        let plain = with_variables(value).map(Value::expanded);
        let mut set = |name: &str, value: Option<Value>| match value {
            Some(value) => {
                let section = if name == "brokers" { &mut draft.kafka } else { &mut draft.properties };
                section.set(name, value, "");
                (Translation::Translated, "")
            }
            None => (Translation::Unsupported, "add its equivalent to [kafka.properties] yourself"),
        };
        let (verdict, detail) = match name.as_str() {
            "bootstrap.servers" => set("brokers", plain),
            "security.protocol" | "sasl.mechanism" | "compression.type" | "client.id" => set(name, plain),
            "max.request.size" => set("message.max.bytes", plain),
            "sasl.jaas.config" => {
                let login = jaas_option(value, "username").zip(jaas_option(value, "password"));
                set(
                    "sasl.username",
                    login.as_ref().and_then(|(user, _)| with_variables(user)).map(Value::expanded),
                );
                set("sasl.password", login.map(|(_, password)| secret(&password, "KAFKA_PASSWORD", secrets)))
            }
            "ssl.endpoint.identification.algorithm" => {
                set(name, Some(Value::text(if value.is_empty() { "none" } else { "https" })))
            }
            "ssl.truststore.location" if store_is("truststore", "PEM") => set("ssl.ca.location", plain),
            "ssl.truststore.certificates" => set("ssl.ca.pem", plain),
            "ssl.truststore.location" => {
                (Translation::Unsupported, "export it as PEM and set \"ssl.ca.location\"")
            }
            "ssl.keystore.location" if store_is("keystore", "PKCS12") => set(name, plain),
            "ssl.keystore.location" if store_is("keystore", "PEM") => {
                set("ssl.certificate.location", plain.clone());
                set("ssl.key.location", plain)
            }
            "ssl.keystore.location" => {
                (Translation::Unsupported, "convert it to PKCS12 and set \"ssl.keystore.location\"")
            }
            "ssl.keystore.password" => set(name, Some(secret(value, "KAFKA_KEYSTORE_PASSWORD", secrets))),
            "ssl.key.password" => set(name, Some(secret(value, "KAFKA_KEY_PASSWORD", secrets))),
            "ssl.truststore.type" | "ssl.keystore.type" | "ssl.truststore.password" => {
                (Translation::WithoutEffect, "")
            }
            "partitioner.class" if value.ends_with(".DefaultPartitioner") => (Translation::Translated, ""),
            "partitioner.ignore.keys" if value.eq_ignore_ascii_case("false") => (Translation::Translated, ""),
            "partitioner.class" | "partitioner.ignore.keys" => {
                (Translation::Refused, "keys would move to other partitions")
            }
            "interceptor.classes"
                if !value.is_empty() && !value.ends_with(".MonitoringProducerInterceptor") =>
            {
                (
                    Translation::Refused,
                    "an interceptor may change records; remove the setting if this one does not",
                )
            }
            _ if name.starts_with("ssl.") || name.starts_with("sasl.") => set(name, None),
            _ => (Translation::WithoutEffect, "outboxd tunes its own producer"),
        };
        settings.note(key, verdict, detail);
    }
}

fn jaas_option(config: &str, name: &str) -> Option<String> {
    let pattern = format!(r#"\b{name}\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s;]+))"#);
    let found = Regex::new(&pattern).ok()?.captures(config)?;
    found.iter().skip(1).flatten().next().map(|value| value.as_str().into())
}

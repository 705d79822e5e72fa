//! Every section of the file but `[[outbox]]`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use outboxd_connect::{Database, Secret};
use secrecy::SecretString;

use crate::document::{Entry, Section};
use crate::{Config, Delivery, Error, Http, Kafka, Parking, Postgres, Replay, keys, outbox};

/// Leaves room for suffixes within Postgres's limit on a slot's name.
const MAX_NAME: usize = 50;
const MAX_SLOT_NAME: usize = 63;
const MAX_WORKERS: usize = 16;
const DELIVERIES: [(&str, Delivery); 2] =
    [("at-least-once", Delivery::AtLeastOnce), ("exactly-once", Delivery::ExactlyOnce)];

pub(crate) fn config(root: Entry<'_>) -> Result<Config, Error> {
    let top = root.section(keys::TOP)?;
    let required =
        |key, example| top.get(key).ok_or_else(|| root.error(format_args!("needs a section {example}")));
    Ok(Config {
        name: top.optional("name", |entry| slot_name(entry, MAX_NAME))?,
        delivery: top.optional("delivery", |entry| entry.one_of(&DELIVERIES))?.unwrap_or_default(),
        postgres: postgres(required("postgres", "[postgres] with `url`")?)?,
        kafka: kafka(required("kafka", "[kafka] with `brokers`")?)?,
        http: top.optional("http", http)?,
        replay: top.optional("replay", replay)?.unwrap_or_default(),
        parking: top.optional("parking", parking)?.unwrap_or_default(),
        outboxes: outbox::all(required("outbox", "[[outbox]] with `table` and `topic`")?)?,
    })
}

fn slot_name(entry: &Entry<'_>, longest: usize) -> Result<String, Error> {
    let name = entry.text()?;
    let legal =
        name.len() <= longest && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let wanted = format!("at most {longest} lowercase letters, digits and underscores, as in a slot's name");
    legal.then_some(name).ok_or_else(|| entry.expected(&wanted))
}

/// Reads `<name>_file` or `<name>_command`.
fn secret(section: &Section<'_>, name: &str) -> Result<Option<Secret>, Error> {
    match (section.get(&format!("{name}_file")), section.get(&format!("{name}_command"))) {
        (Some(_), Some(command)) => {
            Err(command.error(format_args!("cannot be set together with `{name}_file`")))
        }
        (Some(file), None) => Ok(Some(Secret::File(file.path()?))),
        (None, Some(command)) => Ok(Some(Secret::Command(command.text()?))),
        (None, None) => Ok(None),
    }
}

fn postgres(entry: &Entry<'_>) -> Result<Postgres, Error> {
    let section = entry.section(keys::POSTGRES)?;
    let url = section.required("url")?;
    // In the place of PGPASSWORD, where it needs no quoting or percent-encoding.
    let password = section.optional("password", Entry::string)?;
    let variable = |name: &str| match name {
        "PGPASSWORD" if password.is_some() => password.clone(),
        _ => (url.document.variable)(name),
    };
    let mut database = Database::parse_with(&url.address()?, variable).map_err(|cause| url.invalid(cause))?;
    if let Some(source) = secret(&section, "password")? {
        if let Some(password) = section.get("password") {
            return Err(password.error("cannot be set together with `password_file` or `password_command`"));
        }
        database = database.with_password(source);
    }
    Ok(Postgres {
        database,
        slot: section.optional("slot", |entry| slot_name(entry, MAX_SLOT_NAME))?,
        publication: section.optional("publication", Entry::text)?,
        auto_recover: section.optional("auto_recover", Entry::boolean)?.unwrap_or(false),
        share_state: section.optional("share_state", Entry::boolean)?.unwrap_or(false),
        catch_up_workers: section.optional("catch_up_workers", workers)?.unwrap_or(2),
    })
}

fn workers(entry: &Entry<'_>) -> Result<usize, Error> {
    let wanted = format!("a whole number from 1 to {MAX_WORKERS}");
    let count = entry.parsed(&wanted)?;
    if (1..=MAX_WORKERS).contains(&count) { Ok(count) } else { Err(entry.expected(&wanted)) }
}

fn kafka(entry: &Entry<'_>) -> Result<Kafka, Error> {
    let section = entry.section(keys::KAFKA)?;
    let mut properties = BTreeMap::new();
    section.optional("properties", |entry| flatten(entry, "", &mut properties))?;
    let brokers = section.required("brokers")?;
    let kafka = Kafka {
        brokers: brokers.list(broker_list)?.join(","),
        properties,
        password: secret(&section, "password")?,
        token: secret(&section, "token")?,
    };
    if kafka.brokers.is_empty() {
        return Err(brokers.error("is empty"));
    }
    if kafka.password.is_some() && kafka.token.is_some() {
        return Err(entry.error("has both a password and a token; keep the one that `sasl.mechanism` uses"));
    }
    Ok(kafka)
}

/// librdkafka passes over a broker whose scheme it does not know, and then only times out.
fn broker_list(entry: &Entry<'_>) -> Result<String, Error> {
    const PROTOCOLS: [&str; 4] = ["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"];
    let list = entry.address()?;
    let mut schemes = list.split([',', ' ']).filter_map(|broker| Some(broker.split_once("://")?.0));
    if schemes.any(|scheme| !PROTOCOLS.contains(&scheme.to_lowercase().as_str())) {
        return Err(entry.expected("host:port, with nothing like kafka:// before it"));
    }
    Ok(list)
}

/// TOML reads an unquoted `a.b = 1` as nested tables, which librdkafka wants joined again.
fn flatten(
    table: &Entry<'_>,
    prefix: &str,
    properties: &mut BTreeMap<String, SecretString>,
) -> Result<(), Error> {
    for (key, entry) in table.members()? {
        let name = format!("{prefix}{key}");
        if entry.value.is_table() {
            flatten(&entry, &format!("{name}."), properties)?;
        } else if properties.insert(name, entry.scalar()?.into()).is_some() {
            return Err(entry.error("is set twice"));
        }
    }
    Ok(())
}

fn http(entry: &Entry<'_>) -> Result<Http, Error> {
    let listen = entry.section(keys::HTTP)?.optional("listen", |entry| {
        entry.parsed(r#"an IP address and port, such as "127.0.0.1:9464" or "0.0.0.0:9464""#)
    })?;
    Ok(Http { listen: listen.unwrap_or(SocketAddr::from((Ipv4Addr::LOCALHOST, 9464))) })
}

fn replay(entry: &Entry<'_>) -> Result<Replay, Error> {
    let (section, default) = (entry.section(keys::REPLAY)?, Replay::default());
    Ok(Replay {
        window: section.optional("window", Entry::duration)?.unwrap_or(default.window),
        window_size: section.optional("window_size", Entry::size)?.unwrap_or(default.window_size),
    })
}

fn parking(entry: &Entry<'_>) -> Result<Parking, Error> {
    let (section, default) = (entry.section(keys::PARKING)?, Parking::default());
    Ok(Parking {
        enabled: section.optional("enabled", Entry::boolean)?.unwrap_or(default.enabled),
        max_events: section
            .optional("max_events", |it| it.parsed("a whole number"))?
            .unwrap_or(default.max_events),
        max_size: section.optional("max_size", Entry::size)?.unwrap_or(default.max_size),
        topic_grace: section.optional("topic_grace", Entry::duration)?.unwrap_or(default.topic_grace),
    })
}

//! How each relay is set up, started and stopped.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use outboxd_tests::{Config, Connector, Poller, Process, Proxy, cpu_time, free_port, http_get};
use serde_json::{Value, json};

use crate::arena::Arena;
use crate::workload::{Backlog, PUBLICATION};

/// The way to both servers that a workload asks for.
pub(crate) struct Links {
    postgres_host: String,
    postgres_port: u16,
    postgres_tls: Vec<(&'static str, String)>,
    brokers: String,
    root: Option<String>,
    _proxies: Vec<Proxy>,
}

impl Links {
    pub(crate) fn new(arena: &Arena, backlog: &Backlog) -> Self {
        let mut links = Self {
            postgres_host: arena.postgres.host.clone(),
            postgres_port: arena.postgres.port,
            postgres_tls: vec![("sslmode", "disable".into())],
            brokers: arena.kafka.brokers(),
            root: None,
            _proxies: Vec::new(),
        };
        if backlog.workload.tls {
            let root = arena.authority.root.display().to_string();
            links.postgres_tls = vec![("sslmode", "verify-full".into()), ("sslrootcert", root.clone())];
            (links.brokers, links.root) = (arena.kafka.listener("SSL"), Some(root));
        } else if let round_trip = backlog.workload.round_trip
            && !round_trip.is_zero()
        {
            let kafka = arena.kafka.proxy();
            links.brokers = kafka.address();
            links._proxies.push(kafka);
            match &arena.network {
                Ok(network) => links.postgres_host = network.address(round_trip),
                Err(_) => links.postgres_port = links._proxies.push_mut(arena.postgres.proxy()).port(),
            }
            links._proxies.iter().for_each(|proxy| proxy.delay(round_trip));
        }
        links
    }

    pub(crate) fn postgres_url(&self, backlog: &Backlog) -> String {
        let query: Vec<_> = self.postgres_tls.iter().map(|(name, value)| format!("{name}={value}")).collect();
        format!(
            "postgres://postgres@{}:{}/{}?{}",
            self.postgres_host,
            self.postgres_port,
            backlog.fixture.name,
            query.join("&")
        )
    }

    /// outboxd's defaults, with nothing about slots.
    pub(crate) fn outboxd(&self, arena: &Arena, backlog: &Backlog, name: &str) -> Config {
        let mut config = (backlog.fixture.config().set("name", name))
            .set("postgres.url", self.postgres_url(backlog))
            .set("kafka.brokers", self.brokers.as_str());
        if let Some(root) = &self.root {
            config = config.property("security.protocol", "ssl").property("ssl.ca.location", root);
        }
        if backlog.workload.envelope {
            config = config.outbox(
                r#"key = "{payload.order}"
                   value = { payload = "{payload}", type = "{aggregate_type}", event = "{event_type}" }"#,
            );
        }
        arena.tweaks.outboxd.iter().fold(config, |config, toml| config.with(toml))
    }

    /// Debezium's defaults, but for the compression that outboxd uses.
    pub(crate) fn debezium(&self, backlog: &Backlog, slot: &str) -> Value {
        let mut config = backlog.fixture.debezium_config();
        let mut set = |name: &str, value: &str| config[name] = json!(value);
        set("slot.name", slot);
        set("topic.prefix", slot);
        set("publication.name", PUBLICATION);
        set("publication.autocreate.mode", "disabled");
        set("database.hostname", &self.postgres_host);
        set("database.port", &self.postgres_port.to_string());
        self.postgres_tls.iter().for_each(|(name, value)| set(&format!("database.{name}"), value));
        set("producer.override.bootstrap.servers", &self.brokers);
        set("producer.override.compression.type", "lz4");
        if let Some(root) = &self.root {
            set("producer.override.security.protocol", "SSL");
            set("producer.override.ssl.truststore.type", "PEM");
            set("producer.override.ssl.truststore.location", root);
        }
        if backlog.workload.payload == "bytea" {
            set("value.converter", "io.debezium.converters.BinaryDataConverter");
        }
        if backlog.workload.envelope {
            // Its router has no JSON paths, so it takes the same key from a column.
            let placement = "aggregate_type:envelope:type,event_type:envelope:event";
            set("transforms.outbox.table.fields.additional.placement", placement);
            set("transforms.outbox.table.expand.json.payload", "true");
            set("value.converter", "org.apache.kafka.connect.json.JsonConverter");
            set("value.converter.schemas.enable", "false");
        }
        config
    }
}

pub(crate) const FOR_THROUGHPUT: &[(&str, &str)] = &[
    ("max.batch.size", "16384"),
    ("max.queue.size", "65536"),
    ("poll.interval.ms", "5"),
    ("producer.override.batch.size", "524288"),
    ("producer.override.linger.ms", "20"),
];

pub(crate) const FOR_LATENCY: &[(&str, &str)] =
    &[("poll.interval.ms", "1"), ("producer.override.linger.ms", "0")];

pub(crate) fn tuned(mut config: Value, goal: &[(&str, &str)], arena: &Arena) -> Value {
    // Idempotence is what outboxd promises, and lets the producer keep five requests in flight.
    let always = [
        ("extended.headers.enabled", "false"),
        ("producer.override.enable.idempotence", "true"),
        ("producer.override.max.in.flight.requests.per.connection", "5"),
    ];
    let tweaks = arena.tweaks.debezium.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in always.into_iter().chain(goal.iter().copied()).chain(tweaks) {
        config[name] = json!(value);
    }
    config
}

/// Gives the last outbox the settings that `outboxd init` writes for the standard table, which include marking.
pub(crate) fn as_init_writes(config: Config, backlog: &Backlog) -> Config {
    let written = backlog.written_by_init.get_or_init(|| {
        let (f, blank) = (&backlog.fixture, Config::parse("", &backlog.fixture.dir));
        let answers = ["--postgres", &f.db.url(), "--kafka", &f.kafka.brokers(), "--table=outbox"];
        let written = blank.json(&[&["init", "--force"][..], &answers].concat());
        let text = fs::read_to_string(written["file"].as_str().unwrap()).unwrap();
        let settings = text.split_once("[[outbox]]").unwrap().1.lines();
        settings.filter(|line| !line.starts_with("table")).collect::<Vec<_>>().join("\n")
    });
    assert!(written.contains("after_publish"), "init wrote no marking:\n{written}");
    config.outbox(written)
}

pub(crate) fn adopting(config: Config, slot: &str) -> Config {
    config.set("postgres.slot", slot).set("postgres.publication", PUBLICATION)
}

/// A contestant at work.
pub(crate) enum Running {
    Outboxd { process: Process, _scraper: Option<mpsc::Sender<()>> },
    Debezium(Connector),
    Poller(Poller),
}

/// The contestant's CPU time so far and its peak memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) cpu: Duration,
    pub(crate) peak_rss: Option<u64>,
}

impl Usage {
    pub(crate) fn of(process: &mut Process) -> Self {
        Self { cpu: process.cpu_time(), peak_rss: Some(process.peak_rss()) }
    }

    pub(crate) fn of_this_process() -> Self {
        Self { cpu: cpu_time(std::process::id()).unwrap(), peak_rss: None }
    }
}

impl Running {
    pub(crate) fn outboxd(config: &Config) -> Self {
        Self::Outboxd { process: config.spawn(&["run"]), _scraper: None }
    }

    /// Also fetches /metrics every second.
    pub(crate) fn scraped(config: Config) -> Self {
        let (port, (stop, stopped)) = (free_port(), mpsc::channel());
        let mut relay = config.set("http.listen", format!("127.0.0.1:{port}")).spawn(&["run"]);
        relay.wait_until("/metrics", |_| http_get(port, "/metrics").filter(|(status, _)| *status == 200));
        thread::spawn(move || {
            while stopped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                http_get(port, "/metrics");
            }
        });
        Self::Outboxd { process: relay, _scraper: Some(stop) }
    }

    pub(crate) fn debezium(arena: &mut Arena, slot: &str, config: &Value) -> Self {
        let worker = arena.worker();
        // Resets the peak to what the worker holds now.
        fs::write(format!("/proc/{}/clear_refs", worker.process.pid()), "5").unwrap();
        Self::Debezium(worker.add(slot, config))
    }

    pub(crate) fn assert_healthy(&mut self) {
        match self {
            Self::Outboxd { process, .. } => {
                assert!(process.is_running(), "outboxd exited:\n{}", process.log())
            }
            Self::Debezium(connector) => connector.assert_healthy(),
            Self::Poller(_) => {}
        }
    }

    pub(crate) fn usage(&mut self, arena: &mut Arena) -> Usage {
        match self {
            Self::Outboxd { process, .. } => Usage::of(process),
            Self::Debezium(_) => Usage::of(&mut arena.worker().process),
            Self::Poller(_) => Usage::of_this_process(),
        }
    }

    pub(crate) fn stop(mut self) {
        self.assert_healthy();
        match self {
            Self::Outboxd { mut process, .. } => drop(process.stop()),
            Self::Debezium(connector) => connector.stop(),
            Self::Poller(poller) => poller.stop(),
        }
    }
}

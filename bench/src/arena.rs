//! The servers that all contestants share, and what it costs them.

use std::time::Duration;

use outboxd_tests::{Authority, Connect, Kafka, Postgres, cpu_time};

use crate::network::Network;

pub(crate) struct Arena {
    worker: Option<Connect>,
    pub(crate) postgres: Postgres,
    pub(crate) kafka: Kafka,
    pub(crate) authority: Authority,
    pub(crate) tweaks: Tweaks,
    /// Or why there is none, so that Postgres is reached over loopback.
    pub(crate) network: anyhow::Result<Network>,
    /// `None` is the version that the scripts choose.
    version: Option<u32>,
}

/// Settings to try on top of the usual ones.
#[derive(Clone, clap::Args)]
pub(crate) struct Tweaks {
    /// Add TOML to outboxd's configuration, such as 'kafka.properties."linger.ms" = "2"'
    #[arg(long, value_name = "TOML")]
    pub(crate) outboxd: Vec<String>,
    /// Set a property of the tuned Debezium connector
    #[arg(long, value_name = "NAME=VALUE", value_parser = property)]
    pub(crate) debezium: Vec<(String, String)>,
}

fn property(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

impl Arena {
    pub(crate) fn start(tweaks: Tweaks) -> Self {
        let (authority, network) = (Authority::default(), Network::create());
        let postgres = start_postgres(None, network.as_ref().ok(), &authority);
        let kafka = Kafka::builder()
            .listener("SSL")
            .tls(&authority)
            .property("auto.create.topics.enable", "false")
            .property("broker.session.timeout.ms", "60000")
            // Kafka's own defaults. The tests' broker does its chores every second, which shows in the p99.
            .property("log.retention.check.interval.ms", "300000")
            .property("log.cleaner.backoff.ms", "15000")
            .property("broker.heartbeat.interval.ms", "2000")
            .property("log.segment.delete.delay.ms", "0")
            .start();
        Self { worker: None, postgres, kafka, authority, tweaks, network, version: None }
    }

    pub(crate) fn use_postgres(&mut self, version: Option<u32>) {
        if std::mem::replace(&mut self.version, version) != version {
            self.postgres = start_postgres(version, self.network.as_ref().ok(), &self.authority);
        }
    }

    /// The one Connect worker, which stays warm from run to run.
    pub(crate) fn worker(&mut self) -> &mut Connect {
        self.worker.get_or_insert_with(|| Connect::start(&self.kafka))
    }

    /// After a failure, a connector may be left on it.
    pub(crate) fn discard_worker(&mut self) {
        self.worker = None;
    }

    /// All of Postgres's processes, past and present, and the broker. The backends of a running pgbench do not count.
    pub(crate) fn cpu(&self) -> (Duration, Duration) {
        let processes =
            self.postgres.admin().column("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND application_name <> 'pgbench'");
        let pids = processes.iter().map(|pid| pid.parse().unwrap()).chain([self.postgres.pid()]);
        (pids.filter_map(cpu_time).sum(), cpu_time(self.kafka.pid(1)).unwrap())
    }

    /// When a client first asked to stream from this slot, as time since 1970, by the server's log.
    pub(crate) fn streaming_began(&self, slot: &str) -> Duration {
        let log = self.postgres.log();
        let request = |line: &&str| line.contains("command: START_REPLICATION") && line.contains(slot);
        let line = log.lines().find(request).expect("nothing streamed from the slot");
        Duration::from_secs_f64(line.split(' ').next().unwrap().parse().unwrap())
    }
}

fn start_postgres(version: Option<u32>, network: Option<&Network>, authority: &Authority) -> Postgres {
    let mut builder = Postgres::builder()
        .setting("autovacuum", "off")
        .setting("log_replication_commands", "on")
        .setting("log_line_prefix", "%n ");
    if let Some(version) = version {
        builder = builder.version(version);
    }
    if let Some(network) = network {
        builder = builder.on_host(network.pid(), network.address(Duration::ZERO));
    }
    let postgres = builder.start();
    postgres.enable_tls(authority, &postgres.host);
    postgres
}

//! Kafka clusters: the shared one, and those that a test may break.

mod admin;
mod reader;

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use rdkafka::ClientConfig;
use rdkafka::admin::AdminClient;
use rdkafka::client::DefaultClientContext;

pub use reader::{Isolation, Reader, Record};

use crate::net::{LOOPBACK, listening};
use crate::process::{run, server_script};
use crate::{Authority, Process, Proxy, Scratch, eventually, free_port};

/// A handle on a cluster. One that a test started is killed with its last handle.
/// Brokers are numbered from 1, as their node ids are.
#[derive(Clone)]
pub struct Kafka(Arc<Cluster>);

struct Cluster {
    admin: OnceLock<AdminClient<DefaultClientContext>>,
    ports: Vec<u16>,
    shared: bool,
    /// Empty unless we started the cluster.
    own: Vec<Broker>,
}

struct Broker {
    process: Mutex<Option<Process>>,
    listeners: Vec<(String, u16)>,
    scratch: Scratch,
}

#[derive(Default)]
pub struct KafkaBuilder {
    brokers: usize,
    properties: String,
    protocols: Vec<String>,
    format_options: Vec<String>,
}

impl KafkaBuilder {
    /// Topics are replicated to all of them, and a majority must acknowledge.
    pub fn brokers(mut self, count: usize) -> Self {
        self.brokers = count;
        self
    }

    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.properties += &format!("{name}={}\n", value.replace('\n', "\\n"));
        self
    }

    /// Also listens with `SSL`, `SASL_PLAINTEXT` or `SASL_SSL`; `Kafka::listener` has the address.
    pub fn listener(mut self, protocol: &str) -> Self {
        self.protocols.push(protocol.to_owned());
        self
    }

    /// Gives TLS listeners a certificate for 127.0.0.1, and trusts the authority's clients.
    pub fn tls(self, authority: &Authority) -> Self {
        let (identity, pem) = (authority.issue(LOOPBACK), |path| fs::read_to_string(path).unwrap());
        self.property("ssl.keystore.type", "PEM")
            .property("ssl.keystore.key", &pem(identity.key))
            .property("ssl.keystore.certificate.chain", &pem(identity.certificate))
            .property("ssl.truststore.type", "PEM")
            .property("ssl.truststore.certificates", &pem(authority.root.clone()))
    }

    /// Lets one user in on SASL listeners, by PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512.
    pub fn sasl_user(mut self, user: &str, password: &str) -> Self {
        let security = "org.apache.kafka.common.security";
        let plain = format!(r#"{security}.plain.PlainLoginModule required user_{user}="{password}";"#);
        let scram = format!("{security}.scram.ScramLoginModule required;");
        for (mechanism, login) in [("plain", &plain), ("scram-sha-256", &scram), ("scram-sha-512", &scram)] {
            for listener in ["sasl_plaintext", "sasl_ssl"] {
                self =
                    self.property(&format!("listener.name.{listener}.{mechanism}.sasl.jaas.config"), login);
            }
        }
        let add = |bits| format!("--add-scram=SCRAM-SHA-{bits}=[name={user},password={password}]");
        self.format_options.extend([256, 512].map(add));
        self.property("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512")
    }

    /// Denies authenticated users whatever `Kafka::acls` has not allowed.
    pub fn authorizer(self) -> Self {
        self.property("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer")
            .property("super.users", "User:ANONYMOUS")
    }

    pub fn start(self) -> Kafka {
        let protocols =
            ["PLAINTEXT", "CONTROLLER"].into_iter().chain(self.protocols.iter().map(String::as_str));
        let new_broker = |_| Broker {
            process: Mutex::default(),
            listeners: protocols.clone().map(|protocol| (protocol.to_owned(), free_port())).collect(),
            scratch: Scratch::default(),
        };
        let own: Vec<_> = (0..self.brokers).map(new_broker).collect();
        let voter = |(id, broker): (u32, &Broker)| format!("{id}@{LOOPBACK}:{}", broker.port("CONTROLLER"));
        let voters = (1..).zip(&own).map(voter).collect::<Vec<_>>().join(",");
        thread::scope(|scope| {
            for (id, broker) in (1..).zip(&own) {
                let (builder, voters) = (&self, &voters);
                scope.spawn(move || {
                    builder.format(broker, id, voters);
                    broker.launch();
                });
            }
        });
        own.iter().for_each(Broker::wait_until_up);
        let ports = own.iter().map(|broker| broker.port("PLAINTEXT")).collect();
        let kafka = Kafka(Arc::new(Cluster { admin: OnceLock::new(), ports, shared: false, own }));
        eventually("all brokers to join", || kafka.metadata().brokers().len() == self.brokers);
        kafka
    }

    fn format(&self, broker: &Broker, id: u32, voters: &str) {
        let listeners = broker.listeners.iter().map(|(name, port)| format!("{name}://{LOOPBACK}:{port}"));
        let listeners = listeners.collect::<Vec<_>>().join(",");
        // A dead broker is noticed, and leadership returns to a restarted one, within seconds.
        // A lone broker has no successor, and a busy machine should not get it fenced.
        let prompt = match self.brokers {
            1 => "",
            _ => "broker.session.timeout.ms=4000\nleader.imbalance.check.interval.seconds=1",
        };
        let extra =
            broker.scratch.write("extra", format!("listeners={listeners}\n{prompt}\n{}", self.properties));
        run(server_script("kafka-init")
            .arg(broker.dir())
            .args([&id.to_string(), &broker.port("PLAINTEXT").to_string(), voters])
            .args(&self.format_options)
            .stdin(File::open(extra).unwrap()));
    }
}

impl Broker {
    fn dir(&self) -> PathBuf {
        self.scratch.path().join("kafka")
    }

    fn port(&self, protocol: &str) -> u16 {
        self.listeners.iter().find(|(name, _)| name == protocol).expect("no such listener").1
    }

    fn launch(&self) {
        let process = Process::spawn("kafka", server_script("kafka").arg(self.dir()), &self.scratch);
        *self.process.lock().unwrap() = Some(process);
    }

    fn wait_until_up(&self) {
        let open = || self.listeners.iter().all(|&(_, port)| listening(port));
        self.with(|process| process.wait_until("its listeners to open", |_| open().then_some(())));
    }

    fn with<T>(&self, act: impl FnOnce(&mut Process) -> T) -> T {
        act(self.process.lock().unwrap().as_mut().unwrap())
    }
}

impl Kafka {
    /// The broker of `scripts/services`, which all tests use at once.
    /// It creates topics on demand, with three partitions and no expiry.
    pub fn shared() -> Self {
        static SHARED: OnceLock<Kafka> = OnceLock::new();
        let brokers = std::env::var("KAFKA_BROKERS")
            .expect(r#"KAFKA_BROKERS is not set: use scripts/test, or eval "$(scripts/services up)""#);
        SHARED.get_or_init(|| Self::running(&brokers, true)).clone()
    }

    /// Brokers on loopback that the caller runs and disposes of, such as librdkafka's mock.
    pub fn at(brokers: &str) -> Self {
        Self::running(brokers, false)
    }

    fn running(brokers: &str, shared: bool) -> Self {
        let port = |address: &str| address.strip_prefix("127.0.0.1:")?.parse().ok();
        let ports = brokers.split(',').map(port).collect::<Option<_>>();
        let ports = ports.unwrap_or_else(|| panic!("{brokers} is not a throwaway broker on 127.0.0.1"));
        Self(Arc::new(Cluster { admin: OnceLock::new(), ports, shared, own: Vec::new() }))
    }

    /// A broker of this test's own. It costs seconds: to cut a relay off, `proxy` is enough.
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> KafkaBuilder {
        KafkaBuilder::default().brokers(1)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.0.shared
    }

    /// The bootstrap list.
    pub fn brokers(&self) -> String {
        addresses(self.0.ports.iter().copied())
    }

    /// The bootstrap list of a listener that the builder added.
    pub fn listener(&self, protocol: &str) -> String {
        addresses(self.0.own.iter().map(|broker| broker.port(protocol)))
    }

    /// A path of its own to every broker, for one client to lose.
    pub fn proxy(&self) -> Proxy {
        Proxy::to_brokers(&self.0.ports)
    }

    /// As `proxy`, to a listener without TLS that the builder added.
    pub fn proxy_to(&self, protocol: &str) -> Proxy {
        Proxy::to_brokers(&self.0.own.iter().map(|broker| broker.port(protocol)).collect::<Vec<_>>())
    }

    /// The start of a configuration for any client of this cluster.
    pub fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.brokers()).set("reconnect.backoff.max.ms", "500");
        config
    }

    #[track_caller]
    fn broker(&self, id: i32) -> &Broker {
        assert!(!self.0.own.is_empty(), "this broker is not the test's own: use Kafka::start()");
        &self.0.own[id as usize - 1]
    }

    pub fn pid(&self, id: i32) -> u32 {
        self.broker(id).with(|process| process.pid())
    }

    pub fn kill(&self, id: i32) {
        self.broker(id).with(Process::kill);
    }

    /// A controlled shutdown, which first hands the broker's partitions to others.
    pub fn stop(&self, id: i32) {
        self.broker(id).with(|process| {
            process.signal(crate::Signal::TERM);
            process.wait()
        });
    }

    pub fn freeze(&self, id: i32) {
        self.broker(id).with(Process::freeze);
    }

    pub fn thaw(&self, id: i32) {
        self.broker(id).with(Process::thaw);
    }

    /// Starts a stopped broker on its old ports. A majority of the cluster must be up with it.
    pub fn start_again(&self, id: i32) {
        self.broker(id).launch();
        self.broker(id).wait_until_up();
    }

    /// Runs `kafka-acls` with these arguments.
    pub fn acls(&self, args: &[&str]) -> String {
        self.broker(1);
        let tool = ["org.apache.kafka.tools.AclCommand", "--bootstrap-server", &self.brokers()];
        run(server_script("kafka-tool").args(tool).args(args))
    }
}

fn addresses(ports: impl Iterator<Item = u16>) -> String {
    ports.map(|port| format!("{LOOPBACK}:{port}")).collect::<Vec<_>>().join(",")
}

//! The real binary with each way of logging in, with the least rights, and with its secrets watched.
//!
//! `connect.rs` compares the Postgres logins with psql's in full.

use std::fs;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use outboxd_tests::{Authority, Config, Fixture, Kafka, Postgres, Process, eventually, repository};

use crate::check::check;
use crate::marking::ALL_MARKED;
use crate::monitoring::Http;

/// Every secret and payload here holds this, and no output may.
const SECRET: &str = "hunter2";
const OAUTH_LOGIN: &str = r#"org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";"#;

/// A broker that asks for logins, creates no topics and allows only what docs/security.md lists.
struct Secured {
    authority: Authority,
    kafka: Kafka,
}

impl Secured {
    /// Shared by the tests that run at the same time.
    fn get() -> Arc<Self> {
        static CURRENT: Mutex<Weak<Secured>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let secured = current.upgrade().unwrap_or_else(|| Arc::new(Self::start()));
        *current = Arc::downgrade(&secured);
        secured
    }

    fn start() -> Self {
        let authority = Authority::default();
        let kafka = Kafka::builder()
            .listener("SSL")
            .listener("SASL_SSL")
            .tls(&authority)
            .sasl_user("relay", SECRET)
            .authorizer()
            .property("listener.name.ssl.ssl.client.auth", "required")
            .property("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER")
            .property("listener.name.sasl_ssl.oauthbearer.sasl.jaas.config", OAUTH_LOGIN)
            .property("listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms", "3600000")
            .property("listener.name.sasl_ssl.scram-sha-256.connections.max.reauth.ms", "3000")
            .property("auto.create.topics.enable", "false")
            .start();
        let docs = fs::read_to_string(repository().join("docs/security.md")).unwrap();
        let users =
            ["relay", "CN=relay", "rotating"].map(|user| format!("--allow-principal User:{user}")).join(" ");
        // Every fixture's name begins with a t.
        for line in docs.replace("orders.", "t").lines().filter_map(|line| line.strip_prefix("acl ")) {
            let arguments = format!("--add {users} --resource-pattern-type prefixed {line}");
            kafka.acls(&arguments.split(' ').collect::<Vec<_>>());
        }
        Self { authority, kafka }
    }

    fn fixture(&self, postgres: Postgres) -> Fixture {
        let f = Fixture::on(postgres, self.kafka.clone());
        f.kafka.create_topic(&f.events(), 1, &[]);
        f
    }

    fn tls(&self, f: &Fixture, protocol: &str) -> Config {
        f.config()
            .outbox(r#"pending = "false""#)
            .set("kafka.brokers", self.kafka.listener(protocol))
            .property("security.protocol", protocol)
            .property("ssl.ca.location", self.authority.root.to_str().unwrap())
    }

    fn sasl(&self, f: &Fixture, mechanism: &str) -> Config {
        self.tls(f, "SASL_SSL").property("sasl.mechanism", mechanism).property("sasl.username", "relay")
    }

    fn set_password(&self, f: &Fixture, user: &str, password: &str) {
        let mut tool = Command::new(repository().join("scripts/server"));
        tool.args([
            "kafka-tool",
            "org.apache.kafka.tools.ConfigCommand",
            "--bootstrap-server",
            &self.kafka.brokers(),
        ]);
        tool.args([
            "--alter",
            "--user",
            user,
            "--add-config",
            &format!("SCRAM-SHA-256=[password={password}]"),
        ]);
        Process::spawn("kafka-configs", &tool, &f.dir).wait().success();
    }
}

/// Prints an unsigned JWT that expires in so many seconds, and counts its calls in `tokens`.
fn token_command(seconds: i32) -> String {
    format!(
        r#"encode() {{ base64 -w0 | tr '+/' '-_' | tr -d =; }}; echo >>tokens
           printf %s. "$(printf '{{"alg":"none"}}' | encode)" "$(printf '{{"sub":"relay","exp":%d}}' $(($(date +%s) + {seconds})) | encode)""#
    )
}

fn verbose(config: &Config) -> Config {
    config.clone().env("RUST_LOG", "trace").property("debug", "all")
}

#[track_caller]
fn assert_discreet(text: &str) {
    // The second is how each token's claims begin.
    let leak = text.lines().find(|line| line.contains(SECRET) || line.contains("eyJzdWIiOiJyZWxheS"));
    assert_eq!(leak, None);
}

/// Relays one event at the finest log level, and looks for secrets in all that can be seen.
#[track_caller]
fn assert_relays(f: &Fixture, config: &Config) {
    let (config, http) = Http::add_to(verbose(config));
    let mut relay = config.start();
    f.insert("key", &format!("\"{SECRET}\""));
    f.delivered();
    for path in ["/", "/metrics", "/readyz"] {
        assert_discreet(&http.get(path).1);
    }
    let outputs = [config.run(&["check"]).success(), config.run(&["status"]).success(), relay.stop()];
    for output in outputs {
        assert_discreet(&(output.stdout + &output.stderr));
    }
}

#[track_caller]
fn assert_refused(config: &Config, words: &str) {
    for (command, code) in [("check", 1), ("run", 2)] {
        let output = verbose(config).run(&[command]).exited(code);
        let log = format!("\n{}", output.stderr);
        let verdict = log.split_once("\nerror: ").filter(|_| command == "run");
        assert!(verdict.map_or(&*output.stdout, |(_, rest)| rest).contains(words), "{}", output.stdout);
        assert_discreet(&(output.stdout + &output.stderr));
    }
}

#[test]
fn kafka_passwords_work_from_each_source_and_wrong_ones_are_refused() {
    let secured = Secured::get();
    let f = secured.fixture(Postgres::shared());
    let file = f.dir.write("password", format!("{SECRET}\r\n"));
    assert_relays(&f, &secured.sasl(&f, "PLAIN").property("sasl.password", "${WORD}").env("WORD", SECRET));
    assert_relays(&f, &secured.sasl(&f, "SCRAM-SHA-256").set("kafka.password_file", file.to_str().unwrap()));
    assert_relays(
        &f,
        &secured.sasl(&f, "SCRAM-SHA-512").set("kafka.password_command", format!("echo {SECRET}")),
    );
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let wrong = secured.sasl(&f, mechanism).property("sasl.password", &format!("not {SECRET}"));
        assert_refused(&wrong, "cannot log in to Kafka");
    }
    assert_refused(&f.config().set("kafka.password_file", file.to_str().unwrap()), "security.protocol");
}

#[test]
fn kafka_certificates_are_verified_in_both_directions() {
    let secured = Secured::get();
    let (f, stranger) = (secured.fixture(Postgres::shared()), Authority::default());
    let presenting = |identity: outboxd_tests::Identity| {
        let config =
            secured.tls(&f, "SSL").property("ssl.key.pem", &fs::read_to_string(identity.key).unwrap());
        config.property("ssl.certificate.location", identity.certificate.to_str().unwrap())
    };
    let config = presenting(secured.authority.issue("relay"));
    assert_relays(&f, &config);

    let other_name = secured.kafka.listener("SSL").replace("127.0.0.1", "localhost");
    let by_other_name =
        config.clone().set("kafka.brokers", other_name).property("broker.address.family", "v4");
    assert_refused(&by_other_name, "certificate verify failed");
    assert_refused(
        &config.property("ssl.ca.location", stranger.root.to_str().unwrap()),
        "certificate verify failed",
    );
    assert_refused(&presenting(stranger.issue("relay")), "cannot log in to Kafka");
    assert_refused(&secured.tls(&f, "SSL"), "cannot log in to Kafka");
}

#[test]
fn kafka_tokens_are_fetched_again_before_they_expire() {
    let secured = Secured::get();
    let f = secured.fixture(Postgres::shared());
    let with = |command: String| secured.sasl(&f, "OAUTHBEARER").set("kafka.token_command", command);
    assert_relays(&f, &with(token_command(600)).set("delivery", "exactly-once"));
    assert_refused(&with(format!("echo {SECRET}")), "cannot log in to Kafka");
    assert_refused(&with(token_command(-60)), "expired");

    let tokens = f.dir.write("tokens", "");
    let _relay = with(token_command(8)).start();
    eventually("the first token to have expired", || fs::read(&tokens).unwrap().len() >= 3);
    f.write(10);
    f.delivered();
}

#[test]
fn a_command_for_a_kafka_secret_that_fails_at_start_is_tried_again() {
    let secured = Secured::get();
    let logins = [
        ("OAUTHBEARER", "kafka.token_command", token_command(600)),
        ("PLAIN", "kafka.password_command", format!("echo {SECRET}")),
    ];
    for (mechanism, key, command) in logins {
        let f = secured.fixture(Postgres::shared());
        let command = format!("test -e mended || {{ echo {SECRET}; exit 1; }}; {command}");
        let mut relay = verbose(&secured.sasl(&f, mechanism).set(key, command)).spawn(&["run"]);
        relay.wait_until("a retry that names the cause", |relay| {
            relay
                .log()
                .lines()
                .find(|line| line.contains("reconnecting") && line.contains("run it by hand"))
                .map(drop)
        });
        f.dir.write("mended", "");
        relay.wait_for_log("streaming");
        assert_discreet(&relay.log());
    }
}

#[test]
fn a_kafka_login_that_is_cut_off_at_start_is_tried_again() {
    let kafka = Kafka::builder().listener("SASL_PLAINTEXT").sasl_user("relay", SECRET).start();
    let f = Fixture::on(Postgres::shared(), kafka);
    let proxy = f.kafka.proxy_to("SASL_PLAINTEXT");
    // The handshake is the first request that names the mechanism.
    proxy.cut_at("SCRAM-SHA-256");
    let config =
        f.config().set("kafka.brokers", proxy.address()).property("security.protocol", "SASL_PLAINTEXT");
    let config = config.property("sasl.mechanism", "SCRAM-SHA-256").property("sasl.username", "relay");
    let mut relay = config.property("sasl.password", SECRET).spawn(&["run"]);
    relay.wait_for_log("reconnecting");
    proxy.resume();
    relay.wait_for_log("streaming");
}

#[test]
fn a_rotated_kafka_password_is_picked_up() {
    let secured = Secured::get();
    let f = secured.fixture(Postgres::shared());
    secured.set_password(&f, "rotating", "first");
    let file = f.dir.write("password", "first");
    let config = secured.sasl(&f, "SCRAM-SHA-256").property("sasl.username", "rotating");
    let mut relay = config.set("kafka.password_file", file.to_str().unwrap()).start();
    let writers = f.load().rate(50).start();
    secured.set_password(&f, "rotating", "second");
    relay.wait_for_log("Authentication failed");
    f.dir.write("password", "second");
    writers.stop();
    f.delivered();
}

#[test]
fn check_names_missing_and_forbidden_topics() {
    let secured = Secured::get();
    let f = secured.fixture(Postgres::shared());
    f.insert_for(&f.topic("absent"), "key", "{}");
    f.insert_for("payroll", "key", "{}");
    check(&f.config().outbox(r#"pending = "true""#)).has("fault", &["absent does not exist; create it"]);
    let relay = secured.sasl(&f, "PLAIN").property("sasl.password", SECRET).outbox(r#"pending = "true""#);
    check(&relay)
        .has("fault", &["payroll", "grant it Write"])
        .has("advice", &["absent", "unless the broker"]);

    let identity = secured.authority.issue("nobody");
    let nobody = secured
        .tls(&f, "SSL")
        .property("ssl.certificate.location", identity.certificate.to_str().unwrap())
        .property("ssl.key.location", identity.key.to_str().unwrap());
    check(&nobody.set("delivery", "exactly-once")).has("fault", &["exactly-once", "transactional ids"]);
}

#[test]
fn postgres_logins_work_and_a_rotated_password_reaches_every_connection() {
    let (f, authority) = (Fixture::with_own_postgres(), Authority::default());
    f.db.execute(&format!("CREATE ROLE relay SUPERUSER LOGIN PASSWORD '{SECRET}'"));
    f.postgres.enable_tls(&authority, "db.test");
    let at = |host: &str, more: &str| {
        let (port, root) = (f.postgres.port, authority.root.display());
        let url = format!("host={host} hostaddr=127.0.0.1 port={port} dbname={} user=relay", f.name);
        f.config().set("postgres.url", format!("{url} sslmode=verify-full sslrootcert={root} {more}"))
    };

    f.postgres.hba("hostssl all relay 127.0.0.1/32 cert");
    let identity = authority.issue("relay");
    let certificate = format!("sslcert={} sslkey={}", identity.certificate.display(), identity.key.display());
    assert_relays(&f, &at("db.test", &certificate));
    assert_refused(&at("other.test", &certificate), "TLS failed");
    assert_refused(&at("db.test", ""), "client certificate");

    f.postgres.hba("hostssl all relay 127.0.0.1/32 scram-sha-256");
    assert_relays(&f, &at("db.test", &format!("channel_binding=require password={SECRET}")));
    assert_refused(&at("db.test", &format!("password=not{SECRET}")), "check the user and password");

    f.dir.write("password", SECRET);
    let (config, http) = Http::add_to(at("db.test", "").set("postgres.password_command", "cat password"));
    let mut relay = config.outbox(r#"after_publish = { set = "published_at = now()" }"#).start();
    eventually("every connection to be open", || http.metric("replay_window_open") == Some(1.0));
    f.db.execute(&format!("ALTER ROLE relay PASSWORD 'new {SECRET}'"));
    f.db.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'relay'");
    f.wait_until_slot_is_free();
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}_replay')", f.name));
    f.write(10);
    http.wait_for_readiness(503, "password authentication failed");
    eventually("the figures to go", || http.metric("lag_bytes").is_none());
    f.dir.write("password", format!("new {SECRET}"));
    f.delivered();
    f.db.wait_until("(SELECT count(published_at) FROM outbox) = 10");
    eventually("the chores and the figures to be back", || http.metric("replay_window_open") == Some(1.0));
    assert_discreet(&relay.stop().stderr);
}

#[test]
fn every_command_works_with_only_the_listed_rights() {
    let secured = Secured::get();
    for delivery in ["at-least-once", "exactly-once"] {
        let f = secured.fixture(Postgres::shared());
        let name = &f.name;
        f.db.execute(&format!(
            "REVOKE ALL ON DATABASE {name} FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC"
        ));
        let mut psql = f.postgres.program("psql");
        psql.args([&f.db.url(), "-v", &format!("role={name}"), "-v", &format!("name={name}"), "-f"]);
        Process::spawn("psql", psql.arg(repository().join("sql/role.sql")), &f.dir).wait().success();
        let config = secured
            .sasl(&f, "SCRAM-SHA-512")
            .property("sasl.password", SECRET)
            .set("postgres.url", f.db.url_as(name))
            .set("delivery", delivery)
            .outbox(
                r#"pending = "published_at IS NULL"
                   after_publish = { set = "published_at = now()" }
                   prune = { column = "published_at", after = "2m" }"#,
            );
        let run = |command: &str| config.run(&command.split(' ').collect::<Vec<_>>()).success();
        let marked = || f.db.wait_until(ALL_MARKED);

        f.write(10);
        f.db.execute(
            "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, published_at)
             VALUES ('old', 'old', 'old', now() - interval '2 days')",
        );
        check(&config).passes();
        let mut relay = config.start();
        f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE aggregate_type = 'old')");
        let from = f.db.lsn();
        let mut tail = config.spawn(&["tail", "--limit", "1"]);
        eventually("tail to print a record", || {
            f.write(1);
            !tail.is_running()
        });
        tail.wait().success();
        marked();
        check(&config).passes();
        assert_eq!(config.json(&["status"])["problems"], serde_json::json!([]));
        run("checkpoints");
        run(&format!("verify --from-lsn {from}"));
        run("verify --from-table --repair --yes");
        run(&format!("replay --from-lsn {from} --yes"));
        run(&format!("replay --from-lsn {from} --rewind --yes"));
        run("replay --from-table --yes");

        let forbidden = f.insert_for("payroll", "key", "{}");
        f.db.wait_until("EXISTS (SELECT FROM outboxd.parked)");
        run("parked list").says("payroll");
        run(&format!("parked show {forbidden}"));
        config.run(&["parked", "retry"]).says("payroll");
        run(&format!("parked drop {forbidden} --reason test --yes"));
        f.db.execute(&format!("DELETE FROM outbox WHERE id = '{forbidden}'"));
        assert!(!relay.stop().stderr.contains("denied"));

        f.wait_until_slot_is_free();
        f.db.execute(&format!("SELECT pg_drop_replication_slot('{name}')"));
        f.write(10);
        run("recover --yes");
        let mut relay = config.start();
        f.delivered();
        marked();
        relay.stop();
        f.wait_until_slot_is_free();
        run("teardown --yes").says("removed schema outboxd");
        assert_eq!(f.db.count("pg_replication_slots WHERE database = current_database()"), 0);
        eventually("the relay's own topic to go", || {
            f.kafka.topics().iter().all(|topic| !topic.starts_with(&format!("outboxd.{name}")))
        });
    }
}

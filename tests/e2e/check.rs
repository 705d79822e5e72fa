//! `outboxd check`: each fault is set up for real, and has to be named with its remedy.

use outboxd_tests::{Config, Fixture, Kafka, Postgres, free_port};

pub(crate) struct Findings(Vec<serde_json::Value>);

/// Runs the command, whose exit code must agree with what it found.
#[track_caller]
pub(crate) fn check(config: &Config) -> Findings {
    let output = config.run(&["check", "--json"]);
    let findings = Findings(output.json().as_array().unwrap().clone());
    output.exited(findings.messages("fault").next().is_some().into());
    findings
}

impl Findings {
    fn messages(&self, verdict: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |it| it["verdict"] == verdict).map(|it| it["message"].as_str().unwrap())
    }

    /// One finding must hold all the words.
    #[track_caller]
    pub(crate) fn has(&self, verdict: &str, words: &[&str]) -> &Self {
        let found = self.messages(verdict).any(|message| words.iter().all(|word| message.contains(word)));
        assert!(found, "no {verdict} with {words:?} in {:#?}", self.0);
        self
    }

    #[track_caller]
    pub(crate) fn passes(&self) -> &Self {
        assert_eq!(self.messages("fault").collect::<Vec<_>>(), [""; 0]);
        self
    }
}

#[test]
fn advice_alone_passes_and_nothing_is_changed() {
    let f = Fixture::new();
    f.write(10);
    let config = f.config().outbox(r#"pending = "true""#);
    check(&config)
        .passes()
        .has("advice", &["max_slot_wal_keep_size is not set", "ALTER SYSTEM"])
        .has("advice", &[&f.events(), "the broker will create it"]);
    config.run(&["check"]).success().says("faults: 0");
    assert_eq!(f.db.count("pg_namespace WHERE nspname = 'outboxd'"), 0);
    assert_eq!(f.db.count("pg_publication"), 0);
    assert_eq!(f.db.count("pg_replication_slots WHERE database = current_database()"), 0);
    assert_eq!(f.topics(), [""; 0]);

    let mut relay = config.start();
    relay.wait_for_log("advice: max_slot_wal_keep_size is not set");
    f.delivered();
    check(&config)
        .passes()
        .has("ok", &["the window reaches back to"])
        .has("advice", &[&f.events(), "replication factor 1", "min.insync.replicas = 2"]);
    assert_eq!(relay.logged("advice: max_slot_wal_keep_size"), 1);
}

#[test]
fn every_fault_is_reported_at_once() {
    let postgres = Postgres::builder()
        .setting("wal_level", "replica")
        .setting("max_replication_slots", "1")
        .setting("synchronous_commit", "local")
        .setting("synchronous_standby_names", "*");
    let f = Fixture::on(postgres.start(), Kafka::shared());
    f.db.execute(
        "SELECT pg_create_physical_replication_slot('other');
         CREATE ROLE weak LOGIN;
         CREATE TABLE unreadable (LIKE outbox);
         CREATE TABLE misfit (id int);
         CREATE UNLOGGED TABLE unlogged (LIKE outbox);
         GRANT SELECT ON outbox, misfit, unlogged TO weak",
    );
    f.db.execute(&format!("REVOKE TEMPORARY ON DATABASE {} FROM PUBLIC", f.name));
    let tables = ["unreadable", "misfit", "unlogged", "absent"];
    let config = tables.iter().fold(f.config(), |config, table| {
        config.with(&format!("outbox = [{{ table = {table:?}, topic = '{{event_type}}' }}]"))
    });
    let nobody = format!("127.0.0.1:{}", free_port());
    check(&config.set("postgres.url", f.db.url_as("weak")).set("kafka.brokers", nobody.as_str()))
        .has("fault", &["wal_level is replica", "rds.logical_replication", "cloudsql.logical_decoding"])
        .has("fault", &["all 1 replication slots are in use", "max_replication_slots = 4"])
        .has("fault", &["ALTER ROLE ... REPLICATION"])
        .has("fault", &["synchronous_standby_names"])
        .has("fault", &["GRANT CREATE ON DATABASE"])
        .has("advice", &["GRANT TEMPORARY"])
        .has("fault", &["only its owner", "CREATE PUBLICATION", "public.outbox"])
        .has("fault", &["unreadable", "permission denied"])
        .has("fault", &["misfit", "event_type", "does not exist"])
        .has("fault", &["SET LOGGED"])
        .has("fault", &["there is no table absent"])
        .has("fault", &["Kafka is not reachable", &nobody, "check kafka.brokers"]);

    f.postgres.set("max_wal_senders", "0");
    f.postgres.restart();
    check(&f.config()).has("fault", &["raise max_connections or max_wal_senders"]);
}

#[test]
fn failover_readiness_is_judged_by_version() {
    let f = Fixture::on(Postgres::builder().version(15).start(), Kafka::shared());
    check(&f.config()).has("ok", &["no standby"]);
    let _standby = f.postgres.standby().start();
    f.db.wait_until("EXISTS (SELECT FROM pg_stat_replication)");
    check(&f.config()).passes().has("advice", &["does not survive a failover", "auto_recover"]);

    let newer = Postgres::builder().version(18).setting("idle_replication_slot_timeout", "1h");
    let f = Fixture::on(newer.start(), Kafka::shared());
    f.db.execute("SELECT pg_create_physical_replication_slot('standby')");
    check(&f.config())
        .has("advice", &["synchronized_standby_slots is empty"])
        .has("advice", &["idle_replication_slot_timeout = 1h"]);
    f.postgres.set("synchronized_standby_slots", "standby");
    f.postgres.set("max_slot_wal_keep_size", "5GB");
    check(&f.config()).has("ok", &["the slot fails over"]).has("ok", &["max_slot_wal_keep_size = 5GB"]);
}

#[test]
fn a_column_without_braces_is_refused_before_it_is_sent_as_text() {
    let f = Fixture::new();
    check(&f.config().outbox(r#"key = "aggregate_id""#)).has("fault", &["`key`", "braces: {aggregate_id}"]);
    f.config().outbox(r#"value = "payload""#).run(&["run"]).exited(2).says("braces: {payload}");
}

#[test]
fn a_first_start_that_may_not_create_its_state_names_the_grant() {
    let f = Fixture::new();
    f.db.execute(&format!(
        "CREATE ROLE {0} LOGIN REPLICATION; GRANT SELECT ON outbox TO {0}; CREATE PUBLICATION {0} FOR TABLE outbox",
        f.name
    ));
    let config = f.config().set("postgres.url", f.db.url_as(&f.name));
    config.run(&["run"]).exited(2).says("GRANT CREATE ON DATABASE").says("--print-sql");
}

#[test]
fn a_pooler_is_named_by_check_and_by_run() {
    let f = Fixture::new();
    let (_pooler, url) = f.pgbouncer("options,replication");
    let config = f.config().set("postgres.url", url);
    check(&config).has("fault", &["pooler", "use a direct connection"]);
    config.run(&["run"]).exited(2).says("use a direct connection");
}

#[test]
fn a_publication_that_would_lose_events_is_a_fault() {
    let f = Fixture::new();
    f.write(10);
    f.db.execute("CREATE PUBLICATION theirs; CREATE PUBLICATION everything FOR ALL TABLES");
    check(&f.config().set("postgres.publication", "theirs"))
        .has("fault", &["public.outbox is not in publication theirs", "ADD TABLE"])
        .has("fault", &["everything is FOR ALL TABLES", "share_state"])
        .has("fault", &["already holds rows", "pending"]);

    f.db.execute("DROP PUBLICATION everything; CREATE TABLE second (LIKE outbox)");
    let one = f.config().outbox(r#"pending = "false""#);
    let both = one.clone().with("outbox = [{ table = 'second', topic = '{event_type}' }]");
    both.start().stop();
    check(&both).passes();
    check(&one).has("fault", &["public.second is part of this pipeline", "outboxd forget --table"]);

    f.wait_until_slot_is_free();
    f.db.execute(&format!("ALTER PUBLICATION {} DROP TABLE outbox", f.name));
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}')", f.name));
    check(&both)
        .has("fault", &["public.outbox is not in publication", "outboxd recover"])
        .has("fault", &["replication slot", "does not exist", "outboxd recover"]);
    assert!(f.db.holds("(SELECT gap IS NULL FROM outboxd.pipeline)"), "check records nothing");
}

#[test]
fn a_locked_table_is_reported_and_not_waited_for() {
    let f = Fixture::on(Postgres::start(), Kafka::shared());
    let migration = f.db.session();
    migration.execute("BEGIN; LOCK outbox");
    check(&f.config()).has("fault", &["public.outbox", "lock timeout"]);
}

#[test]
fn topics_that_would_refuse_events_are_faults() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[("max.message.bytes", "1000")]);
    f.kafka.create_topic(&f.topic("thin"), 1, &[("min.insync.replicas", "2")]);
    let id = f.insert("key", &format!("\"{}\"", "x".repeat(2000)));
    f.insert_for(&f.topic("thin"), "key", "{}");
    check(&f.config().outbox(r#"pending = "true""#))
        .has("fault", &["too large", "raise its max.message.bytes", &id])
        .has("fault", &["thin", "min.insync.replicas = 2 cannot be met"]);
}

#[test]
fn large_jsonb_payloads_get_the_advice_to_use_json() {
    let f = Fixture::new();
    let (config, remedy) =
        (f.config().outbox("pending = true"), r#"ALTER TABLE public.outbox ALTER "payload" TYPE json"#);
    f.write(5);
    assert!(!config.run(&["check"]).success().stdout.contains(remedy));
    f.load().padding(10_000).write(5);
    config.run(&["check"]).success().says(remedy);
    f.db.execute(remedy);
    assert!(!config.run(&["check"]).success().stdout.contains(remedy));
}

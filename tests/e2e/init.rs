//! `outboxd init` as a command. `shapes` has the tables, and `debezium_cases` the connectors.

use std::{fs, os::unix::fs::PermissionsExt};

use outboxd_tests::{Config, Fixture, Kafka, Postgres, Process};

/// The file that `init` wrote.
pub(crate) fn written(f: &Fixture) -> String {
    fs::read_to_string(f.dir.path().join("outboxd.toml")).unwrap()
}

/// Runs the written file, changed only to keep this test's slot and topics apart from others'.
/// It is edited as text, since a TOML library would reorder headers and envelopes.
pub(crate) fn run_written(f: &Fixture) -> Process {
    let prefix = f.topic("");
    let line = |line: &str| {
        let is_topic =
            ["topic =", "topic_rewrite =", "allowed_topics ="].iter().any(|key| line.starts_with(key));
        let prefixed = |line: String, start: &str| line.replace(start, &format!("{start}{prefix}"));
        if is_topic { ["= \"", "= '", "[\""].into_iter().fold(line.into(), prefixed) } else { line.into() }
    };
    let lines: Vec<String> = written(f).lines().map(line).collect();
    f.dir.write("isolated.toml", format!("name = '{}'\n{}", f.name, lines.join("\n")));
    let mut relay = f.spawn(&["run", "--config", "isolated.toml"]);
    relay.wait_for_log("streaming");
    relay
}

fn wrote_nothing(f: &Fixture) -> bool {
    !f.dir.path().join("outboxd.toml").exists()
}

#[test]
fn an_empty_database_gets_the_standard_table_and_a_file_that_runs() {
    let f = Fixture::empty();
    f.outboxd(&["init"]).success().says("Created table");
    assert!(written(&f).contains(r#"url = "${DATABASE_URL}""#));
    f.write(10);
    f.spawn(&["run"]).wait_until("the rows to be marked", |_| {
        (f.db.count("outbox WHERE published_at IS NULL") == 0).then_some(())
    });
    f.delivered().exactly_once();
}

#[test]
fn an_existing_file_is_replaced_only_when_asked() {
    let f = Fixture::empty();
    f.dir.write("outboxd.toml", "mine");
    f.outboxd(&["init"]).exited(2).says("--force");
    assert_eq!(written(&f), "mine");
    assert!(f.db.holds("to_regclass('outbox') IS NULL"));
    f.outboxd(&["init", "--force"]).success();
    assert!(written(&f).contains("[[outbox]]"));
}

#[test]
fn the_next_steps_name_the_file_and_leave_no_event_between_two_relays() {
    let f = Fixture::new();
    f.outboxd(&["init"]).success().says("stop any old relay, then `outboxd run`");
    f.outboxd(&["init", "--config", "other.toml", "--pending", "false"])
        .success()
        .says("`outboxd check --config=other.toml`, then `outboxd run --config=other.toml`, and stop any old relay only");
}

#[test]
fn rows_are_shown_as_records_with_control_characters_escaped() {
    let f = Fixture::new();
    f.insert("red\u{1b}[31m", r#"{"total": 12.50}"#);
    let output =
        f.outboxd(&["init"]).success().says(r"red\u{1b}[31m").says(r#"{"total": 12.50}"#).says("publish: 1");
    assert!(!output.stdout.contains('\u{1b}'));
}

#[test]
fn mistakes_are_named_and_nothing_is_written() {
    let f = Fixture::new();
    for (flag, value, expected) in [
        ("--postgres", "", "a value is required for '--postgres"),
        ("--table", "outbo", "is it public.outbox?"),
        ("--key", "{nope}", "the columns are id, aggregate_type"),
        ("--pending", "sent IS NULL", r#"column "sent" does not exist"#),
        ("--after-publish", "sent = true", "`after_publish` does not fit"),
        ("--partitioner", "java", "murmur2"),
        ("--from-debezium", "missing.json", "cannot be read"),
    ] {
        f.outboxd(&["init", flag, value]).exited(2).says(expected);
    }
    f.db.execute(&format!("CREATE ROLE {} LOGIN", f.name));
    f.outboxd(&["init", "--postgres", &f.db.url_as(&f.name)]).exited(2).says("GRANT SELECT ON public.outbox");
    f.db.execute("CREATE TABLE billing_outbox (LIKE outbox)");
    f.outboxd(&["init"]).exited(2).says("--table");
    assert!(wrote_nothing(&f));
}

#[test]
fn a_password_stays_out_of_the_file_and_still_logs_in() {
    let f = Fixture::on(Postgres::start(), Kafka::shared());
    f.postgres.hba("host all all 127.0.0.1/32 scram-sha-256");
    f.db.execute("CREATE ROLE relay LOGIN SUPERUSER PASSWORD 'hunter2@/'");
    let output = f.outboxd(&["init", "--postgres", &f.db.url_as("relay:hunter2%40%2F")]).success();
    assert!(!format!("{output:?}{}", written(&f)).contains("hunter2"));
    let mode = fs::metadata(f.dir.path().join("outboxd.toml.password")).unwrap().permissions().mode();
    assert_eq!(mode & 0o077, 0);
    run_written(&f).stop();
}

#[test]
fn a_connectors_logins_carry_over_as_variables() {
    const PASSWORD: &str = "hunter2 '@/%#";
    let kafka = Kafka::builder().listener("SASL_PLAINTEXT").sasl_user("relay", "hunter2").start();
    let f = Fixture::on(Postgres::start(), kafka);
    f.postgres.hba("host all all 127.0.0.1/32 scram-sha-256");
    f.db.execute(&format!("CREATE ROLE relay LOGIN SUPERUSER PASSWORD $p${PASSWORD}$p$"));
    let mut connector = f.debezium_config();
    connector["database.user"] = "relay".into();
    connector["database.password"] = PASSWORD.into();
    f.dir.write("connector.json", connector.to_string());
    let worker = format!(
        r#"bootstrap.servers={}
           producer.security.protocol=SASL_PLAINTEXT
           producer.sasl.mechanism=SCRAM-SHA-512
           producer.sasl.jaas.config=ScramLoginModule required \
               username="relay" password="hunter2";"#,
        f.kafka.listener("SASL_PLAINTEXT")
    );
    f.dir.write("worker.properties", worker);
    let init = f.outboxd(&["init", "--from-debezium", "connector.json", "--worker", "worker.properties"]);
    let output = init.success().says("variables: DATABASE_PASSWORD, KAFKA_PASSWORD");
    assert!(!format!("{output:?}{}", written(&f)).contains("hunter2"));

    let config = Config::parse(&written(&f), &f.dir);
    let _relay = config.env("DATABASE_PASSWORD", PASSWORD).env("KAFKA_PASSWORD", "hunter2").start();
    f.write(10);
    f.delivered();
}

#[test]
fn printed_sql_changes_nothing_and_prepares_a_role_with_few_rights() {
    let f = Fixture::empty();
    f.db.execute(&format!("CREATE ROLE {} LOGIN", f.name));
    let url = f.db.url_as(&f.name);
    let sql = f.outboxd(&["init", "--print-sql", "--postgres", &url]).success().stdout;
    assert!(wrote_nothing(&f) && f.db.holds("to_regclass('outbox') IS NULL"));

    let mut psql = f.postgres.program("psql");
    psql.args(["-v", "ON_ERROR_STOP=1", "-f"]).arg(f.dir.write("setup.sql", sql)).arg(f.db.url());
    Process::spawn("psql", &psql, &f.dir).wait().success();
    f.write(10);
    f.outboxd(&["init", "--postgres", &url]).success();
    let _relay = f.spawn(&["run"]);
    f.delivered();
    f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)");
}

//! Metrics, health checks and the page, and the alert rules and dashboard that rest on them.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use outboxd_tests::{
    Config, Fixture, Kafka, Output, PATIENCE, Postgres, Process, Scratch, eventually, free_port, http_get,
    repository, throughout,
};

/// One relay's listener.
pub(crate) struct Http(u16);

impl Http {
    pub(crate) fn add_to(config: Config) -> (Config, Self) {
        let port = free_port();
        (config.set("http.listen", format!("127.0.0.1:{port}")), Self(port))
    }

    pub(crate) fn get(&self, path: &str) -> (u16, String) {
        eventually("an answer", || http_get(self.0, path))
    }

    /// The sum over all labels; `None` if the metric is absent.
    pub(crate) fn metric(&self, name: &str) -> Option<f64> {
        let (_, text) = self.get("/metrics");
        let samples = text.lines().filter(|line| line.starts_with(&format!("outboxd_{name}{{")));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b)
    }

    #[track_caller]
    pub(crate) fn wait_for_readiness(&self, status: u16, words: &str) {
        eventually(&format!("/readyz to say {status} {words}"), || {
            let (code, text) = self.get("/readyz");
            code == status && text.contains(words)
        });
    }
}

/// Runs a shell command in which `$promtool` is that program, and `$1` is `file`.
fn promtool(command: &str, file: PathBuf) -> Output {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"promtool="$0 promtool"; {command}"#)]);
    shell.arg(repository().join("scripts/server")).arg(file);
    Process::spawn("promtool", &shell, &Scratch::default()).wait()
}

fn read(path: &str) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    words.filter_map(|word| word.strip_prefix("outboxd_")).filter(|name| !name.is_empty()).collect()
}

#[test]
fn the_metrics_are_valid_and_true_and_cover_the_alerts_the_dashboard_and_the_docs() {
    let postgres = Postgres::builder().setting("max_slot_wal_keep_size", "1GB").start();
    let f = Fixture::on(postgres, Kafka::shared());
    f.write(20);
    let (config, http) = Http::add_to(f.config().outbox(r#"pending = "true""#));
    let _relay = config.start();
    f.write(30);
    f.insert_for("not a topic", "key", "{}");
    for (name, value) in [
        ("events_total", 50),
        ("latency_seconds_count", 30),
        ("backfill_rows", 20),
        ("backfill_done_rows", 20),
        ("parked_events", 1),
        ("oldest_unsent_age_seconds", 0),
        ("errors_total", 0),
        ("ready", 1),
        ("replay_window_open", 1),
    ] {
        eventually(name, || http.metric(name) == Some(value.into()));
    }
    assert!(http.metric("wal_held_bytes") > Some(0.0) && http.metric("wal_margin_bytes") > Some(9e8));

    let (_, text) = http.get("/metrics");
    assert!(text.contains(&format!(r#"_role{{pipeline="{}",role="leader"}} 1"#, f.name)), "{text}");
    promtool(r#"$promtool check metrics <"$1""#, f.dir.write("metrics", &text)).success();

    let dashboard = read("deploy/grafana/outboxd.json");
    for user in [&dashboard, &read("deploy/prometheus/alerts.yml")] {
        let (used, served) = (metric_names(user), metric_names(&text));
        assert!(used.len() > 5 && used.is_subset(&served), "{:?}", used.difference(&served));
    }
    let docs = read("docs/operations.md");
    for declared in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(docs.contains(&format!("`{declared}`")), "{declared} is not documented");
    }
}

#[test]
fn the_alert_rules_pass_their_tests_and_the_dashboards_queries_parse() {
    promtool(r#"$promtool test rules "$1""#, repository().join("deploy/prometheus/alerts.test.yml"))
        .success();

    let dashboard: serde_json::Value = read("deploy/grafana/outboxd.json").parse().unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
    let rules: Vec<_> = targets
        .enumerate()
        .map(|(n, it)| serde_json::json!({"record": format!("q{n}"), "expr": it["expr"]}))
        .collect();
    let rules = serde_json::json!({"groups": [{"name": "panels", "rules": rules}]}).to_string();
    let scratch = Scratch::default();
    promtool(
        r#"$promtool check rules "$1""#,
        scratch.write("rules.yml", rules.replace("$__rate_interval", "1m")),
    )
    .success();
}

#[test]
fn every_alert_links_to_a_section_of_the_runbook() {
    let (alerts, runbook) = (read("deploy/prometheus/alerts.yml"), read("docs/runbook.md").to_lowercase());
    let anchors: Vec<_> =
        alerts.lines().filter_map(|line| Some(line.split_once("docs/runbook.md#")?.1)).collect();
    assert_eq!(anchors.len(), alerts.matches("- alert:").count());
    for anchor in anchors {
        assert!(runbook.contains(&format!("# {}\n", anchor.replace('-', " "))), "{anchor}");
    }
}

#[test]
fn a_leader_cut_off_from_kafka_turns_red_while_idle_ones_and_standbys_stay_green() {
    let (f, idle) = (Fixture::new(), Fixture::new());
    let kafka = f.kafka.proxy();
    let (config, first) = Http::add_to(f.config().set("kafka.brokers", kafka.address()));
    let mut leader = config.start();
    let (config, second) = Http::add_to(f.config());
    let _standby = config.start_standby();
    let (config, third) = Http::add_to(idle.config());
    let _idle = config.start();
    f.write(10);
    f.wait_until_confirmed();

    kafka.stall();
    f.write(10);
    eventually("the standby to see the lag", || second.metric("lag_bytes") > Some(0.0));
    eventually("the leader to turn red", || {
        assert_eq!((second.get("/readyz").0, third.get("/readyz")), (200, (200, "leader\n".into())));
        first.get("/readyz").0 == 503
    });
    eventually("the event's age to grow", || first.metric("oldest_unsent_age_seconds") > Some(5.0));
    assert_eq!((first.metric("ready"), first.get("/healthz").0), (Some(0.0), 200));

    leader.freeze();
    second.wait_for_readiness(200, "leader");
    f.delivered();
}

#[test]
fn a_silent_link_to_postgres_turns_the_relay_red_until_it_has_reconnected() {
    let f = Fixture::new();
    let postgres = f.postgres.proxy();
    let (config, http) = Http::add_to(f.config().set("postgres.url", f.db.url_via(&postgres)));
    let _relay = config.start();
    eventually("the slot's figures", || http.metric("lag_bytes"));
    postgres.stall();
    f.write(10);
    http.wait_for_readiness(503, "Postgres");
    eventually("stale figures to go", || http.metric("lag_bytes").is_none());
    assert_eq!(http.get("/healthz").0, 200);
    postgres.resume();
    f.delivered();
    http.wait_for_readiness(200, "leader");
}

#[test]
fn the_listener_is_read_only_and_outlasts_bad_clients() {
    let f = Fixture::new();
    let (config, http) = Http::add_to(f.config());
    let _relay = config.start();
    config.run(&["run"]).exited(2).says("choose another http.listen");

    let connect = || TcpStream::connect(("127.0.0.1", http.0)).unwrap();
    let status_line = |request: &str| {
        let (mut socket, mut line) = (connect(), [0; 12]);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(request.as_bytes()).and_then(|()| socket.read_exact(&mut line)).unwrap();
        String::from_utf8_lossy(&line).into_owned()
    };
    assert_eq!(status_line("POST /metrics HTTP/1.1\r\n\r\n"), "HTTP/1.1 405");
    assert_eq!(status_line("GET /nothing HTTP/1.1\r\n\r\n"), "HTTP/1.1 404");
    assert_eq!(status_line("nonsense\r\n\r\n"), "HTTP/1.1 400");

    let _silent: Vec<_> = (0..100).map(|_| connect()).collect();
    f.write(10);
    f.delivered();
    throughout(Duration::from_millis(200), "it answers", || http.get("/healthz").0 == 200);
}

#[test]
fn the_page_plots_live_figures_in_a_browser() {
    let f = Fixture::new();
    let (config, http) = Http::add_to(f.config());
    let _relay = config.start();
    f.insert_for("not a topic", "other", r#""private""#);
    eventually("the parked event", || http.metric("parked_events") == Some(1.0));
    let _writers = f.load().rate(100).start();

    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]);
    chromium.args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
    chromium.args(["--user-data-dir=profile", "--virtual-time-budget=59000", "--dump-dom"]);
    chromium.arg(format!("http://127.0.0.1:{}/", http.0));
    // The page's minute passes in a moment, which may hold no checkpoint.
    let page = eventually("a rate and a latency", || {
        let page = Process::spawn("chromium", &chromium, &f.dir).wait().success().stdout;
        assert_eq!(page.matches("<path d=").count(), 4, "{page}");
        (!page.contains("peak 0<") && !page.contains("peak 0 ms")).then_some(page)
    });
    let parked = page.split_once("Parked events").unwrap().1;
    assert!(parked.contains(">1</output>") && parked.contains("L59,0"), "{page}");
    assert!(page.contains(r#"class="ready">leader<"#) && page.contains(&f.name), "{page}");
    assert!(!page.contains("private") && !page.contains("NaN"), "{page}");
}

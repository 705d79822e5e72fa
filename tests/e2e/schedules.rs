//! With `after_publish`, a row goes out when a poller would have sent it, and only then.

use std::collections::BTreeMap;
use std::time::Duration;

use outboxd_tests::{Config, Fixture, Process, Record, eventually, outboxd_binary, throughout};

use crate::marking::MARK;
use crate::monitoring::Http;
use crate::parking::in_both_modes;

const NONE_DUE: &str = "NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL AND (deliver_at IS NULL OR deliver_at < now() + '1 min'))";

fn scheduled(config: Config) -> Config {
    config.outbox(MARK).outbox("deliver_at = 'deliver_at'")
}

/// `time` is SQL.
fn schedule(f: &Fixture, key: &str, time: &str) -> String {
    f.db.value(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, deliver_at)
         VALUES ('test', '{key}', '{}', '{{}}', {time}) RETURNING id",
        f.events()
    ))
}

fn keys(records: &[Record]) -> Vec<&str> {
    let mut keys: Vec<_> = records.iter().map(Record::key_text).collect();
    keys.sort();
    keys
}

/// Has a sweep run from beginning to end, and gives all that was sent but its own row.
fn after_a_sweep(f: &Fixture) -> Vec<Record> {
    let id = schedule(f, "witness", "now() + '300 ms'");
    f.db.wait_until(&format!("SELECT published_at IS NOT NULL FROM outbox WHERE id = '{id}'"));
    f.wait_until_confirmed();
    let mut records = f.kafka.read(&f.events());
    records.retain(|record| record.key_text() != "witness");
    records
}

#[test]
fn outboxd_and_the_poller_send_the_same_events() {
    in_both_modes(|ours, config| {
        let theirs = Fixture::new();
        theirs.kafka.create_topic(&theirs.events(), 1, &[]);
        let (_relay, poller, mut random) =
            (scheduled(config).start(), theirs.poller(), fastrand::Rng::with_seed(1));
        let (id, mut rows) = (|n: usize| format!("'00000000-0000-0000-0000-{n:012}'"), 0);
        for _ in 0..6 {
            // A round changes each row at most once, so the outcome does not depend on who is quicker.
            let (mut earlier, mut statements) = (Vec::from_iter(0..rows), Vec::new());
            random.shuffle(&mut earlier);
            for _ in 0..40 {
                let time = random.choice([
                    "NULL",
                    "now()",
                    "now() - '1 h'",
                    "now() + '400 ms'",
                    "now() + '1 h'",
                    "'infinity'",
                ]);
                let time = time.unwrap().replace("- '", "- interval '");
                let change = match (random.u8(..8), earlier.pop()) {
                    (0, Some(row)) => Some(("UPDATE outbox SET published_at = NULL".to_owned(), row)),
                    (1, Some(row)) => Some((format!("UPDATE outbox SET deliver_at = {time}"), row)),
                    (2, Some(row)) => Some(("DELETE FROM outbox".to_owned(), row)),
                    (3, Some(row)) => Some(("UPDATE outbox SET published_at = '2000-01-01'".to_owned(), row)),
                    _ => None,
                };
                statements.push(change.map(|(change, row)| format!("{change} WHERE id = {}", id(row))).unwrap_or_else(|| {
                    let sent = if random.u8(..5) == 0 { format!("'2001-01-{}'", 1 + rows % 28) } else { "NULL".into() };
                    rows += 1;
                    format!(
                        "INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload, deliver_at, published_at)
                         VALUES ({}, 't', 'k{}', 'TOPIC', '{rows}', {time}, {sent})",
                        id(rows - 1),
                        rows % 7
                    )
                }));
            }
            for f in [ours, &theirs] {
                statements.chunks(3).for_each(|it| f.db.execute(&it.join(";").replace("TOPIC", &f.events())));
            }
            [ours, &theirs].iter().for_each(|f| f.db.wait_until(NONE_DUE));
        }
        poller.stop();
        let count = |records: Vec<Record>| {
            let mut counts = BTreeMap::<_, u32>::new();
            records
                .iter()
                .for_each(|it| *counts.entry((it.id().to_owned(), it.value.clone())).or_default() += 1);
            counts
        };
        let (sent, expected) = (count(after_a_sweep(ours)), count(theirs.kafka.read(&theirs.events())));
        assert!(expected.len() > 50 && expected.values().any(|times| *times > 1), "{expected:?}");
        assert_eq!(sent, expected);
        let untouched = "SELECT id, published_at FROM outbox WHERE published_at < '2002-01-01' ORDER BY id";
        assert_eq!(ours.db.rows(untouched), theirs.db.rows(untouched));
    });
}

#[test]
fn a_waiting_row_holds_up_nothing_and_goes_at_its_time_in_order() {
    let f = Fixture::new();
    schedule(&f, "from before", "now() + '1 h'");
    let (config, http) = Http::add_to(scheduled(f.config()));
    let _relay = config.start();
    schedule(&f, "k", "now() + '1 h'");
    f.insert("k", "0");
    assert_eq!(keys(&after_a_sweep(&f)), ["k"]);
    assert_eq!(config.json(&["status"])["scheduled"], serde_json::json!({ "waiting": 2, "overdue": 0 }));
    eventually("the metric", || http.metric("waiting_rows") == Some(2.0));

    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, deliver_at, created_at)
         SELECT 'test', 'ordered', '{}', to_jsonb(n), now() + '1 s' + n / 1000 * interval '1 ms', now() + n % 1000 * interval '1 s'
         FROM generate_series(1, 3000) n ORDER BY random()",
        f.events()
    ));
    f.db.execute("UPDATE outbox SET deliver_at = now() + '1 s' WHERE aggregate_id = 'from before'");
    let records = f.records(3003);
    let ordered = records
        .iter()
        .filter(|it| it.key_text() == "ordered")
        .map(|it| it.value_text().parse::<u32>().unwrap());
    assert!(ordered.eq(1..=3000));
    let times = f.db.rows(
        "SELECT id, floor(extract(epoch FROM deliver_at) * 1000) FROM outbox WHERE deliver_at IS NOT NULL",
    );
    let times: BTreeMap<_, i64> =
        times.iter().map(|row| (row[0].as_str(), row[1].parse().unwrap())).collect();
    assert!(records.iter().all(|record| times.get(record.id()).is_none_or(|due| record.timestamp >= *due)));
}

#[test]
fn a_draft_is_neither_sent_nor_pruned_until_it_is_ready() {
    let f = Fixture::new();
    f.db.execute("ALTER TABLE outbox ADD state text NOT NULL DEFAULT 'ready'");
    let config = scheduled(f.config()).outbox(
        r#"pending = "outbox.state = 'ready' AND created_at > '2000-01-01'"
           after_publish = { set = "state = 'sent', published_at = now()" }
           prune = { column = "created_at", after = "1s" }"#,
    );
    let _relay = config.start();
    // Each row has values of its own for `pending`, and they all keep their order.
    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload, state, created_at)
         SELECT 'test', 'k', '{}', to_jsonb(n), CASE n % 1000 WHEN 0 THEN 'draft' ELSE 'ready' END, clock_timestamp()
         FROM generate_series(1, 5000) n",
        f.events()
    ));
    let numbers =
        |count| Vec::from_iter(f.records(count).iter().map(|it| it.value_text().parse::<u32>().unwrap()));
    assert_eq!(numbers(4995), Vec::from_iter((1..5000).filter(|n| n % 1000 != 0)));
    eventually("the sent rows to be pruned", || {
        f.db.execute(crate::pruning::NOISE);
        f.db.count("outbox WHERE state = 'sent'") == 0
    });
    config.run(&["verify", "--from-table"]).success();
    f.db.execute("UPDATE outbox SET state = 'ready'");
    assert_eq!(numbers(5000)[4995..], [1000, 2000, 3000, 4000, 5000]);
}

#[test]
fn rows_that_are_parked_dropped_or_not_yet_marked_are_not_sent_again() {
    let f = Fixture::new();
    f.db.execute(
        "CREATE FUNCTION undo() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END';
         CREATE TRIGGER undo BEFORE UPDATE ON outbox FOR EACH ROW WHEN (OLD.aggregate_id = 'undone') EXECUTE FUNCTION undo();
         ALTER TABLE outbox ADD CHECK (aggregate_id <> 'refused' OR published_at IS NULL)",
    );
    let config = scheduled(f.config());
    let mut relay = config.start();
    f.insert_for("no such topic!", "parked", "{}");
    let dropped = f.insert_for("no such topic!", "dropped", "{}");
    f.insert("refused", "{}");
    schedule(&f, "undone", "now() + '100 ms'");
    relay.wait_for_log("cannot mark");
    config.run(&["parked", "drop", &dropped, "--reason", "test", "--yes"]).success();
    f.db.wait_until("EXISTS (SELECT FROM outboxd.unmarked WHERE error LIKE '%still meet%')");
    after_a_sweep(&f);
    relay.stop();
    let _relay = config.start();
    assert_eq!(keys(&after_a_sweep(&f)), ["refused", "undone"]);
    assert_eq!(f.db.value::<i64>("SELECT parked_through FROM outboxd.pipeline"), 2);
}

#[test]
fn a_cancellation_that_commits_after_the_time_still_cancels() {
    let f = Fixture::new();
    let _relay = scheduled(f.config()).start();
    let (session, id) = (f.db.session(), schedule(&f, "cancelled", "now() + '1 h'"));
    session.execute(&format!(
        "UPDATE outbox SET deliver_at = now() + '1 s' WHERE id = '{id}'; COMMIT; BEGIN; DELETE FROM outbox"
    ));
    f.db.wait_until("SELECT deliver_at < now() FROM outbox");
    after_a_sweep(&f);
    session.execute("COMMIT");
    assert!(after_a_sweep(&f).is_empty());
}

#[test]
fn a_configuration_that_cannot_tell_a_sent_row_sends_each_at_its_insert_and_says_so() {
    let f = Fixture::new();
    f.db.execute("ALTER TABLE outbox ADD attempts int NOT NULL DEFAULT 0");
    let config =
        f.config().outbox("pending = 'attempts < 5'\nafter_publish = { set = 'attempts = attempts + 1' }");
    let why = "can still meet `pending`";
    config.run(&["check"]).success().says(why);
    config.clone().outbox("deliver_at = 'deliver_at'").run(&["run"]).exited(2).says(why);
    f.config().outbox("deliver_at = 'deliver_at'").run(&["run"]).exited(2).says("after_publish");
    scheduled(f.config()).outbox("deliver_at = 'payload'").run(&["run"]).exited(2).says("not a timestamp");
    let _relay = config.start();
    f.db.execute(&format!("INSERT INTO outbox (aggregate_type, aggregate_id, event_type, attempts) VALUES ('t', 'a', '{0}', 0), ('t', 'b', '{0}', 9)", f.events()));
    f.db.wait_until("SELECT sum(attempts) = 11 FROM outbox");
    throughout(Duration::from_secs(3), "each is sent once", || f.kafka.read(&f.events()).len() == 2);
}

#[test]
fn check_gives_the_index_for_a_sweep_and_the_line_for_pruning() {
    let f = Fixture::new();
    let config = scheduled(f.config());
    f.write(10);
    let prune = r#"prune = { column = "published_at", after = "7d" }"#;
    assert!(!config.run(&["check"]).success().says(prune).stdout.contains("CREATE INDEX"));
    f.db.execute("DROP INDEX outbox_pending");
    let index =
        r#"CREATE INDEX CONCURRENTLY ON public.outbox ("deliver_at", created_at) WHERE published_at IS NULL"#;
    config.run(&["check"]).success().says(index);
    f.db.execute(index);
    let advice = config.outbox(prune).run(&["check"]).success().stdout;
    assert!(!advice.contains("CREATE INDEX") && !advice.contains("nothing prunes"), "{advice}");
}

#[test]
fn replay_and_verify_give_a_row_where_it_was_sent_and_not_while_it_waits() {
    let f = Fixture::new();
    let config = scheduled(f.config());
    let mut relay = config.start();
    let start = f.db.lsn();
    let (late, cancelled) = (schedule(&f, "k", "now() + '1 h'"), schedule(&f, "k", "now() + '1 h'"));
    schedule(&f, "k", "now() + '1 h'");
    f.insert("k", "1");
    f.db.execute(&format!("UPDATE outbox SET deliver_at = now() WHERE id = '{late}'; DELETE FROM outbox WHERE id = '{cancelled}'"));
    f.records(2);
    f.insert("k", "2");
    schedule(&f, "k", "now() + '100 ms'");
    let sent = f.records(4);
    f.wait_until_confirmed();
    for (name, source) in [("log", &["--from-lsn", &start][..]), ("table", &["--from-table"])] {
        let (topic, report) = (f.topic(name), config.json(&[&["verify"], source].concat()));
        assert_eq!([&report["events"], &report["matched"]], [4, 4], "{report}");
        f.kafka.create_topic(&topic, 1, &[]);
        config.run(&[&["replay", "--yes", "--to-topic", &topic], source].concat()).success();
        let replayed = f.kafka.read(&topic);
        assert_eq!(replayed.len(), 4);
        let place =
            |record: &Record| (record.id().to_owned(), record.header("outboxd-position").map(str::to_owned));
        assert!(name == "table" || replayed.iter().map(place).eq(sent.iter().map(place)));
    }

    // Neither a recovery nor the way back takes the waiting row for a lost one.
    relay.stop();
    f.wait_until_slot_is_free();
    schedule(&f, "k", "now() + '1 h'");
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}')", f.name));
    config.run(&["recover", "--yes"]).success();
    let mut relay = config.start();
    assert_eq!(after_a_sweep(&f).len(), 4);
    relay.stop();
    schedule(&f, "k", "now() + '1 h'");
    config.run(&["teardown", "--yes"]).success();
    assert_eq!(f.db.count("outbox WHERE published_at IS NULL"), 3);
}

#[test]
fn a_sweep_follows_renames_and_one_locked_table_holds_up_no_other() {
    let f = Fixture::new();
    f.db.execute("CREATE TABLE other (LIKE outbox INCLUDING ALL)");
    let config = scheduled(f.config())
        .with("[[outbox]]\ntable = 'other'\ntopic = '{event_type}'\nkey = '{aggregate_id}'");
    let _relay = scheduled(config).start();
    after_a_sweep(&f);
    let holder = f.db.session();
    holder.execute(
        "BEGIN; ALTER TABLE other RENAME deliver_at TO not_before; ALTER TABLE other RENAME TO renamed",
    );
    schedule(&f, "beside the lock", "now() + '300 ms'");
    f.records(2);
    holder.execute(&format!(
        "INSERT INTO renamed (aggregate_type, aggregate_id, event_type, not_before)
         VALUES ('t', 'soon', '{0}', clock_timestamp() + '1 s'), ('t', 'never', '{0}', 'infinity'); COMMIT",
        f.events()
    ));
    f.records(3);
    assert_eq!(keys(&after_a_sweep(&f)), ["beside the lock", "soon"]);
}

#[test]
fn init_takes_the_time_out_of_a_pollers_where() {
    let f = Fixture::empty();
    f.db.execute(
        "CREATE TABLE outbox (id int PRIMARY KEY, topic text, key text, payload text, sent_at timestamptz,
             send_after timestamptz, next_attempt_at timestamptz NOT NULL)",
    );
    let init = |pending: &str, more: &[&str]| {
        f.outboxd(&[&["init", "--force", "--pending", pending], more].concat())
    };
    let written = |key: &str| {
        let file: toml::Table =
            std::fs::read_to_string(f.dir.path().join("outboxd.toml")).unwrap().parse().unwrap();
        file["outbox"][0].get(key).map(|value| value.as_str().unwrap().to_owned())
    };
    for (test, rest) in [
        ("(send_after IS NULL OR send_after <= NOW())", ""),
        ("current_timestamp > outbox.send_after", " AND send_after IS NOT NULL"),
    ] {
        init(&format!("{test} and sent_at IS NULL"), &[]).success();
        assert_eq!(
            [written("pending"), written("deliver_at")],
            [Some(format!("sent_at IS NULL{rest}")), Some("send_after".into())]
        );
    }
    let backoff = "sent_at IS NULL AND next_attempt_at <= now()";
    init(backoff, &[]).exited(2).says("--deliver-at");
    init(backoff, &["--deliver-at", "none"]).success();
    assert_eq!([written("pending"), written("deliver_at")], [Some("sent_at IS NULL".into()), None]);
}

#[test]
fn the_table_that_init_creates_is_scheduled_pruned_and_watched() {
    let f = Fixture::empty();
    let mut init = std::process::Command::new(outboxd_binary());
    init.args(["init", "--postgres", &f.db.url(), "--kafka", &f.kafka.brokers()])
        .env_remove("OUTBOXD_LISTEN");
    Process::spawn("init", &init, &f.dir).wait().success();
    let file: toml::Table =
        std::fs::read_to_string(f.dir.path().join("outboxd.toml")).unwrap().parse().unwrap();
    let outbox = &file["outbox"][0];
    let settings = [&outbox["deliver_at"], &outbox["prune"]["column"], &file["http"]["listen"]];
    assert_eq!(settings.map(|it| it.as_str().unwrap()), ["deliver_at", "published_at", "127.0.0.1:9464"]);
}

#[test]
fn the_copies_of_swept_rows_stay_while_a_replay_can_reach_them() {
    let f = Fixture::with_own_postgres();
    let config = scheduled(f.config());
    let mut relay = config.start();
    after_a_sweep(&f);
    let reader = f.db.session();
    reader.execute(&format!(
        "SELECT pg_create_logical_replication_slot('{}_reader', 'pgoutput', true)",
        f.name
    ));
    after_a_sweep(&f);
    relay.stop();
    // A leader discards them when it starts, and then every few minutes.
    let without_window = config.set("replay.window", "0");
    let mut relay = without_window.start();
    f.db.wait_until("(SELECT count(*) FROM outboxd.swept) < 2");
    assert_eq!(f.db.count("outboxd.swept"), 1);
    relay.stop();
    reader.execute(&format!("SELECT pg_drop_replication_slot('{}_reader')", f.name));
    let _relay = without_window.start();
    f.db.wait_until("NOT EXISTS (SELECT FROM outboxd.swept)");
}

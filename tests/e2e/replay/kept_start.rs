//! The replay window keeps what a standing hold needs, and offers nothing that it cannot serve.

use outboxd_tests::{Kafka, Postgres, eventually};

use super::*;

fn problems(config: &Config) -> String {
    config.json(&["status"])["problems"].to_string()
}

/// Writes other WAL in steps that the relay keeps up with, so that no backlog takes the window's place.
fn write_noise(f: &Fixture, mebibytes: u32) {
    for _ in 0..mebibytes {
        f.db.execute("SELECT pg_logical_emit_message(true, 'noise', repeat('x', 1 << 20))");
        f.wait_until_confirmed();
    }
}

#[test]
fn a_prepared_rewind_outlasts_the_windows_size_and_age_and_the_thinning_of_checkpoints() {
    let f = Fixture::with_own_postgres();
    let config = f.config().set("replay.window_size", "2MiB").set("replay.window", "8s");
    f.insert("before the first start", "0");
    let config = config.outbox("pending = true");
    let mut relay = config.start();
    insert_numbers(&f, "a", [1]);
    f.wait_until_confirmed();
    let since = format!("--since={}", config.json(&["checkpoints"])[0]["stored_at"].as_str().unwrap());
    insert_numbers(&f, "a", 2..=4);
    f.wait_until_confirmed();
    let prepared = replay(&config, &[&since, "--topic", &f.events(), "--rewind", "--prepare"]).success();
    relay.stop();
    rewrite_topic(&f, &[], Vec::clear);
    f.db.execute("DELETE FROM outbox");

    let _relay = config.start();
    write_noise(&f, 4);
    let window = format!("pg_replication_slots WHERE slot_name = '{}_replay'", f.name);
    let start = "(SELECT replay -> 'starts' -> 0 ->> 'lsn' FROM outboxd.hold)::pg_lsn";
    f.db.wait_until(&format!("(SELECT confirmed_flush_lsn >= {start} FROM {window})"));
    f.db.execute(&format!(
        "DELETE FROM outboxd.checkpoint WHERE lsn <= {start} AND seq > (SELECT min(seq) FROM outboxd.checkpoint)"
    ));
    assert!(
        f.db.holds(&format!("(SELECT confirmed_flush_lsn = {start} FROM {window})")),
        "the start has left"
    );
    eventually("the alarm", || problems(&config).contains("has outgrown its size"));

    resume(&f, &prepared).success();
    assert_eq!(numbers(&f.records(3)), [2, 3, 4]);
    f.db.wait_until(&format!("(SELECT pg_current_wal_lsn() - confirmed_flush_lsn < 3 << 20 FROM {window})"));
    eventually("the alarm to clear", || problems(&config) == "[]");
}

#[test]
fn the_alarm_comes_before_postgres_removes_a_holds_start_and_the_advice_after_that_works() {
    let postgres = Postgres::builder().setting("max_slot_wal_keep_size", "64MB").start();
    let f = Fixture::on(postgres, Kafka::shared());
    let config = f.config();
    let mut relay = config.start();
    insert_numbers(&f, "a", 1..=3);
    f.wait_until_confirmed();
    let prepared =
        replay(&config, &["--since=1h", "--topic", &f.events(), "--rewind", "--prepare"]).success();
    let pass_a_segment = || {
        f.db.execute("SELECT pg_logical_emit_message(true, 'noise', ''), pg_switch_wal()");
        f.db.execute("SELECT pg_logical_emit_message(true, 'noise', repeat('x', 200000)); CHECKPOINT");
        f.wait_until_confirmed();
    };
    (0..3).for_each(|_| pass_a_segment());
    relay.wait_for_log("At 64 MiB (max_slot_wal_keep_size) Postgres removes that start");
    let command = prepared.json()["resume"].as_str().unwrap().to_owned();
    assert!(problems(&config).contains(&command));

    (0..3).for_each(|_| pass_a_segment());
    relay.wait_for_log("the replay window has lost the start");
    insert_numbers(&f, "a", [4]);
    let problems = config.run(&["status"]).success().stdout;
    assert!(!problems.contains(&command), "{problems}");
    let advice =
        problems.lines().find_map(|line| line.split_once("the rows that remain: outboxd ")).unwrap().1;
    config.run(&[&advice.split(' ').collect::<Vec<_>>()[..], &["--yes"]].concat()).success();
    assert_eq!(f.db.count("outboxd.hold"), 0);
    assert_eq!(numbers(&f.records(7)), [1, 2, 3, 1, 2, 3, 4]);
}

#[test]
fn a_copy_of_the_slot_from_before_a_switch_of_publication_does_not_fail_a_replay() {
    let f = Fixture::new();
    f.db.execute("CREATE PUBLICATION theirs FOR ALL TABLES");
    let config = f.config().set("postgres.publication", "theirs");
    let mut relay = config.start();
    let (early, window) = (format!("{}_early", f.name), format!("{}_replay", f.name));
    f.db.execute(&format!("SELECT pg_copy_logical_replication_slot('{}', '{early}')", f.name));
    insert_numbers(&f, "a", [1]);
    f.wait_until_confirmed();
    config.run(&["publication", "narrow", "--yes"]).success();
    f.db.wait_until("SELECT publication = name FROM outboxd.pipeline");
    insert_numbers(&f, "a", [2]);
    f.wait_until_confirmed();
    relay.stop();
    f.wait_until_slot_is_free();

    // This is what a copy leaves that was under way during the switch, or was made while the slot still lagged.
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{window}')"));
    f.db.execute(&format!("SELECT pg_copy_logical_replication_slot('{early}', '{window}')"));
    let from = config.json(&["status"])["replay_window"]["from"].as_str().unwrap().to_owned();
    let end = f.confirmed();
    assert_eq!(replay(&config, &["--from-lsn", &from, "--to-lsn", &end]).success().json()["events"], 1);
    assert_eq!(config.json(&["verify"])["matched"], 1);
}

#[test]
fn a_prepared_rewind_and_a_switch_of_publication_do_not_overlap() {
    let f = Fixture::new();
    f.db.execute("CREATE PUBLICATION theirs FOR ALL TABLES");
    let config = f.config().set("postgres.publication", "theirs");
    config.start().stop();
    f.wait_until_slot_is_free();
    let prepare = || replay(&config, &["--since=1h", "--rewind", "--prepare"]);
    let narrow = || config.run(&["publication", "narrow", "--yes"]);
    prepare().success();
    narrow().exited(1).says("complete that replay first");
    config.run(&["replay", "--release", "--yes"]).success();
    narrow().success();
    prepare().exited(1).says("about to move to its own publication");
    assert_eq!(f.db.count("outboxd.hold"), 0);
}

//! Only rows that are known to be delivered are pruned, however old the others are.

use std::time::Duration;

use outboxd_tests::{Config, Fixture, eventually, eventually_within, throughout};

use crate::sizes::LONG;

pub(crate) const PRUNE: &str = r#"prune = { column = "created_at", after = "1s" }"#;
/// An idle relay stores ever fewer checkpoints, and pruning follows them.
pub(crate) const NOISE: &str = "SELECT pg_logical_emit_message(true, 'noise', repeat('x', 30000))";

/// Rows that an earlier relay has delivered.
pub(crate) fn add_history(f: &Fixture, rows: u32) {
    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, created_at, published_at)
         SELECT 'load', 'history', '{}', '2020-01-01', '2020-01-01' FROM generate_series(1, {rows})",
        f.events()
    ));
}

/// Has each DELETE on the outbox leave its size and duration in table `batches`.
pub(crate) fn note_batches(f: &Fixture) {
    f.db.execute(
        "CREATE TABLE batches (size bigint, took interval);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO batches SELECT count(*), clock_timestamp() - now() FROM gone; RETURN NULL; END $$;
         CREATE TRIGGER note AFTER DELETE ON outbox REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note()",
    );
}

/// A whole pass has run since this was called, with everything delivered so far behind its horizon.
pub(crate) fn await_pruning_of_a_new_row(f: &Fixture) {
    let id = f.insert("witness", "{}");
    await_pruning(f, &format!("id = '{id}'"));
}

fn await_pruning(f: &Fixture, rows: &str) {
    eventually(&format!("rows to be pruned: {rows}"), || {
        f.db.execute(NOISE);
        f.db.count(&format!("outbox WHERE {rows}")) == 0
    });
}

fn marking(f: &Fixture) -> Config {
    f.config().outbox(crate::marking::MARK).outbox(PRUNE)
}

#[test]
fn old_delivered_rows_go_and_young_or_pending_ones_stay() {
    let f = Fixture::new();
    add_history(&f, 12_000);
    f.write(100);
    f.insert("young", "{}");
    f.insert("pending again", "{}");
    f.db.execute("UPDATE outbox SET created_at = now() + '1 day' WHERE aggregate_type = 'test'");
    let _relay = marking(&f).start();
    await_pruning(&f, "aggregate_type = 'load'");
    f.delivered().exactly_once();

    // It is parked this time, and so stays pending.
    f.db.execute(
        "UPDATE outbox SET published_at = NULL, created_at = '2020-01-01', event_type = 'no such topic!'
         WHERE aggregate_id = 'pending again'",
    );
    await_pruning_of_a_new_row(&f);
    assert_eq!(f.db.column("SELECT aggregate_id FROM outbox ORDER BY 1"), ["pending again", "young"]);
}

/// Delivered `history` goes in batches while Kafka is down. Rows that it has not acknowledged stay.
pub(crate) fn pruning_without_kafka(history: u32) {
    let f = Fixture::with_own_postgres();
    f.db.execute("ALTER TABLE outbox ALTER created_at SET DEFAULT '2020-01-01'");
    add_history(&f, history);
    note_batches(&f);
    let proxy = f.kafka.proxy();
    let config = f.config().set("kafka.brokers", proxy.address()).outbox("pending = false").outbox(PRUNE);
    let mut relay = config.start();
    proxy.stall();
    eventually_within(LONG, "the history to be pruned", || {
        f.db.execute(NOISE);
        f.db.holds(&format!("SELECT sum(size) = {history} FROM batches"))
    });
    assert!(f.db.holds("SELECT max(size) <= 5000 FROM batches"));
    proxy.resume();

    // A long pass is followed by as long a pause. On an empty table they come every second.
    relay.stop();
    f.db.execute("VACUUM outbox");
    let _relay = config.start();
    await_pruning_of_a_new_row(&f);
    let late = f.begin_insert("late", "{}");
    f.insert("early", "{}");
    f.wait_until_confirmed();
    proxy.stall();
    late.execute("COMMIT");
    f.insert("unsent", "{}");
    throughout(Duration::from_secs(3), "unacknowledged rows stay", || {
        f.db.count("outbox WHERE aggregate_id IN ('late', 'unsent')") == 2
    });
    proxy.resume();
    await_pruning(&f, "aggregate_type = 'test'");
    let mut keys: Vec<_> = f.records(4).iter().map(|record| record.key_text().to_owned()).collect();
    keys.sort();
    keys.dedup();
    assert_eq!(keys, ["early", "late", "unsent", "witness"]);
}

#[test]
fn with_kafka_stalled_only_acknowledged_rows_go_in_batches_and_no_old_row_that_commits_late() {
    pruning_without_kafka(12_000);
}

#[test]
fn a_row_that_is_sent_before_it_is_visible_is_pruned_once_it_is() {
    let f = Fixture::with_own_postgres();
    let _relay = marking(&f).start();
    // The standby never comes, so the commit waits with its row in the log and out of sight.
    f.postgres.set("synchronous_standby_names", "absent");
    let writer = f.begin_insert("k", "{}");
    let commit = std::thread::spawn(move || writer.execute("COMMIT"));
    f.records(1);
    throughout(Duration::from_secs(2), "the row is invisible", || {
        !commit.is_finished() && f.db.count("outbox") == 0
    });
    f.postgres.set("synchronous_standby_names", "");
    commit.join().unwrap();
    await_pruning(&f, "true");
}

#[test]
fn kept_rows_go_though_still_pending_but_parked_filtered_and_locked_ones_stay() {
    let f = Fixture::with_own_postgres();
    let config = f.config().outbox(PRUNE).outbox(
        r#"pending = "published_at IS NULL"
           filter = { aggregate_type = "test" }"#,
    );
    f.insert_for("no such topic!", "parked", "{}");
    f.insert("parked", "{}");
    f.insert("locked", "{}");
    f.insert("free", "{}");
    f.db.execute(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('other', 'filtered', 't')",
    );
    config.clone().unset("outbox.prune").start().stop();
    let holder = f.db.session();
    holder.execute("BEGIN; SELECT FROM outbox WHERE aggregate_id = 'locked' FOR KEY SHARE");

    let _relay = config.start();
    await_pruning(&f, "aggregate_id = 'free'");
    let left = || f.db.column("SELECT aggregate_id FROM outbox ORDER BY 1");
    assert_eq!(left(), ["filtered", "locked", "parked", "parked"]);
    holder.execute("COMMIT");
    await_pruning_of_a_new_row(&f);
    assert_eq!(left(), ["filtered", "parked", "parked"]);
}

#[test]
fn a_keyless_partitioned_table_is_pruned_only_while_nothing_is_parked() {
    let f = Fixture::new();
    f.db.execute(
        "ALTER TABLE outbox RENAME TO standard;
         CREATE TABLE outbox (LIKE standard INCLUDING DEFAULTS) PARTITION BY HASH (id);
         CREATE TABLE even PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE odd PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 1)",
    );
    let config = f.config().outbox(PRUNE);
    let _relay = config.start();
    f.write(200);
    await_pruning(&f, "true");

    let parked = f.insert_for("no such topic!", "parked", "{}");
    f.write(10);
    f.wait_until_confirmed();
    throughout(Duration::from_secs(3), "no row goes", || {
        f.db.execute(NOISE);
        f.db.count("outbox") == 11
    });
    config.run(&["parked", "drop", &parked, "--reason", "test", "--yes"]).success();
    await_pruning(&f, "true");
    f.delivered().exactly_once();
}

#[test]
fn a_mistaken_column_shows_at_start_up() {
    let f = Fixture::new();
    let with = |column| f.config().outbox(&format!(r#"prune = {{ column = "{column}", after = "7d" }}"#));
    with("publised_at")
        .run(&["run"])
        .exited(2)
        .says("prune.column publised_at")
        .says("created_at, published_at");
    assert_eq!(f.db.count("pg_publication"), 0);
    f.config().start().stop();
    with("payload").run(&["run"]).exited(2).says("not a timestamp");
}

//! Adopting a slot whose publication is FOR ALL TABLES, and moving to an insert-only one.

use outboxd_tests::{Config, Fixture};

/// What a stopped Debezium leaves, on a partitioned outbox, with events that it has and has not sent.
fn abandoned_slot() -> (Fixture, Config) {
    let f = Fixture::new();
    // By key, because COPY writes the log partition by partition and would reorder a key that spans several.
    f.db.execute(
        "ALTER TABLE outbox RENAME TO template;
         CREATE TABLE outbox (LIKE template INCLUDING DEFAULTS, PRIMARY KEY (id, aggregate_id))
             PARTITION BY HASH (aggregate_id);
         CREATE TABLE outbox_0 PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE outbox_1 PARTITION OF outbox FOR VALUES WITH (MODULUS 2, REMAINDER 1);
         CREATE TABLE audit AS SELECT 1 AS n;
         INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('load', 'k', 'sent-by-debezium');
         CREATE PUBLICATION dbz_publication FOR ALL TABLES",
    );
    f.db.execute(&format!("SELECT pg_create_logical_replication_slot('{}', 'pgoutput')", f.name));
    f.write(50);
    let config =
        f.config().set("postgres.slot", f.name.as_str()).set("postgres.publication", "dbz_publication");
    (f, config)
}

fn wait_until_narrowed(f: &Fixture) {
    f.db.wait_until("SELECT publication = name FROM outboxd.pipeline");
}

#[test]
fn the_publication_is_narrowed_under_load() {
    let (f, config) = abandoned_slot();
    let mut relay = config.start();
    let writers = f.load().messy().start();
    f.db.execute("INSERT INTO audit VALUES (2); TRUNCATE template; DELETE FROM outbox");
    assert!(f.db.try_execute("UPDATE audit SET n = 3").is_err());
    writers.wait_for_more(100);

    config.run(&["publication", "narrow", "--yes"]).success();
    wait_until_narrowed(&f);
    f.db.execute("DROP PUBLICATION dbz_publication");
    f.db.execute("UPDATE audit SET n = 3");
    writers.wait_for_more(100);
    relay.stop();
    // The file still names the old publication.
    let _relay = config.start();
    writers.wait_for_more(100);
    writers.stop();
    f.delivered().exactly_once();
}

#[test]
fn a_backlog_from_before_the_new_publication_is_read_with_the_old_one() {
    let (f, config) = abandoned_slot();
    config.start().stop();
    f.write(100);
    config.run(&["publication", "narrow", "--yes"]).success();
    f.write(100);
    let _relay = config.start();
    wait_until_narrowed(&f);
    f.write(100);
    f.delivered().exactly_once();
}

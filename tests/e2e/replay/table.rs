//! Replays from the rows that remain.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;

use outboxd_tests::{Fixture, Isolation, Kafka, Postgres};

use super::*;

/// Sets the next transaction id of a cluster, which has to be frozen first.
fn jump_to_xid(f: &Fixture, xid: u32) {
    let data: String = f.db.value("SHOW data_directory");
    f.db.execute("ALTER DATABASE template0 ALLOW_CONNECTIONS true");
    for database in f.db.column("SELECT datname FROM pg_database") {
        f.postgres.database(&database).execute("VACUUM FREEZE");
    }
    f.postgres.stop();
    let (owner, mut reset) = (std::fs::metadata(&data).unwrap(), f.postgres.program("pg_resetwal"));
    reset.args(["-x", &xid.to_string(), "-u", &(xid - 1000).to_string(), &data]);
    assert!(reset.uid(owner.uid()).gid(owner.gid()).current_dir("/").output().unwrap().status.success());
    f.postgres.start_again();
}

/// A position that later rows commit after, with a sample that earlier ones precede.
fn sampled_position(f: &Fixture) -> String {
    f.wait_until_confirmed();
    f.db.value("SELECT pg_current_wal_insert_lsn()")
}

#[test]
fn no_row_that_committed_after_the_position_is_left_out() {
    // Its own server, where no other test's transaction holds the samples back.
    let f = Fixture::empty_on(Postgres::builder().setting("autovacuum", "off").start(), Kafka::shared());
    const BEFORE_THE_WRAP: u32 = u32::MAX - 32_767;
    jump_to_xid(&f, BEFORE_THE_WRAP);
    f.db.execute(include_str!("../../../sql/outbox.sql"));
    let (config, copy) = (f.config().set("replay.window", "0"), f.topic("copy"));
    f.kafka.create_topic(&copy, 1, &[]);
    let _relay = config.start();
    let mut reader = f.kafka.reader(Isolation::ReadCommitted);
    let mut rows_after = |position: &str| {
        replay(&config, &["--from-table", "--from-lsn", position, "--to-topic", &copy]).success();
        numbers(&reader.read(&[&copy]))
    };

    insert_numbers(&f, "a", [1]);
    f.wait_until_confirmed();
    let long = f.begin_insert("b", "2");
    insert_numbers(&f, "a", [3]);
    let position = sampled_position(&f);
    long.execute("COMMIT");
    f.db.execute("DO $$ BEGIN FOR n IN 1..33000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$");
    insert_numbers(&f, "a", [4]);
    assert!(
        f.db.holds("SELECT xmin::text::bigint < 1000 FROM outbox WHERE payload = '4'"),
        "ids have not wrapped"
    );
    let after_the_wrap = sampled_position(&f);
    insert_numbers(&f, "a", [5]);

    for change in ["SELECT", "VACUUM FREEZE outbox", "VACUUM FULL outbox"] {
        f.db.execute(change);
        assert_eq!(rows_after(&position), [2, 3, 4, 5], "after {change}");
    }
    assert_eq!(rows_after(&after_the_wrap), [5]);
    assert_eq!(rows_after("0/1"), [1, 2, 3, 4, 5], "with no sample");
    f.db.execute("ALTER TABLE outbox ADD COLUMN rewritten float DEFAULT random()");
    assert_eq!(rows_after(&after_the_wrap), [1, 2, 3, 4, 5]);
}

#[test]
fn a_resumed_replay_starts_over_if_the_rows_before_it_have_changed() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[]);
    let _relay = f.config().start();
    insert_numbers(&f, "a", 1..=3);
    replay(&f.config(), &["--from-table", "--already-sent", "2-0123456789abcdef"])
        .success()
        .says("starts over");
    assert_eq!(numbers(&f.kafka.read(&f.events())), [1, 2, 3, 1, 2, 3]);
}

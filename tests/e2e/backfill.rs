//! The first start publishes the pending rows, and then the log, with no gap between them.

use std::time::Duration;

use outboxd_tests::{Fixture, eventually};

use crate::marking::{ALL_MARKED, MARK};

#[test]
fn pending_rows_come_first_and_in_order_under_load_and_history_stays_unsent() {
    let f = Fixture::new();
    crate::pruning::add_history(&f, 100);
    f.load().messy().write(2000);
    // Moves every other row, so that the table's order is not that of the commits.
    f.db.execute("UPDATE outbox SET headers = '{}' WHERE hashtext(id::text) % 2 = 0");
    let writers = f.load().messy().start();
    let _relay = f.config().outbox(MARK).start();
    writers.wait_for_more(200);
    writers.stop();
    f.delivered().exactly_once();
    f.db.wait_until(&format!("{ALL_MARKED} AND NOT EXISTS (SELECT FROM outboxd.backfill)"));
}

#[test]
fn a_table_with_rows_and_no_word_on_them_is_a_question() {
    let f = Fixture::new();
    f.insert("old", "{}");
    f.config().run(&["run"]).exited(2).says("pending = ");
    f.config().outbox(r#"pending = "sent IS NULL""#).run(&["run"]).exited(2).says("sent");
    assert_eq!(f.db.count("pg_publication"), 0);
    let _relay = f.config().outbox("pending = false").start();
    let new = f.insert("new", "{}");
    f.wait_until_confirmed();
    assert_eq!(f.records(1).iter().map(|record| record.id()).collect::<Vec<_>>(), [new]);
}

#[test]
fn kills_during_the_backfill_lose_nothing_and_it_resumes_where_it_was() {
    const ROWS: u64 = 8000;
    let f = Fixture::new();
    f.load().rows(4000).write(ROWS);
    // Small batches over a slow link, so that the backfill lasts for many checkpoints.
    f.kafka.create_topic(&f.events(), 1, &[("max.message.bytes", "20000")]);
    let proxy = f.kafka.proxy();
    proxy.delay(Duration::from_millis(100));
    let config = f.config().set("kafka.brokers", proxy.address()).outbox(MARK);
    let writers = f.load().rate(100).start();
    let done = || f.db.value::<u64>("SELECT backfill_done FROM outboxd.pipeline");
    let mut before = 0;
    for _ in 0..2 {
        let mut relay = config.spawn(&["run"]);
        assert_eq!(relay.wait_for_log("backfilling").contains("done=0 "), before == 0);
        eventually("the backfill to go on", || done() > before);
        relay.kill();
        before = done();
    }
    assert!(before < ROWS, "the backfill was over before the last kill");
    proxy.delay(Duration::ZERO);
    let _relay = config.start();
    writers.stop();
    f.delivered();
    f.db.wait_until(ALL_MARKED);
}

#[test]
fn a_stalled_backfill_keeps_no_transaction_open_and_sends_rows_deleted_meanwhile() {
    let f = Fixture::new();
    f.load().rows(5000).write(20_000);
    // The topic is missing, and its grace is long.
    let config = crate::parking::strict(f.config()).set("parking.topic_grace", "1m").outbox("pending = true");
    let mut relay = config.spawn(&["run"]);
    relay.wait_for_log("backfilling");
    f.db.wait_until(
        "NOT EXISTS (SELECT FROM pg_stat_activity
            WHERE datname = current_database() AND application_name LIKE 'outboxd%' AND backend_xmin IS NOT NULL)",
    );
    f.db.execute("TRUNCATE outbox");
    f.kafka.create_topic(&f.events(), 3, &[]);
    f.delivered().exactly_once();
}

#[test]
fn it_names_the_transaction_that_blocks_the_slot_and_survives_kills_at_each_step_of_the_set_up() {
    let f = Fixture::with_own_postgres();
    let config = f.config().outbox(MARK);
    f.write(500);
    let writers = f.load().rate(100).start();
    let blocker = f.begin_insert("slow", "{}");
    blocker.execute("SET application_name = 'nightly_report'");
    let mut relay = config.spawn(&["run"]);
    let pid: String = blocker.value("SELECT pg_backend_pid()");
    assert!(relay.wait_for_log("nightly_report").contains(&format!("pid={pid}")));
    relay.kill();
    blocker.execute("COMMIT");

    // With the slot made, the copy of the pending rows waits for this lock.
    f.db.execute(
        "CREATE FUNCTION gate(uuid) RETURNS bool LANGUAGE plpgsql IMMUTABLE
         AS 'BEGIN RETURN pg_advisory_xact_lock_shared(7) IS NOT NULL; END'",
    );
    blocker.execute("SELECT pg_advisory_lock(7)");
    let mut relay = config.clone().outbox(r#"pending = "published_at IS NULL AND gate(id)""#).spawn(&["run"]);
    f.db.wait_until(
        "EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 7 AND NOT granted)",
    );
    writers.wait_for_more(20);
    relay.kill();
    blocker.execute("SELECT pg_advisory_unlock(7)");

    let _relay = config.start();
    writers.stop();
    f.delivered().exactly_once();
    f.db.wait_until(ALL_MARKED);
}

#[test]
fn neither_a_postgres_crash_nor_restarts_repeat_a_finished_backfill() {
    let f = Fixture::with_own_postgres();
    f.write(500);
    let config = f.config().outbox("pending = true");
    let mut relay = config.start();
    f.db.wait_until("SELECT backfill_done = 500 FROM outboxd.pipeline");
    f.postgres.crash();
    f.postgres.start_again();
    relay.wait_for_nth_log(2, "streaming");
    for _ in 0..10 {
        f.write(1);
        relay.stop();
        relay = config.start();
    }
    f.wait_until_confirmed();
    f.delivered().exactly_once();
}

#[test]
fn row_level_security_hides_no_row_silently() {
    let f = Fixture::new();
    let role = &f.name;
    f.write(20);
    f.db.execute(&format!(
        "CREATE ROLE {role} LOGIN REPLICATION; GRANT CREATE ON DATABASE {role} TO {role};
         ALTER TABLE outbox OWNER TO {role}, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
         CREATE POLICY some_rows ON outbox USING (aggregate_id < 'key-2')"
    ));
    let config = f.config().set("postgres.url", f.db.url_as(role));
    config.run(&["run"]).exited(2).says("BYPASSRLS");
    let config = config.outbox(MARK);
    config.run(&["run"]).exited(2).says("BYPASSRLS");
    f.db.execute(&format!("ALTER ROLE {role} BYPASSRLS"));
    let mut relay = config.start();
    f.delivered().exactly_once();
    f.db.wait_until(ALL_MARKED);

    // A row that the policy hides must not pass for one that has been deleted.
    f.db.execute(&format!("ALTER ROLE {role} NOBYPASSRLS"));
    f.write(20);
    relay.wait_for_log("row-level security");
    f.db.execute(&format!("ALTER ROLE {role} BYPASSRLS"));
    f.db.wait_until(ALL_MARKED);
}

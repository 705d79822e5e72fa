//! Those who read the log beside the relay keep its order, lose none of it, and hold up no commit.

use outboxd_tests::{Fixture, Kafka, Postgres};

/// A stopped pipeline, of which only the replay window's slot is left.
fn with_only_the_window() -> Fixture {
    let f = Fixture::new();
    crate::recover::deliver_and_stop(&f, &f.config());
    f.db.execute(&format!("SELECT pg_drop_replication_slot('{}')", f.name));
    f
}

#[test]
fn recovery_keeps_commit_order_where_the_window_holds_every_event() {
    let f = with_only_the_window();
    // Its row has the earlier created_at, and commits later.
    let slow = f.db.session();
    slow.execute("BEGIN");
    f.insert("k", "1");
    slow.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('test', 'k', '{}', '2'); COMMIT",
        f.events()
    ));
    f.config().run(&["recover", "--yes"]).success();
    let records = f.records(22);
    let values = records.iter().filter(|record| record.key_text() == "k").map(|record| record.value_text());
    assert_eq!(values.collect::<Vec<_>>(), ["1", "2"]);
    f.delivered().exactly_once();
}

#[test]
fn the_window_does_not_serve_alone_for_a_renamed_table_that_left_the_publication_for_a_while() {
    let f = with_only_the_window();
    f.db.execute(&format!(
        "ALTER TABLE outbox RENAME TO events; ALTER PUBLICATION {} DROP TABLE events",
        f.name
    ));
    f.load().table("events").write(10);
    f.db.execute(&format!("ALTER PUBLICATION {} ADD TABLE events", f.name));
    f.config().set("outbox.table", "events").run(&["recover", "--yes"]).success().says("Cannot be known");
    f.delivered();
}

#[test]
fn a_recovery_that_fails_to_commit_keeps_the_window() {
    let f = with_only_the_window();
    f.write(10);
    // The rows are left only in the window, which the change of publication dooms.
    f.db.execute(&format!(
        "DELETE FROM outbox; ALTER PUBLICATION {} DROP TABLE outbox;
         CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''not now''; END';
         CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON outboxd.backfill INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION refuse()",
        f.name
    ));
    f.config().run(&["recover", "--yes"]).exited(1).says("not now");
    f.db.execute("DROP TRIGGER refuse ON outboxd.backfill");
    assert_eq!(f.config().json(&["recover", "--yes"])["from_log"], 10);
    f.delivered().exactly_once();
}

#[test]
fn tail_and_verify_refuse_to_become_a_synchronous_standby() {
    let f = Fixture::on(Postgres::start(), Kafka::shared());
    f.config().start().stop();
    f.postgres.set("synchronous_standby_names", "*");
    for command in ["tail", "verify"] {
        f.config().run(&[command]).exited(2).says("list the real standbys by name");
    }
}

//! The database moves by dump and restore, which takes the relay's state along and leaves its slots.

use outboxd_tests::{Fixture, Postgres};

use crate::recover::{MARKING, deliver_and_stop, recover};

#[test]
fn a_drained_outbox_moves_to_the_newest_postgres_with_no_gap() {
    let mut f = Fixture::new();
    deliver_and_stop(&f, &f.config());
    let new = Postgres::builder().version(18).start();
    new.restore(&f.db);
    f.move_to(new);
    f.write(30);
    recover(&f, &f.config(), "another Postgres cluster");
}

#[test]
fn a_dump_restored_into_a_new_cluster_with_lower_transaction_ids() {
    for delivery in ["at-least-once", "exactly-once"] {
        let mut f = Fixture::new();
        f.db.execute("DO $$ BEGIN FOR n IN 1..3000 LOOP PERFORM set_config('synchronous_commit', 'off', true), pg_current_xact_id(); COMMIT; END LOOP; END $$");
        // An older transaction of another test would keep the stored ids low.
        f.db.wait_until("pg_snapshot_xmin(pg_current_snapshot()) > '3000'");
        let config = |f: &Fixture| f.config().set("delivery", delivery).outbox(MARKING);
        let mut relay = config(&f).start();
        f.db.execute(
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''not now''; END';
             CREATE TRIGGER refuse BEFORE UPDATE ON outbox FOR EACH ROW EXECUTE FUNCTION refuse()",
        );
        f.write(10);
        f.db.wait_until("(SELECT count(xid) FROM outboxd.unmarked) = 10");
        relay.stop();
        f.db.execute(
            "DROP TRIGGER refuse ON outbox; DELETE FROM outbox WHERE ctid = (SELECT min(ctid) FROM outbox)",
        );
        f.write(30);

        let new = Postgres::start();
        new.restore(&f.db);
        f.move_to(new);
        assert!(f.db.holds("pg_current_xact_id() < ALL (SELECT sample_xmin FROM outboxd.checkpoint)"));
        f.write(30);
        recover(&f, &config(&f), "another Postgres cluster");
        let _relay = config(&f).start();
        f.db.wait_until("NOT EXISTS (SELECT FROM outboxd.unmarked)");
    }
}

#[test]
fn a_dump_restored_beside_the_original_gets_a_slot_of_its_own() {
    let (original, mut f) = (Fixture::new(), Fixture::empty());
    let unnamed = |f: &Fixture| f.config().unset("name");
    let mut relay = unnamed(&original).start();
    original.write(20);
    original.delivered();
    relay.stop();
    original.write(30);
    let dump = f.dir.path().join("dump.sql");
    let (mut pg_dump, mut psql) = (f.postgres.program("pg_dump"), f.postgres.program("psql"));
    assert!(pg_dump.args(["-d", &original.db.url(), "-f"]).arg(&dump).status().unwrap().success());
    assert!(psql.args(["-Xq", "-d", &f.db.url(), "-f"]).arg(&dump).output().unwrap().status.success());

    let name = format!("outboxd_{}", original.name);
    unnamed(&f).outbox("pending = false").run(&["run"]).exited(2).says(&format!("set name = \"{name}\""));
    let config = f.config().set("name", name.as_str());
    // The restored rows name the original's topics.
    let own_name = std::mem::replace(&mut f.name, original.name.clone());
    let report = recover(&f, &config, "belongs to another database");
    f.name = own_name;
    assert_ne!(report["slot"], name.as_str());
    assert_eq!(original.db.count("pg_replication_slots WHERE database = current_database()"), 2);
}

//! Replicas with different configurations meet in a rolling deployment.

use outboxd_tests::{Checker, Config, Fixture, eventually};

/// The old replica must not lead, and must be allowed to once someone has run `forget` with these arguments.
fn old_replica_skips_nothing(f: &Fixture, old: &Config, new: &Config, write: &str, forget: [&str; 2]) {
    let mut leader = old.start();
    let mut standby = old.start_standby();
    standby.freeze();
    leader.stop();
    new.start().stop();
    standby.thaw();

    f.db.execute(write);
    let refusal = "is part of this pipeline but not of the configuration";
    eventually("the old replica to refuse or to lead", || {
        standby.logged(refusal) + standby.logged("streaming") > 0
    });
    assert_eq!(standby.logged("streaming"), 0, "the old replica leads");
    old.run(&["run"]).exited(2).says(refusal).says(&format!("outboxd forget {}", forget[0]));
    old.run(&["check"]).exited(1).says(refusal);
    eventually("status to name the cause", || new.run(&["status"]).stdout.contains(refusal));

    let mut leader = new.start();
    Checker::from_query(&f.db, "SELECT generate_series(1, 100)").delivered_to(&f.kafka, &[f.topic("more")]);
    new.run(&["forget", forget[0], "other", "--yes"]).exited(1).says("has no outbox");
    new.run(&["forget", forget[0], forget[1], "--yes"]).success();
    leader.stop();
    standby.wait_for_log("streaming");
    assert!(f.db.holds("SELECT forgotten = '{}' FROM outboxd.pipeline"));
}

#[test]
fn a_replica_that_lacks_a_prefix_does_not_lead() {
    let f = Fixture::new();
    let more =
        format!(r#"outbox = [{{ messages = "more", id = "{{content}}", topic = "{}" }}]"#, f.topic("more"));
    let write = "SELECT pg_logical_emit_message(true, 'more', n::text) FROM generate_series(1, 100) n";
    old_replica_skips_nothing(&f, &f.config(), &f.config().with(&more), write, ["--messages", "more"]);
}

#[test]
fn a_replica_that_lacks_a_table_of_an_adopted_publication_does_not_lead() {
    let f = Fixture::new();
    f.db.execute(
        "CREATE TABLE more (id int PRIMARY KEY, payload text); CREATE PUBLICATION everything FOR ALL TABLES",
    );
    let old = f.config().set("postgres.publication", "everything");
    let new = old.clone().with(&format!(r#"outbox = [{{ table = "more", topic = "{}" }}]"#, f.topic("more")));
    old_replica_skips_nothing(
        &f,
        &old,
        &new,
        "INSERT INTO more SELECT generate_series(1, 100), 'x'",
        ["--table", "more"],
    );
}

#[test]
fn a_leader_stands_down_when_a_newer_relay_has_upgraded_the_state() {
    let f = Fixture::new();
    let mut relay = f.config().start();
    f.db.execute("INSERT INTO outboxd.migration (version) VALUES (1000)");
    relay.wait_for_log("run a newer outboxd");
    f.wait_until_slot_is_free();
}

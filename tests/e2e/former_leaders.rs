//! A leader that has been replaced still has records and writes under way.

use std::collections::HashMap;
use std::time::Duration;

use outboxd_tests::{Fixture, eventually, throughout};

use crate::pruning::{NOISE, PRUNE, await_pruning_of_a_new_row};

const END_WALSENDER: &str = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots
    WHERE slot_name = current_database()";

#[test]
fn a_woken_leader_leaves_no_stale_value_on_a_compacted_topic() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 3, &[("cleanup.policy", "compact")]);
    let proxy = f.kafka.proxy();
    let mut former =
        f.config().set("kafka.brokers", proxy.address()).property("compression.type", "none").start();
    let _successor = f.config().start_standby();
    f.write(200);
    f.wait_until_confirmed();

    // Its records wait on their way to Kafka, where no check of its own could stop them.
    proxy.stall_at("padding");
    f.write(200);
    eventually("it to have sent them", || proxy.is_holding_back("padding"));
    former.freeze();
    f.db.execute(END_WALSENDER);
    f.write(400);
    f.delivered();
    proxy.resume();
    former.thaw();
    former.wait_for_log("standing by");

    let newest: HashMap<_, _> = f
        .db
        .rows("SELECT DISTINCT ON (key) split_part(key, ' ', 2), id FROM load.ledger ORDER BY key, rank DESC")
        .into_iter()
        .map(|row| (row[0].clone(), row[1].clone()))
        .collect();
    throughout(Duration::from_secs(1), "each key ends with its newest event", || {
        let records = f.kafka.reader(outboxd_tests::Isolation::ReadUncommitted).read(&[f.events()]);
        records
            .iter()
            .map(|record| (record.key_text().to_owned(), record.id().to_owned()))
            .collect::<HashMap<_, _>>()
            == newest
    });
}

#[test]
fn a_leader_that_stalled_while_starting_deletes_none_of_its_successors_parked_events() {
    let f = Fixture::new();
    let config = f.config().set("delivery", "exactly-once");
    // A successor ends its predecessor's connection only if both have the same role.
    let role = format!("{}_former", f.name);
    f.db.execute(&format!("CREATE ROLE {role} LOGIN SUPERUSER"));
    let proxy = f.kafka.proxy();
    let mut first = config.start();
    let mut former = config
        .clone()
        .set("postgres.url", f.db.url_as(&role))
        .set("kafka.brokers", proxy.address())
        .start_standby();

    // It takes the lease, and then waits for Kafka before it looks at the parked events.
    proxy.stall();
    first.stop();
    f.db.wait_until(&format!("SELECT leader LIKE '%:{}' FROM outboxd.pipeline", former.pid()));
    former.freeze();
    f.db.execute(END_WALSENDER);
    let _successor = config.start();
    f.insert_for("not a topic", "k", "{}");
    f.wait_until_confirmed();
    assert_eq!(f.db.count("outboxd.parked"), 1);

    proxy.resume();
    former.thaw();
    former.wait_for_log("reconnecting");
    assert_eq!(f.db.count("outboxd.parked"), 1);
}

#[test]
fn a_leader_that_is_cut_off_prunes_nothing_once_it_has_been_replaced() {
    let f = Fixture::with_own_postgres();
    let proxy = f.postgres.proxy();
    let _former = f.config().set("postgres.url", f.db.url_via(&proxy)).outbox(PRUNE).start();
    let mut successor = f.config().start_standby();
    await_pruning_of_a_new_row(&f);

    // It learns nothing on its open connections, and each pass makes a new one.
    proxy.stall_open();
    f.db.execute(END_WALSENDER);
    successor.wait_for_log("streaming");
    f.write(20);
    throughout(Duration::from_secs(4), "the successor keeps its rows", || {
        f.db.execute(NOISE);
        f.db.count("outbox") == 20
    });
}

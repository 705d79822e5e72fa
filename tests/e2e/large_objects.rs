//! The number of a large object is never sent in place of its content.

use outboxd_tests::Fixture;

use crate::marking::MARK;

fn with_payload_of_type(type_name: &str) -> Fixture {
    let f = Fixture::new();
    f.db.execute(&format!(
        "CREATE DOMAIN lo AS oid; ALTER TABLE outbox DROP payload, ADD payload {type_name}"
    ));
    f
}

fn insert_large_object(f: &Fixture) {
    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
         VALUES ('test', 'k', '{}', lo_from_bytea(0, 'the content'))",
        f.events()
    ));
}

#[test]
fn init_check_and_a_first_start_refuse_a_large_object_payload() {
    for type_name in ["oid", "lo", "text"] {
        let f = with_payload_of_type(type_name);
        insert_large_object(&f);
        f.outboxd(&["init"]).exited(2).says("large object").says("lo_get");
        for (command, code) in [("check", 1), ("run", 2)] {
            f.config().outbox("pending = true").run(&[command]).exited(code).says("large object");
        }
    }
}

#[test]
fn a_pipeline_that_has_run_refuses_too_and_the_remedy_sends_the_content() {
    let f = with_payload_of_type("oid");
    let config = f.config().outbox(MARK);
    config.clone().outbox("value = '{payload|text}'").start().stop();
    insert_large_object(&f);
    config.run(&["check"]).exited(1).says("large object");
    config.run(&["run"]).exited(2).says("large object").says("teardown --force");

    f.db.execute("ALTER TABLE outbox ALTER COLUMN payload TYPE bytea USING lo_get(payload)");
    config.run(&["teardown", "--force", "--yes"]).success();
    let _relay = config.start();
    assert_eq!(f.records(1)[0].value_text(), "the content");
}

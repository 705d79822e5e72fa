//! Each main path once, end to end.

use outboxd_tests::Fixture;

#[test]
fn backfills_streams_parks_and_marks_in_both_modes() {
    for delivery in ["at-least-once", "exactly-once"] {
        let f = Fixture::new();
        f.write(5000);
        let config = f.config().set("delivery", delivery).outbox(
            r#"pending = "published_at IS NULL"
               after_publish = { set = "published_at = now()" }"#,
        );
        let mut relay = config.start();
        let writers = f.load().messy().start();
        writers.wait_for_more(300);
        relay.stop();
        let _relay = config.start();
        writers.wait_for_more(300);
        writers.stop();
        f.delivered().exactly_once();
        f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)");

        f.db.execute(&format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
             VALUES ('a', 'big', '{}', to_jsonb(repeat('x', 2000000)))",
            f.events()
        ));
        f.insert("big", "{}");
        f.db.wait_until("(SELECT count(*) FROM outboxd.parked) = 2");
        f.kafka.alter_topic(&f.events(), &[("max.message.bytes", "3000000")]);
        f.db.wait_until("(SELECT count(*) FROM outboxd.parked) = 2");
        f.db.execute("UPDATE outboxd.parked SET request = 'retry' WHERE cause = 'refused'");
        f.db.wait_until("NOT EXISTS (SELECT FROM outboxd.parked)");
        f.delivered().exactly_once();
        f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)");
    }
}

//! `parked` with more events than the relay, or the command, takes at once.

use outboxd_tests::Fixture;

/// Parks one event that is too large for its topic, and `followers` of its key behind it.
fn park(followers: u64) -> Fixture {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 1, &[("max.message.bytes", "2000")]);
    let mut relay = f.config().start();
    f.insert("a", &format!("\"{}\"", "x".repeat(3000)));
    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
         SELECT 'test', 'a', '{}', to_jsonb(n) FROM generate_series(1, {followers}) n",
        f.events()
    ));
    f.wait_until_confirmed();
    relay.stop();
    f.wait_until_slot_is_free();
    f
}

#[test]
fn a_retry_that_arrives_during_the_pass_after_a_restart_waits_for_the_queued_events() {
    let f = park(30_000);
    f.kafka.alter_topic(&f.events(), &[("max.message.bytes", "1000000")]);
    let _relay = f.config().start();
    let outcome = f.config().json(&["parked", "retry"]);
    assert_eq!((&outcome["sent"], f.db.count("outboxd.parked")), (&30_001.into(), 0));
}

#[test]
fn dropping_many_events_lets_none_of_them_go() {
    let f = park(12_000);
    let _relay = f.config().start();
    assert_eq!(f.config().json(&["parked", "drop", "--all", "--reason", "test", "--yes"])["dropped"], 12_001);
    assert_eq!(f.kafka.written(&f.events()), 0);
}

#[test]
fn a_long_list_takes_no_more_memory_than_a_short_one() {
    let f = park(30_000);
    let peak = |limit: usize| {
        let mut list = f.config().spawn(&["parked", "list", "--limit", &limit.to_string()]);
        let mut peak = 0;
        outboxd_tests::eventually("the list to end", || {
            peak = peak.max(list.peak_rss());
            !list.is_running()
        });
        assert_eq!(list.wait().success().stdout.lines().count(), limit + 2);
        peak
    };
    let (short, long) = (peak(5_000), peak(30_000));
    assert!(long < short + (16 << 20), "{short} bytes for a short list, and {long} for a long one");
}

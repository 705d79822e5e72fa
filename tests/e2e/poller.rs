//! Replacing a polling relay, and the way back.

use outboxd_tests::Fixture;

use crate::marking::{ALL_MARKED, MARK};

#[test]
fn a_poller_is_replaced_restored_and_replaced_again_under_load() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 3, &[]);
    let config = f.config().outbox(MARK);
    let writers = f.load().messy().start();
    for _ in 0..2 {
        let poller = f.poller();
        writers.wait_for_more(300);
        poller.stop();
        writers.wait_for_more(100);

        let mut relay = config.start();
        writers.wait_for_more(300);
        relay.stop();
        f.wait_until_slot_is_free();
        config.run(&["teardown", "--yes"]).success();
        assert_eq!(f.db.count("pg_replication_slots WHERE database = current_database()"), 0);
    }
    let _relay = config.start();
    writers.stop();
    f.delivered().exactly_once();
    f.db.wait_until(ALL_MARKED);
    config.run(&["verify", "--from-table"]).success();
}

#[test]
fn a_poller_that_overlaps_with_the_relay_and_follows_its_crash_misses_nothing() {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 3, &[]);
    let (writers, poller) = (f.load().messy().start(), f.poller());
    let mut relay = f.config().outbox(MARK).start();
    writers.wait_for_more(500);
    poller.stop();
    writers.wait_for_more(200);
    relay.kill();
    let _poller = f.poller();
    writers.wait_for_more(200);
    writers.stop();
    f.db.wait_until(ALL_MARKED);
    let report = f.check();
    assert!(report.committed > 0 && report.missing + report.invented == 0, "{report}");
}

//! The other tests prove nothing unless the harness's faults bite and its checks can fail.

use std::time::Duration;

use outboxd_tests::*;

#[test]
fn the_checker_sees_what_a_poller_sent_and_what_was_tampered_with() {
    let f = Fixture::new();
    f.load().messy().write(995);
    f.insert("by hand", "{}");
    assert_eq!(f.check().missing, 996);

    let poller = f.poller();
    assert_eq!(f.delivered().exactly_once().committed, 996);
    poller.stop();

    let repeat = f.records(996).remove(0);
    let stranger = Record { headers: vec![("id".into(), Some(b"stranger".into()))], ..repeat.clone() };
    f.kafka.produce(&[repeat, stranger]);
    f.db.execute("UPDATE load.ledger SET rank = 1000000 - rank");
    let report = f.check();
    assert_eq!((report.missing, report.invented, report.repeats), (0, 1, 1));
    assert!(report.reordered > 900, "{report}");
}

#[test]
fn a_kafka_client_cannot_go_round_its_proxy() {
    let f = Fixture::new();
    let proxy = f.kafka.proxy();
    let mut client = f.kafka.client_config();
    client.set("bootstrap.servers", proxy.address());
    let poller = Poller::start(&f.db, client, Duration::from_millis(10));
    f.write(10);
    f.delivered();

    proxy.stall();
    f.write(10);
    throughout(Duration::from_millis(500), "nothing passes the proxy", || f.check().missing == 10);
    proxy.cut();
    proxy.resume();
    f.delivered();
    poller.stop();
}

#[test]
fn writers_follow_a_crash_a_promotion_and_a_restore() {
    let mut f = Fixture::on(Postgres::start(), Kafka::shared());
    let writers = f.load().messy().start();
    f.postgres.crash();
    f.postgres.start_again();
    writers.wait_for_more(50);

    let standby = f.postgres.standby().start();
    standby.catch_up_with(&f.postgres);
    f.postgres.stop();
    standby.promote();
    f.move_to(standby);
    writers.wait_for_more(50);
    let committed = writers.stop();

    let restored = Postgres::start();
    restored.restore(&f.db);
    f.move_to(restored);
    assert!(f.db.count("outbox") >= committed);
    assert_eq!(f.db.count("outbox"), f.db.count("load.ledger"));
}

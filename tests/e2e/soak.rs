//! Sizes that are too slow for the suite. `docs/parking.md` has the command.

use std::time::{Duration, Instant};

use outboxd_tests::{Fixture, Kafka, Postgres, eventually_within};

use crate::marking::{ALL_MARKED, MARK};
use crate::parking::{NONE_PARKED, in_both_modes};
use crate::pruning::{PRUNE, add_history};

const MIB: u64 = 1 << 20;
const LONG: Duration = Duration::from_secs(600);

#[test]
#[ignore = "soak"]
fn parked_events_by_the_150_000_survive_a_restart_and_drain_within_48_mib() {
    const EVENTS: u64 = 150_000;
    in_both_modes(|f, config| {
        let (config, late) = (config.outbox(MARK), f.topic("late"));
        let mut relay = config.start();
        f.load().topics(&[&late]).keys(1_000_000).padding(500).rows(10_000).write(EVENTS);
        f.wait_until_confirmed();
        assert_eq!(f.db.count("outboxd.parked"), EVENTS);
        let parking = relay.stop().peak_rss;
        let listing = config.run(&["parked", "list", "--json"]).success();
        assert_eq!(listing.json().as_array().unwrap().len() as u64, EVENTS);

        let mut relay = config.start();
        f.kafka.create_topic(&late, 3, &[]);
        let started = Instant::now();
        eventually_within(LONG, "the drain", || f.db.holds(NONE_PARKED));
        let peaks = [parking, listing.peak_rss, relay.peak_rss()];
        eprintln!(
            "drained in {:.1?}; MiB parking, listing, draining: {:?}",
            started.elapsed(),
            peaks.map(|it| it / MIB)
        );
        f.delivered().exactly_once();
        f.db.wait_until(ALL_MARKED);
        assert!(peaks.iter().all(|peak| *peak <= 48 * MIB));
    });
}

#[test]
#[ignore = "soak"]
fn an_event_of_100_mb_is_parked_retried_and_streamed_and_its_memory_returns() {
    const SIZE: u64 = 100_000_000;
    let kafka = Kafka::builder().property("socket.request.max.bytes", "209715200").start();
    let f = Fixture::on(Postgres::start(), kafka);
    f.kafka.create_topic(&f.events(), 3, &[]);
    let config = f.config().outbox(MARK).property("message.max.bytes", "150000000");
    let write = || {
        f.db.execute(&format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload)
             SELECT 'test', 'huge', '{}', to_jsonb(string_agg(md5(n::text), '')) FROM generate_series(1, {}) n",
            f.events(),
            SIZE / 32
        ));
        f.write(100);
        f.wait_until_confirmed();
    };
    let measure = |what: &str, step: &dyn Fn()| {
        let mut relay = config.start();
        step();
        let status = format!("/proc/{}/statm", relay.pid());
        eventually_within(Duration::from_secs(60), "the memory to return", || {
            let pages = std::fs::read_to_string(&status).unwrap().split(' ').nth(1).unwrap().parse::<u64>();
            pages.unwrap() * 4096 <= 48 * MIB
        });
        assert_eq!(relay.logged("reconnecting"), 0);
        let peak = relay.stop().peak_rss;
        eprintln!("{what}: {} MiB", peak / MIB);
        assert!(peak <= 48 * MIB + 4 * SIZE, "{what}");
    };
    measure("parked", &write);
    assert_eq!(f.check().missing, 1);
    f.kafka.alter_topic(&f.events(), &[("max.message.bytes", "150000000")]);
    measure("retried", &|| drop(config.run(&["parked", "retry"]).success().says("1 event sent")));
    measure("streamed", &write);
    f.delivered().exactly_once();
}

#[test]
#[ignore = "soak"]
fn five_million_old_rows_are_pruned_with_no_index_while_events_flow() {
    let f = Fixture::on(Postgres::start(), Kafka::shared());
    f.db.execute("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey; DROP INDEX outbox_pending");
    add_history(&f, 5_000_000);
    f.db.execute(
        "CREATE TABLE batches (size bigint, took interval);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO batches SELECT count(*), clock_timestamp() - now() FROM gone; RETURN NULL; END $$;
         CREATE TRIGGER note AFTER DELETE ON outbox REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note()",
    );
    let mut relay = f.config().outbox("pending = false").outbox(PRUNE).start();
    let (started, writers) = (Instant::now(), f.load().rate(200).start());
    eventually_within(LONG, "the pass to end", || relay.logged("pruned") > 0);
    let (size, took): (u64, String) =
        (f.db.value("SELECT max(size) FROM batches"), f.db.value("SELECT max(took) FROM batches"));
    eprintln!(
        "pruned in {:.1?} and {} MiB; at most {size} rows and {took} a batch",
        started.elapsed(),
        relay.peak_rss() / MIB
    );
    writers.stop();
    f.delivered().exactly_once();
    assert!(size <= 5000 && f.db.count("outbox WHERE aggregate_id = 'history'") == 0);
}

//! The outbox table is altered under a pipeline.

mod matrix;

use outboxd_tests::{Fixture, Kafka, Postgres, eventually};

use crate::marking::{ALL_MARKED, MARK};
use crate::monitoring::Http;

#[test]
fn a_key_that_has_grown_is_not_cut_back_to_another_rows() {
    let f = Fixture::empty();
    f.db.execute("CREATE TABLE orders (id varchar(8) PRIMARY KEY, topic text, payload text)");
    let outbox = "[[outbox]]\ntable = 'orders'\ntopic = '{topic}'\nafter_publish = 'delete'";
    let _relay = f.config().unset("outbox").with(outbox).start();
    f.db.execute("INSERT INTO orders VALUES ('order-10', 'no such topic!', 'parked')");
    f.db.wait_until("EXISTS (SELECT FROM outboxd.parked)");
    f.db.execute("ALTER TABLE orders ALTER id TYPE varchar(40)");
    f.db.execute(&format!("INSERT INTO orders VALUES ('order-100', '{}', 'sent')", f.events()));
    f.wait_until_confirmed();
    assert_eq!(f.db.column("SELECT id FROM orders"), ["order-10"]);
}

#[test]
fn a_row_that_a_migration_has_made_like_another_is_left_alone_under_an_alarm() {
    let f = Fixture::empty();
    f.db.execute(
        "CREATE TABLE orders (id int PRIMARY KEY, payload text); INSERT INTO orders VALUES (1, 'same')",
    );
    let outbox = format!(
        "[[outbox]]\ntable = 'orders'\ntopic = '{}'\npending = false\nafter_publish = 'delete'",
        f.events()
    );
    let config = f.config().unset("outbox").with(&outbox);
    config.start().stop();
    f.db.execute("INSERT INTO orders VALUES (2, 'same')");
    f.db.execute("ALTER TABLE orders ALTER id TYPE uuid USING gen_random_uuid()");
    let mut relay = config.start();
    relay.wait_for_log("cannot be told from other rows");
    assert_eq!(f.db.count("orders"), 2);
    f.db.execute("DELETE FROM outboxd.unmarked");
    relay.wait_for_log("the alarm has cleared");
}

#[test]
fn marks_that_fail_under_a_new_owner_raise_an_alarm_whose_remedy_works() {
    let f = Fixture::new();
    let role = format!("{}_relay", f.name);
    f.db.execute(&format!(
        "CREATE ROLE {role} LOGIN REPLICATION; ALTER DATABASE {} OWNER TO {role}; ALTER TABLE outbox OWNER TO {role}",
        f.name
    ));
    let config = f.config().set("postgres.url", f.db.url_as(&role)).outbox(MARK);
    let (serving, http) = Http::add_to(config.clone());
    let _relay = serving.start();
    f.write(10);
    f.db.wait_until(ALL_MARKED);

    f.db.execute("ALTER TABLE outbox OWNER TO postgres");
    f.write(10);
    f.delivered();
    let grant = format!("GRANT SELECT, UPDATE ON public.outbox TO {role}");
    http.wait_for_readiness(503, &grant);
    assert_eq!(http.metric("alarms"), Some(1.0));
    eventually("status to give the remedy", || config.run(&["status"]).stdout.contains(&grant));
    f.db.execute(&grant);
    f.db.wait_until(ALL_MARKED);
    http.wait_for_readiness(200, "leader");
    f.delivered().exactly_once();
}

/// As pg_partman does it: partitions come and go while the application writes.
#[test]
fn rotating_partitions_under_load_neither_ends_the_session_nor_repeats_events() {
    let f = Fixture::new();
    f.db.execute(
        "ALTER TABLE outbox RENAME TO model;
         CREATE TABLE outbox (LIKE model INCLUDING DEFAULTS, era int DEFAULT 0, PRIMARY KEY (id, era)) PARTITION BY LIST (era);
         CREATE TABLE era_0 PARTITION OF outbox FOR VALUES IN (0)",
    );
    let relay = f.config().start();
    let writers = f.load().rate(1000).start();
    for era in 1..=6 {
        f.db.execute(&format!(
            "CREATE TABLE era_{era} (LIKE outbox); ALTER TABLE outbox ATTACH PARTITION era_{era} FOR VALUES IN ({era});
             ALTER TABLE outbox ALTER era SET DEFAULT {era}"
        ));
        writers.wait_for_more(10);
        // The guard meets the new partition while the DETACH holds it, and goes on once it is gone.
        let detaching = f.db.session();
        detaching.execute(&format!(
            "BEGIN; ALTER TABLE outbox DETACH PARTITION era_{era};
             CREATE TABLE next_{era} PARTITION OF outbox FOR VALUES IN ({era})"
        ));
        let stored_at: String = f.db.value("SELECT stored_at FROM outboxd.pipeline");
        f.db.wait_until(&format!(
            "EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'outboxd'
                 AND wait_event_type = 'Lock') OR (SELECT stored_at > '{stored_at}' FROM outboxd.pipeline)"
        ));
        detaching.execute("COMMIT");
    }
    writers.stop();
    f.delivered().exactly_once();
    assert_eq!(relay.logged("reconnecting"), 0);
}

#[test]
fn a_partition_without_long_columns_that_was_unlogged_for_a_while_is_a_gap() {
    let f = Fixture::empty();
    f.db.execute(
        "CREATE TABLE counts (id int, payload int) PARTITION BY RANGE (id);
         CREATE TABLE all_counts PARTITION OF counts DEFAULT",
    );
    let config =
        f.config().unset("outbox").with(&format!("[[outbox]]\ntable = 'counts'\ntopic = '{}'", f.events()));
    config.start().stop();
    for step in [
        "ALTER TABLE all_counts SET UNLOGGED",
        "INSERT INTO counts VALUES (1, 1)",
        "ALTER TABLE all_counts SET LOGGED",
    ] {
        f.db.execute(step);
    }
    config.run(&["run"]).exited(3).says("unlogged for a while");
}

const GENERATED_KEY: &str =
    "ALTER TABLE outbox ADD order_id text GENERATED ALWAYS AS (payload ->> 'order') STORED";

#[test]
fn before_postgres_18_a_generated_column_is_refused_for_what_it_is() {
    let f = match Postgres::shared().major_version() {
        18.. => Fixture::on(Postgres::builder().version(15).start(), Kafka::shared()),
        _ => Fixture::new(),
    };
    f.db.execute(GENERATED_KEY);
    let config = f.config().set("outbox.key", "{order_id}");
    config.run(&["run"]).exited(2).says("which is generated").says("only from version 18");
}

#[test]
fn postgres_18_publishes_a_generated_column_that_the_mapping_uses() {
    let f = Fixture::on(Postgres::builder().version(18).start(), Kafka::shared());
    f.db.execute(GENERATED_KEY);
    f.insert("k", r#"{"order": "from the table"}"#);
    let _relay = f.config().set("outbox.key", "{order_id}").outbox(MARK).start();
    f.insert("k", r#"{"order": "from the log"}"#);
    let mut keys: Vec<_> = f.records(2).iter().map(|record| record.key_text().to_owned()).collect();
    keys.sort();
    assert_eq!(keys, ["from the log", "from the table"]);
    f.db.wait_until(ALL_MARKED);
}

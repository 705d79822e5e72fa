//! Changes that make Postgres leave rows out silently, and their harmless neighbours.

mod partitions;

use outboxd_tests::{Config, Fixture, Kafka, Postgres};

use crate::recover::{MARKING, deliver_and_stop, recover};

/// Stands for a batch of events among the statements of a scenario. `$P` is the publication.
const WRITE: &str = "write";
const TABLE: &str = include_str!("../../../sql/outbox.sql");

fn perform(f: &Fixture, steps: &[&str]) {
    for step in steps {
        match *step {
            WRITE => f.write(20),
            sql => f.db.execute(&sql.replace("$P", &f.name)),
        }
    }
}

/// Row filters and column lists came with Postgres 15.
fn with_row_filters() -> Fixture {
    match Postgres::shared().major_version() {
        ..15 => Fixture::on(Postgres::builder().version(18).start(), Kafka::shared()),
        _ => Fixture::new(),
    }
}

/// Makes the change under a running relay, then under a stopped one. `repair` is what `recover` must
/// ask a person for, if anything.
#[track_caller]
fn silent_loss(
    fixture: fn() -> Fixture,
    before: &[&str],
    change: &[&str],
    reason: &str,
    repair: Option<&str>,
) {
    for is_running in [true, false] {
        let f = fixture();
        perform(&f, before);
        deliver_and_stop(&f, &f.config());
        let relay = is_running.then(|| f.config().start());
        perform(&f, &[&[WRITE], change].concat());
        // A running relay may see the change half done.
        let reason = relay.map(|mut relay| relay.wait().exited(3)).map_or(reason, |_| "");
        if let Some(repair) = repair {
            let repair = repair.replace("$P", &f.name);
            f.config().run(&["run"]).exited(3).says(reason);
            let advice = f.config().run(&["recover", "--yes"]).exited(2).stderr;
            assert!(advice.replace('"', "").contains(&repair), "{advice}");
            f.db.execute(&repair);
        }
        recover(&f, &f.config(), reason);
    }
}

/// Makes the changes under a running relay, then under a stopped one.
#[track_caller]
fn harmless(postgres: &Postgres, before: &[&str], changes: &[&str]) {
    for is_running in [true, false] {
        let f = Fixture::on(postgres.clone(), Kafka::shared());
        perform(&f, before);
        deliver_and_stop(&f, &f.config());
        let relay = is_running.then(|| f.config().start());
        for change in changes {
            perform(&f, &[change, WRITE]);
            if is_running {
                // The next change's locks may make a checkpoint fail, which would repeat its events.
                f.wait_until_confirmed();
            }
        }
        let mut relay = relay.unwrap_or_else(|| f.config().start());
        f.delivered().exactly_once();
        relay.stop();
    }
}

#[test]
fn table_recreated() {
    silent_loss(Fixture::new, &[], &[&format!("DROP TABLE outbox; {TABLE}"), WRITE], "recreated", None);
}

#[test]
fn table_swapped_for_a_new_one() {
    let swap = "ALTER TABLE outbox RENAME TO old; CREATE TABLE outbox (LIKE old INCLUDING ALL)";
    silent_loss(Fixture::new, &[], &[swap, WRITE], "replaced by another", None);
}

#[test]
fn table_taken_out_of_the_publication() {
    let change = ["ALTER PUBLICATION $P DROP TABLE outbox", WRITE];
    silent_loss(Fixture::new, &[], &change, "is not in publication", None);
}

#[test]
fn table_taken_out_and_put_back() {
    let change =
        ["ALTER PUBLICATION $P DROP TABLE outbox", WRITE, "ALTER PUBLICATION $P ADD TABLE outbox", WRITE];
    silent_loss(Fixture::new, &[], &change, "was taken out of publication", None);
}

#[test]
fn inserts_switched_off_for_a_while() {
    let change = [
        "ALTER PUBLICATION $P SET (publish = '')",
        WRITE,
        "ALTER PUBLICATION $P SET (publish = 'insert')",
        WRITE,
    ];
    silent_loss(Fixture::new, &[], &change, "has been altered", None);
}

#[test]
fn publication_dropped() {
    silent_loss(Fixture::new, &[], &["DROP PUBLICATION $P", WRITE], "has been dropped", None);
}

#[test]
fn publication_dropped_and_made_again() {
    let change = ["DROP PUBLICATION $P", WRITE, "CREATE PUBLICATION $P FOR TABLE outbox", WRITE];
    silent_loss(Fixture::new, &[], &change, "altered or recreated", None);
}

#[test]
fn row_filter_added() {
    let change = ["ALTER PUBLICATION $P SET TABLE outbox WHERE (aggregate_id < 'key-3')", WRITE];
    silent_loss(with_row_filters, &[], &change, "its filter changed", None);
}

#[test]
fn column_list_added() {
    let change = ["ALTER PUBLICATION $P SET TABLE outbox (id, aggregate_id, event_type)", WRITE];
    silent_loss(with_row_filters, &[], &change, "was taken out of publication", None);
}

#[test]
fn adopted_publication_is_never_altered() {
    let adopt = ["CREATE PUBLICATION $P FOR TABLE outbox"];
    let change = ["ALTER PUBLICATION $P DROP TABLE outbox", WRITE];
    let repair = Some("ALTER PUBLICATION $P ADD TABLE public.outbox");
    silent_loss(Fixture::new, &adopt, &change, "is not in publication", repair);
}

#[test]
fn table_set_unlogged_under_a_publication_of_all_tables() {
    let (adopt, change) =
        (["CREATE PUBLICATION $P FOR ALL TABLES"], ["ALTER TABLE outbox SET UNLOGGED", WRITE]);
    silent_loss(Fixture::new, &adopt, &change, "is unlogged", Some("ALTER TABLE public.outbox SET LOGGED"));
}

#[test]
fn table_renamed_together_with_the_configuration() {
    let f = Fixture::new();
    deliver_and_stop(&f, &f.config());
    perform(&f, &[WRITE, "ALTER TABLE outbox RENAME TO events"]);
    let _relay = f.config().set("outbox.table", "events").start();
    f.load().table("events").write(20);
    f.delivered().exactly_once();
}

#[test]
fn mapped_column_gone_for_a_while() {
    for is_running in [true, false] {
        let f = Fixture::new();
        let config = f.config().outbox("headers_from = 'headers'");
        deliver_and_stop(&f, &config);
        let relay = is_running.then(|| config.start());
        perform(&f, &["ALTER TABLE outbox DROP headers", WRITE]);
        relay.unwrap_or_else(|| config.spawn(&["run"])).wait().exited(3).says("headers");
        perform(&f, &["ALTER TABLE outbox ADD headers jsonb", WRITE]);
        recover(&f, &config, "do not fit the mapping");
    }
}

/// Needs a server of its own, since VACUUM FULL also locks the catalogs that all databases share.
const UPKEEP: [&str; 9] = [
    "ALTER TABLE outbox ADD note text",
    "ALTER TABLE outbox ADD dice float DEFAULT random()",
    "ALTER TABLE outbox DROP note",
    "CREATE INDEX ON outbox (aggregate_id)",
    "GRANT SELECT ON outbox TO PUBLIC",
    "VACUUM FULL",
    "VACUUM FREEZE",
    "TRUNCATE outbox",
    "CREATE TABLE unrelated AS SELECT 1 AS n",
];

#[test]
fn upkeep_of_a_table_is_harmless() {
    harmless(&Postgres::start(), &[], &UPKEEP);
}

#[test]
fn upkeep_under_a_publication_of_all_tables_is_harmless() {
    harmless(&Postgres::start(), &["CREATE PUBLICATION $P FOR ALL TABLES"], &UPKEEP);
}

#[test]
fn an_adopted_row_filter_also_bounds_backfill_and_recovery() {
    let f = with_row_filters();
    perform(
        &f,
        &[
            "CREATE PUBLICATION $P FOR TABLE outbox WHERE (aggregate_id <> 'theirs') WITH (publish = 'insert')",
        ],
    );
    let config = f.config().outbox("pending = true");
    let write = || ["ours", "theirs"].map(|key| f.insert(key, "{}"));
    write();
    let mut relay = config.start();
    write();
    f.records(2);
    relay.stop();
    perform(&f, &["ALTER PUBLICATION $P SET (publish = '')"]);
    write();
    config.run(&["recover", "--yes"]).exited(2).says("leaves out inserts");
    perform(&f, &["ALTER PUBLICATION $P SET (publish = 'insert')"]);
    config.run(&["recover", "--yes"]).success();
    perform(&f, &["DELETE FROM outbox WHERE aggregate_id = 'theirs'"]);
    f.check().assert_clean();
}

#[test]
fn an_adopted_column_list_without_a_mapped_column_is_refused() {
    let f = with_row_filters();
    perform(&f, &["CREATE PUBLICATION $P FOR TABLE outbox (id, aggregate_id, event_type)"]);
    f.config().run(&["run"]).exited(2).says("sends only some columns");
}

#[test]
fn a_table_joins_and_leaves_the_configuration() {
    let f = Fixture::new();
    let second = |config: Config| {
        config.with("[[outbox]]\ntable = 'second'\ntopic = '{event_type}'\nkey = '{aggregate_id}'")
    };
    let write_second = || f.load().table("second").topics(&[f.topic("second")]).write(20);
    perform(&f, &["CREATE TABLE second (LIKE outbox INCLUDING ALL)"]);
    deliver_and_stop(&f, &f.config());
    write_second();
    second(f.config()).run(&["run"]).exited(2).says("already holds rows");
    let mut relay = second(f.config()).outbox(MARKING).start();
    write_second();
    f.write(20);
    f.delivered().exactly_once();
    relay.stop();

    let advice = f.config().run(&["run"]).exited(2).says("its events would be skipped").stderr;
    assert!(advice.contains("outboxd forget --table 'public.second'"), "{advice}");
    f.config().run(&["forget", "--table", "second", "--yes"]).success();
    let _relay = f.config().start();
    f.write(20);
    f.delivered().exactly_once();
}

#[test]
fn it_is_never_a_synchronous_standby() {
    let f = Fixture::with_own_postgres();
    let mut relay = f.config().start();
    f.write(10);
    f.wait_until_confirmed();
    f.postgres.set("synchronous_standby_names", "*");
    relay.wait_for_log("would make the relay a synchronous standby");
    f.db.wait_until("NOT EXISTS (SELECT FROM pg_stat_replication)");
    f.postgres.set("synchronous_standby_names", "");
    f.write(20);
    f.delivered();
    relay.stop();
    f.wait_until_slot_is_free();
    f.postgres.set("synchronous_standby_names", "ANY 1 (other, *)");
    f.config().run(&["run"]).exited(2).says("list the real standbys by name");
}

#[test]
fn a_checkpoint_does_not_wait_for_the_relay_itself() {
    let f = Fixture::with_own_postgres();
    let mut relay = f.config().start();
    let blocker = f.db.session();
    blocker.execute("BEGIN; LOCK outboxd.checkpoint IN SHARE MODE");
    f.write(10);
    f.db.wait_until(
        "EXISTS (SELECT FROM pg_locks WHERE NOT granted AND relation = 'outboxd.checkpoint'::regclass)",
    );
    // Past the guards, and before the commit.
    f.postgres.set("synchronous_standby_names", "*");
    blocker.execute("ROLLBACK");
    relay.wait_for_log("would make the relay a synchronous standby");
    f.db.wait_until("NOT EXISTS (SELECT FROM pg_stat_replication)");
    f.postgres.set("synchronous_standby_names", "");
    f.write(10);
    f.delivered();
}

#[test]
fn row_level_security_cannot_shorten_a_recovery() {
    let f = Fixture::new();
    perform(
        &f,
        &["CREATE ROLE $P LOGIN REPLICATION; ALTER DATABASE $P OWNER TO $P; ALTER TABLE outbox OWNER TO $P"],
    );
    let config = f.config().set("postgres.url", f.db.url_as(&f.name));
    deliver_and_stop(&f, &config);
    let hide = "ALTER TABLE outbox ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY";
    perform(&f, &["DROP PUBLICATION $P", WRITE, hide]);
    config.run(&["recover", "--yes"]).exited(2).says("BYPASSRLS");
    perform(&f, &["ALTER ROLE $P BYPASSRLS"]);
    recover(&f, &config, "has been dropped");
}

#[test]
fn prepared_transactions_count_when_they_commit() {
    let f = Fixture::with_own_postgres();
    let mut relay = f.config().start();
    for name in ["kept", "undone"] {
        f.begin_insert("k", "{}").execute(&format!("PREPARE TRANSACTION '{name}'"));
    }
    f.write(20);
    f.delivered();
    relay.stop();
    perform(&f, &["COMMIT PREPARED 'kept'", "ROLLBACK PREPARED 'undone'"]);
    let _relay = f.config().start();
    f.delivered().exactly_once();
}

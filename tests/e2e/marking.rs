//! `after_publish` reaches exactly the delivered rows, sooner or later, and holds nothing up.

use std::time::Duration;

use outboxd_tests::{Config, Fixture, Kafka, Postgres, eventually, throughout};

pub(crate) const MARK: &str = r#"pending = "published_at IS NULL"
    order_by = "created_at"
    after_publish = { set = "published_at = now()" }"#;
pub(crate) const ALL_MARKED: &str = "NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL)";
const NONE_OWED: &str = "NOT EXISTS (SELECT FROM outboxd.unmarked)";

fn pending_keys(f: &Fixture) -> Vec<String> {
    f.db.column("SELECT aggregate_id FROM outbox WHERE published_at IS NULL ORDER BY 1")
}

#[test]
fn no_row_is_marked_before_its_acknowledgement_and_no_mark_is_lost_to_a_kill() {
    crate::parking::in_both_modes(|f, config| {
        let proxy = f.kafka.proxy();
        let config = config.set("kafka.brokers", proxy.address()).outbox(MARK);
        let mut relay = config.start();
        f.write(10);
        f.db.wait_until(ALL_MARKED);
        proxy.stall_replies();
        f.write(100);
        throughout(Duration::from_secs(1), "the rows stay pending", || pending_keys(f).len() == 100);
        proxy.resume();

        let writers = f.load().messy().rate(2000).start();
        for _ in 0..3 {
            let marked = || f.db.count("outbox WHERE published_at IS NOT NULL");
            let before = marked();
            eventually("more rows to be marked", || marked() > before);
            relay.kill();
            relay = config.start();
        }
        writers.stop();
        f.delivered();
        f.db.wait_until(ALL_MARKED);
    });
}

#[test]
fn a_locked_row_holds_up_neither_the_others_nor_the_slot_and_is_marked_after_a_kill() {
    let f = Fixture::on(Postgres::start(), Kafka::shared());
    let config = f.config().outbox(MARK);
    config.start().stop();
    for key in ["deleted", "locked", "referenced", "free"] {
        f.insert(key, "{}");
    }
    let holder = f.db.session();
    holder.execute(
        "BEGIN; SELECT FROM outbox WHERE aggregate_id = 'locked' FOR UPDATE;
         SELECT FROM outbox WHERE aggregate_id = 'referenced' FOR KEY SHARE;
         DELETE FROM outbox WHERE aggregate_id = 'deleted'",
    );
    let mut relay = config.start();
    f.wait_until_confirmed();
    assert_eq!(pending_keys(&f), ["deleted", "locked"]);
    relay.kill();
    holder.execute("COMMIT");
    let _relay = config.start();
    f.db.wait_until(&format!("{ALL_MARKED} AND {NONE_OWED}"));
    assert_eq!(f.records(4).len(), 4);
}

#[test]
fn a_trigger_that_fails_on_one_row_keeps_only_that_row_pending() {
    let f = Fixture::new();
    f.db.execute(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not this one'; END $$;
         CREATE TRIGGER refuse BEFORE UPDATE ON outbox FOR EACH ROW WHEN (OLD.aggregate_id = 'cursed')
             EXECUTE FUNCTION refuse()",
    );
    f.write(200);
    f.insert("cursed", "{}");
    f.write(200);
    let mut relay = f.config().outbox(MARK).start();
    f.wait_until_confirmed();
    eventually("the others to be marked", || pending_keys(&f) == ["cursed"]);
    relay.wait_for_log("not this one");
    f.db.execute("DROP TRIGGER refuse ON outbox");
    f.db.wait_until(&format!("{ALL_MARKED} AND {NONE_OWED}"));
    f.delivered().exactly_once();
}

#[test]
fn a_failing_mark_puts_no_payload_in_the_log() {
    let f = Fixture::new();
    f.db.execute("ALTER TABLE outbox ADD CONSTRAINT never_sent CHECK (published_at IS NULL)");
    let mut relay = f.config().outbox(MARK).start();
    f.insert("k", r#""card number""#);
    assert!(relay.wait_for_log("cannot mark").contains("never_sent"));
    assert_eq!(relay.logged("card number"), 0);
}

#[test]
fn a_row_that_is_in_the_log_before_it_is_visible_is_marked_once_it_is() {
    let f = Fixture::on(Postgres::start(), Kafka::shared());
    let _relay = f.config().outbox(MARK).start();
    // The standby never comes, so the commit waits with its row in the log and out of sight.
    f.postgres.set("synchronous_standby_names", "absent");
    let waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND application_name";
    let (writer, topic) = (f.db.session(), f.events());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            writer.execute(&format!(
                "SET application_name = 'writer'; SET synchronous_commit = on;
                 INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('test', 'k', '{topic}')"
            ))
        });
        f.records(1);
        // Lets the relay's own commits through, one by one.
        eventually("the mark to be recorded as owed, and tried again", || {
            f.db.execute(&format!(
                "SELECT pg_cancel_backend(pid) FROM ({} = 'outboxd') w",
                waiting.replace("SELECT", "SELECT pid")
            ));
            f.db.count("outboxd.unmarked WHERE attempts > 0") == 1
        });
        assert_eq!(f.db.count("outbox"), 0);
        f.postgres.set("synchronous_standby_names", "");
    });
    f.db.wait_until(&format!("{ALL_MARKED} AND {NONE_OWED}"));
    assert_eq!(f.db.count("outbox"), 1);
}

#[test]
fn rows_that_the_application_deletes_at_once_are_sent_and_owe_nothing() {
    let f = Fixture::new();
    let _relay = f.config().outbox(MARK).start();
    f.db.execute(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type) VALUES ('test', 'k', '{}'); DELETE FROM outbox",
        f.events()
    ));
    f.records(1);
    f.wait_until_confirmed();
    f.db.wait_until(NONE_OWED);
}

/// Each table gets rows before the first start and after it. Those of kind `other` are not ours,
/// and differ from ours in nothing else but, where there is a key, one part of it.
#[test]
fn exactly_the_delivered_rows_are_marked_or_deleted_whatever_the_key() {
    let columns = r#"id int NOT NULL, "Kind" text NOT NULL, at timestamptz NOT NULL DEFAULT clock_timestamp(),
        amount float8 DEFAULT 0.1::float8 + 0.2, raw bytea DEFAULT '\x00ff', payload json DEFAULT '{"a":  1}', note text,
        flag bool DEFAULT true, code char(4) DEFAULT 'x', sent bool NOT NULL DEFAULT false"#;
    let tables = [
        ("keyless", format!("({columns})")),
        ("composite", format!(r#"({columns}, PRIMARY KEY (id, "Kind", raw, code))"#)),
        ("unique_index", format!(r#"({columns}, UNIQUE ("Kind", id, at))"#)),
        ("parted", format!(r#"({columns}, PRIMARY KEY (id, "Kind")) PARTITION BY LIST ("Kind")"#)),
        ("parted_keyless", format!(r#"({columns}) PARTITION BY LIST ("Kind")"#)),
        (
            "parted_by_marker",
            format!(r#"({columns}, PRIMARY KEY (id, "Kind", sent)) PARTITION BY LIST (sent)"#),
        ),
    ];
    for (after_publish, left) in [(r#"{ set = "sent = true" }"#, 6), (r#""delete""#, 0)] {
        let f = Fixture::empty();
        let mut config = f.config().unset("outbox");
        let insert = |ids: &str| {
            for (table, _) in &tables {
                f.db.execute(&format!(
                    r#"INSERT INTO {table} (id, "Kind") SELECT *, unnest('{{ours,other}}'::text[]) FROM generate_series({ids})"#
                ));
            }
        };
        for (table, definition) in &tables {
            f.db.execute(&format!("CREATE TABLE {table} {definition}"));
            if table.starts_with("parted") {
                let value = if table.ends_with("marker") { "true" } else { "'ours'" };
                f.db.execute(&format!(
                    "CREATE TABLE {table}_1 PARTITION OF {table} FOR VALUES IN ({value});
                     CREATE TABLE {table}_2 PARTITION OF {table} DEFAULT"
                ));
            }
            config = config.with(&format!(
                r#"[[outbox]]
                   table = "{table}"
                   topic = "{}"
                   filter = {{ Kind = "ours" }}
                   pending = "NOT sent"
                   after_publish = {after_publish}"#,
                f.events()
            ));
        }
        insert("1, 3");
        let relay = config.start();
        insert("4, 6");
        // The second wait is for what marking has written to the log.
        f.wait_until_confirmed();
        f.wait_until_confirmed();
        assert_eq!(f.records(0).len(), 6 * tables.len());
        for (table, _) in &tables {
            let count = |rows| f.db.count(&format!(r#"{table} WHERE "Kind" = {rows}"#));
            let counts = ["'ours' AND sent", "'ours' AND NOT sent", "'other' AND NOT sent"].map(count);
            assert_eq!(counts, [left, 0, 6], "{table}");
        }
        assert!(
            relay
                .log()
                .lines()
                .any(|line| line.contains("no index serves") && line.contains("public.keyless"))
        );
        assert!(f.db.holds(NONE_OWED));
    }
}

#[test]
fn a_mistaken_statement_or_a_missing_right_shows_at_start_up() {
    let f = Fixture::new();
    let mistaken = f.config().outbox(r#"after_publish = { set = "sent_at = now()" }"#);
    mistaken.run(&["run"]).exited(2).says("after_publish cannot work").says("sent_at");
    let role = &f.name;
    f.db.execute(&format!("CREATE ROLE {role} LOGIN REPLICATION; GRANT SELECT ON outbox TO {role}"));
    let unentitled = f.config().outbox(MARK).set("postgres.url", f.db.url_as(role));
    unentitled.run(&["run"]).exited(2).says("after_publish cannot work").says("permission denied");
}

#[test]
fn an_owed_mark_follows_a_renamed_part_of_its_key() {
    let f = Fixture::new();
    f.db.execute("CREATE TABLE events (tenant int, n int, PRIMARY KEY (tenant, n)); INSERT INTO events VALUES (1, 1), (1, 2)");
    let config = |column: &str| {
        f.config().outbox(&format!(
            r#"table = "events"
               id = "{{{column}}}"
               topic = "{}"
               key = "{{tenant}}"
               value = "{{tenant}}"
               pending = "{column} = 1"
               after_publish = "delete""#,
            f.events()
        ))
    };
    f.db.execute(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not now'; END $$;
         CREATE TRIGGER refuse BEFORE DELETE ON events FOR EACH ROW EXECUTE FUNCTION refuse()",
    );
    let mut relay = config("n").start();
    f.db.wait_until("EXISTS (SELECT FROM outboxd.unmarked)");
    relay.stop();
    f.db.execute("DROP TRIGGER refuse ON events; ALTER TABLE events RENAME n TO number");
    let _relay = config("number").start();
    f.db.wait_until(NONE_OWED);
    assert_eq!(f.db.column("SELECT number FROM events"), ["2"]);
}

#[test]
fn an_owed_mark_outlasts_a_marker_column_that_is_missing_for_a_while() {
    let f = Fixture::new();
    let mut relay = f.config().outbox(MARK).start();
    f.db.execute("ALTER TABLE outbox DROP published_at");
    f.insert("k", "{}");
    relay.wait_for_log("cannot mark");
    f.db.execute("ALTER TABLE outbox ADD published_at timestamptz");
    f.db.wait_until(&format!("{ALL_MARKED} AND {NONE_OWED}"));
}

/// A table whose rows move when they are marked.
fn partitioned_by_marker() -> (Fixture, Config) {
    let f = Fixture::empty();
    f.db.execute(
        "CREATE TABLE outbox (id int, payload text, sent bool NOT NULL DEFAULT false) PARTITION BY LIST (sent);
         CREATE TABLE waiting PARTITION OF outbox FOR VALUES IN (false);
         CREATE TABLE done PARTITION OF outbox FOR VALUES IN (true)",
    );
    let config = f.config().outbox(&format!(
        r#"topic = "{}"
           key = "k"
           pending = "NOT sent"
           after_publish = {{ set = "sent = true" }}"#,
        f.events()
    ));
    (f, config)
}

/// The second wait is for what marking has written to the log.
fn sent_ids(f: &Fixture) -> Vec<String> {
    f.wait_until_confirmed();
    f.wait_until_confirmed();
    f.records(0).iter().map(|record| record.header("id").unwrap().to_owned()).collect()
}

#[test]
fn moved_rows_are_not_sent_again_after_a_rename() {
    for is_recovered in [false, true] {
        let (f, config) = partitioned_by_marker();
        config.start().stop();
        // Another pipeline's moves are sure to lie past this one's position.
        let other = config.clone().set("name", format!("{}_other", f.name));
        let mut other = other.outbox(&format!("topic = '{}'", f.topic("other"))).start();
        f.db.execute("INSERT INTO outbox VALUES (1), (2)");
        f.db.wait_until("NOT EXISTS (TABLE waiting)");
        other.stop();

        f.db.execute("ALTER TABLE outbox RENAME TO events");
        let renamed = config.clone().outbox("table = 'events'");
        if is_recovered {
            f.wait_until_slot_is_free();
            f.db.execute(&format!("SELECT pg_drop_replication_slot('{}')", f.name));
            renamed.run(&["recover", "--yes"]).success();
        }
        let _relay = renamed.start();
        assert_eq!(sent_ids(&f), ["1", "2"]);
    }
}

#[test]
fn moves_that_an_older_relay_announced_by_name_are_not_sent_again() {
    let (f, config) = partitioned_by_marker();
    config.start().stop();
    f.db.execute("INSERT INTO outbox VALUES (1)");
    f.db.execute("SELECT pg_logical_emit_message(true, 'outboxd:marking', 'public.outbox'); UPDATE outbox SET sent = true");
    let _relay = config.start();
    assert_eq!(sent_ids(&f), ["1"]);
}

#[test]
fn an_event_that_a_trigger_adds_after_a_move_is_sent() {
    let (f, config) = partitioned_by_marker();
    f.db.execute(
        "CREATE FUNCTION follow_up() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN INSERT INTO public.outbox VALUES (2); RETURN NULL; END';
         CREATE TRIGGER follow_up AFTER INSERT ON done FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION follow_up()",
    );
    let _relay = config.start();
    f.db.execute("INSERT INTO outbox VALUES (1)");
    f.db.wait_until("(SELECT count(*) FROM done) = 2");
    assert_eq!(sent_ids(&f), ["1", "2"]);
}

#[test]
fn an_event_that_a_trigger_adds_before_a_move_is_sent() {
    // With the filter, the moved row is not in the stream, and the trigger's row comes last before its notice.
    for filter in ["", "WHERE (NOT sent)"] {
        let (f, config) = partitioned_by_marker();
        if !filter.is_empty() && f.postgres.major_version() < 15 {
            continue;
        }
        f.db.execute(&format!(
            "CREATE PUBLICATION {} FOR TABLE outbox {filter} WITH (publish = 'insert', publish_via_partition_root);
             CREATE FUNCTION follow_up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 INSERT INTO public.outbox VALUES (NEW.id + 10), (NEW.id + 20);
                 NEW.payload = 'changed';
                 RETURN NEW;
             END $$;
             CREATE TRIGGER follow_up BEFORE UPDATE ON waiting FOR EACH ROW WHEN (OLD.id < 10) EXECUTE FUNCTION follow_up()",
            f.name
        ));
        let _relay = config.start();
        f.db.execute("INSERT INTO outbox VALUES (1), (2)");
        f.db.wait_until("EXISTS (TABLE done)");
        let mut ids = sent_ids(&f);
        ids.sort();
        assert_eq!(ids, ["1", "11", "12", "2", "21", "22"]);
    }
}

#[test]
fn marking_touches_only_the_partitions_of_its_rows() {
    let f = Fixture::empty();
    // In this collation the keys sort as a, B, c, and in the database's as B, a, c.
    f.db.execute(
        r#"CREATE TABLE outbox (id int, day date, tenant text COLLATE "und-x-icu", payload text, published_at timestamptz,
               PRIMARY KEY (id, day, tenant)) PARTITION BY RANGE (day);
           CREATE TABLE old PARTITION OF outbox FOR VALUES FROM (MINVALUE) TO ('2026-01-01');
           CREATE TABLE first PARTITION OF outbox FOR VALUES FROM ('2026-01-01') TO ('2026-01-02');
           CREATE TABLE later PARTITION OF outbox FOR VALUES FROM ('2026-01-02') TO (MAXVALUE) PARTITION BY LIST (tenant);
           CREATE TABLE later_a PARTITION OF later FOR VALUES IN ('a');
           CREATE TABLE later_others PARTITION OF later DEFAULT"#,
    );
    let outbox = format!("outbox = [{{ table = 'outbox', topic = '{}' }}]", f.events());
    let _relay = f.config().unset("outbox").with(&outbox).outbox(MARK).outbox("order_by = 'id'").start();
    let insert = |ids| {
        f.db.execute(&format!(
            "INSERT INTO outbox SELECT n, date '2026-01-01' + n % 2, (ARRAY['a', 'B', 'c'])[1 + n % 3], '' FROM generate_series({ids}) n"
        ));
        f.db.wait_until("NOT EXISTS (SELECT FROM outbox WHERE published_at IS NULL AND day >= '2026-01-01')");
    };
    insert("1, 6");
    // This blocks any statement that changes or locks rows and does not rule the partition out.
    let holder = f.db.session();
    holder.execute("BEGIN; LOCK old IN EXCLUSIVE MODE");
    insert("7, 60");
}

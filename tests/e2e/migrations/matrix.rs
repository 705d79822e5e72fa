//! Every ordinary migration, crossed with when it happens and with what `after_publish` does.
//!
//! Each migration gets a table of its own, and one relay serves them all.

use outboxd_tests::{Checker, Config, Fixture};

/// In its SQL, `$t` stands for the table.
struct Migration {
    table: &'static str,
    sql: &'static str,
    /// A name that the application has to use afterwards: the old one, and the new one.
    renames: Option<(&'static str, &'static str)>,
}

const fn plain(table: &'static str, sql: &'static str) -> Migration {
    Migration { table, sql, renames: None }
}

const fn renaming(table: &'static str, sql: &'static str, old: &'static str, new: &'static str) -> Migration {
    Migration { table, sql, renames: Some((old, new)) }
}

/// A table whose name starts with `parted` has the partitions `$t_old`, which is empty, and `$t_now`.
const MIGRATIONS: &[Migration] = &[
    plain("add_column", "ALTER TABLE $t ADD extra text DEFAULT 'x'"),
    plain("add_with_rewrite", "ALTER TABLE $t ADD dice float DEFAULT random()"),
    plain("add_generated", "ALTER TABLE $t ADD size int GENERATED ALWAYS AS (length(payload)) STORED"),
    plain("drop_column", "ALTER TABLE $t DROP note"),
    plain("rename_unmapped", "ALTER TABLE $t RENAME note TO remark"),
    renaming("rename_key", "ALTER TABLE $t RENAME account TO customer", "account", "customer"),
    renaming("rename_value", "ALTER TABLE $t RENAME payload TO body", "payload", "body"),
    renaming("rename_primary_key", "ALTER TABLE $t RENAME id TO event_id", "(id", "(event_id"),
    renaming("rename_marker", "ALTER TABLE $t RENAME sent_at TO \"Sent\"", "sent_at", "\"Sent\""),
    renaming("rename_filtered", "ALTER TABLE $t RENAME kind TO sort", "kind", "sort"),
    renaming(
        "rename_twice",
        "ALTER TABLE $t RENAME account TO interim; ALTER TABLE $t RENAME interim TO holder",
        "account",
        "holder",
    ),
    plain(
        "replace_column",
        "ALTER TABLE $t ADD body text; UPDATE $t SET body = payload; ALTER TABLE $t DROP payload;
         ALTER TABLE $t RENAME body TO payload",
    ),
    plain("widen_primary_key", "ALTER TABLE $t ALTER id TYPE bigint"),
    plain("primary_key_to_text", "ALTER TABLE $t ALTER id TYPE text"),
    // Each row takes over the key of the one before it.
    plain("shift_primary_key", "ALTER TABLE $t ALTER id TYPE bigint USING id - 1"),
    plain("retype_key", "ALTER TABLE $t ALTER account TYPE text"),
    plain("retype_value", "ALTER TABLE $t ALTER payload TYPE jsonb USING payload::jsonb"),
    plain("retype_marker", "ALTER TABLE $t ALTER sent_at TYPE timestamp"),
    plain("retype_filtered", "ALTER TABLE $t ALTER kind TYPE varchar(10)"),
    plain("replace_primary_key", "ALTER TABLE $t DROP CONSTRAINT $t_pkey, ADD serial_no serial PRIMARY KEY"),
    plain("drop_primary_key", "ALTER TABLE $t DROP CONSTRAINT $t_pkey"),
    plain(
        "constraints",
        "ALTER TABLE $t ALTER payload SET NOT NULL, ALTER note SET DEFAULT 'n', ADD CHECK (id > 0)",
    ),
    plain(
        "storage",
        "ALTER TABLE $t SET (fillfactor = 70), ALTER payload SET STORAGE MAIN, REPLICA IDENTITY FULL",
    ),
    plain("clustered", "CLUSTER $t USING $t_pkey"),
    plain("change_owner", "ALTER TABLE $t OWNER TO pg_monitor"),
    renaming("rename_table", "ALTER TABLE $t RENAME TO $t_2", "$t", "$t_2"),
    renaming("set_schema", "CREATE SCHEMA moved; ALTER TABLE $t SET SCHEMA moved", "$t", "moved.$t"),
    plain(
        "parted_attach",
        "CREATE TABLE $t_next (LIKE $t); ALTER TABLE $t ATTACH PARTITION $t_next FOR VALUES IN (2);
         ALTER TABLE $t ALTER era SET DEFAULT 2",
    ),
    plain("parted_detach", "ALTER TABLE $t DETACH PARTITION $t_old"),
    plain("parted_retype", "ALTER TABLE $t ALTER id TYPE bigint"),
    renaming("parted_rename", "ALTER TABLE $t RENAME account TO customer", "account", "customer"),
];

impl Migration {
    fn create(&self, f: &Fixture) {
        let columns =
            "id int, kind text NOT NULL, topic text NOT NULL, account varchar(60) NOT NULL, payload text,
            note text, era int NOT NULL DEFAULT 1, sent_at timestamptz";
        let create = match self.table.starts_with("parted") {
            false => format!("CREATE TABLE $t ({columns}, PRIMARY KEY (id))"),
            true => format!(
                "CREATE TABLE $t ({columns}, PRIMARY KEY (id, era)) PARTITION BY LIST (era);
                 CREATE TABLE $t_old PARTITION OF $t FOR VALUES IN (0); CREATE TABLE $t_now PARTITION OF $t FOR VALUES IN (1)"
            ),
        };
        f.db.execute(&create.replace("$t", self.table));
    }

    fn before(&self, sql: &str) -> String {
        sql.replace("$t", self.table)
    }

    fn after(&self, sql: &str) -> String {
        self.before(&self.renames.map_or(sql.to_owned(), |(old, new)| sql.replace(old, new)))
    }

    /// Six events on two keys, one that its topic refuses, and a row that the filter leaves out. The values
    /// are untyped, so they fit the columns before and after the migration.
    fn write(&self, f: &Fixture, next_id: &mut u32, is_migrated: bool) -> String {
        let fates = ["sent", "sent", "sent", "parked", "sent", "filtered", "sent", "sent"];
        let (mut rows, mut entries) = (Vec::new(), Vec::new());
        for fate in fates {
            *next_id += 1;
            let (id, key) = (*next_id, format!("{}-{}", self.table, *next_id % 2));
            let (kind, topic, payload) = match fate {
                "parked" => ("ours", f.topic("small"), format!("\"{id} {}\"", "x".repeat(2000))),
                "filtered" => ("other", f.events(), format!("\"{id}\"")),
                _ => ("ours", f.events(), format!("\"{id}\"")),
            };
            rows.push(format!("('{id}', '{kind}', '{topic}', '{key}', '{payload}')"));
            entries.push(format!("({id}, '{}', '{fate}', '{topic}', '{key}', '{payload}')", self.table));
        }
        let insert = "INSERT INTO $t (id, kind, topic, account, payload)";
        let insert = if is_migrated { self.after(insert) } else { self.before(insert) };
        format!("{insert} VALUES {}; INSERT INTO written VALUES {}", rows.join(", "), entries.join(", "))
    }

    /// SQL for the payloads of the rows that have not been marked or deleted.
    fn untouched(&self) -> String {
        self.after("SELECT payload::text FROM $t WHERE sent_at IS NULL")
    }
}

fn config(f: &Fixture, after_publish: &str) -> Config {
    MIGRATIONS.iter().fold(f.config().unset("outbox"), |config, migration| {
        config.with(&format!(
            r#"[[outbox]]
               table = "{}"
               topic = "{{topic}}"
               key = "{{account}}"
               value = "{{payload}}"
               filter = {{ kind = "ours" }}
               pending = "sent_at IS NULL"
               after_publish = {after_publish}"#,
            migration.table
        ))
    })
}

/// Asserts that the events with these fates, and no others, are in Kafka and have had `after_publish` done.
fn assert_delivered(f: &Fixture, after_publish: &str, fates: &str) {
    let delivered = format!("written WHERE fate IN ({fates})");
    let topics = [f.events(), f.topic("small")];
    Checker::from_query(&f.db, &format!("SELECT id, topic || key, id FROM {delivered}"))
        .delivered_to(&f.kafka, &topics)
        .exactly_once();
    let records = topics.iter().flat_map(|topic| f.kafka.read(topic));
    let mut records: Vec<_> =
        records.map(|it| [it.id(), it.key_text(), it.value_text()].map(str::to_owned).to_vec()).collect();
    let mut expected = f.db.rows(&format!("SELECT id, key, payload FROM {delivered}"));
    records.sort();
    expected.sort();
    assert_eq!(records, expected);

    f.wait_until_confirmed();
    f.db.wait_until("NOT EXISTS (SELECT FROM outboxd.unmarked WHERE error IS NULL)");
    for migration in MIGRATIONS {
        let written = format!("written WHERE outbox = '{}'", migration.table);
        let left_alone =
            if after_publish == KEEP { "true".to_owned() } else { format!("fate NOT IN ({fates})") };
        let expected = f.db.column(&format!("SELECT payload FROM {written} AND {left_alone} ORDER BY 1"));
        assert_eq!(
            f.db.column(&format!("{} ORDER BY 1", migration.untouched())),
            expected,
            "{}",
            migration.table
        );
        let rows = if after_publish == DELETE { expected.len() as u64 } else { f.db.count(&written) };
        assert_eq!(f.db.count(&migration.after("$t")), rows, "{}", migration.table);
    }
}

fn migrate_all(after_publish: &str, is_live: bool) {
    let f = Fixture::new();
    f.kafka.create_topic(&f.events(), 3, &[]);
    f.kafka.create_topic(&f.topic("small"), 1, &[("max.message.bytes", "1500")]);
    f.db.execute("CREATE TABLE written (id int, outbox text, fate text, topic text, key text, payload text)");
    MIGRATIONS.iter().for_each(|migration| migration.create(&f));
    let config = config(&f, after_publish);
    let mut relay = config.start();
    if !is_live {
        relay.stop();
    }

    let mut id = 0;
    for migration in MIGRATIONS {
        let mut write = |is_migrated| migration.write(&f, &mut id, is_migrated);
        f.db.execute(&write(false));
        f.db.execute(&[write(false), migration.before(migration.sql), write(true)].join("; "));
        f.db.execute(&write(true));
    }
    if !is_live {
        relay = config.start();
    }
    assert_delivered(&f, after_publish, "'sent'");

    // These were parked with the columns that they had when they were written.
    f.kafka.alter_topic(&f.topic("small"), &[("max.message.bytes", "1000000")]);
    config.run(&["parked", "retry", "--all"]).success();
    assert_delivered(&f, after_publish, "'sent', 'parked'");
    relay.wait_for_log(r#"column "account" is now called "customer""#);
    assert_eq!(relay.logged("reconnecting"), 0, "a migration has interrupted delivery");
}

const KEEP: &str = "'keep'";
const SET: &str = "{ set = 'sent_at = now()' }";
const DELETE: &str = "'delete'";

#[test]
fn live_with_rows_kept() {
    migrate_all(KEEP, true);
}

#[test]
fn live_with_rows_marked() {
    migrate_all(SET, true);
}

#[test]
fn live_with_rows_deleted() {
    migrate_all(DELETE, true);
}

#[test]
fn behind_a_backlog_with_rows_kept() {
    migrate_all(KEEP, false);
}

#[test]
fn behind_a_backlog_with_rows_marked() {
    migrate_all(SET, false);
}

#[test]
fn behind_a_backlog_with_rows_deleted() {
    migrate_all(DELETE, false);
}

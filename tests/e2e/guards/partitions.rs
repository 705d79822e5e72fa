//! The same for a partitioned outbox.

use super::*;

/// Events go to `early` until `created_at` gets a later default.
const PARTITIONED: &str = "ALTER TABLE outbox RENAME TO model;
    CREATE TABLE outbox (LIKE model INCLUDING DEFAULTS, era int DEFAULT 1, PRIMARY KEY (id, era)) PARTITION BY LIST (era);
    CREATE TABLE early PARTITION OF outbox FOR VALUES IN (1)";
const NEXT_ERA: &str = "ALTER TABLE outbox ALTER era SET DEFAULT 2";
const DETACHED: &str =
    "CREATE TABLE late (LIKE outbox INCLUDING DEFAULTS); ALTER TABLE late ALTER era SET DEFAULT 2";
const ATTACH: &str = "ALTER TABLE outbox ATTACH PARTITION late FOR VALUES IN (2)";
const FILL_LATE: &str =
    "INSERT INTO late (aggregate_type, aggregate_id, event_type) VALUES ('a', 'late', '$P.events')";

#[test]
fn unlogged_partition() {
    let change = ["CREATE UNLOGGED TABLE late PARTITION OF outbox FOR VALUES IN (2)", NEXT_ERA, WRITE];
    silent_loss(
        Fixture::new,
        &[PARTITIONED],
        &change,
        "is unlogged",
        Some("ALTER TABLE public.late SET LOGGED"),
    );
}

#[test]
fn partition_unlogged_for_a_while() {
    let change = ["ALTER TABLE early SET UNLOGGED", WRITE, "ALTER TABLE early SET LOGGED", WRITE];
    silent_loss(Fixture::new, &[PARTITIONED], &change, "unlogged for a while", None);
}

#[test]
fn partition_attached_with_rows_from_before_the_stored_position() {
    silent_loss(Fixture::new, &[PARTITIONED, DETACHED], &[FILL_LATE, ATTACH], "already held rows", None);

    let f = Fixture::new();
    perform(&f, &[PARTITIONED, DETACHED, FILL_LATE]);
    deliver_and_stop(&f, &f.config());
    perform(&f, &[ATTACH]);
    recover(&f, &f.config(), "already held rows");
}

#[test]
fn partition_created_filled_and_attached_in_one_transaction() {
    let change = format!("{DETACHED}; {FILL_LATE}; {ATTACH}");
    silent_loss(Fixture::new, &[PARTITIONED], &[&change], "already held rows", None);
}

#[test]
fn partition_written_to_and_emptied_before_it_is_attached() {
    let f = Fixture::new();
    perform(&f, &[PARTITIONED]);
    let mut relay = f.config().start();
    perform(&f, &[DETACHED, FILL_LATE, "DELETE FROM late", ATTACH, NEXT_ERA, WRITE]);
    if f.postgres.major_version() == 14 {
        relay.wait().exited(3);
        recover(&f, &f.config(), "Postgres 14 then leaves its rows out");
    }
    f.delivered();
}

#[test]
fn partition_that_came_and_went_unseen_under_leaf_names() {
    for removal in ["DROP TABLE late", "ALTER TABLE outbox DETACH PARTITION late"] {
        let f = Fixture::new();
        perform(&f, &[PARTITIONED, "CREATE PUBLICATION $P FOR TABLE outbox"]);
        deliver_and_stop(&f, &f.config());
        let add = "CREATE TABLE late PARTITION OF outbox FOR VALUES IN (2)";
        perform(&f, &[add, NEXT_ERA, WRITE, removal, "ALTER TABLE outbox ALTER era SET DEFAULT 1"]);
        assert_eq!(recover(&f, &f.config(), "looks like a partition")["from_log"], 20);
    }
}

#[test]
fn a_look_alike_table_under_a_publication_of_all_tables_is_not_ours() {
    let f = Fixture::new();
    perform(&f, &[PARTITIONED, "CREATE PUBLICATION $P FOR ALL TABLES"]);
    deliver_and_stop(&f, &f.config());
    perform(&f, &[DETACHED, FILL_LATE, WRITE]);
    let _relay = f.config().start();
    f.delivered().exactly_once();
}

const ROTATION: [&str; 7] = [
    "VACUUM FULL outbox",
    DETACHED,
    ATTACH,
    NEXT_ERA,
    "ALTER TABLE late RENAME TO current",
    "CREATE TABLE later PARTITION OF outbox FOR VALUES IN (3); ALTER TABLE outbox ALTER era SET DEFAULT 3",
    "ALTER TABLE outbox DETACH PARTITION early; DROP TABLE early",
];

#[test]
fn rotating_partitions_is_harmless() {
    harmless(&Postgres::shared(), &[PARTITIONED], &ROTATION);
}

#[test]
fn rotating_partitions_under_leaf_names_is_harmless() {
    harmless(&Postgres::shared(), &[PARTITIONED, "CREATE PUBLICATION $P FOR TABLE outbox"], &ROTATION);
}

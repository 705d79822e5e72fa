//! A `filter` means the values that it names, however they are spelled.

use outboxd_tests::Fixture;

const COLUMNS: &str = "CREATE TYPE mood AS ENUM ('good');
    ALTER TABLE outbox ADD tenant uuid, ADD code char(4), ADD rate numeric, ADD price numeric(6, 2),
        ADD level int, ADD live boolean, ADD mood mood";

#[test]
fn a_value_that_the_column_cannot_hold_is_refused() {
    let f = Fixture::new();
    f.db.execute(COLUMNS);
    for (filter, expected) in [
        ("published_at = 'NULL'", "write { null = true }"),
        ("tenant = 'acme'", "of type uuid"),
        ("level = 1.5", "of type integer"),
        ("mood = 'Good'", "of type mood"),
        ("code = 'ABCDE'", r#"stored as "ABCD""#),
        ("price = 1.005", r#"stored as "1.01""#),
    ] {
        let config = f.config().outbox(&format!("filter = {{ {filter} }}"));
        config.run(&["check"]).exited(1).says(expected);
    }
    f.config().outbox("filter = { published_at = 'NULL' }").run(&["run"]).exited(2).says("cannot hold");
    f.outboxd(&["init", "--filter", "tenant=acme"]).exited(2).says("of type uuid");
}

/// Sends one row through the backfill and one through the stream, each beside a row that `change` makes differ.
fn sends_only_the_matching_rows(filter: &str, defaults: &str, change: &str) {
    let f = Fixture::new();
    f.db.execute(&format!("{COLUMNS}; ALTER TABLE outbox {defaults}"));
    let insert = |key: &str| {
        let (column, value) = change.split_once('=').unwrap();
        f.db.execute(&format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, {column}) VALUES ('t', 'other', '{}', {value})",
            f.events()
        ));
        f.insert(key, "{}");
    };
    insert("backfilled");
    let _relay = f.config().outbox("pending = true").outbox(&format!("filter = {{ {filter} }}")).start();
    insert("streamed");
    f.wait_until_confirmed();
    assert_eq!(f.topics(), [f.events()], "nothing was sent");
    let mut keys: Vec<_> = f.records(2).iter().map(|record| record.key_text().to_owned()).collect();
    keys.sort();
    assert_eq!(keys, ["backfilled", "streamed"]);
}

#[test]
fn values_match_however_they_are_spelled() {
    sends_only_the_matching_rows(
        "tenant = 'AAAAAAAA-0000-0000-0000-00000000000B', code = 'ab', rate = 10.0, price = 1, level = '07', live = true",
        "ALTER tenant SET DEFAULT 'aaaaaaaa-0000-0000-0000-00000000000b', ALTER code SET DEFAULT 'ab',
         ALTER rate SET DEFAULT 10.000, ALTER price SET DEFAULT 1, ALTER level SET DEFAULT 7, ALTER live SET DEFAULT true",
        "rate = 100",
    );
}

#[test]
fn citext_matches_in_any_case() {
    sends_only_the_matching_rows(
        "kind = 'ORDER'",
        "ADD kind text; CREATE EXTENSION citext; ALTER TABLE outbox ALTER kind TYPE citext, ALTER kind SET DEFAULT 'Order'",
        "kind = 'refund'",
    );
}

#[test]
fn null_can_be_accepted_alone_or_among_values() {
    sends_only_the_matching_rows(
        "published_at = { null = true }, level = [1, { null = true }], code = ['ab', { null = true }]",
        "ALTER level SET DEFAULT 1",
        "published_at = now()",
    );
}

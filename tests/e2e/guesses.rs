//! Where `init` could guess wrongly, it asks or says what it did.

use outboxd_tests::Fixture;

use crate::init::written;

fn with(tables: &str) -> Fixture {
    let f = Fixture::empty();
    f.db.execute(tables);
    f
}

fn has_standard_table(f: &Fixture) -> bool {
    f.db.holds("to_regclass('outbox') IS NOT NULL")
}

#[test]
fn an_outbox_with_an_unusual_payload_column_is_found() {
    for payload in ["event_payload", "document"] {
        let f = with(&format!(
            r#"CREATE TABLE "Outbox" (id uuid PRIMARY KEY, topic text, headers jsonb, {payload} jsonb)"#
        ));
        f.outboxd(&["init"]).success();
        assert!(!has_standard_table(&f));
        assert!(written(&f).contains(&format!("value = \"{{{payload}}}\"")), "{}", written(&f));
    }
}

#[test]
fn no_table_is_created_unasked_beside_one_that_may_be_an_outbox() {
    for (name, columns) in [
        (r#""Outbox""#, "id int, topic text, blob text"),
        ("domain_events", "id int, event_type text, payload jsonb, published_at timestamptz"),
    ] {
        let f = with(&format!("CREATE TABLE {name} ({columns})"));
        f.outboxd(&["init"]).exited(2).says(&format!("public.{name} may be an outbox"));
        f.outboxd(&["init", "--table", "outbox"]).exited(2).says("--table public.outbox");
        assert!(!has_standard_table(&f));
        f.outboxd(&["init", "--table", "public.outbox"]).success().says(&format!("beside public.{name}"));
        assert!(has_standard_table(&f));
    }
    let f = with("CREATE TABLE orders (id int, status text, details jsonb, delivered_at timestamptz)");
    f.outboxd(&["init"]).success().says("Created table");
}

#[test]
fn a_suggested_condition_matches_the_rows_that_are_pending() {
    for (column, values, expected) in [
        ("text", "'FAILED', 'PENDING', 'PUBLISHED'", "status = 'PENDING'"),
        ("text DEFAULT 'QUEUED'", "'FAILED', 'QUEUED', 'SENT'", "status = 'QUEUED'"),
        ("text", "NULL, 'SENT'", "status IS NULL"),
        ("int DEFAULT 1", "-1, 1, 2", "status = 1"),
        ("boolean", "true, false", "status = false"),
    ] {
        let f = with(&format!(
            "CREATE TABLE outbox (id serial PRIMARY KEY, topic text DEFAULT 't', payload text, status {column});
             INSERT INTO outbox (status) SELECT unnest(ARRAY[{values}])"
        ));
        let output = f.outboxd(&["init"]).exited(2);
        let example = output.stderr.lines().find_map(|line| line.split_once("--pending ")).unwrap().1;
        assert_eq!(&example[1..example.len() - 1], expected);
        assert_eq!(f.db.count(&format!("outbox WHERE {expected}")), 1);
        f.outboxd(&["init", "--pending", "id < 0", "--after-publish", "keep"]).success().says("matches none");
    }
}

#[test]
fn null_keys_are_never_chosen_in_silence() {
    let table = |columns: &str| {
        with(&format!(
            r#"CREATE TABLE outbox (id serial PRIMARY KEY, topic text, payload jsonb, sent_at timestamptz, {columns});
               INSERT INTO outbox (topic, payload) VALUES ('t', '{{"order": "o1"}}')"#
        ))
    };
    let f = table("aggregate_id text GENERATED ALWAYS AS (payload ->> 'order') STORED");
    f.outboxd(&["init"]).exited(2).says("aggregate_id looks like the key, but it is generated");
    f.outboxd(&["init", "--key", "{payload.order}"]).success().says("key      o1");

    let f = table("partition_key text, aggregate_id text DEFAULT 'a'");
    f.outboxd(&["init"]).exited(2).says("--key '{aggregate_id}'");
    table("customer text").outboxd(&["init"]).success().says("No column looks like a key");
}

#[test]
fn an_id_that_repeats_and_a_payload_in_doubt_are_not_guessed() {
    let f = with(
        "CREATE TABLE outbox (tenant int, id int, topic text, message text, event jsonb, PRIMARY KEY (tenant, id))",
    );
    f.outboxd(&["init"]).exited(2).says("which of event, message is the payload?");
    f.outboxd(&["init", "--value", "{event}"]).success();
    assert!(written(&f).contains(r#"id = "{tenant}:{id}""#), "{}", written(&f));
}

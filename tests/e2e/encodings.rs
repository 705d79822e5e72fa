//! In any server encoding, text reaches Kafka as UTF-8, and a byte that has no such form stops one event.

use outboxd_connect::server_encoding;
use outboxd_decoder::Encoding;
use outboxd_tests::{Config, Fixture, block_on, eventually};

use crate::marking::MARK;

/// Gives the fixture's database another encoding, and the standard table.
fn in_encoding(name: &str) -> Fixture {
    let f = Fixture::empty();
    f.postgres.drop_database(&f.name);
    f.postgres
        .admin()
        .execute(&format!("CREATE DATABASE {} TEMPLATE template0 ENCODING '{name}' LOCALE 'C'", f.name));
    f.db.execute(include_str!("../../sql/outbox.sql"));
    f.db.execute("ALTER TABLE outbox ALTER payload TYPE text");
    f
}

/// `payload` is SQL, so that it can spell any byte.
fn insert(f: &Fixture, key: &str, payload: &str) -> String {
    f.db.value(&format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, event_type, payload) VALUES ('test', '{key}', '{}', {payload}) RETURNING id",
        f.events()
    ))
}

fn with_messages(f: &Fixture, config: Config, prefix: &str, more: &str) -> Config {
    config.with(&format!("[[outbox]]\nmessages = '{prefix}'\ntopic = '{}'\n{more}", f.events()))
}

fn values(f: &Fixture, count: usize) -> Vec<Vec<u8>> {
    let mut values: Vec<_> = f.records(count).into_iter().filter_map(|record| record.value).collect();
    values.sort();
    values
}

fn await_refused(f: &Fixture, count: u64) {
    f.db.wait_until(&format!(
        "SELECT count(*) = {count} FROM outboxd.parked WHERE cause = 'refused' AND reason ~ 'no UTF-8 form.*drop'"
    ));
}

#[test]
fn text_is_converted_as_postgres_converts_it_whatever_the_width_of_its_characters() {
    // Each has a character that the nearest encoding of the web or of glibc converts differently, or lacks.
    for (name, text) in [
        ("LATIN1", "é\u{80}ÿ"),
        ("KOI8U", "ї╝"),
        ("WIN1258", "a\u{301}₫"),
        ("EUC_KR", "한㉾"),
        ("EUC_CN", "汉・"),
        ("EUC_JP", "ｱ髙橋丂"),
        ("EUC_JIS_2004", "か\u{309A}𠮟"),
        ("EUC_TW", "臺乂"),
    ] {
        let f = in_encoding(name);
        let stored =
            f.db.value::<String>(&format!("SELECT {}", Encoding::select(&format!("'<{text}>'::text"))));
        let encoding = block_on(server_encoding(&f.db.session().client)).unwrap().unwrap();
        assert_eq!(
            String::from_utf8(encoding.selected(&stored).unwrap()).unwrap(),
            format!("<{text}>"),
            "{name}"
        );
    }
}

#[test]
fn rows_messages_and_names_are_converted_and_bytes_are_not() {
    let f = in_encoding("LATIN1");
    f.db.execute(
        r#"CREATE TABLE "boîte" ("clé" text PRIMARY KEY, "données" text, raw bytea DEFAULT '\xe9ff', "envoyé" boolean);
           CREATE PUBLICATION "publié" FOR TABLE "boîte";
           INSERT INTO "boîte" VALUES ('é1', 'rangée ' || chr(128))"#,
    );
    let config = f.config().set("postgres.publication", "publié").set("outbox.topic", f.events()).outbox(
        r#"table = '"boîte"'
           id = "{clé}"
           key = "{clé}"
           value = "{données}"
           headers = { raw = "{raw}" }
           pending = '"envoyé" IS NULL'
           after_publish = { set = '"envoyé" = true' }"#,
    );
    let config = with_messages(&f, with_messages(&f, config, "écrit", ""), "bytes", "");
    let binary = config.text().replace("messages = \"bytes\"", "messages = \"bytes\"\nbinary = true");
    let mut relay = config.start();
    f.db.execute(r#"INSERT INTO "boîte" VALUES ('é2', 'rangée'); SELECT pg_logical_emit_message(true, 'écrit', 'café')"#);
    assert_eq!(values(&f, 3), ["café", "rangée", "rangée \u{80}"].map(str::as_bytes));
    f.db.wait_until(r#"SELECT count("envoyé") = 2 FROM "boîte""#);
    let row = f.records(3).into_iter().find(|record| record.key.as_deref() == Some("é2".as_bytes())).unwrap();
    assert!(row.headers.contains(&("raw".into(), Some(b"\xe9\xff".into()))));

    // A message is stored as it came, so one that was taken for text can still be sent as bytes.
    f.db.execute(r"SELECT pg_logical_emit_message(true, 'bytes', '\xff00e9'::bytea)");
    await_refused(&f, 1);
    relay.stop();
    let config = Config::parse(&binary, &f.dir);
    let _relay = config.start();
    config.run(&["parked", "retry", "--all"]).success();
    assert_eq!(values(&f, 4)[3], b"\xff\0\xe9");
}

/// `bad` is SQL for text that the encoding can store, but not convert.
fn a_bad_byte_stops_only_its_event(encoding: &str, good: &str, bad: &str, delivery: &str) {
    let f = in_encoding(encoding);
    let config = with_messages(&f, f.config().set("delivery", delivery).outbox(MARK), "app", "");
    let write = |round: &str| {
        insert(&f, &format!("bad {round}"), bad);
        insert(&f, &format!("{good} {round}"), &format!("'{good}'"));
    };
    write("backfill");
    f.outboxd(&["init", "--config", "other.toml"]).success().says(good);
    assert!(config.run(&["check"]).stdout.contains("no UTF-8 form"));
    config.run(&["tail", "--limit", "2"]).success().says("no UTF-8 form").says(good);

    let mut relay = config.start();
    write("stream");
    f.db.execute(&format!(
        "SELECT pg_logical_emit_message(true, 'app', t) FROM unnest(ARRAY[{bad}, '{good}']) t"
    ));
    await_refused(&f, 3);
    assert_eq!(values(&f, 3), [good.as_bytes(); 3]);
    f.db.wait_until("SELECT every((published_at IS NULL) = (aggregate_id ~ '^bad')) FROM outbox");
    config.run(&["parked", "list"]).success();
    config.run(&["verify"]).success();
    config.run(&["verify", "--from-table"]).success();
    relay.stop();
    f.wait_until_slot_is_free();

    // First from the replay window's log, and then from the table alone.
    for (round, slots) in [("log", "$"), ("table", "(_replay)?$")] {
        write(round);
        f.db.execute(&format!(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name ~ '^{}{slots}'",
            f.name
        ));
        config.run(&["recover", "--yes"]);
        f.wait_until_slot_is_free();
    }
    await_refused(&f, 5);
    assert_eq!(values(&f, 5), [good.as_bytes(); 5]);
    config.run(&["replay", "--from-table", "--yes"]);
    assert_eq!(values(&f, 9), [good.as_bytes(); 9]);
}

#[test]
fn a_gap_in_win1252_stops_only_its_event() {
    // The two bytes are valid UTF-8, and must not pass for converted text.
    a_bad_byte_stops_only_its_event("WIN1252", "5 €", r"E'\xc3\x81'", "at-least-once");
}

#[test]
fn an_unassigned_character_in_euc_tw_stops_only_its_event() {
    a_bad_byte_stops_only_its_event("EUC_TW", "臺灣", r"E'\xfe\xfe'", "at-least-once");
}

#[test]
fn bytes_that_are_not_utf8_in_sql_ascii_stop_only_their_event() {
    a_bad_byte_stops_only_its_event("SQL_ASCII", "café", r"E'caf\xe9'", "exactly-once");
}

#[test]
fn an_event_can_be_parked_whatever_its_key_or_reason_holds() {
    let f = in_encoding("EUC_JP");
    f.db.execute("ALTER TABLE outbox ALTER id DROP DEFAULT, ALTER id TYPE text, ALTER id SET DEFAULT gen_random_uuid()");
    let _relay = f.config().outbox(MARK).set("outbox.topic", "{payload.topic}").start();
    let payload = format!(r#"{{"topic": "{}", "name": "髙橋"}}"#, f.events());
    f.db.execute(&format!(
        r#"INSERT INTO outbox (id, aggregate_type, aggregate_id, event_type, payload) VALUES
           (E'\xa9\xa1', 't', 'a', 't', '{payload}'), ('2', 't', 'b', 't', '{{"topic": "\ud83d\ude00"}}'),
           ('髙', 't', 'c', 't', '{payload}')"#
    ));
    assert_eq!(f.records(1)[0].value_text(), payload);
    eventually("two events to be parked", || f.db.count("outboxd.parked") == 2);
    f.db.wait_until("SELECT array_agg(aggregate_id) = '{c}' FROM outbox WHERE published_at IS NOT NULL");
}

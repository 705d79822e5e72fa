//! From an `[[outbox]]` section and a row to a record.

use std::path::Path;

use outboxd_config::Config;
use outboxd_router::{Column, Record, Router, Scratch, Unroutable};

const BOOL: u32 = 16;
const BYTEA: u32 = 17;
const INT: u32 = 20;
const TEXT: u32 = 25;
const FLOAT: u32 = 701;
const TEXTS: u32 = 1009;
const DATE: u32 = 1082;
const TIME: u32 = 1184;
const NUMERIC: u32 = 1700;
const JSONB: u32 = 3802;
const NULL: &str = "\0";

/// A column's name, type and value.
type Cell<'c> = (&'c str, u32, &'c str);
const ID: Cell = ("id", INT, "1");
const PAYLOAD: Cell = ("payload", TEXT, "p");

fn compile(settings: &str, cells: &[Cell]) -> Result<Router, String> {
    let topic = if settings.contains("topic =") { "" } else { "topic = 't'" };
    let text =
        format!("postgres.url = 'user=u'\nkafka.brokers = 'k'\n[[outbox]]\ntable = 'o'\n{topic}\n{settings}");
    let config = Config::parse(&text, Path::new("f")).map_err(|error| error.message)?;
    let columns: Vec<_> =
        cells.iter().map(|&(name, type_oid, _)| Column { name: name.into(), type_oid }).collect();
    config.outboxes[0].mapping.compile(&columns).map_err(|error| error.to_string())
}

fn route<T>(settings: &str, cells: &[Cell], read: impl Fn(Record) -> T) -> Result<Option<T>, Unroutable> {
    let row: Vec<_> = cells.iter().map(|(.., value)| (*value != NULL).then_some(value.as_bytes())).collect();
    Ok(compile(settings, cells).unwrap().route(&row, &mut Scratch::default())?.map(read))
}

fn text(bytes: Option<&[u8]>) -> String {
    bytes.map_or(NULL.into(), |bytes| String::from_utf8_lossy(bytes).into())
}

fn value(settings: &str, cells: &[Cell]) -> String {
    route(settings, cells, |record| text(record.value)).unwrap().unwrap()
}

fn headers(settings: &str, cells: &[Cell]) -> String {
    let list = |record: Record| -> Vec<_> {
        record.headers.iter().map(|(name, value)| format!("{name}={}", text(*value))).collect()
    };
    route(settings, &[&[ID, PAYLOAD], cells].concat(), list).unwrap().unwrap().join(" ")
}

#[test]
fn templates_and_filters() {
    let document = r#"{"s": "a\"\u00e9", "n": 1.50, "o": {"x.y": [7, null]}, "z": null, "d": 1, "d": 2}"#;
    for (template, type_oid, input, expected) in [
        ("{c}", BYTEA, r"\x6869", "hi"),
        ("{c}", TEXT, NULL, NULL),
        ("<{c}>{{}}", TEXT, NULL, "<>{}"),
        ("{ c | base64 }", BYTEA, r"\x00ff", "AP8="),
        ("{c|from_base64|hex}", TEXT, "AP\n8", "00ff"),
        (r#"{c|default("{""a""}")}"#, TEXT, NULL, r#"{"a"}"#),
        ("{gone?|default(x)}", TEXT, "", "x"),
        ("{c.s}", JSONB, document, "a\"é"),
        ("{c.s|json}", TEXT, document, r#""a\"\u00e9""#),
        ("{c.n}/{c.d}", JSONB, document, "1.50/2"),
        (r#"{c.o."x.y".0}"#, JSONB, document, "7"),
        ("{c.o|compact}", JSONB, document, r#"{"x.y":[7,null]}"#),
        ("{c.z}", JSONB, document, NULL),
        ("{c.no.such}", JSONB, document, NULL),
        ("{c.a}", BYTEA, r"\x7b2261223a2262227d", "b"),
        ("{c|json}", NUMERIC, "NaN", r#""NaN""#),
        ("{c|json}", TEXTS, r#"{a,"b \"c",NULL,"NULL",""}"#, r#"["a","b \"c",null,"NULL",""]"#),
        ("{c|expand}", TEXT, "{\"a\": 1} x", r#""{\"a\": 1} x""#),
        ("{c|rfc3339}", TIME, "2024-03-01 12:00:00.12+02", "2024-03-01T10:00:00.120000Z"),
        ("{c|rfc3339}", TIME, "9999-12-31 23:59:59+00", "9999-12-31T23:59:59.000000Z"),
        ("{c|rfc3339(0)}", INT, "1999", "1970-01-01T00:00:01Z"),
        ("{c|text|json}", INT, "1", r#""1""#),
        ("{c|connect_text}", NUMERIC, "-0.000000120", "-1.20E-7"),
        ("{c|epoch_millis}", TIME, "1969-12-31 23:59:59.9995", "-1"),
        ("{c|epoch_days}", DATE, "2024-03-01", "19783"),
        ("{c|connect_json}", TEXT, "😀\u{1f}", r#""\uD83D\uDE00\u001F""#),
        ("{c|connect_json}", NUMERIC, "1.28", r#""AIA=""#),
        ("{c|connect_json}", NUMERIC, "-1.28", r#""gA==""#),
        ("{c|connect_json}", NUMERIC, "-256", r#""/wA=""#),
        ("{c|connect_decimal}", NUMERIC, "0.00", r#"{"scale":0,"value":"AA=="}"#),
        ("{c|connect_text}", FLOAT, "1e+21", "1.0E21"),
        ("{c|connect_text}", FLOAT, "0.00012", "1.2E-4"),
        ("{c|connect_text}", FLOAT, "-0", "-0.0"),
    ] {
        assert_eq!(
            value(&format!("value = '{template}'"), &[("c", type_oid, input)]),
            expected,
            "{template}"
        );
    }
}

#[test]
fn an_envelope_keeps_its_order_and_every_digit() {
    let settings = "value = { z = '{j}', a = { v = 1, l = ['n{n}', '{b}'] }, gone = '{gone?}', t = '{t}' }";
    let number = "123456789012345678901234567890.10";
    let cells = [("j", JSONB, &*format!("[{number}]")), ("n", INT, "7"), ("b", BOOL, "t"), ("t", TEXT, NULL)];
    assert_eq!(
        value(settings, &cells),
        format!(r#"{{"z":[{number}],"a":{{"v":1,"l":["n7",true]}},"t":null}}"#)
    );
}

#[test]
fn blank_text_is_a_tombstone_but_empty_bytes_are_not() {
    let settings = "value = '{payload|json}'\ntombstone_if_empty = 'payload'";
    assert_eq!(value(settings, &[("payload", TEXT, " \n")]), NULL);
    assert_eq!(value(settings, &[("payload", BYTEA, NULL)]), NULL);
    assert_eq!(value(settings, &[("payload", BYTEA, r"\x")]), r#""""#);
}

#[test]
fn a_row_cannot_forge_headers() {
    let members =
        r#"{"id": "x", "\u0069d": "x", "Outboxd-Position": "x", "type": "x", "a": "\t", "n": 1, "z": null}"#;
    let settings = "headers = { type = 'real' }\nheaders_from = 'h'";
    assert_eq!(headers(settings, &[("h", TEXT, members)]), "id=1 type=real a=\t n=1 z=\0");
    let arrays = [("k", TEXTS, "{id,a,a}"), ("v", TEXTS, r#"{x,"b,c",NULL}"#)];
    assert_eq!(headers("headers_from = { names = 'k', values = 'v' }", &arrays), "id=1 a=b,c a=\0");
}

#[test]
fn configured_headers_keep_their_order_and_may_repeat() {
    let settings = "headers = [{ z = 1, a = '{n}' }, { z = 2, b = '{n|omit_null}', c = '{gone?}' }]";
    assert_eq!(headers(settings, &[("n", TEXT, NULL)]), "id=1 z=1 a=\0 z=2");
}

#[test]
fn the_trace_context_travels_by_default() {
    let object = ("headers", JSONB, r#"{"other": "x", "traceparent": "00-a", "tracestate": "k=v"}"#);
    let properties = ("tracingspancontext", TEXT, "#now\r\ntraceparent=00-a\r\ntracestate=k\\=v\r\n");
    let columns = [("TraceParent", TEXT, "00-a"), ("tracestate", TEXT, "k=v"), object];
    for cells in [&[object][..], &[properties], &columns] {
        assert_eq!(headers("", cells), "id=1 traceparent=00-a tracestate=k=v");
    }
    assert_eq!(
        headers("headers_from = 'headers'", &[object]),
        "id=1 other=x traceparent=00-a tracestate=k=v"
    );
    assert_eq!(headers("trace_from = []", &[object]), "id=1");
    assert_eq!(headers("", &[("headers", TEXT, "{ not JSON at all")]), "id=1");
}

#[test]
fn a_derived_id_ignores_the_marker_and_new_columns() {
    let id = |cells: &[Cell]| {
        route("after_publish = { set = 'sent = now()' }", cells, |record| text(Some(record.id)))
            .unwrap()
            .unwrap()
    };
    let original = id(&[PAYLOAD, ("at", TEXT, "1"), ("sent", TIME, NULL)]);
    assert_eq!(
        original, "5c8a70fb-ead5-8b56-8bb0-ffed24ec2a8a",
        "consumers deduplicate on it across releases"
    );
    assert_eq!(
        original,
        id(&[("at", TEXT, "1"), ("sent", TIME, "2024-03-01"), PAYLOAD, ("new", TEXT, NULL)])
    );
    assert_ne!(original, id(&[PAYLOAD, ("at", TEXT, "2"), ("sent", TIME, NULL)]));
}

#[test]
fn a_filter_passes_over_other_rows() {
    let passes = |kind, live| {
        let cells = [ID, PAYLOAD, ("kind", TEXT, kind), ("live", BOOL, live)];
        route("filter = { kind = ['a', 'b'], live = true }", &cells, |_| ()).unwrap().is_some()
    };
    assert_eq!(
        [passes("b", "t"), passes("c", "t"), passes("a", "f"), passes(NULL, "t")],
        [true, false, false, false]
    );
}

#[test]
fn an_unroutable_row_keeps_what_is_known_of_its_address() {
    let settings = "topic = '{t}'\nallowed_topics = ['a.*']\nkey = '{id}'\nvalue = '{payload.x}'";
    let fault =
        |topic| route(settings, &[ID, ("payload", TEXT, "secret"), ("t", TEXT, topic)], |_| ()).unwrap_err();
    let address = |reason: &str, topic: Option<&str>| Unroutable {
        reason: reason.into(),
        id: Some("1".into()),
        topic: topic.map(String::from),
        key: Some("1".into()),
    };
    assert_eq!(fault("a.b"), address(r#"value: column "payload" is not valid JSON"#, Some("a.b")));
    assert_eq!(fault("aXb"), address("topic: aXb is not in allowed_topics", None));
    assert_eq!(fault(NULL), address(r#"topic: column "t" is null"#, None));
    assert!(fault("a.b c").reason.starts_with("topic: the name is not legal"));
}

#[test]
fn mistakes_show_before_the_first_row() {
    for (settings, expected) in [
        ("key = '{nope}'", r#"`key` uses column "nope", which does not exist; the columns are id, payload"#),
        ("key = '{id.a}'", "cannot hold JSON"),
        ("key = '{id|from_base64}'", "type does not suit it"),
        ("key = '{id|upper}'", "unknown filter \"upper\"; the filters are base64,"),
        ("key = '{id'", "a placeholder is malformed"),
        ("id = 'id'", "is the same for every event"),
        ("topic = 'a b{id}'", "can never be legal"),
        ("allowed_topics = ['other']", "t is not in allowed_topics"),
        ("headers = { outboxd-position = 'x' }", "the relay's own"),
        ("headers_from = 'id'", "holds an object"),
        ("topic_rewrite = { pattern = '(a)', replacement = '{2}' }", "not a group of the pattern"),
        ("topic_rewrite = { pattern = 'a)(b', replacement = 'c' }", "not a valid regular expression"),
    ] {
        let error = compile(settings, &[ID, PAYLOAD]).unwrap_err();
        assert!(error.contains(expected), "{settings}: {error}");
    }
}

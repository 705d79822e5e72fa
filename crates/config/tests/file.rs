//! Loading the file, and what its errors say.

use std::path::Path;
use std::time::Duration;

use outboxd_config::{Config, Delivery, Error, SECTIONS, parse_duration};
use outboxd_connect::Secret;
use secrecy::ExposeSecret;

const MINIMAL: &str = r#"[postgres]
url = "postgres://app@db/shop"
[kafka]
brokers = "localhost:9092"
[[outbox]]
table = "outbox"
topic = "orders"
"#;
const PASSWORD: &str = "p\"a'ss\\${OTHER}#\nword";

fn parse(text: &str) -> Result<Config, Error> {
    Config::parse_with(text, Path::new("etc/outboxd.toml"), &|name| match name {
        "SECRET" => Some(PASSWORD.into()),
        "EMPTY" => Some(String::new()),
        _ => None,
    })
}

fn load(bytes: &[u8]) -> Result<Config, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Config::load(file.path())
}

fn manual(page: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page)).unwrap()
}

#[test]
fn defaults() {
    let config = parse(&format!("{MINIMAL}[http]")).unwrap();
    assert_eq!(config.delivery, Delivery::AtLeastOnce);
    assert_eq!(config.http.unwrap().listen.to_string(), "127.0.0.1:9464");
    assert_eq!((config.replay.window, config.replay.window_size), (Duration::from_hours(24), 1 << 30));
    assert!(config.parking.enabled && config.outboxes[0].pending.is_none());
    assert!(parse(MINIMAL).unwrap().http.is_none());
}

#[test]
fn any_password_passes_through_a_variable_and_stays_out_of_debug_output() {
    let properties =
        "[kafka.properties]\nsasl.password = '${SECRET}'\n'linger.ms' = 1_0\nx = '$${A}$$'\ny = true";
    let config = parse(&format!("{MINIMAL}{properties}")).unwrap();
    let found: Vec<_> =
        config.kafka.properties.iter().map(|(name, it)| (&**name, it.expose_secret())).collect();
    assert_eq!(found, [("linger.ms", "10"), ("sasl.password", PASSWORD), ("x", "${A}$$"), ("y", "true")]);
    assert!(!format!("{config:?}").contains("OTHER"));
}

#[test]
fn a_secret_file_is_found_beside_the_configuration() {
    let config = parse(&MINIMAL.replace("[kafka]", "[kafka]\ntoken_file = 'token'")).unwrap();
    assert!(matches!(config.kafka.token, Some(Secret::File(path)) if path == Path::new("etc/token")));
}

#[test]
fn errors_give_the_line_and_the_remedy() {
    for (from, to, expected) in [
        ("topic", "topc", ":7: unknown key `outbox.topc`; the nearest known key is `topic`"),
        ("[kafka]", "name = 'a'\n[kafka]", ":3: unknown key `postgres.name`; it belongs at the top"),
        (
            "[postgres]",
            "[database]",
            ":1: unknown key `database`; the known keys are name, delivery, postgres",
        ),
        ("[kafka]", "[kafka]\n'security.protocol' = 'ssl'", "goes under [kafka.properties]"),
        ("localhost:9092", "$BROKERS", ":4: `kafka.brokers` starts with $; write a variable as ${NAME}"),
        ("localhost:9092", "${EMPTY}", ":4: `kafka.brokers` is empty, since ${EMPTY} is"),
        ("localhost:9092", "SSL://a:1,kafka://b:1", "with nothing like kafka:// before it"),
        ("postgres://app@db/shop", "'postgres://app@db/shop'", ":2: `postgres.url` starts with a quote"),
        ("\"localhost:9092\"", "${BROKERS}", "(put a variable in quotes"),
        ("[kafka]", "password = \"a\\qb\"\n[kafka]", "(in single quotes, a backslash"),
        ("topic = \"orders\"", "", ":5: `outbox` needs `topic`"),
        ("localhost:9092", "${BROKERS}", ":4: `kafka.brokers` needs environment variable BROKERS"),
        ("\"orders\"", "“orders”", "(found U+201C; use plain quotes and spaces)"),
        ("[postgres]", "name = 'My-App'\n[postgres]", ":1: `name` must be at most 50 lowercase"),
        ("[kafka]", "[replay]\nwindow = 24\n[kafka]", ":4: `replay.window` is invalid: expected a duration"),
        (
            "[[outbox]]",
            "[[outbox]]\ntable = 'outbox'\ntopic = 'a'\n[[outbox]]",
            ":8: `outbox` repeats the table",
        ),
        (
            "table = \"outbox\"\ntopic = \"orders\"",
            "messages = 'm'\ntopic = '{content.t}'",
            "add allowed_topics",
        ),
        ("table = \"outbox\"", "messages = 'm'\npending = true", ":7: `outbox.pending` applies to a table"),
    ] {
        let error = parse(&MINIMAL.replace(from, to)).unwrap_err().to_string();
        assert!(error.starts_with("etc/outboxd.toml:") && error.contains(expected), "{error}");
    }
}

#[test]
fn errors_never_repeat_a_secret() {
    for line in [
        r#"url = "postgres://app:hunter2@db/shop"#,
        r#"url = postgres://app:hunter2@db/shop"#,
        r#"url = "postgres://app:hunter2@db:port/shop""#,
        r#"url = "postgres://app:hunter2/x@db/shop""#,
        r#"url = "password=a hunter2""#,
        r#"url = "postgres://app:${hunter2@db/shop""#,
        r#"url = ["hunter2"]"#,
        r#"pasword = "hunter2""#,
        "url = 'user=a'\nauto_recover = 'hunter2'",
    ] {
        let error = parse(&MINIMAL.replace(r#"url = "postgres://app@db/shop""#, line)).unwrap_err();
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
    }
}

#[test]
fn a_file_saved_on_windows_loads_or_is_explained() {
    let windows = format!("\u{feff}{}", MINIMAL.replace('\n', "\r\n"));
    assert_eq!(load(windows.as_bytes()).unwrap().kafka.brokers, "localhost:9092");
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(load(&utf16).unwrap_err().message.contains("save it as UTF-8"));
}

#[test]
fn init_is_suggested_only_where_no_file_is_known_to_be() {
    let folder = tempfile::tempdir().unwrap();
    let suggests_init = |name| Config::load(&folder.path().join(name)).unwrap_err().message.contains("init");
    // Like a folder that may not be entered, a loop of links hides whether the file exists.
    std::os::unix::fs::symlink("loop", folder.path().join("loop")).unwrap();
    assert!(suggests_init("absent.toml") && !suggests_init("loop/outboxd.toml"));
}

#[test]
fn size_and_nesting_are_limited() {
    assert!(load(&vec![b'#'; (1 << 20) + 1]).unwrap_err().message.contains("larger than 1 MiB"));
    for value in
        ["value = ".to_owned() + &"[".repeat(100_000), "value".to_owned() + &".a".repeat(100_000) + " = 1"]
    {
        assert!(parse(&format!("{MINIMAL}{value}")).unwrap_err().message.starts_with("invalid TOML"));
    }
}

#[test]
fn durations() {
    for (text, seconds) in [("7d", 604_800), ("90s", 90), ("1h 30m", 5400), ("2 weeks", 1_209_600), ("0", 0)]
    {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
    }
    for text in ["", "7", "-1h", "1 month", "7000000d", "soon"] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn the_manual_lists_exactly_the_keys() {
    let page = manual("configuration.md");
    for (heading, keys) in SECTIONS {
        let title = if heading.is_empty() { "## Top level\n".into() } else { format!("## `{heading}`\n") };
        let section = page.split(&title).nth(1).and_then(|rest| rest.split("\n## ").next()).expect(&title);
        let listed: Vec<_> =
            section.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect();
        assert_eq!(listed, keys);
    }
    let mapping = manual("mapping.md");
    for filter in outboxd_router::Template::filter_names() {
        assert!(mapping.contains(&format!("| `{filter}")), "{filter}");
    }
}

#[test]
fn the_manual_examples_load() {
    let pages = manual("configuration.md") + &manual("mapping.md");
    let examples: Vec<_> =
        pages.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(examples.len() > 5);
    for example in examples {
        let missing =
            ["[postgres]", "[[outbox]]", "topic ="].into_iter().find(|start| example.contains(start));
        let text = MINIMAL[..missing.map_or(MINIMAL.len(), |start| MINIMAL.find(start).unwrap())].to_owned()
            + example;
        let variable = |name: &str| (!name.starts_with("PG")).then(|| "user=app".into());
        Config::parse_with(&text, Path::new("example"), &variable).expect(example);
    }
}

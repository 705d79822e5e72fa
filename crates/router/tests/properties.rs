//! The JSON scanner against serde_json, and garbage against everything.

use outboxd_router::{Column, Content, HeadersFrom, Mapping, Scratch, Template};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

const TEXT: u32 = 25;

fn render(template: &str, value: &[u8]) -> Result<Option<Vec<u8>>, String> {
    let mapping =
        Mapping { value: Content::Template(template.parse().unwrap()), ..Mapping::new("t".parse().unwrap()) };
    let router = mapping.compile(&[Column { name: "c".into(), type_oid: TEXT }]).unwrap();
    let mut scratch = Scratch::default();
    let record = router.route(&[Some(value)], &mut scratch).map_err(|error| error.reason)?;
    Ok(record.unwrap().value.map(Vec::from))
}

fn parsed(template: &str, value: &str) -> Value {
    serde_json::from_slice(&render(template, value.as_bytes()).unwrap().unwrap()).unwrap()
}

fn json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        "(?s).{0,6}".prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec(("[ab\"é]", inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

/// Pieces of JSON, arrays, numbers and times, which random bytes would seldom form.
fn fragments() -> impl Strategy<Value = String> {
    r#"(\{|\}|\[|\]|,|:|"|"a"|"a":|\\|\\x|\\u00e9|\\ud83d|null|NULL|true|-|0|12|\.|e| |é|2024-03-01){0,9}"#
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_path_finds_what_a_parser_finds(document in json()) {
        let text = serde_json::to_string_pretty(&document).unwrap();
        prop_assert_eq!(&parsed("{c|compact}", &text), &document);
        for (template, pointer) in [("{c.a|json}", "/a"), ("{c.0.b|json}", "/0/b"), (r#"{c."""".1|json}"#, "/\"/1")] {
            prop_assert_eq!(&parsed(template, &text), document.pointer(pointer).unwrap_or(&Value::Null));
        }
    }

    #[test]
    fn strings_survive_quoting_and_unquoting(text in "(?s).{0,12}") {
        for template in ["{c|json}", "{c|connect_json}"] {
            prop_assert_eq!(parsed(template, &text), Value::from(text.as_str()));
            let array = [b"[", &render(template, text.as_bytes()).unwrap().unwrap()[..], b"]"].concat();
            prop_assert_eq!(render("{c.0}", &array).unwrap().unwrap(), text.as_bytes());
        }
    }

    #[test]
    fn the_scanner_accepts_exactly_json(texts in prop::collection::vec(fragments(), 8)) {
        for text in texts {
            let valid = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
            prop_assert_eq!(render("{c|compact}", text.as_bytes()).is_ok(), valid, "{}", text);
        }
    }

    #[test]
    fn garbage_gives_a_record_or_a_reason(text in fragments(), tail in prop::collection::vec(any::<u8>(), 0..2)) {
        let value = [text.as_bytes(), &tail].concat();
        let _ = text.parse::<Template>();
        let mut scratch = Scratch::default();
        for filter in Template::filter_names().filter(|name| *name != "default") {
            let template: Template = format!("{{c|{filter}}}").parse().unwrap();
            for type_oid in [16, 17, 20, 25, 701, 1009, 1184, 1231, 1700, 3802] {
                let mut mapping = Mapping::new("t".parse().unwrap());
                mapping.value = Content::Template(template.clone());
                mapping.trace_from = Some(vec!["c".into()]);
                mapping.headers_from = (filter == "hex").then(|| HeadersFrom::Object(Template::column("c")));
                let Ok(router) = mapping.compile(&[Column { name: "c".into(), type_oid }]) else { continue };
                match router.route(&[Some(&value)], &mut scratch) {
                    Ok(record) => prop_assert_eq!(record.unwrap().topic, "t"),
                    Err(error) => prop_assert_eq!(error.topic.as_deref(), Some("t")),
                }
            }
        }
    }
}

#[test]
fn nesting_past_the_limit_is_refused() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(render("{c|expand}", nested(1024).as_bytes()), Ok(Some(nested(1024).into())));
    let reason = render("{c|expand}", nested(1_000_000).as_bytes()).unwrap_err();
    assert_eq!(reason, r#"value: column "c" nests JSON more than 1024 levels deep"#);
}

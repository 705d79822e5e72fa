//! What is guessed of a sent marker, and what is asked instead.

use outboxd_init::{Answers, Column, Error, Flag, Table, guess};

const BOOL: u32 = 16;
const INT: u32 = 23;
const TEXT: u32 = 25;
const TIME: u32 = 1184;

fn column(name: &str, type_oid: u32) -> Column {
    Column { name: name.into(), sql: name.into(), type_oid, nullable: true, ..Column::default() }
}

fn holding(name: &str, type_oid: u32, values: &[&str]) -> Column {
    Column { present: values.iter().map(|value| value.to_string()).collect(), ..column(name, type_oid) }
}

/// The settings for a table with one row and these further columns, or the flags asked for.
fn outcome(columns: &[Column]) -> Result<String, Vec<Flag>> {
    let columns = [&["id", "topic", "payload"].map(|name| column(name, TEXT)), columns].concat();
    let samples = vec![vec![Some("a".into()); columns.len()]];
    match guess(&Table { name: "outbox".into(), columns, samples, ..Table::default() }, &Answers::new()) {
        Ok(section) => {
            let outbox: toml::Table = section.to_string().parse().unwrap();
            Ok(format!(
                "{} / {}",
                outbox["pending"].as_str().unwrap(),
                outbox["after_publish"]["set"].as_str().unwrap()
            ))
        }
        Err(Error::Unclear(questions)) => Err(questions.iter().map(|question| question.flag).collect()),
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn plain_markers_are_guessed() {
    let declared =
        Column { declared: vec!["NEW".into(), "DONE".into(), "FAILED".into()], ..column("status", TEXT) };
    for (columns, expected) in [
        (vec![column("ProcessedOnUtc", TIME)], "ProcessedOnUtc IS NULL / ProcessedOnUtc = now()"),
        (vec![column("is_sent", BOOL)], "is_sent IS NOT TRUE / is_sent = true"),
        (vec![holding("state", TEXT, &["sent"])], "state <> 'sent' / state = 'sent'"),
        (
            vec![declared, column("sent_at", TIME)],
            "status = 'NEW' AND sent_at IS NULL / status = 'DONE', sent_at = now()",
        ),
        (
            vec![column("processed_at", TIME), column("abandoned_at", TIME)],
            "processed_at IS NULL AND abandoned_at IS NULL / processed_at = now()",
        ),
    ] {
        assert_eq!(outcome(&columns).as_deref(), Ok(expected));
    }
}

#[test]
fn whatever_could_resend_history_is_asked() {
    let (pending, mark) = (Flag::Pending, Flag::AfterPublish);
    for (columns, expected) in [
        (vec![], vec![pending]),
        (vec![Column { nullable: false, ..column("SentTime", TIME) }], vec![pending]),
        (vec![Column { default: Some("now()".into()), ..column("published_at", TIME) }], vec![pending]),
        (vec![column("published_at", TIME), column("processed_at", TIME)], vec![pending, mark]),
        (vec![holding("status", INT, &["1", "2"]), column("processed_at", TIME)], vec![pending, mark]),
        (vec![holding("published", INT, &["0", "2"])], vec![pending, mark]),
        (vec![holding("status", TEXT, &["COMPLETED", "PUBLISHED"])], vec![pending, mark]),
        (vec![holding("status", TEXT, &["failed", "pending", "sent"])], vec![pending]),
        (vec![holding("status", TEXT, &["pending"])], vec![mark]),
        (vec![column("sent", BOOL), column("EnqueueTime", TIME)], vec![Flag::IgnoreDelay]),
    ] {
        assert_eq!(outcome(&columns), Err(expected), "{columns:?}");
    }
}

#[test]
fn odd_names_stay_names() {
    let odd = "a.${B}\"{\n";
    let columns = vec![
        Column { in_primary_key: true, ..column(odd, TEXT) },
        column("topic", TEXT),
        column("body", TEXT),
    ];
    let section =
        guess(&Table { name: "outbox".into(), columns, ..Table::default() }, &Answers::new()).unwrap();
    let text = format!("postgres.url = 'user=u'\nkafka.brokers = 'k'\n[[outbox]]\n{section}");
    let config = outboxd_config::Config::parse(&text, "f".as_ref()).unwrap();
    let outboxd_router::Id::Template(id) = &config.outboxes[0].mapping.id else { panic!("{text}") };
    assert_eq!(id.columns().collect::<Vec<_>>(), [odd]);
}

//! Events with no table: `pg_logical_emit_message`.

use outboxd_tests::{Config, Fixture};

use crate::parking::{NONE_PARKED, in_both_modes};

fn emit(transactional: bool, prefix: &str, topic: &str, id: &str) -> String {
    let content = format!(r#"{{"id": "{id}", "topic": "{topic}", "key": "k", "data": {{"n": 1.50}}}}"#);
    format!("SELECT pg_logical_emit_message({transactional}, '{prefix}', '{content}');")
}

fn with_messages(f: &Fixture, config: Config) -> Config {
    config.with(&format!(
        r#"[[outbox]]
           messages = "orders"
           id = "{{content.id}}"
           topic = "{{content.topic}}"
           allowed_topics = "{}"
           key = "{{content.key}}"
           value = "{{content.data}}""#,
        f.events()
    ))
}

fn ids(f: &Fixture, count: usize) -> Vec<String> {
    f.records(count).iter().map(|record| record.id().to_owned()).collect()
}

#[test]
fn committed_messages_with_the_prefix_are_sent_in_order_with_rows_and_no_others() {
    in_both_modes(|f, config| {
        let (config, topic) = (with_messages(f, config), f.events());
        let mut relay = config.start();
        f.db.execute(&emit(true, "orders", &topic, "first"));
        f.db.execute(&format!("BEGIN; {} ROLLBACK", emit(true, "orders", &topic, "rolled back")));
        f.db.execute(&emit(false, "orders", &topic, "not transactional"));
        f.db.execute(&emit(true, "others", &topic, "another prefix"));
        let row = f.insert("k", "{}");
        relay.stop();
        f.db.execute(&emit(true, "orders", &topic, "last"));
        let _relay = config.start();
        f.wait_until_confirmed();
        assert_eq!(ids(f, 3), ["first", &row, "last"]);
        assert_eq!(f.records(3)[0].value_text(), r#"{"n": 1.50}"#);
    });
}

#[test]
fn without_the_opt_in_no_message_is_sent() {
    let f = Fixture::new();
    let _relay = f.config().start();
    f.db.execute(&emit(true, "orders", &f.events(), "unwanted"));
    let row = f.insert("k", "{}");
    assert_eq!(ids(&f, 1), [row]);
}

#[test]
fn with_no_table_at_all_a_bad_message_is_parked_whole() {
    let f = Fixture::empty();
    let config = with_messages(&f, f.config().unset("outbox"));
    let _relay = config.start();
    f.db.execute(r"SELECT pg_logical_emit_message(true, 'orders', '\x00ff'::bytea)");
    f.db.execute(&emit(true, "orders", &f.topic("forbidden"), "stray"));
    f.db.execute(&emit(true, "orders", &f.events(), "behind"));
    f.wait_until_confirmed();
    assert_eq!(config.json(&["parked", "show", "--number", "1"])["row"]["content"]["base64"], "AP8=");
    config.run(&["parked", "show", "stray"]).success().says("allowed_topics");
    config.run(&["parked", "drop", "stray", "--number", "1", "--reason", "test", "--yes"]).success();
    assert_eq!(ids(&f, 1), ["behind"]);
    f.db.wait_until(NONE_PARKED);
    assert_eq!(f.topics(), [f.events()]);
}

#[test]
fn the_documented_revoke_keeps_other_roles_from_emitting() {
    let f = Fixture::empty();
    let manual = include_str!("../../docs/replace-poller.md");
    let revoke = manual.split("```").find(|block| block.contains("REVOKE EXECUTE")).unwrap();
    let (app, stranger) = (format!("{}_app", f.name), format!("{}_stranger", f.name));
    f.db.execute(&format!("CREATE ROLE {app}; CREATE ROLE {stranger}"));
    f.db.execute(&revoke.trim_start_matches("sql").replace("orders_app", &app));
    for content in ["'x'::text", "'x'::bytea"] {
        let emit = |role| {
            format!("SET LOCAL ROLE {role}; SELECT pg_logical_emit_message(true, 'orders', {content})")
        };
        f.db.execute(&emit(&app));
        assert_eq!(f.db.try_execute(&emit(&stranger)).unwrap_err().code().unwrap().code(), "42501");
    }
}

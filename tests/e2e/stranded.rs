//! A row that was never sent is never pruned, and does not stay in the table in silence.

use outboxd_tests::{Config, Fixture, eventually};

use crate::pruning::{PRUNE, await_pruning_of_a_new_row};

const UNPUBLISHED: &str = "published_at IS NULL";
const DUE: &str = "published_at IS NULL AND available_at <= now()";
const SET: &str = r#"{ set = "published_at = now()" }"#;
const STRANDED: &str = "the relay will never send";

/// On its own server, since other tests' transactions would blur which rows came before the first start.
fn with_a_row_due_tomorrow() -> Fixture {
    let f = Fixture::with_own_postgres();
    f.db.execute("ALTER TABLE outbox ADD available_at timestamptz NOT NULL DEFAULT now()");
    f.insert("due", "{}");
    f.insert("later", "{}");
    f.db.execute("UPDATE outbox SET available_at = now() + '1 day' WHERE aggregate_id = 'later'");
    f
}

fn config(f: &Fixture, pending: &str, after_publish: &str) -> Config {
    f.config().set("outbox.pending", pending).outbox(&format!("after_publish = {after_publish}"))
}

/// Sets the pipeline up with a `pending` that picks what [`DUE`] picks now.
fn start_without_the_later_row(f: &Fixture, after_publish: &str) {
    let mut relay = config(
        f,
        &DUE.replace("now()", &format!("'{}'", f.db.value::<String>("SELECT now()"))),
        after_publish,
    )
    .start();
    f.records(1);
    relay.stop();
}

/// Version 0.1 kept no record of a table's start.
fn as_if_set_up_by_the_first_version(f: &Fixture) {
    f.db.execute(
        "DO $$ BEGIN UPDATE outboxd.pipeline SET table_starts = NULL; EXCEPTION WHEN undefined_column THEN END $$",
    );
}

fn has_row(f: &Fixture, key: &str) -> bool {
    f.db.count(&format!("outbox WHERE aggregate_id = '{key}'")) == 1
}

/// Waits for a whole pass. Where marking deletes new rows, only one that the old relay has sent can show it.
fn await_a_pass(f: &Fixture, after_publish: &str) {
    if after_publish != "'delete'" {
        return await_pruning_of_a_new_row(f);
    }
    eventually("history to be pruned", || !has_row(f, "history"));
}

#[test]
fn a_pending_that_depends_on_the_clock_is_refused() {
    let f = Fixture::new();
    f.db.execute(
        r#"CREATE FUNCTION inlined(timestamptz) RETURNS boolean LANGUAGE sql STABLE AS 'SELECT $1 < now()';
           CREATE FUNCTION "Hidden"(timestamptz) RETURNS boolean LANGUAGE plpgsql STABLE AS 'BEGIN RETURN $1 < now(); END';
           CREATE TABLE cursor ("now(" timestamptz)"#,
    );
    let check = |pending: &str| f.config().set("outbox.pending", pending).run(&["check"]);
    for (pending, culprit) in [
        ("created_at <= now()", "now()"),
        ("created_at < clock_timestamp()", "clock_timestamp()"),
        ("created_at::date <= current_date", "CURRENT_DATE"),
        ("age(created_at) > '1 min'", "CURRENT_DATE"),
        ("created_at <= 'now'", "'now'"),
        ("created_at <= (SELECT localtimestamp(0))", "LOCALTIMESTAMP"),
        ("inlined(created_at)", "now()"),
        (r#""Hidden"(created_at)"#, "Hidden()"),
    ] {
        check(pending).exited(1).says(&format!("uses {culprit}, so it can change with the clock"));
    }
    check(
        r#"event_type IN ('now', 'now()') AND created_at::date > '2020-01-01' AND concat(id) <> ''
           AND date_trunc('day', created_at) > (SELECT max("now(") FROM cursor)"#,
    )
    .success();
    f.config().set("outbox.pending", "created_at <= now()").run(&["run"]).exited(2).says("the clock");
    f.outboxd(&["init", "--pending", "created_at <= now()"]).exited(2).says("the clock");
}

fn a_row_that_the_first_version_left_behind_is_kept_and_can_be_sent(after_publish: &str) {
    let f = with_a_row_due_tomorrow();
    crate::pruning::add_history(&f, 1);
    start_without_the_later_row(&f, after_publish);
    as_if_set_up_by_the_first_version(&f);

    let mut relay = config(&f, DUE, after_publish).outbox(PRUNE).start();
    relay.wait_until("the alarm", |relay| {
        assert!(has_row(&f, "later"), "the unsent row has been pruned");
        (relay.logged("change with the clock") > 0).then_some(())
    });
    f.insert("streamed", "{}");
    f.records(2);
    relay.stop();

    let config = config(&f, UNPUBLISHED, after_publish).outbox(PRUNE);
    let mut relay = config.start();
    await_a_pass(&f, after_publish);
    // With a marker, a sweep sends it.
    if after_publish == "'keep'" {
        assert!(has_row(&f, "later"));
        relay.wait_for_log(STRANDED);
        config.run(&["verify", "--from-table", "--repair", "--where", UNPUBLISHED, "--yes"]);
    }
    eventually("the row to be sent", || f.records(3).iter().any(|record| record.key_text() == "later"));
}

#[test]
fn a_row_left_behind_survives_keep() {
    a_row_that_the_first_version_left_behind_is_kept_and_can_be_sent("'keep'");
}

#[test]
fn a_row_left_behind_survives_set() {
    a_row_that_the_first_version_left_behind_is_kept_and_can_be_sent(SET);
}

#[test]
fn a_row_left_behind_survives_delete() {
    a_row_that_the_first_version_left_behind_is_kept_and_can_be_sent("'delete'");
}

#[test]
fn a_kept_row_that_a_wider_pending_picks_is_not_pruned() {
    let f = with_a_row_due_tomorrow();
    start_without_the_later_row(&f, "'keep'");
    let mut relay = config(&f, "true", "'keep'").outbox(PRUNE).start();
    await_pruning_of_a_new_row(&f);
    assert!(has_row(&f, "later"));
    relay.wait_for_log(STRANDED);

    // An update makes it look as new as a streamed row.
    f.db.execute("UPDATE outbox SET available_at = now()");
    await_pruning_of_a_new_row(&f);
    assert!(has_row(&f, "later"));
}

#[test]
fn a_row_that_a_narrower_filter_left_out_is_not_pruned() {
    let f = Fixture::new();
    let filtering =
        |keys: &str| f.config().outbox(PRUNE).outbox(&format!("filter = {{ aggregate_id = {keys} }}"));
    let mut relay = filtering("'witness'").start();
    f.insert("left out", "{}");
    f.wait_until_confirmed();
    relay.stop();
    let _relay = filtering("['witness', 'left out']").start();
    await_pruning_of_a_new_row(&f);
    assert!(has_row(&f, "left out"));
}

#[test]
fn a_row_that_is_set_back_to_pending_raises_the_alarm_until_it_is_marked_and_parked_or_dropped_ones_do_not() {
    let f = Fixture::with_own_postgres();
    // The subquery keeps a sweep from sending such a row.
    let config = config(&f, "published_at IS NULL AND (SELECT true)", SET);
    let mut relay = config.start();
    f.insert_for("no such topic!", "parked", "{}");
    let dropped = f.insert_for("no such topic!", "dropped", "{}");
    f.insert("again", "{}");
    f.wait_until_confirmed();
    config.run(&["parked", "drop", &dropped, "--reason", "test", "--yes"]).success();
    f.db.execute("UPDATE outbox SET published_at = NULL");

    eventually("the alarm", || {
        f.db.execute(crate::pruning::NOISE);
        relay.logged(STRANDED) > 0
    });
    eventually("check to show it", || {
        config.run(&["check"]).stdout.contains("UPDATE public.outbox SET published_at")
    });
    f.db.execute("UPDATE outbox SET published_at = now() WHERE aggregate_id = 'again'");
    relay.wait_for_log("the alarm has cleared");
}

//! How the old relay tells a sent row from a pending one.
//!
//! A wrong guess here resends history or drops events, so anything short of plain becomes a question.

use outboxd_connect::quote_literal;
use outboxd_router::Kind;

use super::Guess;
use crate::{Column, Flag, Value};

const PENDING: &[&str] =
    &["pending", "new", "unsent", "unpublished", "unprocessed", "created", "ready", "waiting", "scheduled"];
const SENT: &[&str] = &[
    "sent",
    "published",
    "processed",
    "completed",
    "dispatched",
    "delivered",
    "relayed",
    "acked",
    "succeeded",
    "done",
];
const TIME_SUFFIXES: &[&str] = &["", "at", "on", "date", "time", "timestamp", "atutc", "onutc", "utc"];

/// Whether to read the column's distinct values.
pub(crate) fn may_be_status(column: &Column) -> bool {
    is_status(column) || (is_flag(column) && column.kind() != Kind::Boolean)
}

fn is_status(column: &Column) -> bool {
    let word = column.word();
    let named = word == "statusname" || word.ends_with("status") || word == "state";
    named && matches!(column.kind(), Kind::Text | Kind::Integer | Kind::Boolean)
}

fn is_flag(column: &Column) -> bool {
    matches!(column.kind(), Kind::Boolean | Kind::Integer)
        && SENT.contains(&column.word().trim_start_matches("is"))
}

/// A column that is NOT NULL or has a default holds a time from the start, so it marks nothing.
fn is_sent_time(column: &Column) -> bool {
    let word = column.word().replace("completion", "completed");
    let named =
        SENT.iter().any(|sent| word.strip_prefix(sent).is_some_and(|rest| TIME_SUFFIXES.contains(&rest)));
    named && column.kind() == Kind::Timestamp && column.nullable && column.default.is_none()
}

/// What one column says: the condition for a pending row, and the assignment for a sent one.
/// `None` where that cannot be told.
struct Reading {
    pending: Option<String>,
    set: Option<String>,
}

fn read(column: &Column) -> Reading {
    let name = &column.sql;
    let plain = |pending, sent| Reading { pending: Some(pending), set: Some(format!("{name} = {sent}")) };
    match column.kind() {
        Kind::Timestamp => plain(format!("{name} IS NULL"), "now()"),
        Kind::Boolean if is_flag(column) && column.nullable => plain(format!("{name} IS NOT TRUE"), "true"),
        Kind::Boolean if is_flag(column) => plain(format!("NOT {name}"), "true"),
        Kind::Integer
            if is_flag(column) && column.present.iter().all(|value| value == "0" || value == "1") =>
        {
            plain(format!("{name} = 0"), "1")
        }
        Kind::Text => read_status(column),
        _ => Reading { pending: None, set: None },
    }
}

fn read_status(column: &Column) -> Reading {
    let default = column.constant_default();
    let mut known: Vec<&String> = column.present.iter().chain(&column.declared).chain(&default).collect();
    known.sort();
    known.dedup();
    let among = |words: &[&str], value: &str| words.contains(&value.trim_end().to_lowercase().as_str());
    let meaning =
        |words| known.iter().filter(|it| among(words, it)).map(|it| quote_literal(it)).collect::<Vec<_>>();
    let (pending, sent) = (meaning(PENDING), meaning(SENT));
    // With two words for sent, such as PUBLISHED and COMPLETED, one of them means something else.
    let clear = sent.len() <= 1 && column.present.iter().all(|it| among(PENDING, it) || among(SENT, it));
    let name = &column.sql;
    Reading {
        pending: match (pending.as_slice(), sent.as_slice()) {
            _ if !clear => None,
            ([], [sent]) => Some(format!("{name} <> {sent}")),
            ([], _) => None,
            ([only], _) => Some(format!("{name} = {only}")),
            (several, _) => Some(format!("{name} IN ({})", several.join(", "))),
        },
        set: <[_; 1]>::try_from(sent).ok().map(|[sent]| format!("{name} = {sent}")),
    }
}

impl Guess<'_> {
    pub(super) fn marker(&mut self) {
        let columns = &self.table.columns;
        let times: Vec<_> = columns.iter().filter(|column| is_sent_time(column)).collect();
        let states: Vec<_> = columns.iter().filter(|column| is_status(column) || is_flag(column)).collect();
        if let Some(time) = times.first() {
            self.section.suggest_pruning(&time.name);
        }
        let markers = [states.as_slice(), times.as_slice()].concat();
        let Some(first) = markers.first() else { return self.no_marker() };
        let rivals = times.len() > 1 || states.len() > 1;
        let readings: Vec<_> = markers.iter().map(|column| read(column)).collect();
        let all = |part: fn(&Reading) -> Option<String>| {
            readings.iter().map(part).collect::<Option<Vec<_>>>().filter(|_| !rivals)
        };
        let evidence = markers.iter().map(|column| match column.present.as_slice() {
            [] => column.sql.clone(),
            values => format!("{} (holding {})", column.sql, values.join(", ")),
        });
        let evidence = evidence.collect::<Vec<_>>().join(" and ");
        let example = |text, number| if first.kind() == Kind::Text { text } else { number };

        match all(|reading| reading.pending.clone()) {
            Some(mut conditions) => {
                conditions.extend(
                    self.table.find(&["abandonedat"]).map(|column| format!("{} IS NULL", column.sql)),
                );
                self.pending(conditions.join(" AND "));
            }
            None => {
                let fallback = format!("{} = {}", first.sql, example("'pending'", "0"));
                let text =
                    format!("the meaning of {evidence} is not clear: which rows are still to be sent?");
                self.ask(Flag::Pending, text, readings[0].pending.clone().unwrap_or(fallback));
            }
        }
        match all(|reading| reading.set.clone()) {
            Some(assignments) => self.mark(assignments.join(", ")),
            None => {
                let fallback = format!("{} = {}", first.sql, example("'sent'", "2"));
                let text = format!(
                    "{evidence} does not show how a sent row is marked: what is set (or keep, or delete)?"
                );
                self.ask(Flag::AfterPublish, text, readings[0].set.clone().unwrap_or(fallback));
            }
        }
    }

    pub(super) fn pending(&mut self, condition: String) {
        self.template("pending", condition, "guessed: the existing rows that the first start publishes");
    }

    pub(super) fn mark(&mut self, assignments: String) {
        let set = Value::table([("set", Value::text(assignments))]);
        self.set("after_publish", set, "keeps the marker true, so that a poller can take over again");
    }

    fn no_marker(&mut self) {
        self.section.suggest(
            "after_publish",
            Value::text("delete"),
            "if the old relay deletes what it sends",
        );
        if self.table.samples.is_empty() {
            let comment = "no sent marker found: set this if the first start finds rows";
            self.section.suggest("pending", Value::text("true"), comment);
        } else {
            let text =
                "the table has rows but no sent marker: which are still to be sent (true: all, false: none)?";
            self.ask(Flag::Pending, text, "false");
        }
    }
}

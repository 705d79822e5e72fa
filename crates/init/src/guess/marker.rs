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

/// Whether the column says by its name that a row has been sent.
pub(super) fn marks_sending(column: &Column) -> bool {
    is_sent_time(column) || is_flag(column)
}

pub(super) fn is_status(column: &Column) -> bool {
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
            let pending = (!column.holds_null).then(|| format!("{name} = 0"));
            Reading { pending, set: Some(format!("{name} = 1")) }
        }
        Kind::Text => read_status(column),
        _ => Reading { pending: None, set: None },
    }
}

fn among(words: &[&str], value: &str) -> bool {
    words.contains(&value.trim_end().to_lowercase().as_str())
}

/// The values that the table holds, or that its definition names.
fn known_values(column: &Column) -> Vec<String> {
    let mut known = [column.present.as_slice(), &column.declared].concat();
    known.extend(column.constant_default());
    known.sort();
    known.dedup();
    known
}

fn read_status(column: &Column) -> Reading {
    let known = known_values(column);
    let meaning =
        |words| known.iter().filter(|it| among(words, it)).map(|it| quote_literal(it)).collect::<Vec<_>>();
    let (pending, sent) = (meaning(PENDING), meaning(SENT));
    // With two words for sent, such as PUBLISHED and COMPLETED, one of them means something else.
    let clear = sent.len() <= 1
        && !column.holds_null
        && column.present.iter().all(|it| among(PENDING, it) || among(SENT, it));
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

/// A condition to show in a question. People copy examples, so it is made from the values that rows hold.
fn pending_example(column: &Column) -> String {
    let (name, default) = (&column.sql, column.constant_default());
    let held = if column.present.is_empty() { known_values(column) } else { column.present.clone() };
    let likeliest = held.iter().find(|value| among(PENDING, value));
    let likeliest = likeliest.or(held.iter().find(|value| Some(*value) == default.as_ref()));
    match likeliest {
        None if column.holds_null => format!("{name} IS NULL"),
        _ => match likeliest.or(held.iter().find(|value| !among(SENT, value))).or(held.first()) {
            Some(value) => format!("{name} = {}", constant(column, value)),
            None => "true".into(),
        },
    }
}

/// An assignment to show in a question, with a value that the column already knows if one fits.
fn set_example(column: &Column) -> String {
    let known = known_values(column);
    let is_upper_case = !known.is_empty() && known.iter().all(|value| *value == value.to_uppercase());
    let value = match column.kind() {
        Kind::Boolean => "true",
        Kind::Integer => "2",
        _ => known
            .iter()
            .find(|value| among(SENT, value))
            .map_or(if is_upper_case { "SENT" } else { "sent" }, |it| it),
    };
    format!("{} = {}", column.sql, constant(column, value))
}

fn constant(column: &Column, value: &str) -> String {
    if column.kind() == Kind::Text { quote_literal(value) } else { value.into() }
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
            values if column.holds_null => format!("{} (holding {} and NULL)", column.sql, values.join(", ")),
            values => format!("{} (holding {})", column.sql, values.join(", ")),
        });
        let evidence = evidence.collect::<Vec<_>>().join(" and ");

        match all(|reading| reading.pending.clone()) {
            Some(mut conditions) => {
                conditions.extend(
                    self.table.find(&["abandonedat"]).map(|column| format!("{} IS NULL", column.sql)),
                );
                self.pending(conditions.join(" AND "));
            }
            None => {
                let text =
                    format!("the meaning of {evidence} is not clear: which rows are still to be sent?");
                self.ask(
                    Flag::Pending,
                    text,
                    readings[0].pending.clone().unwrap_or_else(|| pending_example(first)),
                );
            }
        }
        match all(|reading| reading.set.clone()) {
            Some(assignments) => self.mark(assignments.join(", ")),
            None => {
                let text = format!(
                    "{evidence} does not show how a sent row is marked: what is set (or keep, or delete)?"
                );
                self.ask(
                    Flag::AfterPublish,
                    text,
                    readings[0].set.clone().unwrap_or_else(|| set_example(first)),
                );
            }
        }
    }

    pub(super) fn pending(&mut self, condition: String) {
        self.template("pending", condition, "guessed: the rows that are still to be sent");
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

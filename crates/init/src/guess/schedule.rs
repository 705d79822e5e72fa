//! The column that says when a row is due.

use std::sync::LazyLock;

use outboxd_router::Kind;
use regex::Regex;

use super::Guess;
use crate::{Answers, Column, Flag, Value};

/// These can mean nothing else.
const SCHEDULES: &[&str] = &[
    "deliverat",
    "scheduledat",
    "scheduledfor",
    "availableat",
    "availableon",
    "sendat",
    "publishat",
    "notbefore",
    "sendafter",
    "deliverafter",
    "publishafter",
    "delayuntil",
];
/// These may also be the application's own data, or part of a poller's retries.
const PERHAPS: &[&str] = &["enqueuetime", "processafter", "visibleat", "dueat", "runat"];

impl Guess<'_> {
    /// Call it once the marker is settled. It takes a test of the time out of the answer for `pending`.
    pub(super) fn schedule(&mut self, answers: &mut Answers) {
        let table = self.table;
        let is_time = |column: &&Column| matches!(column.kind(), Kind::Timestamp | Kind::Date);
        let compared = answers.get(&Flag::Pending).and_then(|pending| split(pending, &table.columns));
        let named = || table.find(SCHEDULES).or(table.find(PERHAPS)).filter(is_time);
        let Some(column) = compared.as_ref().map(|it| it.column).or_else(named) else { return };

        let marks =
            answers.get(&Flag::AfterPublish).map_or(self.section.has("after_publish"), |it| it != "keep");
        let may_mark = marks || self.questions.iter().any(|question| question.flag == Flag::AfterPublish);
        if compared.is_none()
            && answers.get(&Flag::Pending).is_some_and(|it| it.trim().eq_ignore_ascii_case("false"))
        {
            // The user wants every row sent at its insert, and none of those that are there.
            return self.section.suggest(
                "deliver_at",
                Value::text(&column.name),
                "with a `pending`, a row waits until then",
            );
        }
        let mut waits = answers.get(&Flag::DeliverAt).is_some_and(|it| *it == column.name);
        if answers.contains_key(&Flag::IgnoreDelay) || answers.contains_key(&Flag::DeliverAt) {
            // The user has decided.
        } else if !may_mark || !table.columns.iter().any(|column| column.in_primary_key) {
            let text = format!(
                "{} looks like a delivery time, but without a primary key and a marker for sent rows outboxd sends \
                 each row when it commits: is that acceptable?",
                column.sql
            );
            self.ask(Flag::IgnoreDelay, text, "yes");
        } else if SCHEDULES.contains(&column.word().as_str()) {
            self.set("deliver_at", Value::text(&column.name), "a row waits until this time");
            waits = true;
        } else {
            let text = format!(
                "{} may say when a row is to be sent, or only when a failed one is tried again, which outboxd does by \
                 itself: which column do rows wait for (or none)?",
                column.sql
            );
            self.ask(Flag::DeliverAt, text, &column.name);
        }
        if let Some(Split { rest, takes_null, .. }) = compared {
            let is_set =
                (waits && column.nullable && !takes_null).then(|| format!(" AND {} IS NOT NULL", column.sql));
            answers.insert(Flag::Pending, rest + &is_set.unwrap_or_default());
        }
    }
}

/// A poller's WHERE, without its comparison of a column with the present time.
struct Split<'t> {
    column: &'t Column,
    /// The poller also sent the rows in which that column is NULL.
    takes_null: bool,
    rest: String,
}

fn split<'t>(condition: &str, columns: &'t [Column]) -> Option<Split<'t>> {
    static TESTS: LazyLock<[Regex; 2]> = LazyLock::new(|| {
        let (name, now) = (
            r#"(?:\w+\.)?(\w+|"[^"]+")"#,
            r"(?:now\(\)|current_timestamp|(?:clock|statement)_timestamp\(\))",
        );
        let come = format!(r"(?:{name}\s*<=?\s*{now}|{now}\s*>=?\s*{name})");
        let or_null = format!(r"{name}\s+IS\s+NULL\s+OR\s+{come}|{come}\s+OR\s+{name}\s+IS\s+NULL");
        [come, or_null]
            .map(|test| Regex::new(&format!(r"(?i)^\(?\s*(?:{test})\s*\)?$")).expect("a valid pattern"))
    });
    let mut terms = conjuncts(condition)?;
    let (index, column, takes_null) = terms.iter().enumerate().find_map(|(index, term)| {
        let (form, found) =
            TESTS.iter().enumerate().find_map(|(form, test)| Some((form, test.captures(term)?)))?;
        let names: Vec<_> = found.iter().skip(1).flatten().map(|name| name.as_str()).collect();
        let is_named = |it: &&Column| {
            names.iter().all(|name| name.trim_matches('"') == it.name || name.to_lowercase() == it.name)
        };
        Some((index, columns.iter().find(is_named)?, form == 1))
    })?;
    terms.remove(index);
    (!terms.is_empty()).then(|| Split { column, takes_null, rest: terms.join(" AND ") })
}

/// The terms between the outermost ANDs. `None` if an OR stands among them.
fn conjuncts(condition: &str) -> Option<Vec<&str>> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?i)'[^']*'|"[^"]*"|[()]|\b(?:AND|OR)\b"#).expect("a valid pattern"));
    let (mut terms, mut start, mut depth) = (Vec::new(), 0, 0);
    for token in TOKEN.find_iter(condition) {
        match token.as_str().to_uppercase().as_str() {
            "(" => depth += 1,
            ")" => depth -= 1,
            "OR" if depth == 0 => return None,
            "AND" if depth == 0 => {
                terms.push(condition[std::mem::replace(&mut start, token.end())..token.start()].trim())
            }
            _ => {}
        }
    }
    terms.push(condition[start..].trim());
    Some(terms)
}

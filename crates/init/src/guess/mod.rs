//! Reads a table's columns and sample rows as an `[[outbox]]` section.
//!
//! Guesses by name come first, then what is known of particular libraries, then the user's answers. What is
//! left unclear becomes a question.

mod candidates;
mod libraries;
mod marker;
mod payload;
mod schedule;

pub(crate) use candidates::{likely_outboxes, possible_outboxes};
pub(crate) use marker::may_be_status;
use outboxd_router::{Kind, is_legal_topic};

use crate::{Answers, Column, Error, Flag, Question, Section, Table, Value, answers};

const UUID: u32 = 2950;

const IDS: &[&str] = &["id", "eventid", "messageid", "uuid"];
const TOPICS: &[&str] = &["topic", "kafkatopic", "topicname", "destinationtopic", "destination"];
const TYPES: &[&str] = &["eventtype", "messagetype", "eventname", "recordtype", "type"];
const KEYS: &[&str] = &[
    "key",
    "kafkakey",
    "partitionkey",
    "messagekey",
    "recordkey",
    "eventkey",
    "orderingkey",
    "aggregatekey",
    "aggregateid",
    "entityid",
];
const HEADERS: &[&str] = &["headers", "kafkaheaders", "messageheaders", "metadata", "context"];
const CREATED: &[&str] = &[
    "createdat",
    "created",
    "createdon",
    "createtime",
    "creationtime",
    "insertedat",
    "occurredat",
    "occurredon",
    "occurredonutc",
    "publicationdate",
    "added",
    "timestamp",
];

/// A section in the making, and the questions that it still raises.
struct Guess<'t> {
    table: &'t Table,
    section: Section,
    questions: Vec<Question>,
}

impl Guess<'_> {
    /// Settles a key, and with it any question about it.
    fn set(&mut self, key: &str, value: Value, comment: impl Into<String>) {
        self.questions.retain(|question| question.flag.key() != key);
        self.section.set(key, value, comment);
    }

    fn template(&mut self, key: &str, template: impl AsRef<str>, comment: &str) {
        self.set(key, Value::text(template), comment);
    }

    fn ask(&mut self, flag: Flag, text: impl Into<String>, example: impl Into<String>) {
        self.questions.retain(|question| question.flag != flag);
        self.section.remove(flag.key());
        self.questions.push(flag.ask(text, example));
    }
}

/// The section for `table`, or every question that `answers` leaves open.
pub fn guess(table: &Table, answers: &Answers) -> Result<Section, Error> {
    if table.has_all(&["invocation", "nextattempttime"]) {
        return Err(Error::Unfit(format!("{} holds serialized method calls, not messages", table.name)));
    }
    let mut guess = Guess { table, section: Section::default(), questions: Vec::new() };
    guess.set("table", Value::text(&table.name), "");
    guess.id();
    guess.topic();
    guess.key();
    guess.value();
    guess.headers();
    guess.order();
    guess.marker();
    guess.generated();
    guess.library();
    let answers = &mut answers.clone();
    guess.schedule(answers);
    let Guess { mut section, mut questions, .. } = guess;
    questions.retain(|question| !answers.contains_key(&question.flag));
    if !questions.is_empty() {
        return Err(Error::Unclear(questions));
    }
    answers::apply(answers, &mut section);
    Ok(section)
}

impl Guess<'_> {
    fn column_list(&self) -> String {
        self.table.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
    }

    fn id(&mut self) {
        let table = self.table;
        let keys: Vec<_> =
            table.columns.iter().filter(|it| it.in_primary_key).map(|it| it.placeholder("")).collect();
        // Under a key such as (tenant, id), two events can share a counter's value. A time is in a key
        // only because the table is partitioned by it.
        let is_scope = |column: &&Column| {
            column.in_primary_key && !matches!(column.kind(), Kind::Timestamp | Kind::Date)
        };
        let may_repeat = |id: &Column| {
            id.in_primary_key && id.type_oid != UUID && table.columns.iter().filter(is_scope).count() > 1
        };
        if let Some(column) = table.find(IDS).filter(|id| !may_repeat(id)) {
            self.template(
                "id",
                column.placeholder(""),
                "sent as header `id`, for consumers to deduplicate on",
            );
        } else if !keys.is_empty() {
            self.template("id", keys.join(":"), "the primary key, sent as header `id`");
        } else {
            // Only columns that are known not to change after the insert.
            let stable = [TOPICS, TYPES, KEYS, CREATED, &["aggregatetype", "aggregateversion"]].concat();
            let payloads = payload::candidates(table);
            let columns = table.columns.iter().filter(|column| {
                stable.contains(&column.word().as_str()) || payloads.iter().any(|it| it.name == column.name)
            });
            let names = Value::list(columns.map(|column| Value::text(&column.name)));
            self.set("id", names, "the table has no id, so header `id` is a digest of these");
            if table.find(CREATED).or(table.find(&["aggregateversion"])).is_none() {
                let text = "the table has no id, key or time that tells two equal events apart: what identifies one?";
                self.ask(Flag::Id, text, "{column}");
            }
        }
    }

    fn topic(&mut self) {
        let table = self.table;
        let Some(column) = table.find(TOPICS).or(table.find(TYPES)) else {
            let text =
                format!("no column names the topic (they are {}): where do events go?", self.column_list());
            return self.ask(Flag::Topic, text, "orders");
        };
        match table.sampled(column).find(|name| !is_legal_topic(name.as_bytes())) {
            None => self.template(
                "topic",
                column.placeholder(""),
                "guessed: check that consumers read these topics",
            ),
            Some(name) => {
                let text =
                    format!("{} holds {name:.80?}, which is no Kafka topic: where do events go?", column.sql);
                self.ask(Flag::Topic, text, "orders");
            }
        }
    }

    fn key(&mut self) {
        let table = self.table;
        let partitioner = Value::text("murmur2");
        self.section.suggest("partitioner", partitioner, "as Java; librdkafka is crc32, Sarama is fnv1a");
        let Some(column) = table.find(KEYS) else {
            let comment = "none found: without one, order is not kept";
            return self.section.suggest("key", Value::text("{column}"), comment);
        };
        let is_filled = |column: &&Column| table.sampled(column).next().is_some();
        if table.samples.is_empty() || is_filled(&column) {
            return self.template(
                "key",
                column.placeholder(""),
                "guessed: events that share it stay in order",
            );
        }
        let other = KEYS.iter().filter_map(|name| table.find(&[name])).find(is_filled);
        let text = format!(
            "{} is NULL in the rows looked at, and events with a null key are not kept in order: what is the key (or none)?",
            column.sql
        );
        self.ask(Flag::Key, text, other.unwrap_or(column).placeholder(""));
    }

    fn value(&mut self) {
        match payload::candidates(self.table).as_slice() {
            [only] => self.template("value", only.placeholder(""), "sent untouched"),
            [] => {
                self.ask(Flag::Value, format!("which of {} is the payload?", self.column_list()), "{column}")
            }
            several => {
                let names = several.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ");
                self.ask(
                    Flag::Value,
                    format!("which of {names} is the payload?"),
                    several[0].placeholder(""),
                );
            }
        }
    }

    /// Asks wherever a generated column would have been the choice, since the next best is probably wrong.
    fn generated(&mut self) {
        let table = self.table;
        let topics = [TOPICS, TYPES].concat();
        for (flag, names) in
            [(Flag::Topic, topics.as_slice()), (Flag::Key, KEYS), (Flag::Value, payload::NAMES)]
        {
            let mut better = names.iter().take_while(|name| table.find(&[name]).is_none());
            let Some(column) = better.find_map(|name| table.generated.iter().find(|it| it.word() == *name))
            else {
                continue;
            };
            let text = format!(
                "{} looks like the {}, but it is generated from {}, and the log does not carry it: which template \
                 gives the same from the other columns?",
                column.sql,
                flag.key(),
                column.default.as_deref().unwrap_or("other columns"),
            );
            self.ask(flag, text, "{payload.member}");
        }
    }

    fn headers(&mut self) {
        let table = self.table;
        let kind = table.find(TOPICS).and(table.find(TYPES)).map(|column| ("type", column));
        let version = table.find(&["aggregateversion"]).map(|column| ("aggregate_version", column));
        let headers: Vec<_> = kind
            .into_iter()
            .chain(version)
            .map(|(name, it)| (name, Value::text(it.placeholder(""))))
            .collect();
        if !headers.is_empty() {
            self.set("headers", Value::table(headers), "guessed");
        }
        let is_array = |column: &&Column| matches!(column.kind(), Kind::Array(_));
        let names = table.find(&["kafkaheaderkeys", "headerkeys", "headernames"]).filter(is_array);
        let values = table.find(&["kafkaheadervalues", "headervalues"]).filter(is_array);
        if let (Some(names), Some(values)) = (names, values) {
            let arrays = [("names", Value::text(&names.name)), ("values", Value::text(&values.name))];
            self.set("headers_from", Value::table(arrays), "");
        } else if let Some(column) =
            HEADERS.iter().filter_map(|name| table.find(&[name])).find(|it| self.holds_objects(it))
        {
            self.template("headers_from", &column.name, "guessed: each member becomes a header");
        }
    }

    fn holds_objects(&self, column: &Column) -> bool {
        let mut values =
            self.table.sampled(column).filter(|text| !["", "null", "[]"].contains(text)).peekable();
        let unproven = values.peek().is_none();
        match column.kind() {
            Kind::Text if unproven => column.word().ends_with("headers"),
            Kind::Text | Kind::Json => values.all(|text| json_object(text).is_some()),
            _ => false,
        }
    }

    fn order(&mut self) {
        let table = self.table;
        let is_integer = |column: &&Column| column.kind() == Kind::Integer;
        let counter = table.find(&["sequencenumber", "sequence", "seq", "offset"]).filter(is_integer);
        let counter = counter.or(table.find(IDS).filter(is_integer));
        let order = table.find(&["aggregateversion"]).or(table.find(CREATED)).into_iter().chain(counter);
        let order: Vec<_> = order.map(|column| column.sql.as_str()).collect();
        if !order.is_empty() {
            self.template("order_by", order.join(", "), "for pending rows; later ones go in commit order");
        }
    }
}

fn json_object(text: &str) -> Option<serde_json::Map<String, serde_json::Value>> {
    serde_json::from_str(text).ok()
}

//! Leaves out the inserts that a poller would not send yet: those that are not pending, and those that are not due.
//! If such a row becomes both later, a sweep sends it.
//!
//! Only Postgres can evaluate `pending`. Its answer is remembered for the values that the condition reads, and those
//! are usually the same in every row. Rows with new values are asked about together, and whatever follows them waits.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use outboxd_base::Result;
use outboxd_connect::{Sql, quote_ident};
use outboxd_decoder::{Lsn, tuple};
use outboxd_engine::{Event, Item, OwnedEvent, Shape};
use tokio_postgres::types::{ToSql, Type};

use crate::Outboxes;
use crate::definition::sql_text;
use crate::outbox::is_fault_of_expression;

const MOST_WAITING: usize = 2000;
const MOST_WAITING_BYTES: usize = 1 << 20;
const MOST_ANSWERS: usize = 256;
const LONGEST_VALUES: usize = 256;

pub(super) struct Screen {
    sql: Arc<Sql>,
    outboxes: Outboxes,
    /// By outbox, for the shape that it had last.
    tests: HashMap<Arc<str>, Test>,
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
    /// Every waiting row has its answer, and they are being given.
    is_releasing: bool,
    released: Option<OwnedEvent>,
    values: Vec<u8>,
}

enum Waiting {
    Event(OwnedEvent),
    Unanswered(OwnedEvent, Arc<Question>),
    Reached(Lsn),
}

struct Test {
    shape: Arc<Shape>,
    /// Where `deliver_at` is in a row.
    time: Option<usize>,
    pending: Option<Arc<Question>>,
    answers: HashMap<Vec<u8>, bool>,
}

/// Whether rows meet `pending`. The query takes an array for each of these columns.
struct Question {
    columns: Vec<usize>,
    query: String,
}

impl Screen {
    pub(super) fn new(sql: Arc<Sql>, outboxes: &Outboxes) -> Self {
        let (tests, waiting, waiting_bytes, is_releasing, released, values) = Default::default();
        Self {
            sql,
            outboxes: outboxes.clone(),
            tests,
            waiting,
            waiting_bytes,
            is_releasing,
            released,
            values,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether it takes another item. If not, call [`Self::release`].
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        !self.is_releasing && self.waiting.len() < MOST_WAITING && self.waiting_bytes < MOST_WAITING_BYTES
    }

    /// Gives the item back, or [`Item::Nothing`] if it is left out or has to wait.
    #[inline]
    pub(super) fn admit<'a>(&mut self, item: Item<'a>) -> Item<'a> {
        let question = match &item {
            Item::Event(event) if event.shape.marks => match self.judge(event) {
                Ok(true) => None,
                Ok(false) => return Item::Nothing,
                Err(question) => Some(question),
            },
            _ => None,
        };
        if question.is_none() && self.is_empty() {
            return item;
        }
        match item {
            Item::Event(event) => {
                let event = event.to_owned();
                self.waiting_bytes += event.tuple.len();
                self.waiting.push_back(match question {
                    Some(question) => Waiting::Unanswered(event, question),
                    None => Waiting::Event(event),
                });
            }
            Item::Reached(lsn) => self.waiting.push_back(Waiting::Reached(lsn)),
            Item::Nothing => {}
        }
        Item::Nothing
    }

    /// The next of the items that wait.
    pub(super) async fn release(&mut self) -> Result<Option<Item<'_>>> {
        let unanswered = |waiting: &Waiting| match waiting {
            Waiting::Unanswered(_, question) => Some(question.clone()),
            _ => None,
        };
        while !self.is_releasing
            && let Some(question) = self.waiting.iter().find_map(unanswered)
        {
            self.ask(&question).await?;
        }
        let next = self.waiting.pop_front();
        (self.is_releasing, self.waiting_bytes) = (!self.is_empty(), 0);
        Ok(Some(match next {
            Some(Waiting::Event(event)) => Item::Event(self.released.insert(event).event()?),
            Some(Waiting::Reached(lsn)) => Item::Reached(lsn),
            Some(Waiting::Unanswered(..)) | None => Item::Nothing,
        }))
    }

    /// Whether the row goes out now, or else what Postgres has to be asked.
    #[inline]
    fn judge(&mut self, Event { shape, row, place }: &Event<'_>) -> Result<bool, Arc<Question>> {
        let Some(test) = self.tests.get(&shape.outbox).filter(|test| Arc::ptr_eq(&test.shape, shape)) else {
            self.tests.insert(shape.outbox.clone(), Test::new(&self.outboxes, shape));
            return self.judge(&Event { shape, row: row.clone(), place: *place });
        };
        let time = test.time.and_then(|index| *row.get(index)?);
        if time.zip(place.origin()).is_some_and(|(time, origin)| !has_come(time, origin.committed_at)) {
            return Ok(false);
        }
        // A row from before a column was added could not say otherwise.
        let Some(question) = test.pending.as_ref().filter(|it| it.columns.iter().all(|at| *at < row.len()))
        else {
            return Ok(true);
        };
        self.values.clear();
        tuple::encode(question.columns.iter().map(|index| row[*index]), &mut self.values);
        test.answers.get(&self.values).copied().ok_or_else(|| question.clone())
    }

    /// Answers for all the waiting rows that have this question.
    async fn ask(&mut self, question: &Arc<Question>) -> Result<()> {
        let mut arrays = vec![Vec::new(); question.columns.len()];
        for waiting in &self.waiting {
            if let Waiting::Unanswered(event, theirs) = waiting
                && Arc::ptr_eq(theirs, question)
            {
                let row = event.event()?.row;
                for (array, index) in arrays.iter_mut().zip(&question.columns) {
                    array.push(row[*index].map(|value| String::from_utf8_lossy(value).into_owned()));
                }
            }
        }
        let mut answers = question.answer(&self.sql, &arrays).await?.into_iter();
        for waiting in std::mem::take(&mut self.waiting) {
            match waiting {
                Waiting::Unanswered(event, theirs) if Arc::ptr_eq(&theirs, question) => {
                    let is_pending = answers.next().unwrap_or(true);
                    self.remember(&event, question, is_pending)?;
                    self.waiting.extend(is_pending.then_some(Waiting::Event(event)));
                }
                other => self.waiting.push_back(other),
            }
        }
        Ok(())
    }

    fn remember(&mut self, event: &OwnedEvent, question: &Question, is_pending: bool) -> Result<()> {
        let (row, mut values) = (event.event()?.row, Vec::new());
        tuple::encode(question.columns.iter().map(|index| row[*index]), &mut values);
        let test =
            self.tests.get_mut(&event.shape.outbox).filter(|test| Arc::ptr_eq(&test.shape, &event.shape));
        if let Some(Test { answers, .. }) = test.filter(|_| values.len() <= LONGEST_VALUES) {
            if answers.len() == MOST_ANSWERS {
                answers.clear();
            }
            answers.insert(values, is_pending);
        }
        Ok(())
    }
}

impl Test {
    fn new(outboxes: &Outboxes, shape: &Arc<Shape>) -> Self {
        let mut test = Self { shape: shape.clone(), time: None, pending: None, answers: HashMap::default() };
        let outbox = outboxes.get(&shape.outbox).filter(|outbox| outbox.is_polled());
        let Some(definition) = outbox.and_then(|outbox| outbox.definition()) else { return test };
        let (config, places) = (&definition.config, definition.history.align(&shape.columns));
        let index_of = |place| places.iter().position(|it| *it == Some(place));
        test.time = config.deliver_at.as_ref().and_then(|name| index_of(definition.history.find(name)?));

        let pending = sql_text::unqualified(config.pending.as_deref().unwrap_or("true"));
        let names = sql_text::names(&pending);
        let read =
            definition.table.attributes.iter().enumerate().filter(|(_, it)| names.contains(&it.column.name));
        let (mut columns, mut casts, mut arrays) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (place, attribute)) in (1..).zip(read) {
            let Some(index) = index_of(place) else { return test };
            columns.push(index);
            casts.push(format!(
                "v{number}::{} AS {}",
                attribute.plain_type,
                quote_ident(&attribute.column.name)
            ));
            arrays.push((format!("${number}"), format!("v{number}")));
        }
        let (parameters, names): (Vec<_>, Vec<_>) = arrays.into_iter().unzip();
        let query = format!(
            "SELECT ({pending}\n) IS TRUE FROM (SELECT {}, outboxd_n FROM unnest({}) WITH ORDINALITY v({}, outboxd_n)) r
             ORDER BY outboxd_n",
            casts.join(", "),
            parameters.join(", "),
            names.join(", "),
        );
        test.pending = (!columns.is_empty()).then(|| Arc::new(Question { columns, query }));
        test
    }
}

impl Question {
    /// A row for which the condition fails counts as pending, as one does whose value a later change of type has
    /// made unreadable. Sending it is the lesser harm, since the application may have deleted it from the table.
    async fn answer(&self, sql: &Sql, arrays: &[Vec<Option<String>>]) -> Result<Vec<bool>> {
        let (mut answers, all) = (Vec::new(), 0..arrays[0].len());
        let mut ranges = vec![all];
        while let Some(range) = ranges.pop() {
            let parts: Vec<_> = arrays.iter().map(|array| &array[range.clone()]).collect();
            let parameters: Vec<_> =
                parts.iter().map(|it| (it as &(dyn ToSql + Sync), Type::TEXT_ARRAY)).collect();
            match sql.query_typed(&self.query, &parameters).await {
                Ok(rows) => rows.iter().try_for_each(|row| row.try_get(0).map(|it| answers.push(it)))?,
                Err(error) if !is_fault_of_expression(&error) => return Err(error.into()),
                Err(_) if range.len() == 1 => answers.push(true),
                Err(_) => ranges.extend([
                    range.start.midpoint(range.end)..range.end,
                    range.start..range.start.midpoint(range.end),
                ]),
            }
        }
        Ok(answers)
    }
}

/// Whether a time, as Postgres prints it in UTC, is at or before so many Unix microseconds.
#[inline]
fn has_come(time: &[u8], now: i64) -> bool {
    let text = str::from_utf8(time).unwrap_or_default();
    let parsed = text.strip_suffix("+00").unwrap_or(text).parse::<DateTime>();
    match parsed.and_then(|time| Offset::UTC.to_timestamp(time)) {
        Ok(time) => time.as_microsecond() <= now,
        Err(_) => text == "-infinity" || text.ends_with(" BC"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_come_from_its_very_microsecond_on() {
        for (time, now) in [("1970-01-01 00:00:01.000002+00", 1_000_002), ("1970-01-02", 86_400_000_000)] {
            assert!(has_come(time.as_bytes(), now) && !has_come(time.as_bytes(), now - 1), "{time}");
        }
        assert!(
            ["-infinity", "0044-03-15 12:00:00+00 BC", "1969-12-31 23:59:59"]
                .iter()
                .all(|it| has_come(it.as_bytes(), 0))
        );
        assert!(!["infinity", "12026-01-01 00:00:00+00"].iter().any(|it| has_come(it.as_bytes(), i64::MAX)));
    }
}

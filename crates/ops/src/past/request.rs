//! What a replay is asked to do, and the command line that asks it again.

use std::num::NonZeroU32;
use std::str::FromStr;

use jiff::Timestamp;
use outboxd_decoder::Lsn;
use outboxd_engine::{Event, EventPosition, Position, Scratch};
use outboxd_router::{Record, Unroutable};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

#[derive(Debug, Clone, Default)]
pub struct Request {
    pub span: Span,
    pub selection: Selection,
    /// Hold the topics, so that no live event lands among the replayed ones.
    pub rewind: bool,
    /// Records a second.
    pub rate: Option<NonZeroU32>,
    pub skip_unsendable: bool,
    /// What an interrupted replay from the table has sent.
    pub sent: Option<Prefix>,
    /// The words before the options, for the command that resumes.
    pub invocation: Vec<String>,
}

/// A stretch of a pipeline's events.
#[derive(Debug, Clone, Default)]
pub struct Span {
    /// `None` is all that the source has.
    pub from: Option<Bound>,
    /// `None` is now. A table has no end.
    pub to: Option<Bound>,
    pub from_table: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bound {
    /// Lies just before a transaction that commits there.
    Lsn(Lsn),
    /// The event is included, at either end.
    Event(EventPosition),
    Time(Timestamp),
}

impl Bound {
    /// Reads an LSN or an `outboxd-position` header.
    pub fn position(text: &str) -> Result<Self, String> {
        let text = text.trim();
        text.parse().map(Self::Lsn).or_else(|_| text.parse().map(Self::Event)).map_err(|_| {
            "expected an LSN such as 16/B374D848, or an outboxd-position header such as \
             00000001-00000016B374D848-00000000"
                .to_owned()
        })
    }

    /// The first position that a replay from here gives.
    pub(crate) fn first(self) -> Option<Position> {
        match self {
            Self::Lsn(lsn) => Some(lsn.into()),
            Self::Event(event) => Some(Position { lsn: event.commit_lsn, ordinal: event.ordinal }),
            Self::Time(_) => None,
        }
    }

    fn option(self, for_position: &str, for_time: &str) -> [String; 2] {
        match self {
            Self::Lsn(lsn) => [for_position.to_owned(), lsn.to_string()],
            Self::Event(event) => [for_position.to_owned(), event.to_string()],
            Self::Time(time) => [for_time.to_owned(), time.to_string()],
        }
    }
}

/// Which events are sent, and where. An empty list lets all pass.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selection {
    pub topics: Vec<String>,
    pub keys: Vec<String>,
    pub ids: Vec<String>,
    pub to_topic: Option<String>,
}

impl Selection {
    /// The event's record, on its way to the target topic. `None` if it is not selected.
    #[inline]
    pub(crate) fn route<'a>(&'a self, event: &'a Event<'_>, scratch: &'a mut Scratch) -> Option<Routed<'a>> {
        let mut routed = event.route(scratch).transpose()?;
        let admitted = match &mut routed {
            Ok(record) => {
                let topic = record.topic;
                record.topic = self.to_topic.as_deref().unwrap_or(topic);
                self.admits(Some(topic), record.key, Some(record.id))
            }
            Err(it) => self.admits(it.topic.as_deref(), it.key.as_deref(), it.id.as_deref()),
        };
        admitted.then_some(routed)
    }

    #[inline]
    fn admits(&self, topic: Option<&str>, key: Option<&[u8]>, id: Option<&[u8]>) -> bool {
        let lists = |wanted: &[String], value: Option<&[u8]>| {
            wanted.is_empty() || wanted.iter().any(|one| Some(one.as_bytes()) == value)
        };
        lists(&self.topics, topic.map(str::as_bytes)) && lists(&self.keys, key) && lists(&self.ids, id)
    }

    /// The topics written to, where the options alone say.
    pub(crate) fn targets(&self) -> Option<Vec<String>> {
        let named = (!self.topics.is_empty()).then(|| self.topics.clone());
        self.to_topic.clone().map(|topic| vec![topic]).or(named)
    }
}

pub(crate) type Routed<'a> = Result<Record<'a>, Unroutable>;

#[inline]
pub(crate) fn id_of<'a>(routed: &'a Routed<'_>) -> Option<&'a [u8]> {
    routed.as_ref().map_or_else(|unroutable| unroutable.id.as_deref(), |record| Some(record.id))
}

/// The first rows of a table's replay: how many, and a digest that tells whether they are still the same.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, derive_more::Display)]
#[display("{rows}-{digest:016x}")]
pub struct Prefix {
    pub(crate) rows: u64,
    digest: u64,
}

impl Prefix {
    #[inline]
    pub(crate) fn push(&mut self, id: &[u8]) {
        *self = Self { rows: self.rows + 1, digest: xxh3_64_with_seed(id, self.digest) };
    }
}

impl FromStr for Prefix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(rows, digest): (&str, &str)| {
            Some(Self { rows: rows.parse().ok()?, digest: u64::from_str_radix(digest, 16).ok()? })
        };
        text.split_once('-').and_then(parse).ok_or("expected the value that an interrupted replay printed")
    }
}

/// Just past an event that was sent.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Cursor {
    Log(EventPosition),
    Table(Prefix),
}

impl Request {
    /// Whether a key's later events may be left out.
    pub(crate) fn stops_short(&self) -> bool {
        self.span.to.is_some() || !self.selection.ids.is_empty()
    }

    pub(crate) fn resume_after(&mut self, cursor: Cursor) {
        match cursor {
            Cursor::Log(event) => {
                let next = EventPosition { ordinal: event.ordinal.saturating_add(1), ..event };
                self.span.from = Some(Bound::Event(next));
            }
            Cursor::Table(prefix) => self.sent = Some(prefix),
        }
    }

    /// As it would be typed in a shell.
    pub fn command(&self) -> String {
        let Selection { topics, keys, ids, to_topic } = &self.selection;
        let mut words = self.invocation.clone();
        words.extend(self.span.from.into_iter().flat_map(|from| from.option("--from-lsn", "--since")));
        words.extend(self.span.to.into_iter().flat_map(|to| to.option("--to-lsn", "--until")));
        // With the equals sign, a value may begin with a hyphen.
        for (option, values) in
            [("topic", &topics[..]), ("key", keys), ("id", ids), ("to-topic", to_topic.as_slice())]
        {
            words.extend(values.iter().map(|value| format!("--{option}={value}")));
        }
        words.extend(self.rate.map(|rate| format!("--rate={rate}")));
        words.extend(self.sent.map(|sent| format!("--already-sent={sent}")));
        let flags = [
            ("--from-table", self.span.from_table),
            ("--rewind", self.rewind),
            ("--skip-unsendable", self.skip_unsendable),
        ];
        words.extend(flags.iter().filter(|(_, set)| *set).map(|(flag, _)| (*flag).to_owned()));
        words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
    }
}

fn shell_word(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "-_=/.:,@+".contains(c)) {
        return word.to_owned();
    }
    let escape = |c: char| match c {
        '\'' => r"'\''".to_owned(),
        _ if c.is_control() => {
            let bytes: String = c.to_string().bytes().map(|byte| format!(r"\x{byte:02x}")).collect();
            format!("'$'{bytes}''")
        }
        _ => c.to_string(),
    };
    format!("'{}'", word.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_resuming_command_starts_after_the_last_event_and_is_safe_to_paste() {
        let mut request = Request {
            span: Span { from: Some(Bound::Time(Timestamp::UNIX_EPOCH)), ..Span::default() },
            selection: Selection { keys: vec!["it's $x\n".into()], ..Selection::default() },
            rewind: true,
            invocation: vec!["outboxd".into(), "replay".into()],
            ..Request::default()
        };
        request.resume_after(Cursor::Log(EventPosition { timeline: 1, commit_lsn: Lsn(16), ordinal: 2 }));
        assert_eq!(
            request.command(),
            r"outboxd replay --from-lsn 00000001-0000000000000010-00000003 '--key=it'\''s $x'$'\x0a''' --rewind"
        );
    }
}

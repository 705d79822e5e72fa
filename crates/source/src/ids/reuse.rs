//! Whether a sequence has started over. Pure.
//!
//! Its value alone does not tell: the relay may have no right to read it, and it may have passed its old value
//! again since the last look. A new identity does not tell either, since a table can be replaced by a copy that
//! counts on. So the row with the highest id is remembered too. A copy still has that row, and a fresh start has not.

use serde::{Deserialize, Serialize};

use super::counter::{Counter, Reading, Sample};

/// How far one table's ids had got at the last look.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Reached {
    pub(super) form: String,
    pub(super) topic: String,
    sequence: (u32, u32),
    /// It begins at the sequence's start, which may be handed out between two looks.
    pub(super) highest: i64,
    pub(super) sample: Option<Sample>,
    /// This stays when the sequence has passed `highest` again, since the events in between are still lost.
    is_reused: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    /// The next id is an old one, and moving the sequence forward is still enough.
    Restarted,
    /// Old ids have been handed out again.
    Reused,
    /// The sequence has changed and may not be read, and the table has no row to go by.
    Unclear,
}

impl Reached {
    pub(super) fn start_of(counter: &Counter<'_>) -> Self {
        Self {
            form: counter.form.clone(),
            topic: counter.topic().to_owned(),
            sequence: counter.sequence.identity,
            highest: counter.sequence.start,
            sample: None,
            is_reused: false,
        }
    }

    /// For a table that has been replaced, and of which there is no record.
    pub(super) fn unknown(counter: &Counter<'_>) -> Self {
        Self { sequence: (0, 0), ..Self::start_of(counter) }
    }

    /// `sequence` is the identity of the table's sequence now.
    pub(super) fn judge(&self, sequence: (u32, u32), now: &Reading) -> Option<Finding> {
        let is_replaced = sequence != self.sequence;
        if self.is_reused || is_replaced && now.sample_matches == Some(false) {
            return Some(Finding::Reused);
        }
        let kept_sample = self.sample.as_ref().filter(|_| now.sample_matches == Some(true));
        let has_old_rows = kept_sample.is_some() || now.has_copied_rows;
        // Numbers above the highest row went to transactions that rolled back, so `setval(max(id))` is harmless.
        let highest = kept_sample.map_or(self.highest, |sample| sample.id);
        // Before its first number, a sequence stands at the value that `highest` begins with.
        let has_gone_back =
            |next: i64| next < highest || next == highest && (is_replaced || now.last.is_some());
        if now.next.is_some_and(has_gone_back) {
            return Some(if now.last.is_some() && !has_old_rows {
                Finding::Reused
            } else {
                Finding::Restarted
            });
        }
        match now.lowest_id {
            _ if !is_replaced || has_old_rows => None,
            Some(lowest) => (lowest <= highest).then_some(Finding::Reused),
            None => now.next.is_none().then_some(Finding::Unclear),
        }
    }

    /// What to remember next. While something is wrong, the old figures stay, so that the finding does.
    pub(super) fn after(&self, counter: &Counter<'_>, now: Reading, finding: Option<Finding>) -> Self {
        if finding.is_some() {
            return Self { is_reused: finding == Some(Finding::Reused), ..self.clone() };
        }
        let sample =
            [self.sample.clone(), now.highest_row].into_iter().flatten().max_by_key(|sample| sample.id);
        let highest =
            now.last.unwrap_or(self.highest).max(sample.as_ref().map_or(i64::MIN, |sample| sample.id));
        Self { highest, sample, ..Self::start_of(counter) }
    }
}

#[cfg(test)]
mod tests {
    use super::Finding::*;
    use super::*;

    const SAME: (u32, u32) = (1, 1);
    const NEW: (u32, u32) = (1, 2);

    #[test]
    fn a_fresh_start_is_told_from_a_copy_and_from_upkeep() {
        let sample = Some(Sample { id: 270, columns: Vec::new(), digest: 0 });
        let before = Reached {
            form: String::new(),
            topic: String::new(),
            sequence: SAME,
            highest: 275,
            sample,
            is_reused: false,
        };
        let counted_to = |last: i64| Reading { last: Some(last), next: Some(last + 1), ..Reading::default() };
        let restarted_at = |next| Reading { next: Some(next), ..Reading::default() };
        let with_rows =
            |lowest, sample_matches, reading| Reading { lowest_id: Some(lowest), sample_matches, ..reading };
        let unreadable = Reading::default;
        let cases = [
            ("counts on", SAME, counted_to(300), None),
            ("emptied, with no right to read it", SAME, unreadable(), None),
            ("set to the highest row", SAME, with_rows(1, Some(true), counted_to(270)), None),
            ("set back under its rows", SAME, with_rows(1, Some(true), counted_to(5)), Some(Restarted)),
            ("set back and used", SAME, with_rows(1, None, counted_to(5)), Some(Reused)),
            ("restarted", NEW, restarted_at(1), Some(Restarted)),
            ("restarted further on", NEW, restarted_at(1000), None),
            ("restarted and used", NEW, with_rows(1, None, counted_to(20)), Some(Reused)),
            (
                "restarted, and past its old value",
                NEW,
                with_rows(1, Some(false), counted_to(400)),
                Some(Reused),
            ),
            ("copied", NEW, with_rows(1, Some(true), counted_to(280)), None),
            ("copied without setval", NEW, with_rows(1, Some(true), restarted_at(1)), Some(Restarted)),
            ("unreadable and empty", NEW, unreadable(), Some(Unclear)),
            ("unreadable, with low rows", NEW, with_rows(3, None, unreadable()), Some(Reused)),
            ("unreadable, with high rows", NEW, with_rows(276, None, unreadable()), None),
        ];
        for (case, sequence, reading, finding) in cases {
            assert_eq!(before.judge(sequence, &reading), finding, "{case}");
        }
    }
}

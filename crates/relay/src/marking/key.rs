use std::sync::Arc;

use outboxd_config::{AfterPublish, Outbox};
use outboxd_router::Column;

use crate::catalog::Table;

/// The columns that tell one row of an outbox from the others.
pub(crate) struct RowKey {
    pub(crate) outbox: Arc<str>,
    pub(crate) columns: Vec<String>,
    /// They are the table's own key.
    pub(crate) is_unique: bool,
    indexes: Vec<usize>,
}

impl RowKey {
    /// The table's key or, without one, every column that marking leaves alone.
    pub(crate) fn new(table: &Table, outbox: &Outbox, shape: &[Column]) -> Self {
        let index_of = |name: &String| shape.iter().position(|column| column.name == *name);
        let key = table.key.iter().map(index_of).collect::<Option<Vec<_>>>().filter(|key| !key.is_empty());
        let is_unique = key.is_some();
        let indexes = key.unwrap_or_else(|| {
            (0..shape.len()).filter(|index| !assigns(outbox, &shape[*index].name)).collect()
        });
        let columns = indexes.iter().map(|index| shape[*index].name.clone()).collect();
        Self { outbox: table.name.as_str().into(), columns, is_unique, indexes }
    }

    pub(crate) fn values<'a>(
        &'a self,
        row: &'a [Option<&'a [u8]>],
    ) -> impl ExactSizeIterator<Item = Option<&'a [u8]>> {
        self.indexes.iter().map(|index| row.get(*index).copied().flatten())
    }
}

impl crate::Outbox {
    /// Whether `after_publish` sets this column.
    pub(crate) fn is_marker(&self, column: &str) -> bool {
        assigns(&self.config, column)
    }
}

pub(super) fn assigns(outbox: &Outbox, column: &str) -> bool {
    let AfterPublish::Set(assignments) = &outbox.after_publish else { return false };
    targets(assignments).any(|target| target.eq_ignore_ascii_case(column))
}

/// What stands before each `=`, alone or in a list. Other commas part a function's arguments.
fn targets(assignments: &str) -> impl Iterator<Item = &str> {
    let mut in_list = false;
    assignments.split(',').filter_map(move |piece| {
        let assigned = piece.split_once('=').map(|(target, _)| target);
        in_list = assigned.is_none() && (in_list || piece.trim_start().starts_with('('));
        let target = assigned.or(in_list.then_some(piece))?;
        Some(target.trim_matches(|c: char| c.is_whitespace() || "()\"".contains(c)))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_column_that_is_only_read_is_no_target() {
        let targets = |assignments| super::targets(assignments).collect::<Vec<_>>();
        assert_eq!(targets(r#"sent_at = greatest(now(), created_at), "By" = 'relay'"#), ["sent_at", "By"]);
        assert_eq!(targets("(a, b, c) = (1, d, e)"), ["a", "b", "c"]);
    }
}

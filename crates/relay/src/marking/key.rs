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

/// Whether `after_publish` sets this column.
pub(super) fn assigns(outbox: &Outbox, column: &str) -> bool {
    let AfterPublish::Set(assignments) = &outbox.after_publish else { return false };
    assignments.split(',').any(|assignment| {
        let target = assignment.split('=').next().unwrap_or_default();
        target.trim_matches(|c: char| c.is_whitespace() || "()\"".contains(c)).eq_ignore_ascii_case(column)
    })
}

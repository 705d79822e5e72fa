//! What a table's columns have been, as far as the relay has seen.
//!
//! Rows outlive the definition that they were written under: they wait in the log, in the backfill, among
//! the parked events and as pending marks. A column keeps its number in `pg_attribute` through every
//! `ALTER TABLE`, so the history is kept by number. It is stored with the fingerprint.

mod align;

use outboxd_decoder::Lsn;
use outboxd_router::Column;
use serde::{Deserialize, Serialize};

use super::{Attribute, Table};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct History {
    oid: u32,
    storage: i64,
    /// One for each of [`Table::attributes`].
    pub(crate) columns: Vec<ColumnHistory>,
    /// So many of them existed when the relay first saw the table.
    initial: usize,
    key: Vec<usize>,
    /// A row that committed below this may have had another key, or other values in it.
    pub(crate) key_since: Lsn,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ColumnHistory {
    /// As it was last seen.
    version: Version,
    /// Every name and type that it was seen with, oldest first.
    pub(crate) names: Vec<String>,
    types: Vec<u32>,
    was_generated: bool,
    /// A row that committed below this may have had another value here, since `ALTER TYPE ... USING` can
    /// put anything in its place. It is where the log ended when the change was noticed.
    pub(crate) rewritten_before: Lsn,
    /// The last transaction to have changed it, when it was found added, dropped, renamed or retyped.
    redefined_by: Option<u32>,
    /// The last transaction to have changed it in a way that a mere rewrite of the table does not.
    altered_by: Option<u32>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Version {
    /// `None` once it has been dropped.
    name: Option<String>,
    type_name: String,
    xmin: u32,
    has_missing: bool,
}

impl ColumnHistory {
    /// `None` if it has been dropped.
    pub(crate) fn name(&self) -> Option<&str> {
        self.version.name.as_deref()
    }

    fn was_called(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name)
    }

    fn record(&mut self, now: &Attribute) {
        let (column, xmin, has_missing) = (&now.column, now.xmin, now.has_missing);
        let name = (!now.is_dropped).then(|| column.name.clone());
        if !now.is_dropped {
            add(&mut self.names, column.name.clone());
            add(&mut self.types, column.type_oid);
        }
        self.was_generated |= now.generated.is_some();
        self.version = Version { name, type_name: column.type_name.clone(), xmin, has_missing };
    }

    fn observe(&mut self, now: &Attribute, storage_has_changed: bool, seen_at: Lsn) {
        let before = self.version.clone();
        self.record(now);
        // A restored database may have a shorter log.
        self.rewritten_before = self.rewritten_before.min(seen_at);
        if before == self.version {
            return;
        }
        let is_retyped = before.type_name != self.version.type_name;
        if is_retyped || storage_has_changed {
            self.rewritten_before = seen_at;
        }
        if is_retyped || before.name != self.version.name {
            self.redefined_by = Some(now.xmin);
        }
        // Any rewrite clears `atthasmissing`.
        if !before.has_missing {
            self.altered_by = Some(now.xmin);
        }
    }
}

impl History {
    /// Begins a history. `earlier` has the columns that version 0.1 last saw, if it ran.
    pub(crate) fn new(table: &Table, earlier: &[Column]) -> Self {
        let mut columns = vec![ColumnHistory::default(); table.attributes.len()];
        columns.iter_mut().zip(&table.attributes).for_each(|(column, now)| column.record(now));
        let (oid, storage, key) = (table.oid, table.storage, table.key_indexes());
        let mut history = Self { oid, storage, columns, initial: 0, key, key_since: Lsn(0) };
        let places = history.align(earlier);
        history.initial = places.iter().flatten().max().map_or(table.attributes.len(), |last| last + 1);
        for column in &mut history.columns[history.initial..] {
            column.redefined_by = Some(column.version.xmin);
        }
        for (old, place) in earlier.iter().zip(places) {
            let Some(column) = place.map(|place| &mut history.columns[place]) else { continue };
            if !column.was_called(&old.name) {
                column.names.insert(0, old.name.clone());
            }
            if !column.types.contains(&old.type_oid) {
                column.types.insert(0, old.type_oid);
                (column.rewritten_before, column.redefined_by) = (table.seen_at, Some(column.version.xmin));
            }
        }
        history.observe(table)
    }

    /// The history with the table's present definition taken in.
    pub(crate) fn observe(&self, table: &Table) -> Self {
        // A restore from a dump closes the holes that dropped columns leave, and may give the same OID.
        let is_revived = |(old, now): (&ColumnHistory, &Attribute)| old.name().is_none() && !now.is_dropped;
        if self.oid != table.oid
            || self.columns.len() > table.attributes.len()
            || self.columns.iter().zip(&table.attributes).any(is_revived)
        {
            return self.hand_down(table);
        }
        let mut next = Self { storage: table.storage, key: table.key_indexes(), ..self.clone() };
        next.columns.resize_with(table.attributes.len(), ColumnHistory::default);
        for (column, now) in next.columns.iter_mut().zip(&table.attributes) {
            column.observe(now, self.storage != table.storage, table.seen_at);
        }
        let rewritten = next.key.iter().map(|index| next.columns[*index].rewritten_before);
        let since = if next.key == self.key { self.key_since.min(table.seen_at) } else { table.seen_at };
        next.key_since = rewritten.fold(since, Lsn::max);
        next
    }

    /// For a table that has taken the place of ours. Columns of the same name inherit their former names.
    fn hand_down(&self, table: &Table) -> Self {
        let mut next = Self { key_since: table.seen_at, ..Self::new(table, &[]) };
        for column in &mut next.columns {
            column.rewritten_before = table.seen_at;
            if let Some(old) =
                self.columns.iter().find(|old| old.name().is_some() && old.name() == column.name())
            {
                column.names.clone_from(&old.names);
            }
        }
        next
    }

    /// For each column of a row, which of [`Self::columns`] it is, if that can be told.
    pub(crate) fn align(&self, row: &[Column]) -> Vec<Option<usize>> {
        align::align(self, row)
    }

    /// The names that each column of a row has gone by, for the router.
    pub(crate) fn aliases(&self, row: &[Column]) -> Vec<Vec<String>> {
        let aliases = |(column, place): (&Column, Option<usize>)| {
            let mut names = place.map(|place| self.columns[place].names.clone()).unwrap_or_default();
            // A column that takes over the name of another, as a new `id` does, takes over its part in ids too.
            if self.columns.iter().any(|other| other.names.first() == Some(&column.name)) {
                names.insert(0, column.name.clone());
            }
            names
        };
        row.iter().zip(self.align(row)).map(aliases).collect()
    }

    /// The column that has this name or, if none does, the newest that had it.
    pub(crate) fn find(&self, name: &str) -> Option<usize> {
        let formerly = || self.columns.iter().rposition(|column| column.was_called(name));
        self.columns.iter().position(|column| column.name() == Some(name)).or_else(formerly)
    }

    /// What the column that used to have this name is called, if no column has the name now.
    pub(crate) fn new_name(&self, name: &str) -> Option<&str> {
        self.columns[self.find(name)?].name().filter(|now| *now != name)
    }

    /// Whether a change of columns accounts for transaction `xid` having rewritten the table. A later
    /// change counts too, since it hides which transaction made the one before.
    pub(crate) fn explains_rewrite(&self, xid: u32, table: &Table) -> bool {
        let is_since = |other: u32| other.wrapping_sub(xid) <= table.next_xid.wrapping_sub(xid);
        self.columns
            .iter()
            .any(|column| column.altered_by == Some(xid) || column.redefined_by.is_some_and(is_since))
    }
}

fn add<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::TableColumn;

    /// From names such as `a`, `b:2` for another type, and `-` for a dropped column.
    fn row(columns: &str) -> Vec<Column> {
        let column = |text: &str| {
            let (name, type_oid) = text.split_once(':').unwrap_or((text, "1"));
            Column { name: name.into(), type_oid: type_oid.parse().unwrap() }
        };
        columns.split(' ').map(column).collect()
    }

    fn table(columns: &str) -> Table {
        let attribute = |Column { name, type_oid }| Attribute {
            is_dropped: name == "-",
            column: TableColumn { name, type_oid, type_name: type_oid.to_string(), not_null: false },
            ..Attribute::default()
        };
        Table { attributes: row(columns).into_iter().map(attribute).collect(), ..Table::default() }
    }

    #[test]
    fn the_columns_of_an_old_row_get_their_present_names() {
        for (first, last, logged, expected) in [
            ("a b c", "a x c", "a b c", "a x c"),
            ("a b c", "a z:2 c", "a y c", "a z c"),
            ("a b c", "a - z d", "a y d", "a z d"),
            ("a b c", "a - z", "a b y", "a - z"),
            ("a b", "b a", "a b", "b a"),
            ("a b", "a - b", "a b b2", "a - b"),
            ("a b", "a b z", "a b y", "a b z"),
            // A partition has its own order, and a publication may list only some columns.
            ("a b c", "a b x", "c a b", "x a b"),
            ("a b c", "a b x", "a c", "a x"),
            // Neither its name nor its type says what this column is.
            ("a b", "a z", "a y:2", "a -"),
        ] {
            let history = History::new(&table(first), &[]).observe(&table(last));
            let name = |place: Option<usize>| place.and_then(|it| history.columns[it].name()).unwrap_or("-");
            let names: Vec<_> = history.align(&row(logged)).into_iter().map(name).collect();
            assert_eq!(names.join(" "), expected, "{first} became {last}, and the row has {logged}");
        }
    }

    #[test]
    fn names_are_kept_from_the_first_version_and_through_a_restore() {
        let history = History::new(&table("a - x:2 d"), &row("a b c:2"));
        assert_eq!(history.new_name("c"), Some("x"));
        assert_eq!(history.observe(&table("a x:2 d")).new_name("c"), Some("x"));
        // Here `c` is `x` if the dropped column was `b`, and `d` if that is an older one.
        assert_eq!(History::new(&table("a - x d"), &row("a b c")).new_name("c"), None);
    }
}

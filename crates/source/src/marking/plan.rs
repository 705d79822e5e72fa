//! Decides how to find delivered rows in a table that may have been altered since they were written.
//!
//! Usually the key is enough. But a migration may have rewritten the key's values, so that an old key now
//! belongs to another row, or it may have replaced the key. Then the row's other values have to agree too.
//! Where they do not single out the row, it is left alone.

use outboxd_decoder::Lsn;
use outboxd_engine::RowKey;

use crate::Definition;
use crate::catalog::Attribute;
use crate::definition::assigns;

/// A remembered value, and the column that must still hold it.
#[derive(Clone, Copy)]
pub(super) struct Comparison<'a> {
    /// Where the value is in the remembered row.
    pub(super) index: usize,
    pub(super) attribute: &'a Attribute,
    pub(super) method: Method,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    /// As the column's type, which lets an index serve.
    Typed,
    Text,
    Abridged,
}

/// One way to find rows.
pub(super) struct Rule<'a> {
    pub(super) equal: Vec<Comparison<'a>>,
    /// Other rows could match too. So the rule applies only where no more rows match than were delivered.
    pub(super) is_counted: bool,
    /// What must agree besides, without narrowing the count.
    pub(super) confirmed_by: Vec<Comparison<'a>>,
}

#[derive(Default)]
pub(super) struct Plan<'a> {
    /// From the strictest on. A row that one rule does not find is left to the next.
    pub(super) rules: Vec<Rule<'a>>,
    /// If no rule finds a row and one of these does, the row may still be there.
    pub(super) traces: Vec<Vec<Comparison<'a>>>,
    /// Too little is remembered to look for the rows at all.
    pub(super) is_blind: bool,
}

/// A column that the remembered rows have, and the table still has.
struct Field<'a> {
    index: usize,
    place: usize,
    attribute: &'a Attribute,
    /// It was part of the table's unique key.
    is_key: bool,
    /// Its value is remembered in full.
    is_whole: bool,
    is_assigned: bool,
    may_be_rewritten: bool,
    is_retyped: bool,
}

impl<'a> Plan<'a> {
    /// For rows that committed at `written_at`. With `may_fail`, the first rule may cast a key to a new type
    /// that cannot hold it, which fails the statement and is otherwise much faster.
    pub(super) fn new(definition: &'a Definition, key: &RowKey, written_at: Lsn, may_fail: bool) -> Self {
        let fields = fields(definition, key, written_at);
        let compare = |method: Method, wanted: &dyn Fn(&Field<'_>) -> bool| -> Vec<_> {
            let comparison = |it: &Field<'a>| Comparison { index: it.index, attribute: it.attribute, method };
            fields.iter().filter(|field| wanted(field)).map(comparison).collect()
        };
        let rule = |equal, is_counted| Rule { equal, is_counted, confirmed_by: Vec::new() };
        let only = |rule| Self { rules: vec![rule], ..Self::default() };

        let table_key = definition.table.key_indexes();
        let in_table_key = |field: &Field<'_>| field.is_whole && table_key.contains(&field.place);
        let has_table_key =
            !table_key.is_empty() && compare(Method::Typed, &in_table_key).len() == table_key.len();
        let whole: Vec<_> = fields.iter().filter(|field| field.is_whole).collect();
        let is_complete = whole.len() == key.indexes.len();
        let is_intact = is_complete && whole.iter().all(|field| !field.may_be_rewritten);
        if is_intact && has_table_key && whole.len() == table_key.len() {
            return only(rule(compare(Method::Typed, &in_table_key), false));
        }
        if is_intact
            && table_key.is_empty()
            && whole.iter().map(|field| field.place).eq(definition.unassigned())
        {
            return only(rule(compare(Method::Text, &|field| field.is_whole), false));
        }

        let is_suspect_key = |field: &Field<'_>| field.is_key && field.may_be_rewritten;
        let has_evidence = |wanted: &dyn Fn(&Field<'_>) -> bool| {
            fields.iter().any(|field| wanted(field) && !field.is_assigned)
        };
        // Without a column beside the key, part of the key could match other rows.
        if !is_intact && !has_evidence(&|field| !field.is_key) {
            return Self { is_blind: true, ..Self::default() };
        }
        let mut plan = Self::default();
        let mut everything = compare(Method::Abridged, &|_| true);
        if has_table_key && (may_fail || !fields.iter().any(|field| in_table_key(field) && field.is_retyped))
        {
            everything.extend(compare(Method::Typed, &in_table_key));
        }
        plan.rules.push(rule(everything, !has_table_key));
        if fields.iter().any(is_suspect_key) {
            plan.rules.push(rule(compare(Method::Abridged, &|field| !is_suspect_key(field)), true));
        }
        let old_key = compare(Method::Abridged, &|field| field.is_key && is_complete);
        let is_comparable = |field: &Field<'_>| !is_suspect_key(field) && !field.is_retyped;
        if !old_key.is_empty()
            && fields.iter().any(|it| it.is_retyped && !it.is_key)
            && has_evidence(&is_comparable)
        {
            let equal = compare(Method::Abridged, &is_comparable);
            plan.rules.push(Rule { equal, is_counted: true, confirmed_by: old_key.clone() });
        }

        let is_kept = |field: &Field<'_>| !field.may_be_rewritten;
        if has_evidence(&is_kept) && fields.iter().any(|field| field.may_be_rewritten && !field.is_key) {
            plan.traces.push(compare(Method::Abridged, &is_kept));
        }
        // A row whose marker has changed has been marked already, as when its event was repeated.
        if !old_key.is_empty() {
            plan.traces.push(compare(Method::Abridged, &|it| it.is_key || it.is_assigned && !it.is_retyped));
        }
        plan
    }
}

fn fields<'a>(definition: &'a Definition, key: &RowKey, written_at: Lsn) -> Vec<Field<'a>> {
    let history = &definition.history;
    let field = |(index, place): (usize, Option<usize>)| {
        let (place, is_whole) = (place?, key.indexes.contains(&index));
        let attribute = &definition.table.attributes[place];
        let may_be_rewritten = written_at < history.columns[place].rewritten_before;
        (!attribute.is_dropped && attribute.generated.is_none()).then(|| Field {
            index,
            place,
            attribute,
            is_key: is_whole && key.is_unique,
            is_whole,
            is_assigned: assigns(&definition.config, &attribute.column.name),
            may_be_rewritten,
            is_retyped: may_be_rewritten && key.layout[index].type_oid != attribute.column.type_oid,
        })
    };
    history.align(&key.layout).into_iter().enumerate().filter_map(field).collect()
}

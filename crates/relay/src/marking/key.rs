//! What is remembered of a delivered row in order to find it again.

use std::borrow::Cow;
use std::sync::Arc;

use openssl::sha::Sha256;
use outboxd_config::{AfterPublish, Outbox};
use outboxd_decoder::tuple;
use outboxd_router::Column;

use crate::catalog::Attribute;
use crate::outbox::{Definition, targets};

/// A longer value is abridged. An abridged value is never longer than this.
const LONGEST_WHOLE: usize = 44;
/// So much of a value goes into its digest, which bounds the work for a large payload.
const DIGESTED: usize = 1024;

/// The columns that tell one row of an outbox from the others.
pub(crate) struct RowKey {
    pub(crate) outbox: Arc<str>,
    pub(crate) columns: Vec<String>,
    /// They are the table's own key.
    pub(crate) is_unique: bool,
    /// All the columns of such a row, as they were called when it was written.
    pub(super) layout: Arc<[Column]>,
    pub(super) indexes: Vec<usize>,
}

impl RowKey {
    /// The table's key or, if it has none or the rows lack it, every column that marking leaves alone.
    pub(crate) fn new(definition: &Definition, outbox: Arc<str>, layout: Arc<[Column]>) -> Self {
        let places = definition.history.align(&layout);
        let indexes_of = |wanted: Vec<usize>| {
            wanted.into_iter().map(|wanted| places.iter().position(|place| *place == Some(wanted)))
        };
        let key = indexes_of(definition.table.key_indexes()).collect::<Option<Vec<_>>>();
        let key = key.filter(|key| !key.is_empty());
        let is_unique = key.is_some();
        let indexes = key.unwrap_or_else(|| indexes_of(unassigned(definition)).flatten().collect());
        let columns = indexes.iter().map(|index| layout[*index].name.clone()).collect();
        Self { outbox, columns, is_unique, layout, indexes }
    }

    pub(crate) fn values<'a>(
        &'a self,
        row: &'a [Option<&'a [u8]>],
    ) -> impl ExactSizeIterator<Item = Option<&'a [u8]>> {
        self.indexes.iter().map(|index| row.get(*index).copied().flatten())
    }

    /// The row as a tuple, with the key whole and the other values abridged. Those tell which row is meant
    /// if a migration changes the key before the row is marked.
    #[inline]
    pub(super) fn remember(&self, row: &[Option<&[u8]>]) -> Box<[u8]> {
        let kept = |(index, value): (usize, &Option<_>)| {
            value.map(
                |value| if self.indexes.contains(&index) { Cow::Borrowed(value) } else { abridge(value) },
            )
        };
        let values: Vec<_> = row.iter().enumerate().map(kept).collect();
        let mut encoded = Vec::with_capacity(256);
        tuple::encode(values.iter().map(Option::as_deref), &mut encoded);
        encoded.into()
    }
}

/// A short value itself, and for a long one a digest of its beginning and then its length.
pub(super) fn abridge(value: &[u8]) -> Cow<'_, [u8]> {
    if value.len() <= LONGEST_WHOLE {
        return Cow::Borrowed(value);
    }
    let mut hasher = Sha256::new();
    hasher.update(&value[..value.len().min(DIGESTED)]);
    Cow::Owned(format!("{}{}", hex::encode(&hasher.finish()[..16]), value.len()).into_bytes())
}

/// SQL that does to a column what [`abridge`] does to its text.
pub(super) fn abridged(column: &str) -> String {
    let bytes = format!("convert_to(concat({column}), 'UTF8')");
    format!(
        "CASE WHEN length({bytes}) <= {LONGEST_WHOLE} THEN concat({column})
         ELSE left(encode(sha256(substring({bytes} FOR {DIGESTED})), 'hex'), 32) || length({bytes}) END"
    )
}

impl crate::Outbox {
    /// Whether `after_publish` sets this column.
    pub(crate) fn is_marker(&self, column: &str) -> bool {
        assigns(&self.config, column)
    }
}

pub(super) fn assigns(outbox: &Outbox, column: &str) -> bool {
    let AfterPublish::Set(assignments) = &outbox.after_publish else { return false };
    targets(assignments).iter().any(|target| target == column)
}

/// The places, among the table's attributes, of the columns that marking cannot change.
pub(super) fn unassigned(Definition { table, config, .. }: &Definition) -> Vec<usize> {
    let is_kept =
        |it: &Attribute| !it.is_dropped && it.generated.is_none() && !assigns(config, &it.column.name);
    (0..table.attributes.len()).filter(|place| is_kept(&table.attributes[*place])).collect()
}

//! What is remembered of a delivered row, so that `after_publish` can find it again.

use std::borrow::Cow;
use std::sync::Arc;

use outboxd_decoder::{Lsn, Origin, tuple};
use outboxd_router::Column;
use sha2::{Digest, Sha256};

/// The columns that tell one row of an outbox from the others.
pub struct RowKey {
    pub outbox: Arc<str>,
    /// All the columns of such a row, as they were called when it was written.
    pub layout: Arc<[Column]>,
    /// Where the key's columns are in `layout`.
    pub indexes: Vec<usize>,
    /// They are the table's own key.
    pub is_unique: bool,
}

/// A delivered row.
#[derive(Clone)]
pub struct Mark {
    pub key: Arc<RowKey>,
    /// The row as a tuple, with the key whole and the other values abridged. Those tell which row is meant
    /// if a migration changes the key before the row is marked.
    pub values: Box<[u8]>,
    pub xid: Option<u32>,
    /// Zero for a row that was read from the table.
    pub commit_lsn: Lsn,
}

impl Mark {
    /// A longer value is abridged. An abridged value is never longer than this.
    pub const LONGEST_WHOLE: usize = 44;
    /// So much of a value goes into its digest, which bounds the work for a large payload.
    pub const DIGESTED: usize = 1024;

    #[inline]
    pub(crate) fn new(key: &Arc<RowKey>, row: &[Option<&[u8]>], origin: Option<&Origin>) -> Self {
        let kept = |index, value| {
            if key.indexes.contains(&index) { Cow::Borrowed(value) } else { Self::abridge(value) }
        };
        let values: Vec<_> = (0..).zip(row).map(|(index, value)| value.map(|it| kept(index, it))).collect();
        let mut encoded = Vec::with_capacity(256);
        tuple::encode(values.iter().map(Option::as_deref), &mut encoded);
        let (xid, commit_lsn) = origin.map(|origin| (origin.xid, origin.commit_lsn)).unzip();
        Self { key: key.clone(), values: encoded.into(), xid, commit_lsn: commit_lsn.unwrap_or_default() }
    }

    /// A short value itself, and for a long one a digest of its beginning and then its length.
    pub fn abridge(value: &[u8]) -> Cow<'_, [u8]> {
        if value.len() <= Self::LONGEST_WHOLE {
            return Cow::Borrowed(value);
        }
        let digest = Sha256::digest(&value[..value.len().min(Self::DIGESTED)]);
        Cow::Owned(format!("{}{}", hex::encode(&digest[..16]), value.len()).into_bytes())
    }
}

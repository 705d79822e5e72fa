//! The mapping's `filter`, which picks the rows that are events.

const BPCHAR: u32 = 1042;
const NUMERIC: u32 = 1700;

/// The values that a filter accepts in one column.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Accepted {
    /// In Postgres's text form.
    pub values: Vec<String>,
    pub null: bool,
    /// Set for `citext`, which has no fixed OID by which the router could know it.
    pub ignores_case: bool,
}

impl Accepted {
    /// Whether Postgres can print equal values of this type differently, so that SQL must compare them
    /// as values to agree with the router.
    pub fn compares_by_value(type_oid: u32) -> bool {
        matches!(type_oid, BPCHAR | NUMERIC)
    }

    /// Whether this accepts all that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        (self.null || !other.null) && other.values.iter().all(|value| self.values.contains(value))
    }

    #[inline]
    pub(crate) fn matches(&self, type_oid: u32, value: Option<&[u8]>) -> bool {
        let Some(value) = value else { return self.null };
        if self.ignores_case {
            let value = String::from_utf8_lossy(value).to_lowercase();
            return self.values.iter().any(|accepted| accepted.to_lowercase() == value);
        }
        let value = significant(type_oid, value);
        self.values.iter().any(|accepted| significant(type_oid, accepted.as_bytes()) == value)
    }
}

/// A value without the padding that its type ignores: spaces for `char(n)`, and zeros for `numeric`.
fn significant(type_oid: u32, text: &[u8]) -> &[u8] {
    match type_oid {
        BPCHAR => trim_end(text, b' '),
        NUMERIC if text.contains(&b'.') => trim_end(trim_end(text, b'0'), b'.'),
        _ => text,
    }
}

fn trim_end(text: &[u8], padding: u8) -> &[u8] {
    &text[..text.iter().rposition(|byte| *byte != padding).map_or(0, |last| last + 1)]
}

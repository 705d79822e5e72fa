//! A template bound to a table's columns, and the memory it works in.

use xxhash_rust::xxh3::Xxh3Default;

use crate::step::{Output, Step};

/// Working memory, reused from row to row.
#[derive(Debug, Default)]
pub struct Scratch {
    /// What the record's pieces point into.
    pub(crate) out: Vec<u8>,
    /// The input of a step that reads what the previous one wrote.
    pub(crate) stage: Vec<u8>,
    pub(crate) spare: Vec<u8>,
}

impl Scratch {
    /// Above Kafka's default record size, so that ordinary rows never allocate.
    const RETAINED: usize = 2 << 20;

    pub(crate) fn reset(&mut self) {
        for buffer in [&mut self.out, &mut self.stage, &mut self.spare] {
            buffer.clear();
            if buffer.capacity() > Self::RETAINED {
                *buffer = Vec::new();
            }
        }
    }

    /// Bytes of memory held.
    pub fn capacity(&self) -> usize {
        self.out.capacity() + self.stage.capacity() + self.spare.capacity()
    }

    /// Frees the end of `out` by moving everything from `start` on into `stage`.
    pub(crate) fn stage_from(&mut self, start: usize) {
        self.stage.clear();
        self.stage.extend_from_slice(&self.out[start..]);
        self.out.truncate(start);
    }
}

/// Part of a record. What was written is held by offset, since the buffer may still move.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Piece<'a> {
    Borrowed(&'a [u8]),
    Written { start: usize, end: usize },
}

impl<'a> Piece<'a> {
    pub(crate) fn since(start: usize, out: &[u8]) -> Self {
        Self::Written { start, end: out.len() }
    }

    pub(crate) fn append(bytes: &[u8], out: &mut Vec<u8>) -> Self {
        out.extend_from_slice(bytes);
        Self::since(out.len() - bytes.len(), out)
    }

    pub(crate) fn resolve(self, out: &'a [u8]) -> &'a [u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Written { start, end } => &out[start..end],
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Expression {
    Null,
    Literal(Vec<u8>),
    Column(usize),
    /// `subject` names the input in errors.
    Apply {
        input: Box<Expression>,
        step: Step,
        subject: String,
    },
    /// Fails where the input is NULL.
    Required {
        input: Box<Expression>,
        subject: String,
    },
    /// A NULL part adds nothing.
    Concat(Vec<Expression>),
    /// A UUID from the named columns' values.
    Digest(Vec<(String, usize)>),
}

impl Expression {
    /// Gives `None` for NULL. A written result is exactly what this call has appended to `scratch.out`.
    #[inline]
    pub(crate) fn evaluate<'a>(
        &'a self,
        row: &[Option<&'a [u8]>],
        scratch: &mut Scratch,
    ) -> Result<Option<Piece<'a>>, String> {
        match self {
            Self::Null => Ok(None),
            Self::Literal(bytes) => Ok(Some(Piece::Borrowed(bytes))),
            Self::Column(index) => Ok(row[*index].map(Piece::Borrowed)),
            Self::Apply { input, step, subject } => {
                let input = input.evaluate(row, scratch)?;
                apply(step, input, scratch).map_err(|problem| format!("{subject} {problem}"))
            }
            Self::Required { input, subject } => {
                input.evaluate(row, scratch)?.map(Some).ok_or_else(|| format!("{subject} is null"))
            }
            Self::Concat(parts) => {
                let start = scratch.out.len();
                for part in parts {
                    if let Some(Piece::Borrowed(bytes)) = part.evaluate(row, scratch)? {
                        scratch.out.extend_from_slice(bytes);
                    }
                }
                Ok(Some(Piece::since(start, &scratch.out)))
            }
            Self::Digest(columns) => Ok(Some(digest(columns, row, &mut scratch.out))),
        }
    }
}

fn apply<'a>(
    step: &Step,
    input: Option<Piece<'a>>,
    scratch: &mut Scratch,
) -> Result<Option<Piece<'a>>, crate::Problem> {
    if let Some(Piece::Written { start, .. }) = input {
        scratch.stage_from(start);
    }
    let Scratch { out, stage, spare } = scratch;
    let start = out.len();
    let bytes = input.map(|piece| if let Piece::Borrowed(bytes) = piece { bytes } else { stage.as_slice() });
    Ok(match (step.apply(bytes, spare, out)?, input) {
        (Output::Null, _) => None,
        (Output::Written, _) => Some(Piece::since(start, out)),
        (Output::Part(part), Some(Piece::Borrowed(bytes))) => Some(Piece::Borrowed(&bytes[part])),
        (Output::Part(part), _) => Some(Piece::append(&stage[part], out)),
    })
}

/// Consumers deduplicate on this, so it must never change between releases. NULLs are left out, so that adding
/// a column alters no existing row's id.
#[inline(never)]
fn digest(columns: &[(String, usize)], row: &[Option<&[u8]>], out: &mut Vec<u8>) -> Piece<'static> {
    let mut hasher = Xxh3Default::new();
    for bytes in columns.iter().filter_map(|(name, index)| Some([name.as_bytes(), row[*index]?])).flatten() {
        hasher.update(&(bytes.len() as u64).to_le_bytes());
        hasher.update(bytes);
    }
    let id = uuid::Builder::from_custom_bytes(hasher.digest128().to_be_bytes()).into_uuid();
    Piece::append(id.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()).as_bytes(), out)
}

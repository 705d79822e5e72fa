//! Postgres's text form of a one-dimensional array.

use crate::Problem;

const MALFORMED: Problem = "is not a one-dimensional array";

/// Reads an array's elements in order.
pub(crate) struct Elements<'t>(&'t [u8]);

/// An element without its quotes, but with its backslashes.
#[derive(Clone, Copy)]
pub(crate) struct Element<'t>(&'t [u8]);

impl<'t> Elements<'t> {
    pub(crate) fn new(text: &'t [u8]) -> Result<Self, Problem> {
        // An array that does not start at 1 is prefixed with its bounds: [0:1]={a,b}
        let start = memchr::memchr(b'{', text).ok_or(MALFORMED)?;
        match &text[start..] {
            [b'{', b'{', ..] => Err(MALFORMED),
            [b'{', inner @ .., b'}'] => Ok(Self(inner)),
            _ => Err(MALFORMED),
        }
    }
}

impl<'t> Iterator for Elements<'t> {
    /// `None` is a NULL element.
    type Item = Option<Element<'t>>;

    fn next(&mut self) -> Option<Self::Item> {
        let quoted = *self.0.first()? == b'"';
        let (text, stop) = if quoted { (&self.0[1..], b'"') } else { (self.0, b',') };
        let mut end = 0;
        while let Some(&byte) = text.get(end).filter(|&&byte| byte != stop) {
            end += if byte == b'\\' { 2 } else { 1 };
        }
        let element = &text[..end.min(text.len())];
        self.0 = text.get(end + 1 + usize::from(quoted)..).unwrap_or_default();
        Some((quoted || element != b"NULL").then_some(Element(element)))
    }
}

impl Element<'_> {
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        unescape(self.0, out);
    }
}

/// Copies `text`, taking each byte that follows a backslash literally.
pub(crate) fn unescape(text: &[u8], out: &mut Vec<u8>) {
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        out.extend(if *byte == b'\\' { bytes.next() } else { Some(byte) });
    }
}

/// Writes an array in JSON's notation, with `element` writing each value that is not NULL.
pub(crate) fn write_json(
    text: &[u8],
    spare: &mut Vec<u8>,
    out: &mut Vec<u8>,
    element: impl Fn(&[u8], &mut Vec<u8>) -> Result<(), Problem>,
) -> Result<(), Problem> {
    out.push(b'[');
    for (index, value) in Elements::new(text)?.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        match value {
            None => out.extend_from_slice(b"null"),
            Some(value) => {
                spare.clear();
                value.write(spare);
                element(spare, out)?;
            }
        }
    }
    out.push(b']');
    Ok(())
}

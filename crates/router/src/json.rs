//! Reads and writes JSON as text. No tree is built, so no member or digit can be lost on the way.

use std::ops::Range;

use crate::Problem;

const MAX_DEPTH: usize = 1024;
pub(crate) const TOO_DEEP: Problem = "nests JSON more than 1024 levels deep";
const INVALID: Problem = "is not valid JSON";
const NOT_AN_OBJECT: Problem = "is not a JSON object";

pub(crate) fn ensure_utf8(bytes: &[u8]) -> Result<&str, Problem> {
    str::from_utf8(bytes).map_err(|_| "is not UTF-8")
}

/// Checks that `text` is exactly one JSON value.
pub(crate) fn validate(text: &[u8]) -> Result<(), Problem> {
    ensure_utf8(text)?;
    let mut scanner = Scanner { text, at: 0 };
    scanner.value()?;
    scanner.end()
}

/// Finds an object's member or an array's element. Of repeated names the last counts, as in Postgres.
pub(crate) fn child(text: &[u8], name: &str, spare: &mut Vec<u8>) -> Result<Option<Range<usize>>, Problem> {
    let mut found = None;
    match text.trim_ascii_start().first() {
        Some(b'{') => for_each_member(text, |key, value| {
            let mark = spare.len();
            if unquote(key, spare)?.unwrap_or(&spare[mark..]) == name.as_bytes() {
                found = Some(value);
            }
            spare.truncate(mark);
            Ok(())
        })?,
        Some(b'[') => {
            let (wanted, mut index) = (name.parse().ok(), 0_usize);
            Scanner::for_each_item(text, b'[', b']', |scanner| {
                let value = scanner.value()?;
                if wanted == Some(index) {
                    found = Some(value);
                }
                index += 1;
                Ok(())
            })?;
        }
        _ => validate(text)?,
    }
    Ok(found)
}

/// Visits each member's name, still quoted, and the place of its value.
pub(crate) fn for_each_member<'t>(
    text: &'t [u8],
    mut visit: impl FnMut(&'t [u8], Range<usize>) -> Result<(), Problem>,
) -> Result<(), Problem> {
    Scanner::for_each_item(text, b'{', b'}', |scanner| visit(&text[scanner.key()?], scanner.value()?))
}

/// The content of a scanned string. One with escapes is appended to `out` instead, and gives `None`.
pub(crate) fn unquote<'t>(string: &'t [u8], out: &mut Vec<u8>) -> Result<Option<&'t [u8]>, Problem> {
    let [b'"', content @ .., b'"'] = string else { return Err(INVALID) };
    if !content.contains(&b'\\') {
        return Ok(Some(content));
    }
    let mut rest = content;
    while let Some(at) = memchr::memchr(b'\\', rest) {
        out.extend_from_slice(&rest[..at]);
        rest = &rest[at..];
        let first = take_escape(&mut rest)?;
        let second = (0xD800..0xDC00).contains(&first).then(|| take_escape(&mut rest).ok()).flatten();
        let Some(Ok(character)) = char::decode_utf16([first].into_iter().chain(second)).next() else {
            return Err("holds half of a surrogate pair");
        };
        out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
    }
    out.extend_from_slice(rest);
    Ok(None)
}

/// Consumes one escape and gives its UTF-16 unit.
fn take_escape(text: &mut &[u8]) -> Result<u16, Problem> {
    let [b'\\', letter, rest @ ..] = *text else { return Err(INVALID) };
    *text = rest;
    Ok(u16::from(match letter {
        b'"' | b'\\' | b'/' => *letter,
        b'b' => 8,
        b'f' => 12,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'u' => {
            let mut unit = [0; 2];
            hex::decode_to_slice(text.split_off(..4).ok_or(INVALID)?, &mut unit).map_err(|_| INVALID)?;
            return Ok(u16::from_be_bytes(unit));
        }
        _ => return Err(INVALID),
    }))
}

/// How a string spells characters beyond U+FFFF.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Astral {
    Utf8,
    Escaped,
}

pub(crate) fn write_string(text: &[u8], astral: Astral, out: &mut Vec<u8>) -> Result<(), Problem> {
    let mut rest = ensure_utf8(text)?;
    let special = |byte: u8| {
        byte < 0x20 || byte == b'"' || byte == b'\\' || (byte >= 0xF0 && astral == Astral::Escaped)
    };
    out.push(b'"');
    while let Some(at) = rest.bytes().position(special) {
        out.extend_from_slice(&rest.as_bytes()[..at]);
        let mut characters = rest[at..].chars();
        characters.next().into_iter().for_each(|character| write_escape(character, out));
        rest = characters.as_str();
    }
    out.extend_from_slice(rest.as_bytes());
    out.push(b'"');
    Ok(())
}

fn write_escape(character: char, out: &mut Vec<u8>) {
    let letter = match character {
        '"' => b'"',
        '\\' => b'\\',
        '\u{8}' => b'b',
        '\u{c}' => b'f',
        '\n' => b'n',
        '\r' => b'r',
        '\t' => b't',
        _ => {
            for unit in character.encode_utf16(&mut [0; 2]) {
                out.extend_from_slice(b"\\u");
                out.extend(
                    [12, 8, 4, 0].map(|shift| b"0123456789ABCDEF"[usize::from((*unit >> shift) & 15)]),
                );
            }
            return;
        }
    };
    out.extend([b'\\', letter]);
}

/// Copies valid JSON without the white space between its tokens.
pub(crate) fn write_compact(text: &[u8], out: &mut Vec<u8>) -> Result<(), Problem> {
    let mut scanner = Scanner { text, at: 0 };
    while let Some(byte) = scanner.peek() {
        if byte == b'"' {
            out.extend_from_slice(&text[scanner.string()?]);
        } else {
            out.push(byte);
            scanner.at += 1;
        }
    }
    Ok(())
}

struct Scanner<'t> {
    text: &'t [u8],
    /// Never past the end of `text`.
    at: usize,
}

impl<'t> Scanner<'t> {
    /// Calls `item` at the start of each item of the container that makes up all of `text`.
    fn for_each_item(
        text: &'t [u8],
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        ensure_utf8(text)?;
        let mut scanner = Self { text, at: 0 };
        scanner.expect(open).map_err(|_| NOT_AN_OBJECT)?;
        if !scanner.eat(close) {
            item(&mut scanner)?;
            while scanner.eat(b',') {
                item(&mut scanner)?;
            }
            scanner.expect(close)?;
        }
        scanner.end()
    }

    /// Skips white space and gives the byte after it.
    fn peek(&mut self) -> Option<u8> {
        while self.take(b" \t\r\n") {}
        self.text.get(self.at).copied()
    }

    /// Takes the very next byte if it is one of `any`.
    fn take(&mut self, any: &[u8]) -> bool {
        let found = self.text.get(self.at).is_some_and(|byte| any.iter().any(|wanted| wanted == byte));
        self.at += usize::from(found);
        found
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, byte: u8) -> Result<(), Problem> {
        self.eat(byte).then_some(()).ok_or(INVALID)
    }

    fn end(&mut self) -> Result<(), Problem> {
        self.peek().map_or(Ok(()), |_| Err(INVALID))
    }

    fn key(&mut self) -> Result<Range<usize>, Problem> {
        let name = self.string()?;
        self.expect(b':').map(|()| name)
    }

    /// Passes one whole value, without recursion.
    fn value(&mut self) -> Result<Range<usize>, Problem> {
        self.peek();
        let start = self.at;
        // One bit per open container, set for an object.
        let mut objects = [0_u64; MAX_DEPTH / 64];
        let is_object = |objects: &[u64], level: usize| (objects[level / 64] >> (level % 64)) & 1 == 1;
        let closer = |object| if object { b'}' } else { b']' };
        let mut depth = 0;
        loop {
            if depth > 0 && is_object(&objects, depth - 1) {
                self.key()?;
            }
            if let Some(open @ (b'{' | b'[')) = self.peek() {
                let word = objects.get_mut(depth / 64).ok_or(TOO_DEEP)?;
                *word = (*word & !(1 << (depth % 64))) | (u64::from(open == b'{') << (depth % 64));
                self.at += 1;
                if !self.eat(closer(open == b'{')) {
                    depth += 1;
                    continue;
                }
            } else {
                self.scalar()?;
            }
            while depth > 0 && !self.eat(b',') {
                depth -= 1;
                self.expect(closer(is_object(&objects, depth)))?;
            }
            if depth == 0 {
                return Ok(start..self.at);
            }
        }
    }

    fn scalar(&mut self) -> Result<(), Problem> {
        let word: &[u8] = match self.peek() {
            Some(b'"') => return self.string().map(drop),
            Some(b't') => b"true",
            Some(b'f') => b"false",
            Some(b'n') => b"null",
            _ => return self.number(),
        };
        self.text[self.at..].starts_with(word).then(|| self.at += word.len()).ok_or(INVALID)
    }

    fn number(&mut self) -> Result<(), Problem> {
        self.take(b"-");
        if !self.take(b"0") {
            self.digits()?;
        }
        if self.take(b".") {
            self.digits()?;
        }
        if self.take(b"eE") {
            self.take(b"+-");
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<(), Problem> {
        let count = self.text[self.at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        (count > 0).then_some(()).ok_or(INVALID)
    }

    fn string(&mut self) -> Result<Range<usize>, Problem> {
        self.expect(b'"')?;
        let start = self.at - 1;
        let mut rest = &self.text[self.at..];
        loop {
            let special = rest.iter().position(|&byte| byte == b'"' || byte == b'\\' || byte < 0x20);
            rest = &rest[special.ok_or(INVALID)?..];
            if rest[0] == b'"' {
                self.at = self.text.len() - rest.len() + 1;
                return Ok(start..self.at);
            }
            take_escape(&mut rest)?;
        }
    }
}

//! Finds the column names in the pieces of SQL that a configuration holds.

use outboxd_connect::quote_ident;

/// A token, with the spaces and comments before it.
struct Token<'a> {
    gap: &'a str,
    text: &'a str,
}

impl Token<'_> {
    /// The identifier or keyword, as Postgres reads it.
    fn name(&self) -> Option<String> {
        match self.text.strip_prefix('"') {
            Some(quoted) => Some(quoted.strip_suffix('"')?.replace("\"\"", "\"")),
            None => (self.text.starts_with(starts_name) && !self.text.contains('\''))
                .then(|| self.text.to_ascii_lowercase()),
        }
    }
}

fn starts_name(c: char) -> bool {
    c.is_ascii_alphabetic() || c == '_' || !c.is_ascii()
}

/// The last token is empty, and has what follows the SQL as its gap.
fn tokens(mut sql: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    loop {
        let (gap, rest) = sql.split_at(sql.len() - skip_gap(sql).len());
        let (text, rest) = rest.split_at(token_length(rest));
        tokens.push(Token { gap, text });
        if text.is_empty() {
            return tokens;
        }
        sql = rest;
    }
}

fn skip_gap(mut sql: &str) -> &str {
    let mut depth = 0;
    loop {
        let skipped = match sql.chars().next() {
            None => return sql,
            _ if sql.starts_with("/*") => {
                depth += 1;
                2
            }
            _ if depth > 0 && sql.starts_with("*/") => {
                depth -= 1;
                2
            }
            Some(c) if depth > 0 || c.is_ascii_whitespace() => c.len_utf8(),
            _ if sql.starts_with("--") => sql.find('\n').unwrap_or(sql.len()),
            _ => return sql,
        };
        sql = &sql[skipped..];
    }
}

fn token_length(sql: &str) -> usize {
    let word = |from: usize, also: &str| {
        let ends = |c: char| !(starts_name(c) || c.is_ascii_digit() || also.contains(c));
        sql[from..].find(ends).map_or(sql.len(), |length| from + length)
    };
    match sql.as_bytes() {
        [] => 0,
        [b'e' | b'E', b'\'', ..] => 1 + quoted_length(&sql.as_bytes()[1..], true),
        [b'\'' | b'"', ..] => quoted_length(sql.as_bytes(), false),
        [b'$', ..] if sql[word(1, "")..].starts_with('$') => {
            let (tag, body) = sql.split_at(word(1, "") + 1);
            body.find(tag).map_or(sql.len(), |length| length + 2 * tag.len())
        }
        [b':', b':', ..] => 2,
        _ => word(0, "$").max(1),
    }
}

/// The length of text that ends with the quote that it begins with.
fn quoted_length(sql: &[u8], has_escapes: bool) -> usize {
    let (quote, mut at) = (sql[0], 1);
    while let Some(&byte) = sql.get(at) {
        match byte {
            b'\\' if has_escapes => at += 2,
            _ if byte != quote => at += 1,
            _ if sql.get(at + 1) == Some(&quote) => at += 2,
            _ => return at + 1,
        }
    }
    sql.len()
}

/// Gives each column that `new_name` knows its new name. With `unqualify`, it also takes the table's name
/// from before columns. SQL with a subquery stays as it is, since a name there may belong to another table.
pub(super) fn follow<'a>(sql: &str, new_name: impl Fn(&str) -> Option<&'a str>, unqualify: bool) -> String {
    let tokens = tokens(sql);
    if tokens.iter().any(|token| token.text.eq_ignore_ascii_case("select")) {
        return sql.to_owned();
    }
    let (mut followed, mut start) = (String::new(), 0);
    while start < tokens.len() {
        // A name and its qualifiers, or any other token alone.
        let mut end = start;
        while tokens[end].name().is_some() && tokens[end + 1].text == "." && tokens[end + 2].name().is_some()
        {
            end += 2;
        }
        let is_cast = start > 0 && ["::", "."].contains(&tokens[start - 1].text);
        let is_call_or_constant = tokens.get(end + 1).is_some_and(|next| next.text.starts_with(['(', '\'']));
        let column = tokens[end].name().filter(|_| !is_cast && !is_call_or_constant);
        followed.push_str(tokens[start].gap);
        if column.is_none() || !unqualify {
            followed.extend(tokens[start..end].iter().map(|token| token.text));
        }
        match column.and_then(|name| new_name(&name)) {
            Some(name) => followed.push_str(&quote_ident(name)),
            None => followed.push_str(tokens[end].text),
        }
        start = end + 1;
    }
    followed
}

/// The columns that a `SET` clause assigns.
pub(super) fn targets(assignments: &str) -> Vec<String> {
    let (mut targets, mut depth, mut is_target, mut previous) = (Vec::new(), 0, true, ",");
    for token in tokens(assignments) {
        match token.text {
            "(" | "[" => depth += 1,
            ")" | "]" => depth -= 1,
            "," if depth == 0 => is_target = true,
            "=" if depth == 0 => is_target = false,
            _ if is_target && [",", "("].contains(&previous) => targets.extend(token.name()),
            _ => {}
        }
        previous = token.text;
    }
    targets
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_that_is_only_read_is_no_target() {
        assert_eq!(targets(r#"Sent_At = greatest(now(), created_at), "By" = 'a, b = c'"#), ["sent_at", "By"]);
        assert_eq!(targets("(a, b, c) = (1, d, e), f[g] = h IN (i, j = k) -- , l = 1"), ["a", "b", "c", "f"]);
    }

    #[test]
    fn only_columns_are_renamed() {
        let follow = |sql, unqualify| follow(sql, |name| (name == "date").then_some("Day"), unqualify);
        assert_eq!(follow(r#"DATE = t."date" -- date"#, false), r#""Day" = t."Day" -- date"#);
        assert_eq!(follow("s.t.date < s.f(t.n)", true), r#""Day" < s.f(n)"#);
        for same in [
            r"date(x)::date > date 'date' AND $a$ date $a$ = E'\' date' /* /* */ date */",
            r#""Date" = 'it''s date' AND (x).date"#,
            "date IN (SELECT date FROM holidays)",
            "é. '",
            "a.",
            "$é \"",
            "E'\\",
        ] {
            assert_eq!(follow(same, true), same);
        }
    }
}

//! Finds the column names in the pieces of SQL that a configuration holds.

use outboxd_connect::quote_ident;
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::tokenizer::{Location, Token as Kind, Tokenizer};

/// A token, with the spaces and comments before it.
#[derive(Default)]
struct Token<'a> {
    gap: &'a str,
    text: &'a str,
    /// The identifier or keyword, as Postgres reads it.
    name: Option<String>,
}

/// The last token is empty, and its gap is what follows the SQL. SQL with an unclosed quote is all gap.
fn tokens(sql: &str) -> Vec<Token<'_>> {
    let offset = |Location { line, column }| {
        let start: usize = sql.split_inclusive('\n').take(line as usize - 1).map(str::len).sum();
        sql[start..].char_indices().nth(column as usize - 1).map_or(sql.len(), |(at, _)| start + at)
    };
    let (mut tokens, mut last_end) = (Vec::new(), 0);
    for found in Tokenizer::new(&PostgreSqlDialect {}, sql).tokenize_with_location().unwrap_or_default() {
        let name = match found.token {
            Kind::Whitespace(_) => continue,
            Kind::Word(word) if word.quote_style.is_none() => Some(word.value.to_ascii_lowercase()),
            Kind::Word(word) => Some(word.value),
            _ => None,
        };
        let (start, end) = (offset(found.span.start), offset(found.span.end));
        tokens.push(Token { gap: &sql[last_end..start], text: &sql[start..end], name });
        last_end = end;
    }
    tokens.push(Token { gap: &sql[last_end..], ..Token::default() });
    tokens
}

/// Gives each column that `new_name` knows its new name. With `unqualify`, it also takes the table's name
/// from before columns. SQL with a subquery stays as it is, since a name there may belong to another table.
pub(super) fn follow<'a>(sql: &str, new_name: impl Fn(&str) -> Option<&'a str>, unqualify: bool) -> String {
    if has_subquery(sql) {
        return sql.to_owned();
    }
    let tokens = tokens(sql);
    let (mut followed, mut start) = (String::new(), 0);
    while start < tokens.len() {
        // A name and its qualifiers, or any other token alone.
        let mut end = start;
        while tokens[end].name.is_some() && tokens[end + 1].text == "." && tokens[end + 2].name.is_some() {
            end += 2;
        }
        let is_cast = start > 0 && ["::", "."].contains(&tokens[start - 1].text);
        let is_call_or_constant = tokens.get(end + 1).is_some_and(|next| next.text.starts_with(['(', '\'']));
        let column = tokens[end].name.as_deref().filter(|_| !is_cast && !is_call_or_constant);
        followed.push_str(tokens[start].gap);
        if column.is_none() || !unqualify {
            followed.extend(tokens[start..end].iter().map(|token| token.text));
        }
        match column.and_then(&new_name) {
            Some(name) => followed.push_str(&quote_ident(name)),
            None => followed.push_str(tokens[end].text),
        }
        start = end + 1;
    }
    followed
}

pub(crate) fn has_subquery(sql: &str) -> bool {
    tokens(sql).iter().any(|token| token.text.eq_ignore_ascii_case("select"))
}

/// The same SQL, for a row that is not read from the table itself.
pub(crate) fn unqualified(sql: &str) -> String {
    follow(sql, |_| None, true)
}

/// Every identifier and keyword.
pub(crate) fn names(sql: &str) -> Vec<String> {
    tokens(sql).into_iter().filter_map(|token| token.name).collect()
}

/// Whether an expression is a string, a number or a truth value, with or without a cast.
pub(crate) fn is_constant(sql: &str) -> bool {
    let tokens = tokens(sql);
    let is_literal = tokens[0].text.starts_with(|first: char| first == '\'' || first.is_ascii_digit())
        || matches!(tokens[0].name.as_deref(), Some("true" | "false"));
    is_literal
        && tokens.get(1).is_some_and(|next| ["", "::"].contains(&next.text))
        && !sql.to_lowercase().contains("'now'")
}

/// Each column of a `SET` clause with its expression. `None` if an assignment has another form.
pub(crate) fn assignments(clause: &str) -> Option<Vec<(String, String)>> {
    let (tokens, mut depth) = (tokens(clause), 0);
    let is_separator = |token: &Token<'_>| {
        depth += i32::from(["(", "["].contains(&token.text)) - i32::from([")", "]"].contains(&token.text));
        token.text == "," && depth == 0
    };
    let assignment = |tokens: &[Token<'_>]| match tokens {
        [column, Token { text: "=", .. }, value @ ..] => {
            Some((column.name.clone()?, value.iter().flat_map(|token| [token.gap, token.text]).collect()))
        }
        _ => None,
    };
    tokens.split(is_separator).map(assignment).collect()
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
            _ if is_target && [",", "("].contains(&previous) => targets.extend(token.name),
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
    fn a_set_clause_comes_apart_at_its_own_commas() {
        let parts = assignments(r#"a = f(1, 2),"B"='x, y'::t"#).unwrap();
        assert_eq!(parts, [("a".into(), " f(1, 2)".into()), ("B".into(), "'x, y'::t".into())]);
        assert_eq!(parts.iter().map(|(_, value)| is_constant(value)).collect::<Vec<_>>(), [false, true]);
        assert_eq!(assignments("(a, b) = (1, 2)"), None);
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

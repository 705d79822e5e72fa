//! Finds out whether an SQL condition depends on the clock.
//!
//! Postgres plans the condition, which expands views and SQL functions, and its catalog gives the
//! volatility of each function that remains. It would be too strict to ask for an immutable condition, as an
//! index does: that also rules out subqueries, and casts that depend only on settings which the relay pins.

use outboxd_router::printable;
use tokio_postgres::Client;

/// `$1` is the plan, and `$2` the condition as it was written.
const CULPRIT: &str = r#"
    WITH plan(code) AS (SELECT regexp_replace($1, '"(?:[^"]|"")*"(?!\()|''(?:[^'']|'''')*''', '', 'g'))
    -- Functions. Of the stable ones that Postgres provides, only those that make a time from nothing count.
    SELECT proname || '()' FROM plan, regexp_matches(code, '(\w+|"(?:[^"]|"")*")\(', 'g') call
    JOIN pg_proc ON call[1] = quote_ident(proname)
    WHERE provolatile = 'v' OR provolatile = 's' AND (pronamespace <> 'pg_catalog'::regnamespace
        OR pronargs = 0 AND prorettype = 'timestamptz'::regtype)
    UNION ALL
    -- SQL's own words for the time, which are not in the catalog.
    SELECT word[1] FROM plan, regexp_matches(code, '\m(CURRENT_(?:DATE|TIME\w*)|LOCALTIME\w*)\M') word
    UNION ALL
    -- Constants such as 'now', which parsing has replaced by the time.
    SELECT quote_literal(word[1]) FROM regexp_matches($2, '''\s*(now|today|tomorrow|yesterday)\M', 'gi') word
    WHERE strpos($1, word[1]) = 0
    LIMIT 1"#;

/// What makes `condition` change with time on the rows of `from`. `written` is the condition as the file has it.
pub(crate) async fn culprit(
    sql: &Client,
    condition: &str,
    from: &str,
    written: &str,
) -> Result<Option<String>, tokio_postgres::Error> {
    // As a WHERE clause, it would vanish from the plan together with the partitions that it rules out.
    let explain = format!("EXPLAIN (VERBOSE, COSTS OFF) SELECT {condition} FROM {from}");
    let plan = sql.query_scalar::<String, _>(&explain, &[]).await?.join("\n");
    let culprit: Option<String> = sql.query_opt_scalar(CULPRIT, &[&plan, &written]).await?;
    Ok(culprit.map(|culprit| printable(&culprit)))
}

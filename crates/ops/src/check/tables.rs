//! What works with an outbox's table as it is, and could be faster, smaller or less surprising.

use outboxd_base::Result;
use outboxd_config::AfterPublish;
use outboxd_connect::{Sql, quote_ident};
use outboxd_router::printable;
use outboxd_source::Outbox;
use outboxd_source::catalog::Table;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::types::Type;

use super::Findings;

const LARGE_JSONB: i64 = 2000;

pub(super) async fn advise(sql: &Sql, outbox: &Outbox, findings: &mut Findings) -> Result<()> {
    let Some(table) = &outbox.table else { return Ok(()) };
    payloads(sql, table, findings).await?;
    polling(sql, outbox, table, findings).await?;
    growth(sql, outbox, table, findings).await
}

/// The walsender prints every jsonb value, whether the mapping uses it or not. It only copies a json one.
async fn payloads(sql: &Sql, table: &Table, findings: &mut Findings) -> Result<()> {
    for column in table.columns.iter().filter(|column| column.type_oid == Type::JSONB.oid()) {
        let (name, table) = (quote_ident(&column.name), &table.name);
        let query = format!(
            "SELECT coalesce(avg(octet_length({name}::text)), 0)::bigint FROM (SELECT {name} FROM {table} LIMIT 20) sample"
        );
        let bytes: i64 = sql.query_one_scalar(&query, &[]).await?;
        if bytes >= LARGE_JSONB {
            let message = format!(
                "column {name} of {table} is jsonb, with values of about {} kB. Postgres decodes such rows about three \
                 times as fast from a json column. If nothing needs jsonb there, run ALTER TABLE {table} ALTER {name} \
                 TYPE json, which rewrites the table",
                bytes / 1000
            );
            findings.advise("speed", printable(&message));
        }
    }
    Ok(())
}

async fn polling(sql: &Sql, outbox: &Outbox, table: &Table, findings: &mut Findings) -> Result<()> {
    let name = &table.name;
    if let Some(why) = outbox.why_not_polled.as_ref().filter(|_| outbox.marks()) {
        let message = format!(
            "every row of {name} is sent at its insert, whatever `pending` says, and none that becomes pending later: {why}"
        );
        findings.advise("pending", printable(&message));
    }
    let Some(index) = outbox.sweep_index().filter(|_| outbox.is_polled()) else { return Ok(()) };
    let time = outbox.config.deliver_at.as_deref();
    let (due, pending) =
        (time.map_or("true".to_owned(), |it| format!("{} <= now()", quote_ident(it))), outbox.pending());
    let plan =
        format!("SET LOCAL enable_seqscan = off; EXPLAIN SELECT FROM {name} WHERE {pending} AND {due}");
    let plan = sql.simple_query(&plan).await?;
    let lines =
        plan.iter().filter_map(|it| if let SimpleQueryMessage::Row(row) = it { row.get(0) } else { None });
    // Only an index that is partial, or has a condition to go by, reads less than the table.
    let is_filtered = lines.into_iter().any(|line| line.trim_start().starts_with("Filter: "));
    // Where sent rows are deleted and none waits, the table holds only what a sweep has to read.
    let stays_small = time.is_none() && outbox.config.after_publish == AfterPublish::Delete;
    if is_filtered && !stays_small {
        let message = format!(
            "no index finds just the rows of {name} that are due, so they are found late in a large table; run {index}"
        );
        findings.advise("pending", printable(&message));
    }
    if let Some(column) =
        time.and_then(|it| table.column(it)).filter(|it| it.type_oid != Type::TIMESTAMPTZ.oid())
    {
        let message = format!(
            "column {} of {name} has no time zone, so `deliver_at` reads it as UTC",
            quote_ident(&column.name)
        );
        findings.advise("pending", printable(&message));
    }
    Ok(())
}

async fn growth(sql: &Sql, outbox: &Outbox, table: &Table, findings: &mut Findings) -> Result<()> {
    if outbox.config.prune.is_some() || outbox.config.after_publish == AfterPublish::Delete {
        return Ok(());
    }
    let marker = outbox.timestamps().map(|column| column.name.as_str()).find(|name| outbox.is_marker(name));
    let Some((column, created)) = marker.or(outbox.creation_time()).zip(outbox.creation_time()) else {
        return Ok(());
    };
    // The first row on disk is about the oldest, and costs nothing to find. Something else prunes a table with deletes.
    let query = format!(
        "SELECT pg_size_pretty(bytes), pg_size_pretty(round(bytes / greatest(days, 1))) FROM (
            SELECT sum(pg_total_relation_size(relid)) AS bytes, sum(n_tup_del) AS deleted FROM pg_stat_all_tables
            WHERE relid = $1 OR relid IN (SELECT relid FROM pg_partition_tree($1))) size,
         (SELECT extract(epoch FROM now() - least({0}, now())) / 86400 AS days FROM {1} WHERE isfinite({0}) LIMIT 1) first
         WHERE deleted = 0",
        quote_ident(created),
        table.name
    );
    if let Some(row) = sql.query_typed_opt(&query, &[(&table.oid, Type::OID)]).await? {
        let (size, daily): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
        let message = format!(
            "nothing prunes {}, which takes {size} and grows by about {daily} a day; add prune = {{ column = {column:?}, after = \"7d\" }}",
            table.name
        );
        findings.advise("growth", printable(&message));
    }
    Ok(())
}

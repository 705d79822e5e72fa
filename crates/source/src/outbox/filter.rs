//! Fits the mapping's `filter` to the types of a table's columns.
//!
//! The router compares text, and the log holds each value as Postgres prints it. So Postgres is asked once
//! how it prints each accepted value, which also finds those that no row could ever hold.

use outboxd_base::{Error, Result};
use outboxd_connect::{describe, quote_ident, quote_literal};
use outboxd_router::{Accepted, Mapping, printable};
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use crate::catalog::{Table, TableColumn};

/// Adds Postgres's own spelling of each accepted value.
pub(super) async fn fit(sql: &Client, table: &Table, mapping: &mut Mapping) -> Result<()> {
    for (name, accepted) in &mut mapping.filter {
        // Compiling the mapping reports a column that does not exist.
        let Some(column) = table.column(name) else { continue };
        for value in accepted.values.clone() {
            let printed = as_printed(sql, column, &value).await?.map_err(|why| {
                let remedy = match value.eq_ignore_ascii_case("null") {
                    true => "for NULL, write { null = true }",
                    false => "correct or remove it",
                };
                Error::Config(printable(&format!(
                    "outbox {}: `filter` accepts {value:?} in column {name:?}, which is of type {} and cannot \
                     hold that ({why}); {remedy}",
                    table.name, column.type_name
                )))
            })?;
            if !accepted.values.contains(&printed) {
                accepted.values.push(printed);
            }
        }
        let is_citext = "SELECT typname = 'citext' FROM pg_type WHERE oid = $1";
        accepted.ignores_case = sql.query_one_scalar(is_citext, &[&column.type_oid]).await?;
    }
    Ok(())
}

/// The inner error says why the column cannot hold the value.
async fn as_printed(sql: &Client, column: &TableColumn, value: &str) -> Result<Result<String, String>> {
    let literal = quote_literal(value);
    let cast = format!("{literal}::{}", column.type_name);
    // Bad data, or a domain's constraint.
    let is_refusal = |state: &SqlState| ["22", "23"].iter().any(|class| state.code().starts_with(class));
    let printed: String = match sql.query_one_scalar(&format!("SELECT concat({cast})"), &[]).await {
        Err(error) if error.code().is_some_and(is_refusal) => return Ok(Err(describe(&error))),
        printed => printed?,
    };
    // A cast shortens or rounds a value that is too long for the column, and does not complain.
    match sql.query_one_scalar(&format!("SELECT {cast} = {literal}"), &[]).await {
        Ok(false) => Ok(Err(format!("it would be stored as {printed:?}"))),
        // Some types, such as json, have no equality.
        Err(error) if error.as_db_error().is_none() => Err(error.into()),
        _ => Ok(Ok(printed)),
    }
}

/// SQL for the rows whose column `name` the router would accept.
pub(super) fn condition(table: Option<&Table>, name: &str, accepted: &Accepted) -> String {
    let column = quote_ident(name);
    let values = accepted.values.iter().map(|value| quote_literal(value)).collect::<Vec<_>>().join(", ");
    let type_oid = table.and_then(|table| table.column(name)).map(|column| column.type_oid);
    let matches = if values.is_empty() {
        "false".to_owned()
    } else if type_oid.is_some_and(Accepted::compares_by_value) {
        format!("{column} IN ({values})")
    } else if accepted.ignores_case {
        format!("lower(concat({column})) IN (SELECT lower(unnest(ARRAY[{values}])))")
    } else {
        format!("concat({column}) IN ({values})")
    };
    match accepted.null {
        true => format!("{column} IS NULL OR {matches}"),
        false => format!("{column} IS NOT NULL AND {matches}"),
    }
}

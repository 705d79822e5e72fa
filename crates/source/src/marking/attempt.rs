//! One attempt to mark a batch of rows.
//!
//! It locks the table before it looks at the catalog, and marks in the same transaction. So no `ALTER TABLE`
//! can come between the decision of how to find the rows and the statement that changes them.

use std::sync::Arc;

use outboxd_base::{Error, Result};
use outboxd_config::AfterPublish;
use outboxd_connect::{Sql, describe};
use outboxd_decoder::Lsn;
use outboxd_decoder::tuple::{self, Tuple};
use outboxd_engine::RowKey;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::plan::{Plan, Rule};
use super::statement::Statements;
use crate::{Definition, Outbox};

/// The values of a mark, and where it committed. Zero for a row that was read from the table.
pub type Remembered<'a> = (&'a [u8], Lsn);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Marked,
    /// The row is there, and another transaction holds it.
    Locked,
    /// After a quick attempt, the row may also be locked or changed.
    NotFound,
    /// The row may be there, and cannot be told from others.
    Ambiguous,
    /// The row was changed, and still meets `pending`. Its mark has to stay, or a sweep would send it again.
    StillPending,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Quick,
    /// Only for rows whose transaction is known to be visible.
    Thorough,
}

#[derive(derive_more::From)]
pub enum Failure {
    /// A migration holds the table.
    Busy,
    /// Postgres refused a statement, and the connection can still be used.
    Refused(tokio_postgres::Error),
    #[from]
    Fatal(Error),
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.code() {
            None => Self::Fatal(error.into()),
            Some(&SqlState::LOCK_NOT_AVAILABLE | &SqlState::T_R_DEADLOCK_DETECTED) => Self::Busy,
            Some(_) => Self::Refused(error),
        }
    }
}

/// Gives an outcome for each of `rows`.
pub async fn mark(
    sql: &Sql,
    outbox: &Outbox,
    key: &RowKey,
    rows: &[Remembered<'_>],
    effort: Effort,
) -> Result<Vec<Outcome>, Failure> {
    let definition = begin(sql, outbox).await?;
    let work = async {
        let (statements, mut outcomes) = (Statements::new(sql, outbox, &definition).await?, Vec::new());
        for rows in runs(&definition, rows) {
            let plan = Plan::new(&definition, key, rows[0].1, effort == Effort::Quick);
            outcomes.extend(carry_out(&statements, &plan, &decode(rows)?, effort).await?);
        }
        Ok(outcomes)
    };
    end(sql, work.await).await
}

/// Whether each of the rows exists beyond doubt, and is pending.
pub(super) async fn are_pending(
    sql: &Sql,
    outbox: &Outbox,
    key: &RowKey,
    rows: &[Remembered<'_>],
) -> Result<bool, Failure> {
    let definition = begin(sql, outbox).await?;
    // `pending` may name its table, so it cannot be read under an alias.
    let (table, pending) = (&definition.table.name, outbox.pending());
    let is_pending =
        format!("EXISTS (SELECT FROM {table} WHERE ctid = t.ctid AND tableoid = t.tableoid AND {pending})");
    let work = async {
        let statements = Statements::new(sql, outbox, &definition).await?;
        for rows in runs(&definition, rows) {
            let (plan, rows) = (Plan::new(&definition, key, rows[0].1, false), decode(rows)?);
            let Some(rule) = plan.rules.first() else { return Ok(false) };
            let found = statements.count(&rule.equal, &Vec::from_iter(&rows), &is_pending).await?;
            if found.iter().any(|found| found.rows == 0) {
                return Ok(false);
            }
        }
        Ok(true)
    };
    end(sql, work.await).await
}

/// Fails if marking would fail whatever the rows.
pub async fn probe(sql: &Sql, outbox: &Outbox) -> Result<(), Failure> {
    let definition = begin(sql, outbox).await?;
    let work = async { Ok(Statements::new(sql, outbox, &definition).await?.explain().await?) };
    end(sql, work.await).await
}

/// The cause of a failed [`probe`], and its remedy.
pub async fn advice(sql: &Client, definition: &Definition, error: &tokio_postgres::Error) -> Result<String> {
    let (cause, table) = (describe(error), &definition.table);
    if error.code() != Some(&SqlState::INSUFFICIENT_PRIVILEGE) {
        return Ok(format!("{cause}; correct `after_publish` in the file, or the table"));
    }
    let names = "SELECT quote_ident(current_user), relnamespace::regnamespace::text,
        has_schema_privilege(relnamespace, 'USAGE') FROM pg_class WHERE oid = $1";
    let Some(row) = sql.query_opt(names, &[&table.oid]).await? else { return Ok(cause) };
    let (role, schema): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
    let delete = if definition.config.after_publish == AfterPublish::Delete { ", DELETE" } else { "" };
    let remedy = if error.as_db_error().and_then(|error| error.routine()) == Some("check_enable_rls") {
        format!("ALTER ROLE {role} BYPASSRLS")
    } else if !row.try_get::<_, bool>(2)? {
        format!("GRANT USAGE ON SCHEMA {schema} TO {role}")
    } else {
        format!("GRANT SELECT, UPDATE{delete} ON {} TO {role}", table.name)
    };
    Ok(format!("{cause}; run {remedy}"))
}

/// Opens a transaction in which the table cannot be altered, and gives its definition.
async fn begin(sql: &Sql, outbox: &Outbox) -> Result<Arc<Definition>, Failure> {
    loop {
        let Some(name) = outbox.definition().map(|known| known.table.name.clone()) else {
            return Err(Failure::Busy);
        };
        // LOCK TABLE would need a right on the whole table, and one on some columns is enough for marking.
        let locked = sql.batch_execute(&format!("BEGIN; SELECT FROM ONLY {name} LIMIT 0")).await;
        if locked.is_err() {
            sql.batch_execute("ROLLBACK").await?;
        }
        match (outbox.refresh(sql).await?, locked) {
            (Some(now), locked) if now.table.name == name => return Ok(locked.map(|()| now)?),
            (now, locked) => {
                if locked.is_ok() {
                    sql.batch_execute("ROLLBACK").await?;
                }
                // The guard reports a table that has been dropped. One that was renamed is locked anew.
                now.ok_or(Failure::Busy)?;
            }
        }
    }
}

async fn end<T>(sql: &Sql, outcome: Result<T, Failure>) -> Result<T, Failure> {
    sql.batch_execute(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
    outcome
}

/// Splits rows where a column may have been rewritten between one and the next.
fn runs<'r, 'a>(definition: &Definition, rows: &'r [Remembered<'a>]) -> Vec<&'r [Remembered<'a>]> {
    let columns = &definition.history.columns;
    let rewrites =
        |(_, at): &Remembered<'_>| columns.iter().filter(|column| *at < column.rewritten_before).count();
    rows.chunk_by(|a, b| rewrites(a) == rewrites(b)).collect()
}

fn decode<'a>(rows: &[Remembered<'a>]) -> Result<Vec<Tuple<'a>>> {
    rows.iter().map(|(row, _)| tuple::decode(&mut &**row).map_err(Error::damaged)).collect()
}

async fn carry_out(
    statements: &Statements<'_>,
    plan: &Plan<'_>,
    rows: &[Tuple<'_>],
    effort: Effort,
) -> Result<Vec<Outcome>, Failure> {
    let mut outcomes = vec![if plan.is_blind { Outcome::Ambiguous } else { Outcome::NotFound }; rows.len()];
    let not_found = |outcomes: &[Outcome]| -> (Vec<_>, Vec<_>) {
        rows.iter().enumerate().filter(|(index, _)| outcomes[*index] == Outcome::NotFound).unzip()
    };
    for rule in &plan.rules {
        let (indexes, rows) = not_found(&outcomes);
        for (index, outcome) in indexes.into_iter().zip(apply(statements, rule, &rows, effort).await?) {
            outcomes[index] = outcome;
        }
        if effort == Effort::Quick {
            return Ok(outcomes);
        }
    }
    for trace in &plan.traces {
        let (indexes, rows) = not_found(&outcomes);
        for (index, found) in indexes.into_iter().zip(statements.count(trace, &rows, "true").await?) {
            if found.rows > 0 {
                outcomes[index] = Outcome::Ambiguous;
            }
        }
    }
    Ok(outcomes)
}

async fn apply(
    statements: &Statements<'_>,
    rule: &Rule<'_>,
    rows: &[&Tuple<'_>],
    effort: Effort,
) -> Result<Vec<Outcome>, Failure> {
    if effort == Effort::Quick && !rule.is_counted {
        let marked = statements.mark(&rule.equal, rows).await?.into_iter();
        return Ok(marked
            .map(|it| {
                if it.rows >= it.twins && !it.is_still_pending { Outcome::Marked } else { Outcome::NotFound }
            })
            .collect());
    }
    let found = statements.count(&rule.equal, rows, "true").await?;
    let mut outcomes: Vec<_> = found
        .iter()
        .map(|found| if found.rows == 0 { Outcome::NotFound } else { Outcome::Ambiguous })
        .collect();
    let is_certain = |index: &usize| {
        found[*index].rows > 0 && (!rule.is_counted || found[*index].rows <= found[*index].twins)
    };
    let (indexes, rows): (Vec<_>, Vec<_>) =
        (0..rows.len()).filter(is_certain).map(|it| (it, rows[it])).unzip();
    let marked = statements.mark(&[&rule.equal[..], &rule.confirmed_by].concat(), &rows).await?;
    for (index, marked) in indexes.into_iter().zip(marked) {
        outcomes[index] = match rule.confirmed_by.is_empty() {
            _ if marked.is_still_pending => Outcome::StillPending,
            true if marked.rows < found[index].rows => Outcome::Locked,
            false if marked.rows == 0 => Outcome::Ambiguous,
            _ => Outcome::Marked,
        };
    }
    Ok(outcomes)
}

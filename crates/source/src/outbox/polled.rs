//! Whether an outbox's rows go out when a poller would send them: while they meet `pending`, from their `deliver_at` on.
//!
//! That takes a row to show by itself whether it has been sent. In any other outbox each row goes out at its insert.

use outboxd_base::{Error, Result};
use outboxd_config::AfterPublish;
use outboxd_connect::{describe, quote_ident};
use outboxd_decoder::Lsn;
use tokio_postgres::Client;

use super::Outbox;
use crate::definition::sql_text;
use crate::volatility;

impl Outbox {
    pub fn is_polled(&self) -> bool {
        self.why_not_polled.is_none()
    }

    /// SQL for the rows whose time has come.
    pub fn is_due(&self) -> String {
        let column = self.config.deliver_at.as_deref().map(quote_ident);
        column.map_or("true".to_owned(), |column| format!("({column} IS NULL OR {column} <= now())"))
    }

    /// SQL for the pending rows whose time has not come.
    pub fn is_waiting(&self) -> String {
        format!("({} AND NOT {})", self.pending(), self.is_due())
    }

    /// SQL for the rows whose markers are as `after_publish` leaves them. Other rows that are not pending are drafts.
    pub fn looks_marked(&self) -> String {
        let marks = self.marks_of_pending().unwrap_or_default().into_iter().map(|(column, value)| {
            let column = quote_ident(&column);
            if sql_text::is_constant(&value) {
                format!("{column} = ({value}\n)")
            } else {
                format!("{column} IS NOT NULL")
            }
        });
        format!("({})", marks.reduce(|a, b| format!("{a} AND {b}")).unwrap_or("false".into()))
    }

    /// Whether a key that was noted of a row written at `written_at` still finds that row. A migration may have put the
    /// key on other columns, or given them other values.
    pub fn key_still_holds(&self, columns: &[String], written_at: Lsn) -> bool {
        self.definition().is_some_and(|definition| {
            let (history, key) = (&definition.history, definition.table.key_indexes());
            columns.iter().map(|name| history.find(name)).eq(key.iter().copied().map(Some))
                && key.iter().all(|place| written_at >= history.columns[*place].rewritten_before)
        })
    }

    /// The index with which a sweep reads only what it sends.
    pub fn sweep_index(&self) -> Option<String> {
        let (table, pending) = (self.table.as_ref()?, self.config.pending.as_deref()?);
        let order = self.config.order_by.clone().or_else(|| table.natural_order());
        let columns = self.config.deliver_at.as_deref().map(quote_ident).into_iter().chain(order);
        let columns =
            columns.reduce(|a, b| format!("{a}, {b}")).or(table.key.first().map(|it| quote_ident(it)))?;
        // A partitioned table cannot be indexed concurrently.
        let concurrently = if table.partitioned { "" } else { " CONCURRENTLY" };
        Some(format!("CREATE INDEX{concurrently} ON {} ({columns}) WHERE {pending}", table.name))
    }

    /// The assignments of `after_publish` that `pending` can see. `None` if they cannot be taken apart.
    fn marks_of_pending(&self) -> Option<Vec<(String, String)>> {
        let AfterPublish::Set(assignments) = &self.config.after_publish else { return Some(Vec::new()) };
        let mut marks = sql_text::assignments(&sql_text::unqualified(assignments))?;
        marks.retain(|(column, _)| self.pending_columns().any(|read| read == column));
        Some(marks)
    }

    /// `None` if the outbox is polled. It reads no table, so it waits for no lock and gives the same for any role.
    pub(super) async fn find_why_not_polled(&self, sql: &Client) -> Result<Option<String>> {
        let why_not = |why: &str| Ok(Some(why.to_owned()));
        let Some(definition) = self.definition().filter(|_| self.marks()) else {
            return why_not("no `after_publish` records which rows have been sent");
        };
        let Some(pending) = self.config.pending.as_deref().filter(|_| !self.config.has_nothing_pending())
        else {
            return why_not("`pending` is not set, or is \"false\"");
        };
        if definition.table.key.is_empty() {
            return why_not("the table has no primary key");
        } else if sql_text::has_subquery(pending) {
            return why_not("`pending` has a subquery");
        }
        let Some(marks) = self.marks_of_pending() else {
            return why_not("`after_publish` sets several columns in one assignment");
        };
        let logged = || {
            definition.table.attributes.iter().filter(|it| definition.table.column(&it.column.name).is_some())
        };
        let row = |value: &dyn Fn(&str) -> Option<String>, from: &str| {
            let columns = logged().map(|it| {
                let name = &it.column.name;
                format!(
                    "({}\n)::{} AS {}",
                    value(name).as_deref().unwrap_or("NULL"),
                    it.plain_type,
                    quote_ident(name)
                )
            });
            // OFFSET keeps the planner from folding the values into the condition.
            format!("(SELECT {} {from} OFFSET 0) r", columns.collect::<Vec<_>>().join(", "))
        };
        let blank = row(&|_| None, "");
        let marked = row(
            &|name| marks.iter().find(|(it, _)| it == name).map(|it| it.1.clone()),
            &format!("FROM {blank}"),
        );
        let condition = format!("({}\n)", sql_text::unqualified(pending));
        let examine = async {
            let is_cleared = sql
                .query_one_scalar::<bool, _>(&format!("SELECT {condition} IS FALSE FROM {marked}"), &[])
                .await?;
            Ok((is_cleared, volatility::culprit(sql, &condition, &blank, pending).await?))
        };
        match examine.await {
            Ok((_, Some(culprit))) => {
                why_not(&format!("`pending` uses {culprit}, so it can change with the clock"))
            }
            Ok((false, _)) if self.config.after_publish != AfterPublish::Delete => {
                why_not("a row can still meet `pending` after `after_publish` has changed it")
            }
            Ok(_) => Ok(None),
            Err(error) if is_fault_of_expression(&error) => why_not(&format!(
                "`pending` cannot be told from the columns that the log holds ({})",
                describe(&error)
            )),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn ensure_may_wait(&self) -> Result<()> {
        let Some(column) = &self.config.deliver_at else { return Ok(()) };
        self.ensure_time_column("deliver_at", column)?;
        self.why_not_polled.as_ref().map_or(Ok(()), |why| {
            Err(Error::Config(format!(
                "outbox {}: with `deliver_at` a row has to show whether it has been sent, but {why}. Give the table a \
                 primary key, and set a `pending` on its own columns that `after_publish` clears",
                self.name
            )))
        })
    }
}

/// Bad data or bad SQL, which would fail in the same way again. A missing right may be granted.
pub(crate) fn is_fault_of_expression(error: &tokio_postgres::Error) -> bool {
    error.code().is_some_and(|state| ["22", "42"].contains(&&state.code()[..2]) && state.code() != "42501")
}

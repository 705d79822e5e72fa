//! SQL for an outbox's rows, and what its columns are likely to mean.

use outboxd_base::{Error, Result};
use outboxd_connect::{Sql, quote_ident};
use outboxd_decoder::Encoding;
use tokio_postgres::types::Type;

use super::{Outbox, filter};
use crate::catalog::TableColumn;
use crate::definition::assigns;

impl Outbox {
    pub fn timestamps(&self) -> impl Iterator<Item = &TableColumn> {
        let types = [Type::TIMESTAMP.oid(), Type::TIMESTAMPTZ.oid()];
        self.table
            .iter()
            .flat_map(|table| &table.columns)
            .filter(move |column| types.contains(&column.type_oid))
    }

    /// `key` is the setting that names the column.
    pub(crate) fn ensure_time_column(&self, key: &str, name: &str) -> Result<()> {
        let is_time = |oid| [Type::TIMESTAMPTZ, Type::TIMESTAMP, Type::DATE].iter().any(|it| it.oid() == oid);
        let times =
            self.table.iter().flat_map(|table| &table.columns).filter(|column| is_time(column.type_oid));
        let times: Vec<_> = times.map(|column| column.name.as_str()).collect();
        if times.contains(&name) {
            return Ok(());
        }
        Err(Error::Config(format!(
            "{key} {name} is not a timestamp or date column of {}, which has {}",
            self.name,
            if times.is_empty() { "none".to_owned() } else { times.join(", ") }
        )))
    }

    /// The column that most likely says when a row was made: the first mandatory timestamp that is no marker.
    pub fn creation_time(&self) -> Option<&str> {
        self.timestamps().find(|it| it.not_null && !self.is_marker(&it.name)).map(|it| it.name.as_str())
    }

    /// Whether `after_publish` sets this column.
    pub fn is_marker(&self, column: &str) -> bool {
        assigns(&self.config, column)
    }

    /// SQL for the rows to publish from a table that is new to the pipeline. Without `pending` the table
    /// was empty a moment ago, so any row is new.
    pub fn pending(&self) -> String {
        format!("({}\n)", self.config.pending.as_deref().unwrap_or("true"))
    }

    /// The query for the rows that a first start publishes.
    pub async fn pending_rows(&self, sql: &Sql, publication: &str) -> Result<String> {
        Ok(self.query(&format!(
            "{} AND {} AND {}",
            self.pending(),
            self.is_due(),
            self.scope(sql, publication).await?
        )))
    }

    /// The columns that `pending` names.
    pub fn pending_columns(&self) -> impl Iterator<Item = &str> {
        let pending = self.config.pending.as_deref().unwrap_or_default();
        let names = self.table.iter().flat_map(|table| &table.columns).map(|column| column.name.as_str());
        names.filter(move |name| {
            let mut words = pending.split(|c: char| !c.is_alphanumeric() && c != '_');
            words.any(|word| word.eq_ignore_ascii_case(name)) || pending.contains(&quote_ident(name))
        })
    }

    /// SQL for the table's rows that are this pipeline's: those that pass the mapping's filter and,
    /// where the publication has one, its row filter.
    pub async fn scope(&self, sql: &Sql, publication: &str) -> Result<String> {
        let row_filter = "SELECT pg_get_expr(r.prqual, r.prrelid) FROM pg_publication_rel r
            JOIN pg_publication p ON p.oid = r.prpubid WHERE p.pubname = $1 AND r.prrelid = $2 AND r.prqual IS NOT NULL";
        let mut conditions = vec![self.filter()];
        if let Some(table) = &self.table
            && sql.version() >= 150000
        {
            conditions.extend(sql.query_scalar::<String, _>(row_filter, &[&publication, &table.oid]).await?);
        }
        Ok(conditions.iter().map(|condition| format!("({condition})")).collect::<Vec<_>>().join(" AND "))
    }

    /// SQL for the rows that pass the mapping's filter.
    pub(crate) fn filter(&self) -> String {
        let filter = self.config.mapping.filter.iter();
        filter.fold("true".to_owned(), |all, (column, accepted)| {
            format!("{all} AND ({})", filter::condition(self.table.as_ref(), column, accepted))
        })
    }

    /// The query for the rows that meet `condition`, in `order_by` order, with the current shape's columns.
    pub fn query(&self, condition: &str) -> String {
        format!(
            "SELECT {} FROM {} WHERE {condition}\nORDER BY {}",
            self.select_list(),
            self.name,
            self.order()
        )
    }

    pub fn order(&self) -> String {
        let order = self.config.order_by.clone().or_else(|| self.table.as_ref()?.natural_order());
        // The rows of one transaction often tie, and then keep the order of their inserts. The line
        // break ends any comment in the user's SQL.
        format!(
            "{}age(xmin) DESC, cmin::text::bigint, ctid",
            order.map(|order| format!("{order}\n, ")).unwrap_or_default()
        )
    }

    /// The current shape's columns, in the form that [`crate::Rows`] expects.
    pub fn select_list(&self) -> String {
        let names =
            self.table.iter().flat_map(|table| &table.columns).map(|column| quote_ident(&column.name));
        let select = |name: String| if self.encoding.is_some() { Encoding::select(&name) } else { name };
        names.map(select).collect::<Vec<_>>().join(", ")
    }
}

/// Row-level security is an error here, not a silently shorter result.
pub fn reading_error(table: &str, error: tokio_postgres::Error) -> Error {
    match error.as_db_error().and_then(|error| error.routine()) {
        Some("check_enable_rls") => Error::Config(format!(
            "row-level security would hide rows of {table} from the relay; run ALTER ROLE ... BYPASSRLS for its role"
        )),
        _ => Error::from(error).context(format!("cannot read {table}")),
    }
}

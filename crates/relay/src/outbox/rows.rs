//! Reads an outbox's rows from its table.

use futures_util::{Stream, TryStreamExt, future};
use outboxd_connect::{Sql, quote_ident};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

use super::{Outbox, filter};
use crate::catalog::TableColumn;
use crate::{Error, Result};

impl Outbox {
    pub(crate) fn timestamps(&self) -> impl Iterator<Item = &TableColumn> {
        let types = [Type::TIMESTAMP.oid(), Type::TIMESTAMPTZ.oid()];
        self.table
            .iter()
            .flat_map(|table| &table.columns)
            .filter(move |column| types.contains(&column.type_oid))
    }

    /// The column that most likely says when a row was made: the first mandatory timestamp that is no marker.
    pub(crate) fn creation_time(&self) -> Option<&str> {
        self.timestamps().find(|it| it.not_null && !self.is_marker(&it.name)).map(|it| it.name.as_str())
    }

    /// SQL for the table's rows that are this pipeline's: those that pass the mapping's filter and,
    /// where the publication has one, its row filter.
    pub async fn scope(&self, sql: &Sql, publication: &str) -> Result<String> {
        let row_filter = "SELECT pg_get_expr(r.prqual, r.prrelid) FROM pg_publication_rel r
            JOIN pg_publication p ON p.oid = r.prpubid WHERE p.pubname = $1 AND r.prrelid = $2 AND r.prqual IS NOT NULL";
        let mut conditions = vec!["true".to_owned()];
        if let Some(table) = &self.table
            && sql.version() >= 150000
        {
            conditions.extend(sql.query_scalar::<String, _>(row_filter, &[&publication, &table.oid]).await?);
        }
        for (column, accepted) in &self.config.mapping.filter {
            conditions.push(filter::condition(self.table.as_ref(), column, accepted));
        }
        Ok(conditions.iter().map(|condition| format!("({condition})")).collect::<Vec<_>>().join(" AND "))
    }

    /// The query for the rows that meet `condition`, in `order_by` order, with the current shape's columns.
    pub fn query(&self, condition: &str) -> String {
        let columns =
            self.table.iter().flat_map(|table| &table.columns).map(|column| quote_ident(&column.name));
        let order = self.config.order_by.clone().or_else(|| self.table.as_ref()?.natural_order());
        // The rows of one transaction often tie, and then keep the order of their inserts. The line
        // breaks end any comment in the user's SQL.
        format!(
            "SELECT {} FROM {} WHERE {condition}\nORDER BY {}age(xmin) DESC, cmin::text::bigint, ctid",
            columns.collect::<Vec<_>>().join(", "),
            self.name,
            order.map(|order| format!("{order}\n, ")).unwrap_or_default(),
        )
    }

    /// Streams a [`Self::query`]. Values come in the same text form as from the log.
    pub async fn rows(
        &self,
        sql: &Client,
        query: &str,
    ) -> Result<impl Stream<Item = Result<SimpleQueryRow>> + use<>> {
        let name = self.name.clone();
        let rows = sql.simple_query_raw(query).await?.try_filter_map(|message| {
            future::ok(match message {
                SimpleQueryMessage::Row(row) => Some(row),
                _ => None,
            })
        });
        Ok(rows.map_err(move |error| reading_error(&name, error)))
    }
}

/// Row-level security is an error here, not a silently shorter result.
pub(crate) fn reading_error(table: &str, error: tokio_postgres::Error) -> Error {
    match error.as_db_error().and_then(|error| error.routine()) {
        Some("check_enable_rls") => Error::Config(format!(
            "row-level security would hide rows of {table} from the relay; run ALTER ROLE ... BYPASSRLS for its role"
        )),
        _ => Error::from(error).context(format!("cannot read {table}")),
    }
}

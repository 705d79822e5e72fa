//! Reads an outbox's rows from its table.

use futures_util::{Stream, TryStreamExt, future};
use outboxd_connect::{Encoding, Sql, quote_ident};
use outboxd_router::Row;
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

    /// The columns that `pending` names.
    pub(crate) fn pending_columns(&self) -> impl Iterator<Item = &str> {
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
        let order = self.config.order_by.clone().or_else(|| self.table.as_ref()?.natural_order());
        // The rows of one transaction often tie, and then keep the order of their inserts. The line
        // breaks end any comment in the user's SQL.
        format!(
            "SELECT {} FROM {} WHERE {condition}\nORDER BY {}age(xmin) DESC, cmin::text::bigint, ctid",
            self.select_list(),
            self.name,
            order.map(|order| format!("{order}\n, ")).unwrap_or_default(),
        )
    }

    /// The current shape's columns, in the form that [`Self::rows`] expects.
    pub(crate) fn select_list(&self) -> String {
        let names =
            self.table.iter().flat_map(|table| &table.columns).map(|column| quote_ident(&column.name));
        let select = |name: String| if self.encoding.is_some() { Encoding::select(&name) } else { name };
        names.map(select).collect::<Vec<_>>().join(", ")
    }

    /// Streams a [`Self::query`]. Values come in the same text form as from the log.
    pub async fn rows(
        &self,
        sql: &Client,
        query: &str,
    ) -> Result<impl Stream<Item = Result<TableRow>> + use<>> {
        let (name, encoding) = (self.name.clone(), self.encoding.clone());
        let rows = sql.simple_query_raw(query).await?.try_filter_map(|message| {
            future::ok(match message {
                SimpleQueryMessage::Row(row) => Some(row),
                _ => None,
            })
        });
        let rows = rows.map_err(move |error| reading_error(&name, error));
        Ok(rows.and_then(move |row| future::ready(TableRow::new(row, encoding.as_ref()))))
    }
}

/// A row of [`Outbox::rows`].
pub enum TableRow {
    /// Postgres has sent it in UTF-8.
    Received(SimpleQueryRow),
    Converted(Vec<Option<Vec<u8>>>),
}

impl TableRow {
    fn new(row: SimpleQueryRow, encoding: Option<&Encoding>) -> Result<Self> {
        let Some(encoding) = encoding else { return Ok(Self::Received(row)) };
        let convert = |index| {
            let value = row.try_get(index)?.map(|hex| encoding.selected(hex)).transpose();
            value.map_err(|error| Error::Transient(format!("Postgres sent a value that is not hex: {error}")))
        };
        (0..row.len()).map(convert).collect::<Result<_>>().map(Self::Converted)
    }

    /// Its values, as the log would give them.
    pub fn values(&self) -> Result<Row<'_>> {
        match self {
            Self::Received(row) => {
                (0..row.len()).map(|index| Ok(row.try_get(index)?.map(str::as_bytes))).collect()
            }
            Self::Converted(values) => Ok(values.iter().map(Option::as_deref).collect()),
        }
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

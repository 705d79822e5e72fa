//! The configured outboxes, joined with their tables.

use std::sync::{Arc, Mutex, PoisonError};

use futures_util::{Stream, TryStreamExt, future};
use outboxd_config::{AfterPublish, Config, Source};
use outboxd_connect::{Sql, quote_ident, quote_literal};
use outboxd_router::{Column, MappingError, Router};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, SimpleQueryMessage, SimpleQueryRow};

use crate::catalog::Table;
use crate::marking::{RowKey, moves};
use crate::{Error, Result};

/// Shapes kept for each outbox. More than one is needed only around a change of columns.
const SHAPES_KEPT: usize = 4;

/// An outbox's columns at one time, and the router compiled for them.
pub struct Shape {
    /// The [`Outbox::name`].
    pub outbox: Arc<str>,
    pub columns: Arc<[Column]>,
    pub router: Router,
    /// `None` for messages, which have no row.
    pub(crate) key: Option<Arc<RowKey>>,
    /// Rows are changed or deleted after publishing.
    pub(crate) marks: bool,
}

pub struct Outbox {
    /// What the state calls it: the table's full name, or `messages:` and the prefix.
    pub name: Arc<str>,
    pub config: outboxd_config::Outbox,
    pub table: Option<Table>,
    pub(crate) marking_moves_rows: bool,
    shapes: Mutex<Vec<Arc<Shape>>>,
}

impl Outbox {
    /// Fails if the table is missing, or the mapping does not fit it.
    pub async fn resolve(sql: &Sql, config: &outboxd_config::Outbox) -> Result<Self> {
        let (name, table) = match &config.source {
            Source::Table(name) => {
                Table::describe(sql, name).await.map(|table| (table.name.clone(), Some(table)))?
            }
            Source::Messages(prefix) => (format!("messages:{prefix}"), None),
        };
        let marking_moves_rows = match &table {
            Some(table) => moves::moves_rows(sql, table, config).await?,
            None => false,
        };
        let outbox = Self {
            name: name.into(),
            config: config.clone(),
            table,
            marking_moves_rows,
            shapes: Mutex::default(),
        };
        outbox.current_shape()?;
        Ok(outbox)
    }

    pub fn current_shape(&self) -> Result<Arc<Shape>> {
        let text = |name: &str| Column { name: name.to_owned(), type_oid: Type::TEXT.oid() };
        let columns =
            self.table.as_ref().map_or_else(|| vec![text("prefix"), text("content")], Table::router_columns);
        self.shape(&columns).map_err(|error| Error::Config(format!("outbox {}: {error}", self.name)))
    }

    pub fn shape(&self, columns: &[Column]) -> Result<Arc<Shape>, MappingError> {
        let mut shapes = self.shapes.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shape) = shapes.iter().find(|shape| *shape.columns == *columns) {
            return Ok(shape.clone());
        }
        let shape = Arc::new(Shape {
            outbox: self.name.clone(),
            columns: columns.into(),
            router: self.config.mapping.compile(columns)?,
            key: self.table.as_ref().map(|table| Arc::new(RowKey::new(table, &self.config, columns))),
            marks: !matches!(self.config.after_publish, AfterPublish::Keep),
        });
        shapes.insert(0, shape.clone());
        shapes.truncate(SHAPES_KEPT);
        Ok(shape)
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
        for (column, values) in &self.config.mapping.filter {
            let values: Vec<_> = values.iter().map(|value| quote_literal(value)).collect();
            let column = quote_ident(column);
            conditions.push(format!(
                "{column} IS NOT NULL AND concat({column}) = ANY (ARRAY[{}]::text[])",
                values.join(", ")
            ));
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

/// Every outbox of a configuration. Clones share them.
#[derive(Clone)]
pub struct Outboxes(Arc<[Outbox]>);

impl Outboxes {
    pub async fn resolve(sql: &Sql, config: &Config) -> Result<Self> {
        let mut outboxes: Vec<Outbox> = Vec::new();
        for config in &config.outboxes {
            let outbox = Outbox::resolve(sql, config).await?;
            if outboxes.iter().any(|other| other.name == outbox.name) {
                return Err(Error::Config(format!("two [[outbox]] sections name {}; keep one", outbox.name)));
            }
            outboxes.push(outbox);
        }
        Ok(Self(outboxes.into()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Outbox> {
        self.0.iter()
    }

    pub fn tables(&self) -> impl Iterator<Item = (&Outbox, &Table)> {
        self.iter().filter_map(|outbox| Some((outbox, outbox.table.as_ref()?)))
    }

    pub fn get(&self, name: &str) -> Option<&Outbox> {
        self.iter().find(|outbox| *outbox.name == *name)
    }

    /// The shape of a row that was stored with its outbox's name and columns, or why it has none now.
    pub fn stored_shape(&self, name: &str, columns: &[Column]) -> Result<Arc<Shape>, String> {
        let outbox = self.get(name).ok_or_else(|| format!("outbox {name} is no longer configured"))?;
        outbox
            .shape(columns)
            .map_err(|error| format!("the mapping does not fit the stored row of {name}: {error}"))
    }
}

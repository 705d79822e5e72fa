//! The configured outboxes, joined with their tables.

mod filter;
mod rows;

use std::sync::{Arc, Mutex, PoisonError};

use outboxd_config::{AfterPublish, Config, Source};
use outboxd_connect::Sql;
use outboxd_router::{Column, MappingError, Router};
use tokio_postgres::types::Type;

pub(crate) use self::rows::reading_error;
use crate::catalog::Table;
use crate::marking::{RowKey, moves};
use crate::{Deployment, Error, Result};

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
    pub async fn resolve(deployment: &Deployment, config: &outboxd_config::Outbox) -> Result<Self> {
        Self::new(&deployment.sql, config).await
    }

    /// As [`Self::resolve`], for a pipeline that has not been set up.
    pub async fn new(sql: &Sql, config: &outboxd_config::Outbox) -> Result<Self> {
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
        let mut config = config.clone();
        if let Some(table) = &table {
            filter::fit(sql, table, &mut config.mapping).await?;
        }
        let outbox = Self { name: name.into(), config, table, marking_moves_rows, shapes: Mutex::default() };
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
}

/// Every outbox of a configuration. Clones share them.
#[derive(Clone)]
pub struct Outboxes(Arc<[Outbox]>);

impl Outboxes {
    pub async fn resolve(sql: &Sql, config: &Config) -> Result<Self> {
        let mut outboxes: Vec<Outbox> = Vec::new();
        for config in &config.outboxes {
            let outbox = Outbox::new(sql, config).await?;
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

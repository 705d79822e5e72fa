//! The configured outboxes, joined with their tables.

mod filter;
mod polled;
mod queries;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use outboxd_base::{Error, Result};
use outboxd_config::{AfterPublish, Config, Source};
use outboxd_connect::{Sql, server_encoding};
use outboxd_decoder::Encoding;
use outboxd_engine::{Content, Conversion, Shape, Shapes};
use outboxd_router::Column;
use parking_lot::Mutex;
use tokio_postgres::types::Type;

pub(crate) use self::polled::is_fault_of_expression;
pub use self::queries::reading_error;
use crate::Definition;
use crate::catalog::Table;
use crate::guard::{Fingerprint, Located};

/// Shapes kept for each outbox. More than one is needed only around a change of columns.
const SHAPES_KEPT: usize = 4;

/// `name`, `config` and `table` are as of the moment when it was resolved. Whatever runs for longer than a
/// command uses [`Self::refresh`] and [`Self::definition`] instead.
pub struct Outbox {
    /// The table's full name, or `messages:` and the prefix.
    pub name: Arc<str>,
    /// Whatever goes into SQL has the names that the columns have in `table`.
    pub config: outboxd_config::Outbox,
    pub table: Option<Table>,
    /// `None` if rows go out when a poller would send them. Otherwise each goes out at its insert, for this reason.
    pub why_not_polled: Option<String>,
    /// The marking statement has worked, and has not failed for the whole table since.
    pub can_mark: AtomicBool,
    /// The configuration as the file has it.
    written: outboxd_config::Outbox,
    other_names: Vec<String>,
    pub(crate) encoding: Option<Encoding>,
    latest: Mutex<Latest>,
    /// Held from a look at the catalog until `latest` has it, so that an older look never replaces a newer one.
    refreshing: tokio::sync::Mutex<()>,
}

struct Latest {
    /// `None` for messages.
    definition: Option<Arc<Definition>>,
    shapes: Vec<Arc<Shape>>,
}

impl Outbox {
    /// Fails if the table is missing, or the mapping does not fit it. `known` is the stored fingerprint.
    pub async fn resolve(sql: &Sql, written: &outboxd_config::Outbox, known: &Fingerprint) -> Result<Self> {
        match (&written.source, known.locate(sql, written).await?) {
            (_, Some(Located { definition, names })) => {
                Self::new(sql, written, Some(definition), names).await
            }
            (Source::Table(name), None) => Err(Table::missing(sql, name).await),
            (Source::Messages(_), None) => Self::new(sql, written, None, Vec::new()).await,
        }
    }

    /// The same outbox, with its table as that stands now.
    pub async fn resolve_again(&self, sql: &Sql) -> Result<Self> {
        let dropped = || Error::Transient(format!("{} has been dropped", self.name));
        let now = self.refresh(sql).await?.ok_or_else(dropped)?;
        let definition =
            Definition::new(&self.written, now.table.clone(), now.history.clone(), now.is_renamed);
        Self::new(sql, &self.written, Some(definition), self.other_names.clone()).await
    }

    async fn new(
        sql: &Sql,
        written: &outboxd_config::Outbox,
        mut definition: Option<Definition>,
        other_names: Vec<String>,
    ) -> Result<Self> {
        let name = match (&mut definition, &written.source) {
            (Some(definition), _) => {
                filter::fit(sql, &definition.table, &mut definition.config.mapping).await?;
                definition.table.name.clone()
            }
            (None, Source::Table(name)) => name.clone(),
            (None, Source::Messages(prefix)) => format!("messages:{prefix}"),
        };
        let definition = definition.map(Arc::new);
        let mut outbox = Self {
            name: name.into(),
            config: definition.as_ref().map_or(written, |it| &it.config).clone(),
            table: definition.as_ref().map(|it| it.table.clone()),
            why_not_polled: None,
            can_mark: AtomicBool::new(false),
            written: written.clone(),
            other_names,
            encoding: server_encoding(sql).await?,
            latest: Mutex::new(Latest { definition, shapes: Vec::new() }),
            refreshing: tokio::sync::Mutex::default(),
        };
        outbox.current_shape()?;
        outbox.why_not_polled = outbox.find_why_not_polled(sql).await?;
        outbox.ensure_may_wait()?;
        Ok(outbox)
    }

    /// Whether rows are changed or deleted after publishing.
    pub fn marks(&self) -> bool {
        self.config.after_publish != AfterPublish::Keep
    }

    /// Every name under which the state may hold something of this outbox.
    pub fn stored_names(&self) -> impl Iterator<Item = &str> {
        self.other_names.iter().map(String::as_str).chain([&*self.name])
    }

    /// As of the last look at the catalog. `None` for messages.
    pub fn definition(&self) -> Option<Arc<Definition>> {
        self.latest.lock().definition.clone()
    }

    /// Looks at the catalog again. `None` for messages, and if the table has been dropped.
    pub async fn refresh(&self, sql: &Sql) -> Result<Option<Arc<Definition>>> {
        let _turn = self.refreshing.lock().await;
        let Some(known) = self.definition() else { return Ok(None) };
        let Some(table) = Table::with_oid(sql, known.table.oid).await? else { return Ok(None) };
        let (history, has_new_name) = (known.history.observe(&table), table.name != known.table.name);
        if history == known.history && !has_new_name {
            return Ok(Some(known));
        }
        let mut now = Definition::new(&self.written, table, history, known.is_renamed || has_new_name);
        // Rows that are still to come may be from before a change of type, and spell a value as it was then.
        let mut is_retyped = false;
        for (name, accepted) in &known.config.mapping.filter {
            let new_name = now.history.new_name(name).unwrap_or(name);
            is_retyped |= known
                .table
                .column(name)
                .zip(now.table.column(new_name))
                .is_some_and(|(a, b)| a.type_name != b.type_name);
            now.config.mapping.filter.insert(new_name.to_owned(), accepted.clone());
        }
        if is_retyped {
            filter::fit(sql, &now.table, &mut now.config.mapping).await?;
        }
        let now = Arc::new(now);
        *self.latest.lock() = Latest { definition: Some(now.clone()), shapes: Vec::new() };
        Ok(Some(now))
    }

    /// The shape of the rows that [`Self::query`] gives.
    pub fn current_shape(&self) -> Result<Arc<Shape>> {
        let text = |name: &str| Column { name: name.to_owned(), type_oid: Type::TEXT.oid() };
        let columns =
            self.table.as_ref().map_or_else(|| vec![text("prefix"), text("content")], Table::router_columns);
        self.shape(&columns).map_err(|error| Error::Config(format!("outbox {}: {error}", self.name)))
    }

    /// The shape of rows with these columns, which may be older than the table's, or why they do not fit.
    pub fn shape(&self, columns: &[Column]) -> Result<Arc<Shape>, String> {
        let Latest { definition, shapes } = &mut *self.latest.lock();
        if let Some(shape) = shapes.iter().find(|shape| *shape.columns == *columns) {
            return Ok(shape.clone());
        }
        let router = match definition {
            Some(definition) => definition.compile(columns).map_err(|error| definition.explain(&error))?,
            None => self.config.mapping.compile(columns).map_err(|error| error.to_string())?,
        };
        let (outbox, columns) = (self.name.clone(), Arc::<[Column]>::from(columns));
        let key = definition.as_ref().map(|it| Arc::new(it.row_key(outbox.clone(), columns.clone())));
        let content = match self.config.source {
            Source::Table(_) => Content::Absent,
            _ if self.config.binary => Content::Bytes,
            _ => Content::Text,
        };
        let conversion = self.encoding.clone().map(|encoding| Conversion { encoding, content });
        let shape = Arc::new(Shape { outbox, columns, router, key, marks: self.marks(), conversion });
        shapes.insert(0, shape.clone());
        shapes.truncate(SHAPES_KEPT);
        Ok(shape)
    }
}

/// Every outbox of a configuration. Clones share them.
#[derive(Clone)]
pub struct Outboxes(Arc<[Outbox]>);

impl Outboxes {
    pub async fn resolve(sql: &Sql, config: &Config, known: &Fingerprint) -> Result<Self> {
        let mut outboxes: Vec<Outbox> = Vec::new();
        for config in &config.outboxes {
            let outbox = Outbox::resolve(sql, config, known).await?;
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

    /// Every name under which the state may hold something of these outboxes.
    pub fn stored_names(&self) -> Vec<String> {
        self.iter().flat_map(Outbox::stored_names).map(str::to_owned).collect()
    }

    /// The outbox of something that was stored under `name`, which its table may have had before a rename.
    pub fn stored(&self, name: &str) -> Option<&Outbox> {
        self.get(name).or_else(|| self.iter().find(|outbox| outbox.stored_names().any(|it| it == name)))
    }
}

impl Shapes for Outboxes {
    fn stored_shape(&self, name: &str, columns: &[Column]) -> Result<Arc<Shape>, String> {
        let outbox = self.stored(name).ok_or_else(|| format!("outbox {name} is no longer configured"))?;
        outbox
            .shape(columns)
            .map_err(|error| format!("the mapping does not fit the stored row of {name}: {error}"))
    }
}

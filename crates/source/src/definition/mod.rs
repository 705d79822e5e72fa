//! An outbox's configuration, read against its table as that stands at one time.

pub(crate) mod sql_text;

use std::sync::Arc;

use outboxd_base::Result;
use outboxd_config::{AfterPublish, Outbox};
use outboxd_connect::{Sql, quote_ident};
use outboxd_engine::RowKey;
use outboxd_router::{Column, Id, MappingError, Router, printable};

use crate::catalog::{Attribute, Generated, History, Table};

pub struct Definition {
    /// Its columns include the generated ones that the mapping uses.
    pub table: Table,
    pub(crate) history: History,
    /// Whatever goes into SQL has the present names of the columns.
    pub(crate) config: Outbox,
    /// The table no longer has the name that the configuration gives.
    pub(crate) is_renamed: bool,
}

impl Definition {
    /// `history` has observed `table`.
    pub(crate) fn new(written: &Outbox, table: Table, history: History, is_renamed: bool) -> Self {
        let config = follow(written, |name| history.new_name(name), is_renamed);
        let mut definition = Self { table, history, config, is_renamed };
        while definition.table.attributes.iter().any(|it| it.generated == Some(Generated::Publishable))
            && let Err(error) = definition.compile(&definition.table.router_columns())
            && let Some((place, Generated::Publishable)) = definition.generated_column(&error)
            && definition.table.admit(place)
        {}
        definition
    }

    /// The router for rows with these columns, which may be from before the table was altered.
    pub(crate) fn compile(&self, row: &[Column]) -> Result<Router, MappingError> {
        let (mut row, mut aliases) = (row.to_vec(), self.history.aliases(row));
        let mut mapping = self.config.mapping.clone();
        // A publication sends all generated columns or none. Those that the mapping does not use lose their
        // names, and none is part of an automatic id, so a row gives the same record from the log and the table.
        for (index, place) in self.history.align(&row).into_iter().enumerate() {
            let Some(attribute) = place.map(|place| &self.table.attributes[place]) else { continue };
            if attribute.generated.is_some() {
                if self.table.column(&attribute.column.name).is_none() {
                    (row[index].name, aliases[index]) = Default::default();
                }
                if let Id::Automatic { except } = &mut mapping.id {
                    except.push(row[index].name.clone());
                }
            }
        }
        mapping.compile_with_aliases(&row, &aliases)
    }

    /// The generated columns that the mapping uses.
    pub(crate) fn generated_in_use(&self) -> impl Iterator<Item = &str> {
        let generated = self.table.attributes.iter().filter(|attribute| attribute.generated.is_some());
        generated
            .map(|attribute| attribute.column.name.as_str())
            .filter(|name| self.table.column(name).is_some())
    }

    /// The fault, if the mapping uses a generated column that the publication does not send.
    pub(crate) async fn unpublished_column(&self, sql: &Sql, publication: &str) -> Result<Option<String>> {
        let query = "SELECT FROM pg_publication p JOIN pg_attribute ON attrelid = $2 AND attname = $3
            LEFT JOIN pg_publication_rel ON prpubid = p.oid AND prrelid = attrelid
            WHERE pubname = $1 AND coalesce(attnum = ANY (prattrs), pubgencols = 's')";
        for column in self.generated_in_use() {
            if sql.query_cached(query, &[&publication, &self.table.oid, &column]).await?.is_empty() {
                return Ok(Some(format!(
                    "the mapping of {} uses the generated column {column:?}, which publication {publication} does not send ({})",
                    self.table.name,
                    publish_generated(publication)
                )));
            }
        }
        Ok(None)
    }

    /// The table's key or, if it has none or the rows lack it, every column that marking leaves alone.
    pub(crate) fn row_key(&self, outbox: Arc<str>, layout: Arc<[Column]>) -> RowKey {
        let places = self.history.align(&layout);
        let index_of = |wanted| places.iter().position(|place| *place == Some(wanted));
        let key = self
            .table
            .key_indexes()
            .into_iter()
            .map(index_of)
            .collect::<Option<Vec<_>>>()
            .filter(|key| !key.is_empty());
        let is_unique = key.is_some();
        let indexes = key.unwrap_or_else(|| self.unassigned().filter_map(index_of).collect());
        RowKey { outbox, layout, indexes, is_unique }
    }

    /// The places, among the table's attributes, of the columns that marking cannot change.
    pub(crate) fn unassigned(&self) -> impl Iterator<Item = usize> {
        let is_kept = |it: &Attribute| {
            !it.is_dropped && it.generated.is_none() && !assigns(&self.config, &it.column.name)
        };
        (0..self.table.attributes.len()).filter(move |place| is_kept(&self.table.attributes[*place]))
    }

    /// The error in words. A generated column exists, although the router was not told of it.
    pub(crate) fn explain(&self, error: &MappingError) -> String {
        let (MappingError::UnknownColumn { setting, column, .. }, Some((_, generated))) =
            (error, self.generated_column(error))
        else {
            return error.to_string();
        };
        let (why, remedy) = match generated {
            Generated::Publishable => ("these rows were published without generated columns", ""),
            Generated::Stored => (
                "Postgres sends generated columns to the relay only from version 18",
                ", or make it a plain column (ALTER COLUMN ... DROP EXPRESSION) that a trigger or the application fills",
            ),
            Generated::Virtual => {
                ("it is virtual, so it is never in the log", ", or replace it by a STORED one")
            }
        };
        format!(
            "`{setting}` uses column {column:?}, which is generated, and {why}. Use the columns that it is \
             computed from, as in \"{{payload.order_id}}\"{remedy}"
        )
    }

    fn generated_column(&self, error: &MappingError) -> Option<(usize, Generated)> {
        let MappingError::UnknownColumn { column, .. } = error else { return None };
        let place = self.history.find(column)?;
        Some((place, self.table.attributes[place].generated?))
    }

    /// The warning for a file that uses names which have since changed.
    pub(crate) fn outdated(&self, written: &Outbox) -> Option<String> {
        let mut changes = Vec::new();
        if self.is_renamed {
            changes.push(format!("the table is now called {}", self.table.name));
        }
        for old in self.history.columns.iter().flat_map(|column| &column.names) {
            if let Some(new) = self.history.new_name(old).filter(|_| self.mentions(written, old)) {
                changes.push(format!("column {old:?} is now called {new:?}"));
            }
        }
        (!changes.is_empty()).then(|| {
            printable(&format!(
                "the configuration file is out of date for {}: {}. The relay follows that; put the new names in \
                 the file when you next change it",
                self.table.name,
                changes.join(", and ")
            ))
        })
    }

    fn mentions(&self, written: &Outbox, name: &str) -> bool {
        let sql = |it: Outbox| {
            (it.pending, it.order_by, it.deliver_at, it.after_publish, it.prune.map(|prune| prune.column))
        };
        let changed = follow(written, |other| (other == name).then_some(""), false);
        let columns = self.table.router_columns();
        let mut aliases = self.history.aliases(&columns);
        aliases.iter_mut().for_each(|names| names.retain(|alias| alias != name));
        sql(changed) != sql(follow(written, |_| None, false))
            || matches!(written.mapping.compile_with_aliases(&columns, &aliases),
                Err(MappingError::UnknownColumn { column, .. }) if column == name)
    }
}

/// Renames the columns in every setting that goes into SQL.
fn follow<'a>(written: &Outbox, new_name: impl Fn(&str) -> Option<&'a str>, unqualify: bool) -> Outbox {
    let mut config = written.clone();
    let assignments = match &mut config.after_publish {
        AfterPublish::Set(assignments) => Some(assignments),
        _ => None,
    };
    for sql in [config.pending.as_mut(), config.order_by.as_mut(), assignments].into_iter().flatten() {
        *sql = sql_text::follow(sql, &new_name, unqualify);
    }
    let renamed = |name: String| new_name(&name).map_or(name, str::to_owned);
    config.deliver_at = config.deliver_at.take().map(renamed);
    if let Some(prune) = &mut config.prune {
        prune.column = renamed(prune.column.clone());
    }
    let filter = std::mem::take(&mut config.mapping.filter);
    config.mapping.filter = filter.into_iter().map(|(name, accepted)| (renamed(name), accepted)).collect();
    config
}

/// Whether `after_publish` sets this column.
pub(crate) fn assigns(outbox: &Outbox, column: &str) -> bool {
    let AfterPublish::Set(assignments) = &outbox.after_publish else { return false };
    sql_text::targets(assignments).iter().any(|target| target == column)
}

pub(crate) fn publish_generated(publication: &str) -> String {
    format!("ALTER PUBLICATION {} SET (publish_generated_columns = stored)", quote_ident(publication))
}

//! What `init` knows about a table.

use std::sync::LazyLock;

use outboxd_connect::quote_ident;
use outboxd_router::{Kind, Template};
use regex::Regex;

#[derive(Debug, Clone, Default)]
pub struct Table {
    /// Qualified and quoted, as SQL takes it.
    pub name: String,
    /// `schema.table` unquoted, for the table and each of its partitions.
    pub plain_names: Vec<String>,
    /// Without generated columns, which the WAL does not carry.
    pub columns: Vec<Column>,
    /// The generated columns.
    pub generated: Vec<Column>,
    /// A few rows in text form.
    pub samples: Vec<Vec<Option<String>>>,
}

#[derive(Debug, Clone, Default)]
pub struct Column {
    pub name: String,
    /// The name as SQL takes it, quoted only where it must be.
    pub sql: String,
    /// For a domain, the type beneath it.
    pub type_oid: u32,
    pub type_name: String,
    /// Precision and scale, as Postgres encodes them.
    pub modifier: Option<i32>,
    pub nullable: bool,
    pub in_primary_key: bool,
    pub is_enum: bool,
    /// The default, as SQL.
    pub default: Option<String>,
    /// The values that an enum or a check constraint names.
    pub declared: Vec<String>,
    /// The distinct values in the table. Read only for a column that may be a status.
    pub present: Vec<String>,
    /// Whether some row holds NULL. Read together with `present`.
    pub holds_null: bool,
}

impl Table {
    /// The first of `names` that is a column, ignoring case and underscores.
    pub(crate) fn find(&self, names: &[&str]) -> Option<&Column> {
        names.iter().find_map(|name| self.columns.iter().find(|column| column.word() == *name))
    }

    pub(crate) fn has_all(&self, names: &[&str]) -> bool {
        names.iter().all(|name| self.find(&[name]).is_some())
    }

    pub(crate) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The sampled values of a column, less the NULLs.
    pub(crate) fn sampled(&self, column: &Column) -> impl Iterator<Item = &str> {
        let index = self.columns.iter().position(|known| known.name == column.name);
        self.samples.iter().filter_map(move |row| row.get(index?)?.as_deref())
    }
}

impl Column {
    pub(crate) fn new(name: &str, type_oid: u32) -> Self {
        Self { name: name.into(), sql: quote_ident(name), type_oid, nullable: true, ..Self::default() }
    }

    pub(crate) fn kind(&self) -> Kind {
        Kind::of(self.type_oid)
    }

    /// The name with conventions removed: `published_at` and `PublishedAt` are both `publishedat`.
    pub(crate) fn word(&self) -> String {
        self.name.replace('_', "").to_lowercase()
    }

    /// A template for this column. `rest` is a path or filters.
    pub(crate) fn placeholder(&self, rest: &str) -> String {
        format!("{{{}{rest}}}", Template::quote_name(&self.name))
    }

    /// The default's value, unless it is computed.
    pub(crate) fn constant_default(&self) -> Option<String> {
        let default = self.default.as_deref()?;
        if default.starts_with('\'') {
            return string_constants(default).next();
        }
        (default.parse::<f64>().is_ok() || default.parse::<bool>().is_ok()).then(|| default.into())
    }
}

/// The string constants in an SQL expression.
pub(crate) fn string_constants(sql: &str) -> impl Iterator<Item = String> {
    static CONSTANT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("'((?:[^']|'')*)'").expect("a valid pattern"));
    CONSTANT.captures_iter(sql).map(|found| found[1].replace("''", "'"))
}

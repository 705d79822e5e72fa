//! Finds a configured table, and what the pipeline has seen of it before.

use outboxd_base::{Error, Result};
use outboxd_config::{Outbox, Source};
use outboxd_connect::Sql;

use super::{Fingerprint, Watched};
use crate::Definition;
use crate::catalog::{History, Table};

pub(crate) struct Located {
    pub(crate) definition: Definition,
    /// Every name that the state or a configuration has had for the table.
    pub(crate) names: Vec<String>,
}

impl Fingerprint {
    /// The table with the configured name or, if there is none, the one that had this name and was renamed.
    /// Should another table take the name later, the guard reports that ours has been replaced.
    pub(crate) async fn locate(&self, sql: &Sql, outbox: &Outbox) -> Result<Option<Located>> {
        let Source::Table(name) = &outbox.source else { return Ok(None) };
        let namesake = self.tables.iter().find(|(full, known)| known.all_names(full).any(|it| it == name));
        let (table, is_renamed) = match (Table::find(sql, name).await, namesake) {
            (Ok(Some(table)), _) => (table, false),
            // A view may stand in for the table under its old name.
            (Ok(None) | Err(Error::Config(_)), Some((_, known)))
                if let Some(table) = self.follow(sql, known).await? =>
            {
                (table, true)
            }
            (missing, _) => return missing.map(|_| None),
        };
        let known = self.tables.iter().find(|(_, known)| known.oid == table.oid);
        let known = known.or_else(|| self.tables.get_key_value(&table.name));
        let history = match known {
            Some((_, Watched { history: Some(history), .. })) => history.observe(&table),
            Some((_, known)) if known.oid == table.oid => History::new(&table, &known.columns),
            _ => History::new(&table, &[]),
        };
        let earlier = known.into_iter().flat_map(|(full, known)| known.all_names(full));
        let mut names: Vec<_> = earlier.chain([&table.name, name]).cloned().collect();
        names.sort();
        names.dedup();
        Ok(Some(Located { definition: Definition::new(outbox, table, history, is_renamed), names }))
    }

    /// In a restored database the OID could be any table's. There the publication is another one too.
    async fn follow(&self, sql: &Sql, known: &Watched) -> Result<Option<Table>> {
        let Some((oid, version)) = &self.publication else { return Ok(None) };
        let query = "SELECT FROM pg_publication WHERE oid = $1 AND xmin::text = $2";
        if sql.query_cached(query, &[oid, version]).await?.is_empty() {
            return Ok(None);
        }
        Ok(Table::with_oid(sql, known.oid).await?)
    }
}

impl Watched {
    fn all_names<'a>(&'a self, full_name: &'a String) -> impl Iterator<Item = &'a String> {
        self.names.iter().chain([full_name, &self.configured_as])
    }
}

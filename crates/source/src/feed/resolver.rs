//! Which outbox a relation or a message of the log belongs to.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use outboxd_base::{Error, Result};
use outboxd_config::Source;
use outboxd_connect::Sql;
use outboxd_decoder::pgoutput::Relation;
use outboxd_decoder::{Lsn, Origin};
use outboxd_engine::Shape;
use outboxd_router::Column;

use crate::catalog::{self, Table};
use crate::guard::Fingerprint;
use crate::{Outbox, Outboxes, slot};

/// Verifies a fingerprint through this connection, and returns it with the harmless changes taken in.
///
/// Postgres describes a table again after any change to it or its publication. So a check at each description
/// finds a breach before the first row that follows it.
pub type Guard = Box<dyn for<'a> Fn(&'a Sql, &'a Fingerprint) -> BoxFuture<'a, Result<Fingerprint>>>;

pub(super) struct Resolver {
    pub(super) sql: Arc<Sql>,
    pub(super) outboxes: Outboxes,
    pub(super) fingerprint: Fingerprint,
    pub(super) guard: Option<Guard>,
    /// Whatever committed below this has been covered by the guard.
    checked_until: Lsn,
    pub(super) is_lenient: bool,
}

impl Resolver {
    pub(super) fn new(sql: Arc<Sql>, outboxes: &Outboxes, fingerprint: Fingerprint) -> Self {
        Self {
            sql,
            outboxes: outboxes.clone(),
            fingerprint,
            guard: None,
            checked_until: Lsn(0),
            is_lenient: false,
        }
    }

    /// `None` for a table that is not ours. `row` is its first since it was described.
    pub(super) async fn shape(&mut self, relation: &Relation, row: &Origin) -> Result<Option<Arc<Shape>>> {
        if let Some(guard) = self.guard.as_ref().filter(|_| row.commit_lsn >= self.checked_until) {
            self.checked_until = slot::log_end(&self.sql).await?;
            self.fingerprint = guard(&self.sql, &self.fingerprint).await?;
        }
        let Some(((outbox, _), is_certain)) = self.owner(relation, row).await? else { return Ok(None) };
        if !is_certain && !self.is_lenient {
            return Err(Error::gap(format!(
                "the log holds rows of {}.{}, which has since been dropped or detached; it looks like a \
                 partition of {}, and recovery takes it for one",
                relation.schema, relation.name, outbox.name
            )));
        }
        outbox.refresh(&self.sql).await?;
        let columns = catalog::resolve_domains(&self.sql, &relation.columns).await?;
        if outbox.shape(&columns).is_err() {
            self.await_migration(outbox).await?;
        }
        let misfit = |error| format!("rows of {} in the log do not fit the mapping: {error}", outbox.name);
        match outbox.shape(&columns) {
            Ok(shape) => Ok(Some(shape)),
            Err(error) if !self.is_lenient => Err(Error::gap(misfit(error))),
            Err(_) => outbox.shape(&widened(columns, outbox)).map(Some).map_err(|error| {
                Error::Config(format!("{}; recover with a mapping that fits them", misfit(error)))
            }),
        }
    }

    /// The log can hold a row from a migration's own transaction before the catalog shows that migration.
    async fn await_migration(&self, outbox: &Outbox) -> Result<()> {
        let Some(definition) = outbox.definition() else { return Ok(()) };
        // Only the wait for the lock matters. The statement fails if the migration renamed the table.
        let _ = self.sql.batch_execute(&format!("SELECT FROM ONLY {} LIMIT 0", definition.table.name)).await;
        outbox.refresh(&self.sql).await.map(drop)
    }

    /// The outbox that a notice of marking's gives by its table's OID or name.
    pub(super) fn outbox_named(&self, table: &str) -> Option<Arc<str>> {
        let by_oid = table.parse().ok().and_then(|oid| self.holder(oid)).map(|(outbox, _)| outbox);
        by_oid.or_else(|| self.outboxes.stored(table)).map(|outbox| outbox.name.clone())
    }

    /// The outbox whose table or partition this is, or once was.
    fn holder(&self, oid: u32) -> Option<(&Outbox, &Table)> {
        let was_part = |table| self.fingerprint.watched(table).is_some_and(|known| known.includes(oid));
        self.outboxes.tables().find(|(_, table)| table.oid == oid || was_part(table))
    }

    /// An adopted publication may send partitions under their own names, and other tables too. The flag is
    /// false for a table that only looks like a former partition.
    async fn owner(&self, relation: &Relation, row: &Origin) -> Result<Option<((&Outbox, &Table), bool)>> {
        let by_oid = |oid| self.holder(oid).map(|owner| (owner, true));
        if let Some(owner) = by_oid(relation.oid) {
            return Ok(Some(owner));
        }
        if let Some(owner) = catalog::lineage(&self.sql, relation.oid).await?.into_iter().find_map(by_oid) {
            return Ok(Some(owner));
        }
        let alike = |(outbox, table): &(&Outbox, &Table)| {
            let Some(definition) = outbox.definition().filter(|_| table.partitioned) else { return false };
            let column =
                |(name, type_oid): &(String, u32)| Column { name: name.clone(), type_oid: *type_oid };
            let columns: Vec<_> = relation.columns.iter().map(column).collect();
            columns.iter().all(|column| definition.history.find(&column.name).is_some())
                && (columns.len() == definition.table.columns.len() || definition.compile(&columns).is_ok())
        };
        Ok(match self.outboxes.tables().find(alike).filter(|_| self.fingerprint.sends_leaf_names) {
            Some(owner) if catalog::may_have_left(&self.sql, relation.oid, row.xid).await? => {
                Some((owner, false))
            }
            _ => None,
        })
    }
}

/// The log's columns, followed by those that the table has gained since.
fn widened(mut logged: Vec<Column>, outbox: &Outbox) -> Vec<Column> {
    let Some(definition) = outbox.definition() else { return logged };
    let places = definition.history.align(&logged);
    let mut gained = definition.table.router_columns();
    gained.retain(|new| {
        logged.iter().all(|old| old.name != new.name) && !places.contains(&definition.history.find(&new.name))
    });
    logged.append(&mut gained);
    logged
}

/// The shapes of the configured message prefixes.
pub(super) struct Prefixes(Vec<(String, Arc<Shape>)>);

impl Prefixes {
    pub(super) fn new(outboxes: &Outboxes) -> Result<Self> {
        let mut prefixes = Vec::new();
        for outbox in outboxes.iter() {
            if let Source::Messages(prefix) = &outbox.config.source {
                prefixes.push((prefix.clone(), outbox.current_shape()?));
            }
        }
        Ok(Self(prefixes))
    }

    #[inline]
    pub(super) fn shape(&self, prefix: &[u8]) -> Option<&Arc<Shape>> {
        let named = |prefix: &[u8]| self.0.iter().find(|(ours, _)| ours.as_bytes() == prefix);
        named(prefix).or_else(|| named(Source::ANY_PREFIX.as_bytes())).map(|(_, shape)| shape)
    }
}

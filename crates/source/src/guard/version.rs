//! One query that tells whether anything has changed that a fingerprint rests on, however many tables there are.

use outboxd_base::Result;
use outboxd_config::{Config, Source};
use outboxd_connect::Sql;

use super::Fingerprint;

/// A digest of the row versions in the catalog. Any change gives a row a new version, also one that is undone.
#[derive(Debug, PartialEq, Eq)]
pub struct CatalogVersion(String);

impl Fingerprint {
    /// Read it before [`Self::verify`]. While it stays the same, a verification that was complete would give the same
    /// again. `None` if Postgres refuses to say, as for a schema that the role may no longer use.
    pub async fn catalog_version(
        &self,
        sql: &Sql,
        config: &Config,
        publication: &str,
    ) -> Result<Option<CatalogVersion>> {
        let memberships = match sql.version() {
            ..150000 => "",
            _ => {
                "UNION ALL SELECT 's', s.oid::bigint, s.xmin FROM pg_publication_namespace s, ours WHERE pnpubid = ours.oid"
            }
        };
        let query = format!(
            "WITH RECURSIVE named AS (SELECT to_regclass(name)::oid, n FROM unnest($2::text[]) WITH ORDINALITY c(name, n)),
             roots(oid) AS (SELECT to_regclass FROM named UNION SELECT unnest($3::oid[])),
             down(oid) AS (TABLE roots UNION SELECT inhrelid FROM down JOIN pg_inherits ON inhparent = down.oid),
             up(oid) AS (TABLE roots UNION SELECT inhparent FROM up JOIN pg_inherits ON inhrelid = up.oid),
             related AS (SELECT oid, xmin AS version, relnamespace FROM pg_class WHERE oid = ANY (ARRAY(TABLE down UNION TABLE up))),
             attributes AS (SELECT attrelid, attnum, atttypid, xmin AS version FROM pg_attribute
                WHERE attrelid = ANY (ARRAY(TABLE roots)) AND attnum > 0),
             ours AS (SELECT oid, xmin AS version FROM pg_publication WHERE pubname = $1)
             SELECT concat(sum(hashtextextended(v::text, 0))) FROM (
                SELECT 'c', oid::bigint, version FROM related
                UNION ALL SELECT 'named ' || n, to_regclass::bigint, NULL FROM named
                UNION ALL SELECT 'a' || attnum, attrelid::bigint, version FROM attributes
                UNION ALL SELECT 't', oid::bigint, xmin FROM pg_type WHERE oid = ANY (ARRAY(SELECT DISTINCT atttypid FROM attributes))
                UNION ALL SELECT 'n', oid::bigint, xmin FROM pg_namespace WHERE oid = ANY (ARRAY(SELECT DISTINCT relnamespace FROM related))
                UNION ALL SELECT 'h', inhrelid::bigint, xmin FROM pg_inherits WHERE inhrelid = ANY (ARRAY(SELECT oid FROM related))
                UNION ALL SELECT 'i', indexrelid::bigint, xmin FROM pg_index WHERE indrelid = ANY (ARRAY(TABLE roots))
                UNION ALL SELECT 'p', oid::bigint, version FROM ours
                UNION ALL SELECT 'r', r.oid::bigint, r.xmin FROM pg_publication_rel r, ours WHERE prpubid = ours.oid
                {memberships}) v"
        );
        let names: Vec<_> = (config.outboxes.iter())
            .filter_map(|outbox| if let Source::Table(name) = &outbox.source { Some(name) } else { None })
            .collect();
        let oids: Vec<_> = self.tables.values().map(|table| table.oid).collect();
        match sql.query_cached(&query, &[&publication, &names, &oids]).await {
            Err(error) if error.as_db_error().is_some() => Ok(None),
            rows => Ok(rows?.first().map(|row| row.try_get(0)).transpose()?.map(CatalogVersion)),
        }
    }

    /// Whether the last verification could look at everything that it had to.
    pub fn is_complete(&self) -> bool {
        self.tables.values().all(|table| table.unreadable.is_none() && !table.was_busy)
    }
}

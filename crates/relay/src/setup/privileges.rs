//! The rights that setting up takes, each with the SQL that grants it.

use outboxd_base::{Error, Result};
use outboxd_checkpoint::migrations;
use outboxd_source::{Outbox, publication};

use crate::Deployment;

pub async fn ensure_state_is_writable(deployment: &Deployment) -> Result<()> {
    let query = "SELECT quote_ident(current_user) FROM pg_namespace n WHERE nspname = 'outboxd' AND (
        NOT has_schema_privilege(n.oid, 'USAGE') OR EXISTS (
            SELECT FROM pg_class c, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege
            WHERE relnamespace = n.oid AND relname = ANY ($1) AND NOT has_table_privilege(c.oid, privilege)))";
    let tables: Vec<_> = migrations::tables().collect();
    match deployment.sql.query_opt_scalar::<String, _>(query, &[&tables]).await? {
        None => Ok(()),
        Some(role) => Err(Error::Config(format!(
            "role {role} cannot keep its state in schema outboxd; run GRANT USAGE, CREATE ON SCHEMA outboxd TO {role}; \
             GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA outboxd TO {role}"
        ))),
    }
}

pub async fn ensure_may_create(deployment: &Deployment, has_publication: bool) -> Result<()> {
    let query = "SELECT quote_ident(current_user), quote_ident(current_database()),
        has_database_privilege(current_database(), 'CREATE'),
        (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = 'outboxd')";
    let row = deployment.sql.query_one(query, &[]).await?;
    let (role, database): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
    let (in_database, in_schema): (bool, Option<bool>) = (row.try_get(2)?, row.try_get(3)?);
    let place = if !in_database && (in_schema.is_none() || !has_publication) {
        format!("DATABASE {database}")
    } else if in_schema == Some(false) && migrations::version(&deployment.sql).await? < migrations::LATEST {
        "SCHEMA outboxd".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::Config(format!(
        "role {role} cannot create what the first start needs; run GRANT CREATE ON {place} TO {role}, \
         or have an administrator run what `outboxd init --print-sql` prints"
    )))
}

/// Only a table's owner may put it in a publication.
pub async fn ensure_owned(deployment: &Deployment, outbox: &Outbox) -> Result<()> {
    let Some(table) = &outbox.table else { return Ok(()) };
    let query =
        "SELECT relowner::regrole::text FROM pg_class WHERE oid = $1 AND NOT pg_has_role(relowner, 'USAGE')";
    let Some(owner) = deployment.sql.query_opt_scalar::<String, _>(query, &[&table.oid]).await? else {
        return Ok(());
    };
    let statement = publication::definition(deployment.planned_publication(), &[&table.name]);
    Err(Error::Config(format!(
        "only its owner, {owner}, can publish {}; as that role, run {statement}",
        table.name
    )))
}

//! Everything that needs more rights than the relay's own, as one SQL script.

use outboxd_base::Result;
use outboxd_checkpoint::migrations;
use outboxd_config::{AfterPublish, Source};
use outboxd_connect::quote_ident;
use outboxd_source::catalog::Table;
use outboxd_source::{checks, publication};

use crate::Deployment;

/// Leaves out what exists already. The relay's role is the one that `deployment` is connected as.
/// `create_table` is the SQL for an outbox that does not exist yet.
pub async fn script(deployment: &Deployment, create_table: Option<&str>) -> Result<String> {
    let sql = &deployment.sql;
    let facts =
        "SELECT quote_ident(rolname), rolsuper OR rolreplication, to_regnamespace('outboxd') IS NOT NULL,
                     quote_ident(current_database())
                 FROM pg_roles WHERE rolname = current_user";
    let facts = sql.query_one(facts, &[]).await?;
    let (role, replicates, has_schema, database): (&str, bool, bool, &str) =
        (facts.try_get(0)?, facts.try_get(1)?, facts.try_get(2)?, facts.try_get(3)?);

    let mut steps = vec![
        "-- Run as a superuser in the outbox's database. The first start then only creates the slots."
            .to_owned(),
    ];
    if checks::ensure_logical(sql).await.is_err() {
        steps.push(
            "-- Takes effect once Postgres is restarted.\nALTER SYSTEM SET wal_level = logical;".into(),
        );
    }
    steps.push("BEGIN;".into());
    if !replicates {
        steps.push(format!(
            "-- On RDS and Aurora, grant rds_replication instead.\nALTER ROLE {role} REPLICATION;"
        ));
    }
    steps.push(format!("-- For recover.\nGRANT TEMPORARY ON DATABASE {database} TO {role};"));
    steps.extend(create_table.map(|sql| sql.trim().into()));

    let mut tables = Vec::new();
    for outbox in &deployment.config.outboxes {
        let Source::Table(typed) = &outbox.source else { continue };
        let table =
            if create_table.is_some() { typed.clone() } else { Table::describe(sql, typed).await?.name };
        let schema: String =
            sql.query_one_scalar("SELECT quote_ident((parse_ident($1))[1])", &[&table]).await?;
        // Deleting locks its rows first, which takes UPDATE.
        let rights = match (&outbox.after_publish, &outbox.prune) {
            (AfterPublish::Keep, None) => "SELECT",
            (AfterPublish::Set(_), None) => "SELECT, UPDATE",
            _ => "SELECT, UPDATE, DELETE",
        };
        steps
            .push(format!("GRANT USAGE ON SCHEMA {schema} TO {role};\nGRANT {rights} ON {table} TO {role};"));
        tables.push(table);
    }
    let name = deployment.planned_publication();
    if !publication::exists(sql, name).await? {
        let definition =
            publication::definition(name, &tables.iter().map(String::as_str).collect::<Vec<_>>());
        steps.push(format!("{definition};\nALTER PUBLICATION {} OWNER TO {role};", quote_ident(name)));
    }
    steps.extend((!has_schema).then(|| format!("CREATE SCHEMA outboxd AUTHORIZATION {role};")));
    let state = migrations::script(migrations::version(sql).await?);
    if !state.is_empty() {
        steps.push(format!(
            "-- The relay owns its state, so that it can upgrade it.\nSET LOCAL ROLE {role};\n\n{}",
            state.trim()
        ));
    }
    steps.push("COMMIT;".into());
    Ok(steps.join("\n\n"))
}

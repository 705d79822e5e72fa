//! What works today, and would hurt on a bad day.

use outboxd_base::Result;
use outboxd_config::Source;
use outboxd_relay::Deployment;

use super::{Finding, Findings};

/// Reads only Postgres's settings and catalog, so it is quick.
pub async fn advice(deployment: &Deployment) -> Result<Vec<Finding>> {
    let mut findings = Findings::default();
    wal_limits(deployment, &mut findings).await?;
    failover(deployment, &mut findings).await?;
    encoding(deployment, &mut findings).await?;
    for (column, accepted) in deployment.config.outboxes.iter().flat_map(|outbox| &outbox.mapping.filter) {
        if accepted.values.iter().any(|value| value.eq_ignore_ascii_case("null")) {
            let message = format!(
                "`filter` accepts the word NULL in column {column:?}; for NULL itself, write {{ null = true }}"
            );
            findings.advise("outbox", message);
        }
    }
    let lacking = "SELECT format('GRANT TEMPORARY ON DATABASE %I TO %I', current_database(), current_user)
        WHERE NOT has_database_privilege(current_database(), 'TEMPORARY')";
    if let Some(grant) = deployment.sql.query_opt_scalar::<String, _>(lacking, &[]).await? {
        findings.advise("privileges", format!("`outboxd recover` needs temporary tables; run {grant}"));
    }
    let is_open = |outbox: &outboxd_config::Outbox| {
        matches!(outbox.source, Source::Messages(_)) && outbox.mapping.allowed_topics.is_none()
    };
    if deployment.config.outboxes.iter().any(is_open) {
        let anyone = "SELECT string_agg(oid::regprocedure::text, ', ') FROM pg_proc
            WHERE proname = 'pg_logical_emit_message' AND has_function_privilege('public', oid, 'EXECUTE')";
        if let Some(functions) = deployment.sql.query_one_scalar::<Option<String>, _>(anyone, &[]).await? {
            findings.advise(
                "messages",
                format!(
                    "any role can emit events; set allowed_topics, or run REVOKE EXECUTE ON FUNCTION {functions} \
                     FROM PUBLIC and grant it to the application"
                ),
            );
        }
    }
    Ok(findings.0)
}

async fn encoding(deployment: &Deployment, findings: &mut Findings) -> Result<()> {
    let name = setting(deployment, "server_encoding").await?;
    let takes_text =
        |outbox: &outboxd_config::Outbox| matches!(outbox.source, Source::Messages(_)) && !outbox.binary;
    if name != "UTF8" {
        let message = match deployment.config.outboxes.iter().any(takes_text) {
            true => format!(
                "rows and messages are converted from {name}; set binary = true for messages that are bytes"
            ),
            false => format!("rows are converted from {name}"),
        };
        findings.ok("encoding", message);
    }
    Ok(())
}

async fn wal_limits(deployment: &Deployment, findings: &mut Findings) -> Result<()> {
    match setting(deployment, "max_slot_wal_keep_size").await?.as_str() {
        "-1" => findings.advise(
            "WAL limit",
            "max_slot_wal_keep_size is not set, so while the relay is down its slot can fill the disk; run \
             ALTER SYSTEM SET max_slot_wal_keep_size = '50GB' (or what the disk can spare); SELECT pg_reload_conf()",
        ),
        limit => findings.ok("WAL limit", format!("max_slot_wal_keep_size = {limit}")),
    }
    let idle = setting(deployment, "idle_replication_slot_timeout").await?;
    if !matches!(idle.as_str(), "" | "0") {
        findings.advise(
            "WAL limit",
            format!(
                "idle_replication_slot_timeout = {idle} invalidates the slot of a relay that is down for so long; \
                 set it above your longest outage, or to 0"
            ),
        );
    }
    Ok(())
}

async fn failover(deployment: &Deployment, findings: &mut Findings) -> Result<()> {
    // Unlike a logical client, a standby is connected to no database.
    let query = "SELECT EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid) WHERE datid IS NULL)
        OR EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')";
    let has_standby: bool = deployment.sql.query_one_scalar(query, &[]).await?;
    if !has_standby {
        findings.ok("failover", "this server has no standby");
    } else if deployment.sql.version() < 170000 {
        match deployment.config.postgres.auto_recover {
            true => findings
                .ok("failover", "the slot does not survive one, and the relay then recovers by itself"),
            false => findings.advise(
                "failover",
                "before Postgres 17 a slot does not survive a failover, and the relay then stops until \
                 `outboxd recover` is run; set postgres.auto_recover = true to have that done unattended",
            ),
        }
    } else if setting(deployment, "synchronized_standby_slots").await?.is_empty() {
        findings.advise(
            "failover",
            "synchronized_standby_slots is empty, so Kafka can get events that a failover then loses; name the \
             standbys' physical slots in it, and set sync_replication_slots and hot_standby_feedback on them",
        );
    } else {
        findings.ok("failover", "the slot fails over, if the standbys have sync_replication_slots = on");
    }
    Ok(())
}

/// Empty if this version has no such setting.
async fn setting(deployment: &Deployment, name: &str) -> Result<String> {
    Ok(deployment.sql.query_one_scalar("SELECT coalesce(current_setting($1, true), '')", &[&name]).await?)
}

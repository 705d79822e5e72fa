//! Notices when two different events can have the same id, in which case an inbox drops the second as a repeat.
//!
//! That is the danger with ids that come from a sequence: two tables count through the same numbers, and one table
//! does so twice if its sequence starts over. The relay never changes an id by itself, because a repeat must keep
//! the id that it first had. So it refuses to begin with such ids, and raises an alarm if it is already running.

mod clash;
mod counter;
mod reuse;
mod watch;

use std::collections::BTreeMap;

use outboxd_checkpoint::State;
use outboxd_connect::Sql;
use tokio_postgres::types::Json;

pub use self::clash::Clash;
use self::counter::Counter;
use self::reuse::{Finding, Reached};
pub(crate) use self::watch::Watch;
use crate::guard::Fingerprint;
use crate::{Deployment, Error, Outboxes, Result};

/// The pairs of tables whose ids can meet on a topic.
pub async fn clashes(sql: &Sql, outboxes: &Outboxes) -> Result<Vec<Clash>> {
    Ok(clash::among(&Counter::all(sql, outboxes).await?))
}

/// Refuses a clash in which a table takes part that `known` lacks. One between known tables only raises the alarm.
pub(crate) async fn ensure_no_clash(sql: &Sql, outboxes: &Outboxes, known: &Fingerprint) -> Result<()> {
    let mut counters = Counter::all(sql, outboxes).await?;
    let is_new = |table: &str| !known.tables.contains_key(table);
    // The remedy is for the later table of a pair, and a known one should keep its ids.
    counters.sort_by_key(|counter| is_new(&counter.outbox.name));
    match clash::among(&counters).iter().find(|clash| is_new(&clash.second)) {
        Some(clash) => Err(Error::Config(clash.to_string())),
        None => Ok(()),
    }
}

/// Why ids may be handed out a second time, with the remedy, for each table where they may.
pub(crate) async fn reuses(
    deployment: &Deployment,
    state: &State,
    outboxes: &Outboxes,
) -> Result<Vec<String>> {
    let (sql, known, records) =
        (&deployment.sql, Fingerprint::stored(state)?, Records::load(deployment).await?);
    let mut messages = Vec::new();
    for counter in Counter::all(sql, outboxes).await? {
        // The relay stores no position once a table has been replaced.
        let is_replaced = known.tables.get(&counter.table.name).is_some_and(|it| it.oid != counter.table.oid);
        let made_after = is_replaced.then_some(state.stored_at);
        // Earlier versions kept no record, so only ids without any text of their own are sure not to have changed.
        let assumed =
            (is_replaced && counter.is_bare() && records.0.is_empty()).then(|| Reached::unknown(&counter));
        let Some(before) = records.before(&counter, outboxes).or(assumed.as_ref()) else { continue };
        let reading = counter.read(sql, before.sample.as_ref(), made_after).await?;
        let finding = reading.and_then(|reading| before.judge(counter.sequence.identity, &reading));
        messages.extend(finding.map(|finding| describe(finding, &counter, before)));
    }
    Ok(messages)
}

/// For each sequence that the relay may not read, what to grant so that it can.
pub(crate) async fn advice(sql: &Sql, outboxes: &Outboxes) -> Result<Vec<String>> {
    let counters = Counter::all(sql, outboxes).await?;
    let advise = |counter: &Counter<'_>| {
        let (table, grant) = (&counter.outbox.name, counter.sequence.grant.as_ref()?);
        Some(format!("the relay can miss a restart of the sequence behind the ids of {table}; run {grant}"))
    };
    Ok(counters.iter().filter_map(advise).collect())
}

/// Has the relay take the sequences as it finds them next.
pub(crate) async fn forget(sql: &tokio_postgres::Client, pipeline: &str) -> Result<()> {
    sql.execute("UPDATE outboxd.pipeline SET sequences = '{}' WHERE name = $1", &[&pipeline]).await?;
    Ok(())
}

fn describe(finding: Finding, counter: &Counter<'_>, before: &Reached) -> String {
    let (table, sequence, highest) = (&counter.outbox.name, &counter.sequence.name, before.highest);
    let new_ids = format!("give its [[outbox]] new ids with id = {:?}", counter.id_with_prefix("v2"));
    match finding {
        Finding::Restarted => format!(
            "sequence {sequence} has started over, so events of {table} will get ids that earlier ones had, and an \
             inbox will drop them; use setval to move it past the highest id ever sent, at least {highest}, or {new_ids}"
        ),
        Finding::Reused => format!(
            "sequence {sequence} has started over, so events of {table} have ids that earlier ones had, and an inbox \
             drops them; {new_ids}. The runbook says how to send again what was dropped"
        ),
        Finding::Unclear => format!(
            "sequence {sequence} was replaced or restarted, and the relay cannot see whether the ids of {table} go on \
             past {highest}; run {}, or {new_ids}",
            counter.sequence.grant.as_deref().unwrap_or_default()
        ),
    }
}

/// Column `sequences` of the pipeline, by table.
#[derive(Debug, Clone, Default, PartialEq)]
struct Records(BTreeMap<String, Reached>);

impl Records {
    async fn load(deployment: &Deployment) -> Result<Self> {
        // The JSON form also reads state that no relay has upgraded yet.
        let query =
            "SELECT coalesce(to_jsonb(p) -> 'sequences', '{}') FROM outboxd.pipeline p WHERE name = $1";
        let row = deployment.sql.query_opt_scalar(query, &[&deployment.name]).await?;
        Ok(row.map(|Json(records)| Self(records)).unwrap_or_default())
    }

    /// How far ids of this form have got: in this table, or else in one whose place it has taken.
    fn before(&self, counter: &Counter<'_>, outboxes: &Outboxes) -> Option<&Reached> {
        let alike = || self.0.iter().filter(|(_, reached)| reached.form == counter.form);
        let own = alike().find(|(table, _)| **table == *counter.outbox.name);
        let predecessors = alike()
            .filter(|(table, reached)| outboxes.get(table).is_none() && reached.topic == counter.topic());
        own.or_else(|| predecessors.max_by_key(|(_, reached)| reached.highest)).map(|(_, reached)| reached)
    }
}

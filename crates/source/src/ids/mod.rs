//! Notices when two different events can have the same id, in which case an inbox drops the second as a repeat.
//!
//! That is the danger with ids that come from a sequence: two tables count through the same numbers, and one table
//! does so twice if its sequence starts over. The relay never changes an id by itself, because a repeat must keep
//! the id that it first had. So it refuses to begin with such ids, and raises an alarm if it is already running.

mod clash;
mod counter;
mod reuse;

use std::collections::BTreeMap;

use outboxd_base::{Error, Result};
use outboxd_connect::Sql;
use outboxd_engine::State;
use outboxd_engine::alarms::{Alarms, Cause};
use serde::Deserialize;
use serde_json::Value;

pub use self::clash::Clash;
use self::counter::Counter;
use self::reuse::{Finding, Reached};
use crate::Outboxes;
use crate::guard::Fingerprint;

/// The pairs of tables whose ids can meet on a topic.
pub async fn clashes(sql: &Sql, outboxes: &Outboxes) -> Result<Vec<Clash>> {
    Ok(clash::among(&Counter::all(sql, outboxes).await?))
}

/// Refuses a clash in which a table takes part that `known` lacks. One between known tables only raises the alarm.
pub async fn ensure_no_clash(sql: &Sql, outboxes: &Outboxes, known: &Fingerprint) -> Result<()> {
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
pub async fn reuses(sql: &Sql, state: &State, outboxes: &Outboxes) -> Result<Vec<String>> {
    let (known, records) = (Fingerprint::stored(state)?, Records::parse(&state.sequences)?);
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
pub async fn advice(sql: &Sql, outboxes: &Outboxes) -> Result<Vec<String>> {
    let counters = Counter::all(sql, outboxes).await?;
    let advise = |counter: &Counter<'_>| {
        let (table, grant) = (&counter.outbox.name, counter.sequence.grant.as_ref()?);
        Some(format!("the relay can miss a restart of the sequence behind the ids of {table}; run {grant}"))
    };
    Ok(counters.iter().filter_map(advise).collect())
}

/// The leader's look at the sequences. It raises and clears the alarms, and returns what to remember in place of
/// `stored`. `None` if no table takes its ids from a sequence.
pub async fn watch(sql: &Sql, outboxes: &Outboxes, stored: &Value, alarms: &Alarms) -> Result<Option<Value>> {
    let (counters, stored) = (Counter::all(sql, outboxes).await?, Records::parse(stored)?);
    let (clashes, mut updated) = (clash::among(&counters), stored.0.clone());
    for counter in &counters {
        let (table, before) = (&counter.table.name, stored.before(counter, outboxes));
        let sample = before.and_then(|before| before.sample.as_ref());
        let Some(reading) = counter.read(sql, sample, None).await? else { continue };
        let finding = before.and_then(|before| before.judge(counter.sequence.identity, &reading));
        let before = before.cloned().unwrap_or_else(|| Reached::start_of(counter));
        let clash = clashes.iter().find(|clash| clash.second == *table).map(ToString::to_string);
        alarms.set(Cause::Ids, table, finding.map(|finding| describe(finding, counter, &before)).or(clash));
        updated.insert(table.clone(), before.after(counter, reading, finding));
    }
    for (_, table) in
        outboxes.tables().filter(|(_, table)| counters.iter().all(|it| it.table.oid != table.oid))
    {
        alarms.set(Cause::Ids, &table.name, None);
    }
    Ok((!counters.is_empty()).then(|| serde_json::json!(updated)))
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

/// What the state remembers of the sequences, by table.
struct Records(BTreeMap<String, Reached>);

impl Records {
    fn parse(stored: &Value) -> Result<Self> {
        Ok(Self(Option::deserialize(stored).map_err(Error::damaged)?.unwrap_or_default()))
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

//! Finds the rows that are pending and due, at little cost however many tables there are.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use outboxd_base::{Error, Result};
use outboxd_engine::alarms::{Alarms, Cause};
use outboxd_source::{Outbox, Outboxes, TABLES_AT_ONCE};

use super::queries::{PAGE, Queries};
use crate::Deployment;

/// A table that takes longer than this has no index that serves, and is not asked about together with others.
const QUICK: Duration = Duration::from_millis(50);
/// A table in which nothing was to be sent rests for so many times as long as reading it took.
const REST: u32 = 50;
/// Without `deliver_at` no row has a time to keep.
const UNSCHEDULED_REST: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Tables {
    pub(super) outboxes: Outboxes,
    pub(super) publication: String,
    pub(super) watches: VecDeque<Watch>,
    alarms: Alarms,
}

pub(super) struct Watch {
    pub(super) name: Arc<str>,
    /// They are made anew after a failure, since the table may have been altered.
    pub(super) queries: Option<Queries>,
    /// The rows that the last look has noted.
    pub(super) versions: Vec<i64>,
    /// Those that the last sweep sent. Sending leaves a row marked, parked or with a pending mark, so none can come up
    /// again. If one does, it is put among the `stuck`, so that no fault can have it sent over and over.
    sent: HashSet<i64>,
    stuck: Vec<i64>,
    /// `None` while only a change to the table can make a row due.
    due_at: Option<Instant>,
    not_before: Instant,
    is_slow: bool,
    failures: u32,
}

impl Tables {
    pub(super) fn new(outboxes: &Outboxes, publication: &str, alarms: Alarms) -> Self {
        let watch = |outbox: &Outbox| {
            let (queries, versions, sent, stuck, due_at, failures) = Default::default();
            Watch {
                name: outbox.name.clone(),
                queries,
                versions,
                sent,
                stuck,
                due_at,
                not_before: Instant::now(),
                is_slow: false,
                failures,
            }
        };
        let watches = outboxes.iter().filter(|outbox| outbox.is_polled()).map(watch).collect();
        Self { outboxes: outboxes.clone(), publication: publication.to_owned(), watches, alarms }
    }

    /// Returns whether it noted any row.
    pub(super) async fn look(&mut self, reader: &Deployment, has_log_moved: bool) -> Result<bool> {
        // Each table gets its turn at being first, since a look ends once it has noted enough.
        self.watches.rotate_left(1.min(self.watches.len()));
        let now = Instant::now();
        for watch in &mut self.watches {
            (watch.versions, watch.due_at) = (Vec::new(), has_log_moved.then_some(now).or(watch.due_at));
        }
        let is_ready = |watch: &Watch| watch.next_look().is_some_and(|at| at <= now);
        let mut quick: Vec<_> = self
            .watches
            .iter_mut()
            .filter(|it| is_ready(it) && !it.is_slow && it.queries.is_some())
            .collect();
        for group in quick.chunks_mut(TABLES_AT_ONCE).filter(|group| group.len() > 1) {
            // A table that is locked, altered or slow fails this, and each is then looked at by itself.
            let Ok(probes) = probe(reader, group, Some(4 * QUICK)).await else { continue };
            for (watch, (_, next)) in group.iter_mut().zip(probes).filter(|(_, (is_due, _))| !is_due) {
                watch.rest(&self.outboxes, Duration::ZERO, next);
            }
        }
        let mut noted = 0;
        for index in 0..self.watches.len() {
            if noted < PAGE && is_ready(&self.watches[index]) {
                let outcome = self.examine(reader, index).await;
                self.handle_outcome(reader, index, outcome)?;
                noted += self.watches[index].versions.len();
            }
        }
        Ok(noted > 0)
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        self.watches.iter().filter_map(Watch::next_look).min()
    }

    /// A fault of one table holds up no other, so this fails only if the connection has.
    pub(super) fn handle_outcome(
        &mut self,
        reader: &Deployment,
        index: usize,
        outcome: Result<()>,
    ) -> Result<()> {
        let watch = &mut self.watches[index];
        let message = match outcome {
            Err(error) if reader.sql.is_closed() => return Err(error),
            Err(error) => {
                watch.failures += 1;
                (watch.queries, watch.versions) = Default::default();
                (watch.due_at, watch.not_before) = (Some(Instant::now()), Instant::now() + RETRY);
                // A migration fails a few looks, and is no fault.
                let is_fault = watch.failures >= if matches!(error, Error::Transient(_)) { 60 } else { 3 };
                is_fault.then(|| format!("rows of {} that become due are not sent: {error}", watch.name))
            }
            Ok(()) if watch.versions.is_empty() => {
                watch.failures = 0;
                (!watch.stuck.is_empty()).then(|| {
                    format!(
                        "{} rows of {} are still pending after a sweep, and are left alone until they change or the relay \
                         restarts. Check that `filter` takes them, and that their key finds them",
                        watch.stuck.len(),
                        watch.name
                    )
                })
            }
            // The copying can still fail.
            Ok(()) => return Ok(()),
        };
        self.alarms.set(Cause::Stranded, &watch.name, message);
        Ok(())
    }

    async fn examine(&mut self, reader: &Deployment, index: usize) -> Result<()> {
        let watch = &mut self.watches[index];
        let Some(outbox) = self.outboxes.get(&watch.name) else { return Ok(()) };
        if watch.queries.is_none() {
            let now = if watch.failures > 0 { Some(outbox.resolve_again(&reader.sql).await?) } else { None };
            let now = now.as_ref().unwrap_or(outbox);
            watch.queries =
                Some(Queries::new(&reader.sql, reader.store(), now, &watch.name, &self.publication).await?);
        }
        let began = Instant::now();
        let (is_due, next) = probe(reader, &[watch], None).await?.pop().unwrap_or_default();
        if let Some(queries) = watch.queries.as_ref().filter(|_| is_due) {
            let query = queries.versions(&queries.unmarked(reader.store(), outbox).await?, &watch.stuck);
            watch.versions = reader
                .sql
                .query_typed(&query, &[])
                .await?
                .iter()
                .map(|row| row.try_get(0))
                .collect::<Result<_, _>>()?;
        }
        let sent = std::mem::take(&mut watch.sent);
        watch.stuck.extend(watch.versions.extract_if(.., |version| sent.contains(version)));
        // One slow answer from a busy server must not make the next row late.
        let (took, was_slow) = (began.elapsed(), watch.is_slow);
        watch.is_slow = took > QUICK;
        watch.rest(
            &self.outboxes,
            if was_slow && watch.is_slow { took * REST } else { Duration::ZERO },
            next,
        );
        Ok(())
    }
}

impl Watch {
    /// There may be more where these came from.
    pub(super) fn handle_copied(&mut self, versions: Vec<i64>) {
        self.sent = versions.into_iter().collect();
        (self.due_at, self.not_before) = (Some(Instant::now()), Instant::now());
    }

    fn next_look(&self) -> Option<Instant> {
        self.due_at.map(|at| at.max(self.not_before))
    }

    fn rest(&mut self, outboxes: &Outboxes, rest: Duration, next_row: Option<Duration>) {
        let is_scheduled = outboxes.get(&self.name).is_some_and(|outbox| outbox.config.deliver_at.is_some());
        self.not_before = Instant::now() + if is_scheduled { rest } else { rest.max(UNSCHEDULED_REST) };
        self.due_at = next_row.map(|pause| Instant::now() + pause);
    }
}

/// For each table, whether any pending row is due, and how long it is until the next one.
async fn probe(
    reader: &Deployment,
    watches: &[&mut Watch],
    limit: Option<Duration>,
) -> Result<Vec<(bool, Option<Duration>)>> {
    let probes = (0..)
        .zip(watches)
        .filter_map(|(n, watch)| Some(format!("SELECT {n}, {}", watch.queries.as_ref()?.probe())));
    let query = format!("{} ORDER BY 1", probes.collect::<Vec<_>>().join(" UNION ALL "));
    let limit = limit.map(|limit| format!("SET LOCAL statement_timeout = {};", limit.as_millis()));
    let mut answers = Vec::new();
    for message in reader.sql.simple_query(&format!("{}{query}", limit.unwrap_or_default())).await? {
        if let tokio_postgres::SimpleQueryMessage::Row(row) = message {
            let next = row.get(2).and_then(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok());
            answers.push((row.get(1) == Some("t"), next));
        }
    }
    Ok(answers)
}

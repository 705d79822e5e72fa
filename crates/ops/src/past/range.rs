//! A span, checked against what the database can still serve, and ready to be read.

use outboxd_base::{Error, Result};
use outboxd_checkpoint::{Backfill, Checkpoint, Hold, Sample, Start};
use outboxd_connect::Sql;
use outboxd_decoder::System;
use outboxd_engine::{Position, State};
use outboxd_relay::window::{self, ALL_ROWS, LogPoint, Reach, Window};
use outboxd_relay::{Deployment, unsent_rows};
use outboxd_source::slot::SlotCopy;
use outboxd_source::{Outbox, Outboxes, Rows, open_snapshot};

use super::events::{Events, Limits, Reader};
use super::request::{Bound, Span};

const TRY_THE_TABLE: &str = "--from-table reads the rows that are still in the table";

pub(crate) struct Range {
    pub(crate) start: Start,
    pub(crate) outboxes: Outboxes,
    /// No start was named, so it is wherever the source begins.
    is_open_ended: bool,
    kind: Kind,
}

enum Kind {
    Log {
        state: Box<State>,
        limits: Limits,
        pin: Option<SlotCopy>,
        /// The rows of the backfill that come before the log's events.
        recovered: Option<std::ops::Range<u64>>,
    },
    /// The conditions are those of the tables, in their order.
    Table { conditions: Vec<String>, snapshot: Option<(String, Sql)> },
}

impl Range {
    /// Refuses a span that cannot be served whole, and says what can. Only a table needs no state.
    pub(crate) async fn plan(deployment: &Deployment, span: &Span) -> Result<Self> {
        let outboxes = deployment.outboxes().await?;
        let (start, kind) = match span.from_table {
            true => plan_table(deployment, span, &outboxes).await?,
            false => plan_log(deployment, span).await?,
        };
        Ok(Self { start, outboxes, is_open_ended: span.from.is_none(), kind })
    }

    pub(crate) fn is_table(&self) -> bool {
        matches!(self.kind, Kind::Table { .. })
    }

    /// The position that a reading of the log ends before.
    pub(crate) fn end(&self) -> Option<Position> {
        match &self.kind {
            Kind::Log { limits, .. } => Some(limits.end),
            Kind::Table { .. } => None,
        }
    }

    /// The publication through which the log is read.
    pub(crate) fn publication(&self) -> Option<&str> {
        match &self.kind {
            Kind::Log { state, .. } => Some(&state.publication),
            Kind::Table { .. } => None,
        }
    }

    /// Has a reading of the log give these rows of the backfill first.
    pub(crate) fn begin_with(&mut self, rows: std::ops::Range<u64>) {
        if let Kind::Log { recovered, .. } = &mut self.kind {
            *recovered = Some(rows);
        }
    }

    /// Keeps only the rows that also meet `condition`.
    pub(crate) fn narrow(&mut self, condition: &str) {
        if let Kind::Table { conditions, .. } = &mut self.kind {
            conditions.iter_mut().for_each(|known| *known = format!("{known} AND ({condition}\n)"));
        }
    }

    /// From now on every reading gives the same events in the same order.
    pub(crate) async fn pin(&mut self, deployment: &Deployment) -> Result<()> {
        match &mut self.kind {
            Kind::Log { pin, limits, .. } => {
                let copy = pin.insert(SlotCopy::take(&deployment.sql, &deployment.replay_slot()).await?);
                if self.is_open_ended {
                    self.start = Start::at(self.start.position.max(copy.from.into()));
                    limits.start = self.start;
                }
            }
            Kind::Table { snapshot, .. } => {
                let sql = deployment.duplicate().await?.sql;
                sql.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
                *snapshot = Some((sql.query_one_scalar("SELECT pg_export_snapshot()", &[]).await?, sql));
            }
        }
        Ok(())
    }

    pub(crate) async fn read(&self, deployment: &Deployment) -> Result<Events> {
        self.read_where(deployment, |_| ALL_ROWS.to_owned()).await
    }

    /// Of a table, reads only the rows that meet its outbox's `condition`.
    pub(crate) async fn read_where(
        &self,
        deployment: &Deployment,
        condition: impl Fn(&Outbox) -> String,
    ) -> Result<Events> {
        match &self.kind {
            Kind::Log { state, limits, pin, recovered } => {
                let source = pin.as_ref().map_or_else(|| deployment.replay_slot(), |pin| pin.name.clone());
                let copy = SlotCopy::take(&deployment.sql, &source).await?;
                let server = deployment.sql.server();
                let backfill = |rows| Backfill::new(server, &state.name, self.outboxes.clone(), rows);
                let events = Events::of_log(deployment, state, &self.outboxes, copy, *limits).await?;
                Ok(Events { recovered: recovered.clone().map(backfill), ..events })
            }
            Kind::Table { conditions, snapshot } => {
                let sql = match snapshot {
                    Some((name, _)) => open_snapshot(&deployment.sql, name).await?,
                    None => deployment.duplicate().await?.sql,
                };
                let mut rows = Rows::default();
                for ((outbox, _), known) in self.outboxes.tables().zip(conditions) {
                    let query = outbox.query(&format!("{known} AND ({}\n)", condition(outbox)));
                    // Partitions can tie on all else.
                    rows = rows.and(&sql, outbox, &format!("{query}, tableoid")).await?;
                }
                Ok(Events { recovered: None, reader: Reader::Table(rows), sql })
            }
        }
    }
}

fn start_of(bound: Bound, state: &State, checkpoints: &[Checkpoint]) -> Start {
    let Bound::Time(time) = bound else { return Start::at(bound.first().unwrap_or_default()) };
    let mut ours = checkpoints.iter().take_while(|checkpoint| checkpoint.system_id == state.system_id);
    let before = ours.find(|checkpoint| checkpoint.stored_at <= time);
    before.map_or_else(Start::default, |it| Start { position: it.log_end().into(), since: Some(time) })
}

async fn plan_log(deployment: &Deployment, span: &Span) -> Result<(Start, Kind)> {
    let state = deployment.store().ready_state().await.map_err(|error| match error {
        Error::Config(why) => {
            Error::Config(format!("{why}. Until then, `verify --from-table` needs no pipeline"))
        }
        other => other,
    })?;
    let reach = match window::status(deployment, &state).await? {
        Window::Open(reach) => reach,
        Window::Closed(why) => return Err(Error::Failed(format!("{why}. {TRY_THE_TABLE}"))),
    };
    let system = deployment.system().await?;
    let mut start = Start::at(reach.from.into());
    if let Some(from) = span.from {
        ensure_in_log(deployment, from, &system).await?;
        let asked = start_of(from, &state, &deployment.store().history().await?);
        if asked.position.lsn >= reach.from {
            start = asked;
        } else if let Some(held) = held_start(deployment, from).await? {
            start = held;
        } else if reach.complete {
            start.since = asked.since;
        } else {
            return Err(too_early(&reach));
        }
    }

    let now = Position::from(system.flushed);
    let (end, until) = match span.to {
        None => (now, None),
        Some(Bound::Time(time)) => (now, Some(time)),
        Some(to @ Bound::Lsn(lsn)) => {
            ensure_in_log(deployment, to, &system).await.map(|()| (lsn.into(), None))?
        }
        Some(to @ Bound::Event(event)) => {
            ensure_in_log(deployment, to, &system).await?;
            (Position { lsn: event.commit_lsn, ordinal: event.ordinal.saturating_add(1) }, None)
        }
    };
    let ends_earlier = matches!((span.from, until), (Some(Bound::Time(since)), Some(until)) if until < since);
    if ends_earlier || span.to.is_some() && end < start.position {
        return Err(Error::Config("the end lies before the start".into()));
    }
    let limits = Limits { start, end, until };
    Ok((start, Kind::Log { state: Box::new(state), limits, pin: None, recovered: None }))
}

/// The start that a standing hold found for this time. The checkpoint that gave it may have been thinned out since.
async fn held_start(deployment: &Deployment, from: Bound) -> Result<Option<Start>> {
    let Bound::Time(time) = from else { return Ok(None) };
    let holds = window::holds(deployment).await?;
    Ok(holds.iter().filter_map(Hold::start).find(|start| start.since == Some(time)))
}

fn too_early(reach: &Reach) -> Error {
    let since = reach.since.map(|time| format!(" or --since {time}")).unwrap_or_default();
    Error::Failed(format!(
        "the replay window does not reach that far back: the earliest start is --from-lsn {}{since}. {TRY_THE_TABLE}",
        reach.from
    ))
}

/// Postgres would wait for a position that it has not reached, and never say so.
async fn ensure_in_log(deployment: &Deployment, bound: Bound, system: &System) -> Result<()> {
    let refuse = |reason: String| Err(Error::Failed(reason));
    match bound {
        Bound::Time(time) if time > deployment.now().await? => refuse(format!("{time} is in the future")),
        Bound::Event(event) if system.history.timeline_at(event.commit_lsn) != event.timeline => {
            let shared = system.history.shared_until(event.timeline).filter(|lsn| *lsn <= event.commit_lsn);
            let remedy = shared.map(|lsn| format!("; the two part at {lsn}")).unwrap_or_default();
            refuse(format!("{event} is from another timeline than this server's log{remedy}"))
        }
        _ => match bound.first().filter(|position| position.lsn > system.flushed) {
            Some(Position { lsn, .. }) if lsn > Sample::take(&deployment.sql).await?.lsn => refuse(format!(
                "{lsn} lies past the end of the log, which is {}; `outboxd checkpoints` lists positions",
                system.flushed
            )),
            _ => Ok(()),
        },
    }
}

async fn plan_table(deployment: &Deployment, span: &Span, outboxes: &Outboxes) -> Result<(Start, Kind)> {
    if outboxes.tables().next().is_none() {
        return Err(Error::Config("no [[outbox]] has a table, and messages are only in the log".into()));
    }
    for outbox in outboxes.iter().filter(|outbox| outbox.table.is_none()) {
        tracing::warn!(outbox = &*outbox.name, "left out, since messages are in no table");
    }
    let state = deployment.store().state_if_ready().await?;
    let (start, since) = match span.from.zip(state.as_ref()) {
        Some((from, state)) => rows_from(deployment, state, from).await?,
        None => (Start::default(), ALL_ROWS.to_owned()),
    };
    if span.from.is_some() && since == ALL_ROWS {
        tracing::info!("no checkpoint tells which rows came before that start, so all rows are read");
    }
    let publication = state.as_ref().map_or(deployment.planned_publication(), |state| &state.publication);
    let mut conditions = Vec::new();
    for (outbox, _) in outboxes.tables() {
        let (scope, unsent) =
            (outbox.scope(&deployment.sql, publication).await?, unsent_rows(state.as_ref(), outbox)?);
        conditions.push(format!("{since} AND {scope} AND NOT {unsent}"));
    }
    Ok((start, Kind::Table { conditions, snapshot: None }))
}

async fn rows_from(deployment: &Deployment, state: &State, from: Bound) -> Result<(Start, String)> {
    let checkpoints = deployment.store().history().await?;
    let system = deployment.system().await?;
    let start = start_of(from, state, &checkpoints);

    // A position does not say which cluster it is from, and the state may have been in others.
    let is_elsewhere = |it: &&Checkpoint| it.system_id != system.id;
    let elsewhere = || checkpoints.iter().filter(is_elsewhere);
    let is_ambiguous = match from {
        Bound::Time(_) => state.system_id != system.id,
        _ => {
            elsewhere().any(|it| it.position.lsn <= start.position.lsn)
                && elsewhere().any(|it| it.log_end() >= start.position.lsn)
        }
    };
    if is_ambiguous {
        return Ok((start, ALL_ROWS.to_owned()));
    }
    let timeline = match from {
        Bound::Event(event) if event.timeline != system.history.current() => event.timeline,
        _ => ensure_in_log(deployment, from, &system).await.map(|()| system.history.current())?,
    };
    let point = LogPoint { system_id: &system.id, timeline, lsn: start.position.lsn };
    Ok((start, window::committed_after(deployment, &system, point).await?))
}

//! Raises the alarm over rows that are pending, and that nothing will ever send.
//!
//! Unless its outbox is polled, a row is sent only when it is inserted, or at the first start. One that becomes
//! pending in any other way stays in the table: it was set back by an update, or `pending` or `filter` has changed.

use std::time::{Duration, Instant};

use outboxd_base::Result;
use outboxd_config::{self as config, AfterPublish};
use outboxd_engine::alarms::Cause;
use outboxd_router::printable;
use outboxd_source::Outbox;
use outboxd_source::checks::clock;
use tokio::time::sleep;
use tokio_postgres::types::Type;

use super::start::Start;
use super::{Context, ON_PAGES, Reader, Settled, marking_clears_pending, page, row_key};
use crate::rest::Rest;
use crate::window::{self, LogPoint};

/// The pause between looks doubles from the first to the usual one.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const USUAL_PAUSE: Duration = Duration::from_secs(60);
/// While nothing in the database changes, only a `pending` that depends on the time can give another answer.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// A table with no index for `pending` is read whole, so the pause is at least so many times the reading.
const REST: u32 = 200;
/// No statement should hold the table's lock for much longer than this, or it would delay a migration.
const STATEMENT_TIME: Duration = Duration::from_millis(50);
const FIRST_PAGES: i64 = 128;

const HOW_TO_SEND: &str = "To send the rows that Kafka lacks, run `outboxd verify --from-table --repair` with a condition for them in --where";

enum Inspection {
    Nothing,
    /// Nothing, and that cannot change while this configuration runs.
    NothingEver,
    Unknown,
    Stranded(String),
}

/// What the looks at one table have found so far.
struct Watch<'a> {
    outbox: &'a config::Outbox,
    table: &'a str,
    found: Inspection,
    not_before: Instant,
}

/// Watches each outbox that has a `pending` and is not polled, until dropped.
pub(crate) async fn run(context: &Context) {
    let outboxes = context.deployment.config.outboxes.iter().zip(context.outboxes.iter());
    let mut watches: Vec<_> =
        outboxes.filter(|(_, it)| !it.is_polled()).filter_map(|(it, _)| Watch::of(it)).collect();
    let (mut pause, mut rest) = (FIRST_PAUSE, Rest::default());
    while !watches.is_empty() {
        let is_clear = pass(context, &mut watches, &mut pause).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot look for stranded rows, will retry");
            false
        });
        watches.retain(|watch| !matches!(watch.found, Inspection::NothingEver));
        rest.take(&context.metrics, pause, if is_clear { LONGEST_PAUSE } else { pause }).await;
        pause = USUAL_PAUSE.min(pause * 2);
    }
}

impl<'a> Watch<'a> {
    fn of(outbox: &'a config::Outbox) -> Option<Self> {
        let config::Source::Table(table) = &outbox.source else { return None };
        let watch = Self { outbox, table, found: Inspection::Unknown, not_before: Instant::now() };
        (outbox.pending.is_some() && !outbox.has_nothing_pending()).then_some(watch)
    }
}

/// Looks at each table that has rested enough, all on one connection. Returns whether every table was seen to be clear.
async fn pass(context: &Context, watches: &mut [Watch<'_>], pause: &mut Duration) -> Result<bool> {
    let (alarms, mut unclear) = (&context.metrics.alarms, watches.len());
    let due: Vec<_> = watches.iter_mut().filter(|watch| watch.not_before <= Instant::now()).collect();
    let reader = if due.is_empty() { None } else { Reader::open(context).await? };
    let Some(reader) = reader else { return Ok(false) };
    for watch in due {
        let mut reading = Duration::ZERO;
        let found = look(context, &reader, watch.outbox, &mut reading).await;
        watch.not_before = Instant::now() + reading * REST;
        let found = match found {
            Ok(found) => found,
            Err(error) if reader.deployment.sql.is_closed() => return Err(error),
            Err(error) => {
                tracing::warn!(table = watch.table, %error, "cannot look for stranded rows, will retry");
                continue;
            }
        };
        match (&found, &watch.found) {
            (Inspection::Unknown, _) => continue,
            (Inspection::Stranded(message), Inspection::Stranded(_)) => {
                alarms.set(Cause::Stranded, watch.table, Some(message.clone()));
            }
            // A parked event that is sent during a look can seem stranded, but not during two.
            (Inspection::Stranded(_), _) => *pause = FIRST_PAUSE,
            (Inspection::Nothing | Inspection::NothingEver, _) => {
                alarms.set(Cause::Stranded, watch.table, None);
                unclear -= 1;
            }
        }
        watch.found = found;
    }
    Ok(unclear == 0)
}

/// Adds the time for which it reads the table to `reading`.
async fn look(
    context: &Context,
    reader: &Reader<'_>,
    config: &config::Outbox,
    reading: &mut Duration,
) -> Result<Inspection> {
    let Some(settled) = Settled::find(reader, config).await? else { return Ok(Inspection::Unknown) };
    let Settled { deployment, outbox, table, state, .. } = &settled;
    if let Some(culprit) = clock::find(&deployment.sql, outbox).await? {
        let fault = clock::explain(outbox, &culprit);
        return Ok(Inspection::Stranded(format!("{fault}. Until then nothing is pruned. {HOW_TO_SEND}")));
    }

    let (store, is_marked) = (deployment.store(), marking_clears_pending(outbox));
    let (suspect, sent) = if is_marked {
        if store.count_marks(Some(&table.name)).await? > 0 {
            return Ok(Inspection::Unknown);
        }
        (store.is_not_dropped(&table.name, &row_key(table)), 0)
    } else {
        // Sent rows stay pending here. But if more predate the first start than it sent, some were not sent.
        let is_unchanged = Start::load(state, table)?.is_some_and(|it| it.had_same_pending(outbox));
        let first = deployment.store().history().await?.pop();
        let Some(first) = first.filter(|_| !is_unchanged && !state.slot_adopted) else {
            return Ok(Inspection::NothingEver);
        };
        let point = LogPoint { system_id: &first.system_id, timeline: first.timeline, lsn: first.sample.lsn };
        let later = window::committed_after(deployment, &context.system, point).await?;
        (format!("NOT {later}"), state.backfill_total as i64)
    };
    Ok(match has_more_than(&settled, &suspect, sent, reading).await? {
        true => Inspection::Stranded(describe(outbox, is_marked)),
        false if is_marked => Inspection::Nothing,
        false => Inspection::NothingEver,
    })
}

/// Whether over `limit` settled rows are pending and meet `condition`.
///
/// Each statement takes twice the pages of the last while that was quick. So where an index serves
/// `pending`, a few statements cover a table of any size.
async fn has_more_than(
    settled: &Settled<'_>,
    condition: &str,
    mut limit: i64,
    reading: &mut Duration,
) -> Result<bool> {
    let query = format!(
        "SELECT count(*) FROM (SELECT FROM {} WHERE {ON_PAGES} AND {} AND {} LIMIT $3) found",
        settled.table.name,
        settled.outbox.pending(),
        settled.meeting(condition),
    );
    let (mut from, mut step) = (0, (FIRST_PAGES / settled.partitions as i64).max(1));
    while from < settled.pages && limit >= 0 {
        let (to, started) = (settled.pages.min(from + step), Instant::now());
        let parameters =
            [(&page(from) as _, Type::TEXT), (&page(to) as _, Type::TEXT), (&(limit + 1) as _, Type::INT8)];
        limit -= settled.deployment.sql.query_typed_one(&query, &parameters).await?.try_get::<_, i64>(0)?;
        let took = started.elapsed();
        *reading += took;
        (from, step) = (to, if took < STATEMENT_TIME { step * 2 } else { (step / 2).max(1) });
        sleep(took).await;
    }
    Ok(limit < 0)
}

fn describe(outbox: &Outbox, is_marked: bool) -> String {
    let (name, pending) = (&outbox.name, outbox.config.pending.as_deref().unwrap_or_default());
    let why = outbox.why_not_polled.as_deref().unwrap_or_default();
    let afterwards = match &outbox.config.after_publish {
        AfterPublish::Set(assignments) if is_marked => {
            format!("mark them with UPDATE {name} SET {assignments} WHERE {pending}")
        }
        AfterPublish::Delete => format!("remove them with DELETE FROM {name} WHERE {pending}"),
        _ => "set pending = \"false\"".to_owned(),
    };
    printable(&format!(
        "{name} has rows that meet `pending` and that the relay will never send. It sends a row only at its \
         insert or at the first start, since {why}. They are not pruned. {HOW_TO_SEND}; then {afterwards}"
    ))
}

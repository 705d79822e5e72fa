//! What an operator may do with parked events: look at them, and leave requests for the leader.

use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use outboxd_base::Result;
use outboxd_connect::from_row;
use outboxd_engine::parking::Address;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use crate::{Store, StoredRow, parked};

/// Takes `$1` to `$5`. Rows past `parked_through` do not count yet, since a restart parks them anew.
const SELECTED: &str = "pipeline = $1 AND seq <= (SELECT least(parked_through, $5::bigint) FROM outboxd.pipeline WHERE name = $1)
    AND (cardinality($2::bytea[]) + cardinality($3::bigint[]) = 0 OR event_id = ANY ($2) OR seq = ANY ($3))
    AND ($4::text IS NULL OR topic = $4)";

const ENTRY: &str =
    "seq AS number, event_id AS id, outbox, topic, key, position, octet_length(tuple) AS size, parked_at,
    cause, reason, request, requested_by AS by, requested_at AS at, request_reason";

/// How many numbers one statement of a request covers. The leader cannot store a checkpoint while one runs.
const REQUEST_BATCH: usize = 5000;

/// The events with one of `ids` or `numbers`, or with neither given all of them; and of those, the ones for `topic`.
#[derive(Debug, Default)]
pub struct Selection {
    pub ids: Vec<Vec<u8>>,
    pub numbers: Vec<i64>,
    pub topic: Option<String>,
    /// Leaves out the events with a higher number.
    pub through: Option<i64>,
    /// Among the events that were dropped, instead of those still parked.
    pub dropped: bool,
}

/// A parked or dropped event, without its row.
#[derive(Debug)]
pub struct Entry {
    pub number: i64,
    pub id: Option<Vec<u8>>,
    pub outbox: String,
    pub address: Address,
    pub position: Option<String>,
    pub size: usize,
    pub parked_at: Timestamp,
    pub cause: String,
    pub reason: String,
    /// One that the leader has yet to carry out or, for a dropped event, the one that dropped it.
    pub request: Option<Request>,
}

#[derive(Debug, serde::Serialize)]
pub struct Request {
    pub action: String,
    pub by: Option<String>,
    pub at: Option<Timestamp>,
    pub reason: Option<String>,
}

pub enum Action<'a> {
    Retry,
    Drop { reason: &'a str },
}

/// Requests made together.
pub struct Receipt {
    at: Timestamp,
    pub events: i64,
}

/// What has become of the events on a [`Receipt`].
#[derive(Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Outcome {
    pub sent: i64,
    pub dropped: i64,
    pub still_parked: i64,
    /// The leader has not got to them yet, or to the events that they are queued behind.
    pub waiting: i64,
    /// Why the first one that is still parked stays.
    pub reason: Option<String>,
}

impl Selection {
    pub async fn count(&self, store: Store<'_>) -> Result<i64> {
        let query = format!("SELECT count(*) FROM {} WHERE {SELECTED}", self.table());
        Ok(store.sql.query_one_scalar(&query, &self.parameters(&store)).await?)
    }

    /// Oldest first.
    pub async fn list(
        &self,
        store: Store<'_>,
        limit: Option<u64>,
    ) -> Result<impl Stream<Item = Result<Entry>> + use<>> {
        let limit = limit.map_or("ALL".to_owned(), |limit| limit.min(i64::MAX as u64).to_string());
        let query =
            format!("SELECT {ENTRY} FROM {} WHERE {SELECTED} ORDER BY seq LIMIT {limit}", self.table());
        Ok(store.sql.query_raw(&query, self.parameters(&store)).await?.map(|row| entry(&row?)))
    }

    /// The first event, with its row.
    pub async fn first(&self, store: Store<'_>) -> Result<Option<(Entry, StoredRow)>> {
        let query = format!(
            "SELECT {ENTRY}, place, columns, tuple FROM {} WHERE {SELECTED} ORDER BY seq LIMIT 1",
            self.table()
        );
        let Some(row) = store.sql.query_opt(&query, &self.parameters(&store)).await? else {
            return Ok(None);
        };
        Ok(Some((entry(&row)?, StoredRow::read(&row, row.try_get("tuple")?)?)))
    }

    /// A drop that has been requested stands, since the leader may be carrying it out.
    pub async fn request(&self, store: Store<'_>, action: Action<'_>, user: &str) -> Result<Receipt> {
        let (action, reason) = match action {
            Action::Retry => ("retry", None),
            Action::Drop { reason } => ("drop", Some(reason)),
        };
        let wanted = format!("{SELECTED} AND ($6 = 'drop' OR request IS DISTINCT FROM 'drop')");
        let parameters = [&self.parameters(&store)[..], &[&action]].concat();
        let survey = format!(
            "SELECT now(), count(*), coalesce(min(seq), 1), coalesce(max(seq), 0) FROM outboxd.parked WHERE {wanted}"
        );
        let row = store.sql.query_one(&survey, &parameters).await?;
        let (first, last): (i64, i64) = (row.try_get(2)?, row.try_get(3)?);

        let mut batches: Vec<_> = (first..=last).step_by(REQUEST_BATCH).collect();
        if action == "drop" {
            // Dropping an event frees those behind it, so they must have their own requests by then.
            batches.reverse();
        }
        // Locks the pipeline's row first, as the leader does, so that the two cannot deadlock.
        let update = format!(
            "UPDATE outboxd.parked SET request = $6, request_reason = $7, requested_at = now(),
                requested_by = format('%s (role %s)', $8::text, session_user)
             WHERE EXISTS (SELECT FROM outboxd.pipeline WHERE name = $1 FOR NO KEY UPDATE) AND {wanted}
               AND seq BETWEEN $9 AND $10"
        );
        for from in batches {
            let to = last.min(from + REQUEST_BATCH as i64 - 1);
            store.sql.execute(&update, &[&parameters[..], &[&reason, &user, &from, &to]].concat()).await?;
        }
        Ok(Receipt { at: row.try_get(0)?, events: row.try_get(1)? })
    }

    fn table(&self) -> &'static str {
        if self.dropped { "outboxd.dropped" } else { "outboxd.parked" }
    }

    fn parameters<'a>(&'a self, store: &'a Store<'_>) -> [&'a (dyn ToSql + Sync); 5] {
        [&store.name, &self.ids, &self.numbers, &self.topic, &self.through]
    }
}

impl Receipt {
    /// An event that a later request has taken over counts by what becomes of that one.
    ///
    /// The leader also answers a request by queueing the event behind an earlier one, and then sends it unasked once
    /// that has gone. So a queued event stays parked only if an earlier one of its key does for a cause of its own.
    pub async fn outcome(&self, store: Store<'_>, selection: &Selection) -> Result<Outcome> {
        let query = format!(
            "WITH stuck AS (SELECT topic, key, min(seq) AS seq FROM outboxd.parked
                    WHERE pipeline = $1 AND request IS NULL AND cause <> 'queued' GROUP BY 1, 2),
                ours AS NOT MATERIALIZED (SELECT * FROM outboxd.parked WHERE {SELECTED} AND requested_at >= $6),
                answered AS NOT MATERIALIZED (SELECT * FROM ours WHERE request IS NULL),
                staying AS (SELECT seq FROM answered WHERE cause <> 'queued'
                    UNION SELECT a.seq FROM answered a JOIN stuck s ON s.key = a.key
                    WHERE a.cause = 'queued' AND s.seq < a.seq AND (s.topic = a.topic) IS NOT FALSE)
             SELECT (SELECT count(*) FROM ours) - count(*), count(*),
                (SELECT count(*) FROM outboxd.dropped WHERE {SELECTED} AND requested_at >= $6),
                (SELECT reason FROM outboxd.parked WHERE pipeline = $1 AND seq = min(staying.seq))
             FROM staying"
        );
        let parameters = [&selection.parameters(&store)[..], &[&self.at]].concat();
        let row = store.sql.query_one(&query, &parameters).await?;
        let (waiting, still_parked, dropped): (i64, i64, i64) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        let sent = (self.events - waiting - still_parked - dropped).max(0);
        Ok(Outcome { sent, dropped, still_parked, waiting, reason: row.try_get(3)? })
    }
}

fn entry(row: &Row) -> Result<Entry> {
    let request = match row.try_get("request")? {
        Some(action) => {
            Some(from_row!(row, Request { by, at; action, reason: row.try_get("request_reason")? }))
        }
        None => None,
    };
    let (address, size) = (from_row!(row, Address { topic, key }), parked::size(row)?);
    Ok(
        from_row!(row, Entry { number, id, outbox, position, parked_at, cause, reason; address, size, request }),
    )
}

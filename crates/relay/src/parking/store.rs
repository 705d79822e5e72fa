//! The leader's reads and writes of `outboxd.parked` and `outboxd.hold`.

use std::ops::RangeInclusive;
use std::pin::pin;

use futures_util::TryStreamExt;
use outboxd_checkpoint::Position;
use outboxd_connect::Sql;
use outboxd_decoder::tuple::{self, Tuple};
use outboxd_router::Column;
use tokio_postgres::types::{Json, PgLsn, ToSql, Type};
use tokio_postgres::{Client, Row};

use super::copy::CopyIn;
use super::{Address, Cause, Lot, Obstacle, Parked, TopicHold, Verdict};
use crate::error::damaged;
use crate::{Place, Result};

const PAGE_ROWS: i64 = 2000;
const PAGE_BYTES: i64 = 2 << 20;

/// Call within a transaction of the lease.
pub(crate) async fn forget_after(sql: &Client, pipeline: &str, seq: i64) -> Result<()> {
    sql.execute("DELETE FROM outboxd.parked WHERE pipeline = $1 AND seq > $2", &[&pipeline, &seq]).await?;
    Ok(())
}

/// Counts the parked events.
pub(crate) async fn load(sql: &Client, pipeline: &str) -> Result<Lot> {
    let query = "SELECT topic, key, octet_length(tuple) AS size FROM outboxd.parked WHERE pipeline = $1";
    let mut lot = Lot { topic_holds: topic_holds(sql, pipeline).await?, ..Lot::default() };
    // The connection answers no other query until these rows have been read.
    let mut rows = pin!(sql.query_raw(query, [pipeline]).await?);
    while let Some(row) = rows.try_next().await? {
        lot.add(&address(&row)?, size(&row)?);
    }
    Ok(lot)
}

pub(crate) async fn insert(sql: &Client, pipeline: &str, events: Vec<Parked>) -> Result<()> {
    if events.is_empty() {
        return Ok(());
    }
    let copy =
        "COPY outboxd.parked (pipeline, seq, outbox, event_id, topic, key, cause, reason, place, position,
        row_key, columns, tuple) FROM STDIN BINARY";
    let mut copy = CopyIn::begin(sql, copy).await?;
    for Parked { seq, obstacle, outbox, place, row_key, columns, tuple } in events {
        let position = place.position().map(|position| position.to_string());
        let fields: [(&(dyn ToSql + Sync), _); _] = [
            (&pipeline, Type::TEXT),
            (&seq, Type::INT8),
            (&&*outbox, Type::TEXT),
            (&obstacle.id, Type::BYTEA),
            (&obstacle.address.topic, Type::TEXT),
            (&obstacle.address.key, Type::BYTEA),
            (&obstacle.cause.as_str(), Type::TEXT),
            (&storable(&obstacle.reason), Type::TEXT),
            (&Json(place), Type::JSONB),
            (&position, Type::TEXT),
            (&row_key, Type::TEXT_ARRAY),
            (&Json(columns), Type::JSONB),
        ];
        copy.write(&fields, &tuple).await?;
    }
    copy.finish().await
}

pub(crate) async fn record(sql: &Client, pipeline: &str, verdicts: &[(i64, Verdict)]) -> Result<()> {
    // The range keeps each statement to its page, even before Postgres has statistics on the table.
    let seqs = verdicts.iter().map(|(seq, _)| *seq);
    let (first, last) = (seqs.clone().min(), seqs.max());
    let (mut gone, mut dropped, mut kept) = (Vec::new(), Vec::new(), Vec::new());
    for (seq, verdict) in verdicts {
        match verdict {
            Verdict::Released => gone.push(*seq),
            Verdict::Dropped => dropped.push(*seq),
            Verdict::Kept(obstacle) => kept.push((*seq, &**obstacle)),
        }
    }
    if !kept.is_empty() {
        let update = "UPDATE outboxd.parked p SET cause = k.cause, reason = k.reason, topic = k.topic, key = k.key,
                request = nullif(request, 'retry')
            FROM unnest($2::bigint[], $3::text[], $4::text[], $5::text[], $6::bytea[]) k(seq, cause, reason, topic, key)
            WHERE p.pipeline = $1 AND p.seq = k.seq AND p.seq BETWEEN $7 AND $8";
        let (seqs, obstacles): (Vec<i64>, Vec<&Obstacle>) = kept.into_iter().unzip();
        let (causes, reasons): (Vec<_>, Vec<_>) =
            obstacles.iter().map(|o| (o.cause.as_str(), storable(&o.reason))).unzip();
        let (topics, keys): (Vec<_>, Vec<_>) =
            obstacles.iter().map(|o| (&o.address.topic, &o.address.key)).unzip();
        sql.execute(update, &[&pipeline, &seqs, &causes, &reasons, &topics, &keys, &first, &last]).await?;
    }
    if !gone.is_empty() || !dropped.is_empty() {
        let remove = "WITH removed AS (DELETE FROM outboxd.parked
                WHERE pipeline = $1 AND seq BETWEEN $4 AND $5 AND seq = ANY ($2::bigint[] || $3) RETURNING *)
            INSERT INTO outboxd.dropped SELECT * FROM removed WHERE seq = ANY ($3)";
        sql.execute(remove, &[&pipeline, &gone, &dropped, &first, &last]).await?;
    }
    Ok(())
}

/// A parked event, as a pass over the table sees it.
pub(crate) struct Waiting {
    pub(crate) seq: i64,
    pub(crate) address: Address,
    pub(crate) size: usize,
    pub(crate) reason: String,
    pub(crate) retry_requested: bool,
    pub(crate) drop_requested: bool,
    /// Left out for an event that is to be dropped, or that was refused and is not to be retried.
    pub(crate) row: Option<StoredRow>,
}

impl Waiting {
    /// One that leaves the event at its address.
    pub(crate) fn obstacle(&self, cause: Cause, reason: String) -> Box<Obstacle> {
        Box::new(Obstacle { cause, reason, id: None, address: self.address.clone() })
    }
}

pub struct StoredRow {
    pub outbox: String,
    pub place: Place,
    pub columns: Vec<Column>,
    pub(crate) tuple: Vec<u8>,
}

impl StoredRow {
    pub fn values(&self) -> Result<Tuple<'_>> {
        tuple::decode(&mut &self.tuple[..]).map_err(damaged)
    }
}

/// The next events after `seq`, as many as fit a page.
pub(crate) async fn page(sql: &Sql, pipeline: &str, after: i64) -> Result<Vec<Waiting>> {
    let query = "SELECT seq, topic, key, size, reason, request, outbox, place, columns, wanted,
            CASE WHEN wanted AND size <= $4::bigint THEN tuple END AS tuple
        FROM (SELECT *, sum(size * wanted::int) OVER (ORDER BY seq) - size * wanted::int AS bytes_before FROM (
            SELECT *, octet_length(tuple) AS size, coalesce(request = 'retry', cause <> 'refused') AS wanted
            FROM outboxd.parked WHERE pipeline = $1 AND seq > $2 ORDER BY seq LIMIT $3) listed) summed
        WHERE bytes_before < $4 ORDER BY seq";
    let mut page = Vec::new();
    for row in sql.query(query, &[&pipeline, &after, &PAGE_ROWS, &PAGE_BYTES]).await? {
        let (seq, request): (i64, Option<&str>) = (row.try_get("seq")?, row.try_get("request")?);
        let tuple = match row.try_get("tuple")? {
            None if row.try_get("wanted")? => Some(large_tuple(sql, pipeline, seq).await?),
            tuple => tuple,
        };
        page.push(Waiting {
            seq,
            address: address(&row)?,
            size: size(&row)?,
            reason: row.try_get("reason")?,
            retry_requested: request == Some("retry"),
            drop_requested: request == Some("drop"),
            row: tuple.map(|tuple| stored_row(&row, tuple)).transpose()?,
        });
    }
    Ok(page)
}

/// Through a connection of its own, since a connection keeps the largest buffer that it has needed.
async fn large_tuple(sql: &Sql, pipeline: &str, seq: i64) -> Result<Vec<u8>> {
    let query = "SELECT tuple FROM outboxd.parked WHERE pipeline = $1 AND seq = $2";
    Ok(sql.server().sql("outboxd").await?.query_one_scalar(query, &[&pipeline, &seq]).await?)
}

/// Where the events with these numbers came from.
pub(crate) async fn places(sql: &Client, pipeline: &str, seqs: RangeInclusive<i64>) -> Result<Vec<Place>> {
    let query = "SELECT place FROM outboxd.parked WHERE pipeline = $1 AND seq BETWEEN $2 AND $3";
    let places: Vec<Json<Place>> = sql.query_scalar(query, &[&pipeline, seqs.start(), seqs.end()]).await?;
    Ok(places.into_iter().map(|Json(place)| place).collect())
}

pub(crate) async fn has_requests(sql: &Client, pipeline: &str) -> Result<bool> {
    let query = "SELECT FROM outboxd.parked WHERE pipeline = $1 AND request IS NOT NULL LIMIT 1";
    Ok(!sql.query_typed(query, &[(&pipeline, Type::TEXT)]).await?.is_empty())
}

pub(crate) async fn topic_holds(sql: &Client, pipeline: &str) -> Result<Vec<TopicHold>> {
    let query = "SELECT seq, topics, lsn IS NOT NULL FROM outboxd.hold WHERE pipeline = $1 ORDER BY seq";
    let hold = |row: &Row| {
        Ok(TopicHold { seq: row.try_get(0)?, topics: row.try_get(1)?, acknowledged: row.try_get(2)? })
    };
    sql.query_typed(query, &[(&pipeline, Type::TEXT)]).await?.iter().map(hold).collect()
}

pub(crate) async fn acknowledge_holds(
    sql: &Client,
    pipeline: &str,
    seqs: &[i64],
    at: Position,
) -> Result<()> {
    let update = "UPDATE outboxd.hold SET lsn = $3, ordinal = $4 WHERE pipeline = $1 AND seq = ANY ($2) AND lsn IS NULL";
    sql.execute(update, &[&pipeline, &seqs, &PgLsn::from(at.lsn.0), &i64::from(at.ordinal)]).await?;
    Ok(())
}

pub(super) fn stored_row(row: &Row, tuple: Vec<u8>) -> Result<StoredRow> {
    let (Json(place), Json(columns)) = (row.try_get("place")?, row.try_get("columns")?);
    Ok(StoredRow { outbox: row.try_get("outbox")?, place, columns, tuple })
}

pub(super) fn address(row: &Row) -> Result<Address> {
    Ok(Address { topic: row.try_get("topic")?, key: row.try_get("key")? })
}

pub(super) fn size(row: &Row) -> Result<usize> {
    Ok(row.try_get::<_, i32>("size")? as usize)
}

/// A reason may quote a row's bytes, and `text` cannot hold them all.
fn storable(reason: &str) -> String {
    crate::printable(reason.as_bytes())
}

//! The parked and dropped events, as the relay reads and writes them.

use std::ops::RangeInclusive;
use std::pin::pin;

use futures_util::{Stream, StreamExt, TryStreamExt};
use outboxd_base::{Error, Result};
use outboxd_connect::{Database, from_row, quote_literal};
use outboxd_decoder::Lsn;
use outboxd_decoder::tuple::{self, Tuple};
use outboxd_engine::parking::{Address, Disposition, Parked, ParkedIndex, StoredEvent};
use outboxd_engine::{Event, OwnedEvent, Place, Shapes};
use outboxd_router::{Column, printable};
use tokio_postgres::Row;
use tokio_postgres::types::{Json, ToSql, Type};

use crate::Store;
use crate::copy::CopyIn;

const PAGE_ROWS: i64 = 2000;
const PAGE_BYTES: i64 = 2 << 20;

/// The row of a parked or dropped event.
pub struct StoredRow {
    pub outbox: String,
    pub place: Place,
    pub columns: Vec<Column>,
    tuple: Vec<u8>,
}

impl StoredRow {
    pub(crate) fn read(row: &Row, tuple: Vec<u8>) -> Result<Self> {
        let (Json(place), Json(columns)) = (row.try_get("place")?, row.try_get("columns")?);
        Ok(Self { outbox: row.try_get("outbox")?, place, columns, tuple })
    }

    pub fn values(&self) -> Result<Tuple<'_>> {
        tuple::decode(&mut &self.tuple[..]).map_err(Error::damaged)
    }

    /// The event under the present configuration, or why the row does not fit that.
    pub fn into_event(self, shapes: &impl Shapes) -> Result<OwnedEvent, String> {
        Ok(OwnedEvent {
            shape: shapes.stored_shape(&self.outbox, &self.columns)?,
            tuple: self.tuple,
            place: self.place,
        })
    }
}

/// An event that the relay has not sent, although its position has passed it.
pub struct Withheld {
    pub is_dropped: bool,
    pub id: Option<Vec<u8>>,
    pub position: Option<String>,
    /// Left out where the position was asked for, and there is one.
    pub row: Option<StoredRow>,
}

impl Store<'_> {
    pub async fn parked_index(self) -> Result<ParkedIndex> {
        let query = "SELECT topic, key, octet_length(tuple) AS size FROM outboxd.parked WHERE pipeline = $1";
        let mut index = ParkedIndex::default();
        index.topic_holds = self.topic_holds().await?;
        // The connection answers no other query until these rows have been read.
        let mut rows = pin!(self.sql.query_raw(query, [self.name]).await?);
        while let Some(row) = rows.try_next().await? {
            index.add(&from_row!(row, Address { topic, key }), size(&row)?);
        }
        Ok(index)
    }

    /// The next events after this number, as many as fit a page.
    pub async fn parked_page(
        self,
        after: i64,
        every_row: bool,
        server: &Database,
        shapes: &impl Shapes,
    ) -> Result<Vec<StoredEvent>> {
        let query = "SELECT seq, topic, key, size, reason, outbox, place, columns, wanted,
                request IS NOT DISTINCT FROM 'retry' AS retry_requested, request IS NOT DISTINCT FROM 'drop' AS drop_requested,
                CASE WHEN wanted AND size <= $4::bigint THEN tuple END AS tuple
            FROM (SELECT *, sum(size * wanted::int) OVER (ORDER BY seq) - size * wanted::int AS bytes_before FROM (
                SELECT *, octet_length(tuple) AS size, $5 OR coalesce(request = 'retry', cause <> 'refused') AS wanted
                FROM outboxd.parked WHERE pipeline = $1 AND seq > $2 ORDER BY seq LIMIT $3) listed) summed
            WHERE bytes_before < $4 ORDER BY seq";
        let mut page = Vec::new();
        for row in self.query(query, &[&after, &PAGE_ROWS, &PAGE_BYTES, &every_row]).await? {
            let seq: i64 = row.try_get("seq")?;
            let tuple = match row.try_get("tuple")? {
                // A large row gets a connection of its own, since a connection keeps the largest buffer it has needed.
                None if row.try_get("wanted")? => {
                    let query = "SELECT tuple FROM outboxd.parked WHERE pipeline = $1 AND seq = $2";
                    Some(server.sql("outboxd").await?.query_one_scalar(query, &[&self.name, &seq]).await?)
                }
                tuple => tuple,
            };
            let stored = tuple.map(|tuple| StoredRow::read(&row, tuple)).transpose()?;
            let (address, size, event) = (
                from_row!(row, Address { topic, key }),
                size(&row)?,
                stored.map(|row| row.into_event(shapes)),
            );
            page.push(from_row!(row, StoredEvent { reason, retry_requested, drop_requested; seq, address, size, event }));
        }
        Ok(page)
    }

    /// Where the events with these numbers came from.
    pub async fn parked_places(self, seqs: RangeInclusive<i64>) -> Result<Vec<Place>> {
        let query = "SELECT place FROM outboxd.parked WHERE pipeline = $1 AND seq BETWEEN $2 AND $3";
        let places = self.scalars(query, &[seqs.start(), seqs.end()]).await?;
        Ok(places.into_iter().map(|Json(place)| place).collect())
    }

    /// The parked and dropped events with these numbers. With `by_position`, a position takes the place of the row.
    pub async fn withheld(
        self,
        seqs: RangeInclusive<i64>,
        by_position: bool,
    ) -> Result<impl Stream<Item = Result<Withheld>> + use<>> {
        let query = "SELECT is_dropped, outbox, event_id AS id, place, columns, position,
                CASE WHEN NOT $4 OR position IS NULL THEN tuple END AS tuple
            FROM (SELECT pipeline, seq, outbox, event_id, place, columns, position, tuple, false AS is_dropped FROM outboxd.parked
                UNION ALL SELECT pipeline, seq, outbox, event_id, place, columns, position, tuple, true FROM outboxd.dropped) withheld
            WHERE pipeline = $1 AND seq BETWEEN $2 AND $3";
        let parameters: [&(dyn ToSql + Sync); _] = [&self.name, seqs.start(), seqs.end(), &by_position];
        Ok(self.sql.query_raw(query, parameters).await?.map(|row| {
            let row = row?;
            let stored = row.try_get::<_, Option<_>>("tuple")?.map(|tuple| StoredRow::read(&row, tuple));
            Ok(from_row!(row, Withheld { is_dropped, id, position; row: stored.transpose()? }))
        }))
    }

    /// How many events are parked: all of them, or those from this row of the backfill on.
    pub async fn count_parked(self, from_row: Option<u64>) -> Result<u64> {
        let query = "SELECT count(*) FROM outboxd.parked
            WHERE pipeline = $1 AND ($2::bigint IS NULL OR (place -> 'table' ->> 'row')::bigint >= $2)";
        Ok(self.scalar::<i64>(query, &[&from_row.map(|row| row as i64)]).await? as u64)
    }

    /// The topics that parked events are waiting for.
    pub async fn awaited_topics(self) -> Result<Vec<String>> {
        self.scalars("SELECT DISTINCT topic FROM outboxd.parked WHERE pipeline = $1 AND cause = 'topic'", &[])
            .await
    }

    /// SQL that holds for a row of `table` that is not parked. `key` is SQL for the row's key as an array of text.
    /// A parked row that was stored without a key could be any row.
    pub fn is_not_parked(self, table: &str, key: &str) -> String {
        let ours = format!("pipeline = {} AND outbox = {}", quote_literal(self.name), quote_literal(table));
        // OFFSET leaves the planner no index but that on row_key, whatever its statistics say.
        format!(
            "NOT EXISTS (SELECT FROM outboxd.parked WHERE {ours} AND row_key IS NULL) AND NOT EXISTS (
                SELECT FROM (SELECT pipeline, outbox FROM outboxd.parked WHERE row_key = {key} OFFSET 0) p WHERE {ours})"
        )
    }

    /// As [`Self::is_not_parked`], for a row whose event was not dropped.
    pub fn is_not_dropped(self, table: &str, key: &str) -> String {
        let (name, table) = (quote_literal(self.name), quote_literal(table));
        format!(
            "{key} NOT IN (SELECT row_key FROM outboxd.dropped WHERE pipeline = {name} AND outbox = {table})"
        )
    }

    /// For the outbox's oldest parked event, the columns of its row's key if those were stored, and where it committed.
    pub async fn oldest_parked_key(self, outbox: &str) -> Result<Option<(Option<Vec<String>>, Lsn)>> {
        let query = "SELECT key_columns, place FROM outboxd.parked WHERE pipeline = $1 AND outbox = $2 ORDER BY seq LIMIT 1";
        let Some(row) = self.query(query, &[&outbox]).await?.pop() else { return Ok(None) };
        let Json::<Place>(place) = row.try_get(1)?;
        Ok(Some((row.try_get(0)?, place.origin().map(|origin| origin.commit_lsn).unwrap_or_default())))
    }

    pub(crate) async fn has_parked_requests(self) -> Result<bool> {
        let query = "SELECT FROM outboxd.parked WHERE pipeline = $1 AND request IS NOT NULL LIMIT 1";
        Ok(self.sql.query_typed_opt(query, &[(&self.name, Type::TEXT)]).await?.is_some())
    }

    pub(crate) async fn insert_parked(self, events: Vec<Parked>) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        let copy = "COPY outboxd.parked (pipeline, seq, outbox, event_id, topic, key, cause, reason, place, position,
            row_key, key_columns, columns, tuple) FROM STDIN BINARY";
        let mut copy = CopyIn::begin(self.sql, copy).await?;
        for Parked { seq, obstacle, event } in events {
            let (position, row_key) =
                (event.place.position().map(|it| it.to_string()), row_key(&event.event()?));
            let key_columns: Option<Vec<_>> = event
                .shape
                .key
                .as_ref()
                .map(|key| key.indexes.iter().map(|at| &key.layout[*at].name).collect());
            let fields: [(&(dyn ToSql + Sync), _); _] = [
                (&self.name, Type::TEXT),
                (&seq, Type::INT8),
                (&&*event.shape.outbox, Type::TEXT),
                (&obstacle.id, Type::BYTEA),
                (&obstacle.address.topic, Type::TEXT),
                (&obstacle.address.key, Type::BYTEA),
                (&obstacle.cause.as_ref(), Type::TEXT),
                // A reason may quote a row's bytes, and `text` cannot hold them all.
                (&printable(&obstacle.reason), Type::TEXT),
                (&Json(event.place), Type::JSONB),
                (&position, Type::TEXT),
                (&row_key, Type::TEXT_ARRAY),
                (&key_columns, Type::TEXT_ARRAY),
                (&Json(&event.shape.columns), Type::JSONB),
            ];
            copy.write(&fields, &event.tuple).await?;
        }
        copy.finish().await
    }

    pub(crate) async fn dispose_parked(self, dispositions: &[(i64, Disposition)]) -> Result<()> {
        // The range keeps each statement to its page, even before Postgres has statistics on the table.
        let seqs = dispositions.iter().map(|(seq, _)| *seq);
        let (first, last) = (seqs.clone().min(), seqs.max());
        let (mut released, mut dropped, mut kept) = (Vec::new(), Vec::new(), Vec::new());
        for (seq, disposition) in dispositions {
            match disposition {
                Disposition::Released => released.push(*seq),
                Disposition::Dropped => dropped.push(*seq),
                Disposition::Kept(it) => kept.push((
                    *seq,
                    it.cause.as_ref(),
                    printable(&it.reason),
                    &it.address.topic,
                    &it.address.key,
                )),
            }
        }
        if !kept.is_empty() {
            let update = "UPDATE outboxd.parked p SET cause = k.cause, reason = k.reason, topic = k.topic, key = k.key,
                    request = nullif(request, 'retry')
                FROM unnest($2::bigint[], $3::text[], $4::text[], $5::text[], $6::bytea[]) k(seq, cause, reason, topic, key)
                WHERE p.pipeline = $1 AND p.seq = k.seq AND p.seq BETWEEN $7 AND $8";
            let (seqs, causes, reasons, topics, keys): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
                kept.into_iter().collect();
            self.execute(update, &[&seqs, &causes, &reasons, &topics, &keys, &first, &last]).await?;
        }
        if !released.is_empty() || !dropped.is_empty() {
            let remove = "WITH removed AS (DELETE FROM outboxd.parked
                    WHERE pipeline = $1 AND seq BETWEEN $4 AND $5 AND seq = ANY ($2::bigint[] || $3) RETURNING *)
                INSERT INTO outboxd.dropped SELECT pipeline, seq, parked_at, outbox, event_id, topic, key, cause, reason, place,
                    position, row_key, columns, tuple, request, requested_by, requested_at, request_reason
                FROM removed WHERE seq = ANY ($3)";
            self.execute(remove, &[&released, &dropped, &first, &last]).await?;
        }
        Ok(())
    }
}

/// A key that has no UTF-8 form cannot be stored as text, so its row counts as one without a key.
fn row_key(Event { shape, row, .. }: &Event<'_>) -> Option<Vec<String>> {
    let text = |index: &usize| {
        String::from_utf8(row.get(*index).copied().flatten().unwrap_or_default().to_vec()).ok()
    };
    shape.key.as_ref().filter(|key| key.is_unique)?.indexes.iter().map(text).collect()
}

pub(crate) fn size(row: &Row) -> Result<usize> {
    Ok(row.try_get::<_, i32>("size")? as usize)
}

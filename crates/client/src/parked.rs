//! The table `inbox_parked`: events that failed, and those queued behind them.

use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error};

use crate::Event;

/// Sets an event aside with its `error`, or queues it if there is none. Returns false, and does
/// neither, if the event has taken effect already.
pub(crate) async fn park(
    db: &Client,
    consumer: &str,
    event: &Event,
    error: Option<&str>,
) -> Result<bool, Error> {
    let (names, values): (Vec<_>, Vec<_>) = event.headers.iter().map(|(name, value)| (name, value)).unzip();
    let statement = "
        INSERT INTO inbox_parked AS parked
            (event_id, consumer, topic, key, value, header_names, header_values, error)
        SELECT $1, $2, $3, $4, $5, $6, $7, $8
        -- The stored offset must not outlive this row.
        FROM set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)
        WHERE NOT EXISTS (SELECT FROM inbox WHERE event_id = $1 AND consumer = $2)
        ON CONFLICT (event_id, consumer) DO UPDATE SET error = coalesce(excluded.error, parked.error)
        RETURNING 1";
    let error = error.map(|error| error.replace('\0', r"\0"));
    let parked = db
        .query_typed(
            statement,
            &[
                (&event.id, Type::TEXT),
                (&consumer, Type::TEXT),
                (&event.topic, Type::TEXT),
                (&event.key, Type::BYTEA),
                (&event.value, Type::BYTEA),
                (&names, Type::TEXT_ARRAY),
                (&values, Type::BYTEA_ARRAY),
                (&error, Type::TEXT),
            ],
        )
        .await?;
    Ok(!parked.is_empty())
}

/// The first event after `seq` that has no error and is at the head of its key's queue.
pub(crate) async fn next_due(db: &Client, consumer: &str, seq: i64) -> Result<Option<(i64, Event)>, Error> {
    let statement = "
        SELECT seq, event_id, topic, key, value, header_names, header_values FROM inbox_parked due
        WHERE consumer = $1 AND seq > $2 AND error IS NULL AND NOT EXISTS (
            SELECT FROM inbox_parked
            WHERE consumer = $1 AND topic = due.topic AND sha256(key) = sha256(due.key) AND seq < due.seq)
        ORDER BY seq LIMIT 1";
    let row = db.query_typed_opt(statement, &[(&consumer, Type::TEXT), (&seq, Type::INT8)]).await?;
    let Some(row) = row else { return Ok(None) };
    let (names, values): (Vec<_>, Vec<_>) = (row.try_get("header_names")?, row.try_get("header_values")?);
    let event = Event {
        id: row.try_get("event_id")?,
        topic: row.try_get("topic")?,
        key: row.try_get("key")?,
        value: row.try_get("value")?,
        headers: names.into_iter().zip(values).collect(),
    };
    Ok(Some((row.try_get("seq")?, event)))
}

pub(crate) async fn remove(db: &Client, consumer: &str, event: &Event) -> Result<(), Error> {
    let statement = "DELETE FROM inbox_parked WHERE event_id = $1 AND consumer = $2";
    db.query_typed(statement, &[(&event.id, Type::TEXT), (&consumer, Type::TEXT)]).await.map(drop)
}

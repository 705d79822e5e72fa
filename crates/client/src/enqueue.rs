//! The producing end.

use std::collections::HashMap;
use std::time::SystemTime;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use serde::Serialize;
use tokio_postgres::Transaction;
use tokio_postgres::types::{Json, ToSql, Type};
use uuid::Uuid;

use crate::Error;

/// A row for the standard outbox table.
#[derive(Clone, Copy, Debug)]
pub struct NewEvent<'a, P> {
    pub aggregate_type: &'a str,
    /// The Kafka key: events that share it and a topic stay in order.
    pub aggregate_id: &'a str,
    /// The Kafka topic.
    pub event_type: &'a str,
    pub payload: P,
}

/// Adds an event to `transaction`, with the current trace context, and returns its id.
///
/// It takes one round trip. The event is published if and only if the transaction commits.
///
/// ```no_run
/// use outboxd_client::{NewEvent, enqueue};
///
/// # async fn example(db: &mut tokio_postgres::Client) -> Result<(), outboxd_client::Error> {
/// let transaction = db.transaction().await?;
/// transaction.execute("UPDATE orders SET paid = true WHERE id = 42", &[]).await?;
/// let payload = serde_json::json!({ "order": 42 });
/// let event = NewEvent { aggregate_type: "order", aggregate_id: "42", event_type: "order.paid", payload };
/// enqueue(&transaction, event).await?;
/// transaction.commit().await?;
/// # Ok(()) }
/// ```
pub async fn enqueue(
    transaction: &Transaction<'_>,
    event: NewEvent<'_, impl Serialize>,
) -> Result<Uuid, Error> {
    insert(transaction, event, None).await
}

/// As [`enqueue`], for an event that waits until `time`, by the database's clock. The relay needs `deliver_at` set.
pub async fn schedule(
    transaction: &Transaction<'_>,
    event: NewEvent<'_, impl Serialize>,
    time: SystemTime,
) -> Result<Uuid, Error> {
    insert(transaction, event, Some(time)).await
}

/// Cancels a scheduled event if `transaction` commits. `false` if its time has come, or there is no such event.
pub async fn cancel(transaction: &Transaction<'_>, id: Uuid) -> Result<bool, Error> {
    Ok(transaction.query_typed_one("SELECT outbox_cancel($1)", &[(&id, Type::UUID)]).await?.try_get(0)?)
}

async fn insert(
    transaction: &Transaction<'_>,
    event: NewEvent<'_, impl Serialize>,
    time: Option<SystemTime>,
) -> Result<Uuid, Error> {
    let payload = serde_json::to_string(&event.payload)?;
    let mut trace = HashMap::new();
    TraceContextPropagator::new().inject(&mut trace);
    trace.retain(|_, value: &mut String| !value.is_empty());
    let headers = (!trace.is_empty()).then_some(Json(trace));
    let mut parameters: Vec<(&(dyn ToSql + Sync), _)> = vec![
        (&event.aggregate_type, Type::TEXT),
        (&event.aggregate_id, Type::TEXT),
        (&event.event_type, Type::TEXT),
        (&payload, Type::TEXT),
        (&headers, Type::JSONB),
    ];
    parameters.extend(time.as_ref().map(|time| (time as _, Type::TIMESTAMPTZ)));
    let call = format!(
        "SELECT outbox_enqueue($1, $2, $3, $4::jsonb, $5{})",
        if time.is_some() { ", $6" } else { "" }
    );
    Ok(transaction.query_typed_one(&call, &parameters).await?.try_get(0)?)
}

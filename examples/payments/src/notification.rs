//! The notification service tells the payer how each payment ended.

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use outboxd_client::{Event, HandlerError};
use tokio_postgres::Transaction;

use crate::events::Payment;

/// Only writes to the database happen once. Real mail would be sent from this table, with the row's
/// id as the provider's idempotency key.
pub(crate) async fn notify(tx: &Transaction<'_>, event: &Event) -> Result<(), HandlerError> {
    let Payment { id, payer, payee, cents, reason } = event.json()?;
    let message = match reason {
        None => format!("{payer}, you paid {payee} {cents} cents"),
        Some(reason) => format!("{payer}, your payment to {payee} did not go through: {reason}"),
    };
    let trace_id = Context::current().span().span_context().trace_id().to_string();
    let insert = "INSERT INTO notifications (payment_id, message, trace_id) VALUES ($1, $2, $3)";
    tx.execute(insert, &[&id, &message, &trace_id]).await?;
    Ok(())
}

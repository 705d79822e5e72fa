//! What the services say to each other. The topic is the event type and the key is the payment id.

use outboxd_client::{Error, NewEvent, enqueue};
use serde::{Deserialize, Serialize};
use tokio_postgres::Transaction;
use uuid::Uuid;

pub(crate) const RECEIVED: &str = "payment.received.v1";
pub(crate) const APPROVED: &str = "payment.approved.v1";
pub(crate) const REJECTED: &str = "payment.rejected.v1";
pub(crate) const SETTLED: &str = "payment.settled.v1";
pub(crate) const FAILED: &str = "payment.failed.v1";

/// Every payment ends with exactly one of these.
pub(crate) const OUTCOMES: &[&str] = &[SETTLED, REJECTED, FAILED];

/// The payload of every event.
#[derive(Deserialize, Serialize)]
pub(crate) struct Payment {
    pub id: Uuid,
    pub payer: String,
    pub payee: String,
    pub cents: i64,
    /// Why it was rejected or failed.
    pub reason: Option<String>,
}

impl Payment {
    pub(crate) fn because(self, reason: &str) -> Self {
        Self { reason: Some(reason.to_owned()), ..self }
    }

    pub(crate) async fn emit(&self, tx: &Transaction<'_>, event_type: &str) -> Result<(), Error> {
        let aggregate_id = &self.id.to_string();
        enqueue(tx, NewEvent { aggregate_type: "payment", aggregate_id, event_type, payload: self }).await?;
        Ok(())
    }
}

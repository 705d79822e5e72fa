//! The payment service starts each saga and records how it ends.

use outboxd_client::{Error, Event, HandlerError};
use serde::Deserialize;
use tokio_postgres::{Client, Transaction};
use uuid::Uuid;

use crate::events::{Payment, RECEIVED, REJECTED, SETTLED};

#[derive(Deserialize)]
pub(crate) struct Order {
    pub payer: String,
    pub payee: String,
    pub cents: i64,
}

/// Returns the one payment that `key` stands for, or `None` if the key came with another order before.
pub(crate) async fn start(db: &mut Client, key: &str, order: Order) -> Result<Option<Uuid>, Error> {
    let Order { payer, payee, cents } = order;
    let tx = db.transaction().await?;
    let insert = "INSERT INTO payments (idempotency_key, payer, payee, cents) VALUES ($1, $2, $3, $4)
                  ON CONFLICT (idempotency_key) DO NOTHING RETURNING id";
    let Some(row) = tx.query_opt(insert, &[&key, &payer, &payee, &cents]).await? else {
        let same = "SELECT id FROM payments WHERE (idempotency_key, payer, payee, cents) = ($1, $2, $3, $4)";
        return Ok(tx.query_opt(same, &[&key, &payer, &payee, &cents]).await?.map(|row| row.get(0)));
    };
    let payment = Payment { id: row.get(0), payer, payee, cents, reason: None };
    payment.emit(&tx, RECEIVED).await?;
    tx.commit().await?;
    Ok(Some(payment.id))
}

/// Completes a pending payment, or undoes it after a rejection or a failure.
pub(crate) async fn conclude(tx: &Transaction<'_>, event: &Event) -> Result<(), HandlerError> {
    let payment: Payment = event.json()?;
    let state = match event.topic.as_str() {
        SETTLED => "settled",
        REJECTED => "rejected",
        _ => "compensated",
    };
    let update = "UPDATE payments SET state = $2, reason = $3 WHERE id = $1 AND state = 'pending'";
    match tx.execute(update, &[&payment.id, &state, &payment.reason]).await? {
        0 => Err("the payment is unknown, or has ended already".into()),
        _ => Ok(()),
    }
}

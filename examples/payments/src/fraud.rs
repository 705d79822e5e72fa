//! The fraud service approves or rejects each new payment.

use outboxd_client::{Event, HandlerError};
use tokio_postgres::Transaction;

use crate::events::{APPROVED, Payment, REJECTED};

const LIMIT_CENTS: i64 = 1_000_000;

pub(crate) async fn review(tx: &Transaction<'_>, event: &Event) -> Result<(), HandlerError> {
    let payment: Payment = event.json()?;
    let approved = payment.cents <= LIMIT_CENTS;
    tx.execute("INSERT INTO reviews (payment_id, approved) VALUES ($1, $2)", &[&payment.id, &approved])
        .await?;
    if approved {
        payment.emit(tx, APPROVED).await?;
    } else {
        payment.because("over the limit").emit(tx, REJECTED).await?;
    }
    Ok(())
}

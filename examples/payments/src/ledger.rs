//! The ledger moves the money of each approved payment.

use outboxd_client::{Event, HandlerError};
use tokio_postgres::Transaction;

use crate::events::{FAILED, Payment, SETTLED};

/// A refusal is an event like any other. `Err` is for faults, which the inbox retries.
pub(crate) async fn transfer(tx: &Transaction<'_>, event: &Event) -> Result<(), HandlerError> {
    let payment: Payment = event.json()?;
    let Payment { payer, payee, cents, .. } = &payment;
    // Locking in the order of names keeps two opposite transfers from deadlocking.
    let lock = "SELECT name, cents FROM accounts WHERE name IN ($1, $2) ORDER BY name FOR UPDATE";
    let accounts = tx.query(lock, &[payer, payee]).await?;
    let balance =
        |name| accounts.iter().find(|row| row.get::<_, &str>(0) == name).map(|row| row.get::<_, i64>(1));

    match (balance(payer), balance(payee)) {
        (Some(funds), Some(_)) if funds >= *cents => {
            let add = "UPDATE accounts SET cents = cents + $2 WHERE name = $1";
            tx.execute(add, &[payer, &-cents]).await?;
            tx.execute(add, &[payee, cents]).await?;
            payment.emit(tx, SETTLED).await?;
        }
        (Some(_), Some(_)) => payment.because("insufficient funds").emit(tx, FAILED).await?,
        _ => payment.because("no such account").emit(tx, FAILED).await?,
    }
    Ok(())
}

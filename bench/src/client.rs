//! The application's side: one connection, and one durable commit for each event.

use std::cell::Cell;
use std::pin::pin;
use std::time::Instant;

use futures_util::future::{Either, select};
use outboxd_client::{Event, Inbox, NewEvent, schema};
use outboxd_tests::{Fixture, PATIENCE, block_on};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_postgres::Transaction;

use crate::results::{Figures, Measure};
use crate::workload::Backlog;

/// Enqueues each of the backlog's events again.
pub(crate) fn enqueue(backlog: &Backlog) -> Figures {
    let db = &backlog.fixture.db;
    db.execute(schema::ENQUEUE);
    let rows = db.rows("SELECT aggregate_id, event_type, payload FROM outbox");
    let payloads: Vec<serde_json::Value> = rows.iter().map(|row| row[2].parse().unwrap()).collect();
    let mut client = db.session().client;

    let start = Instant::now();
    block_on(async {
        for (row, payload) in rows.iter().zip(&payloads) {
            let event =
                NewEvent { aggregate_type: "order", aggregate_id: &row[0], event_type: &row[1], payload };
            let transaction = client.transaction().await.unwrap();
            outboxd_client::enqueue(&transaction, event).await.unwrap();
            transaction.commit().await.unwrap();
        }
    });
    let figures = rate(backlog, start);
    assert_eq!(db.count("outbox"), 2 * backlog.workload.events);
    figures
}

/// Consumes the backlog, which must be in Kafka, with a handler that parses each event and inserts
/// a row. It is timed from the first event, so that joining the group does not count.
pub(crate) fn consume(backlog: &Backlog) -> Figures {
    let Fixture { db, kafka, name, .. } = &backlog.fixture;
    db.execute(&format!("{}; CREATE TABLE effects (customer text)", schema::INBOX));
    let (start, left, last) = (Cell::new(None), Cell::new(backlog.workload.events), Notify::new());
    let client = db.session().client;
    let insert = block_on(client.prepare("INSERT INTO effects VALUES ($1)")).unwrap();
    let handler = async |transaction: &Transaction<'_>, event: &Event| {
        start.set(start.get().or_else(|| Some(Instant::now())));
        let order: serde_json::Value = event.json()?;
        transaction.execute(&insert, &[&order["customer"].as_str()]).await?;
        left.set(left.get() - 1);
        if left.get() == 0 {
            last.notify_one();
        }
        Ok(())
    };

    block_on(async {
        let mut inbox = Inbox::new(client, name).await.unwrap();
        let (config, topics) = (kafka.client_config(), [backlog.topics[0].as_str()]);
        let consuming = pin!(inbox.consume(&config, &topics, handler));
        let committed = pin!(async {
            last.notified().await;
            while db.count("effects") < backlog.workload.events {
                tokio::task::yield_now().await;
            }
        });
        match timeout(10 * PATIENCE, select(consuming, committed)).await.expect("events are missing") {
            Either::Left((Err(error), _)) => panic!("the consumer failed: {error:?}"),
            Either::Right(_) => rate(backlog, start.get().unwrap()),
        }
    })
}

fn rate(backlog: &Backlog, start: Instant) -> Figures {
    Figures::from([(Measure::Rate, backlog.workload.events as f64 / start.elapsed().as_secs_f64())])
}

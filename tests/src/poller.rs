//! The polling relay that people write by hand, for the standard table.

use std::error::Error;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_util::future::try_join_all;
use rdkafka::ClientConfig;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use tokio_postgres::{Client, Statement};

use crate::{Database, Session, block_on};

const BATCH: usize = 100;

/// Takes 100 rows with `FOR UPDATE SKIP LOCKED`, publishes them, marks them and commits.
/// It waits for its interval only after a batch that was not full.
pub struct Poller {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Poller {
    pub fn start(db: &Database, mut kafka: ClientConfig, interval: Duration) -> Self {
        kafka
            .set("enable.idempotence", "true")
            .set("partitioner", "murmur2_random")
            .set("compression.type", "lz4")
            .set("linger.ms", "1");
        let mut worker = block_on(Worker::new(db.session(), kafka.create().unwrap())).unwrap();
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            loop {
                let full = block_on(worker.publish_batch()).unwrap() == BATCH;
                let pause = if full { Duration::ZERO } else { interval };
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        });
        Self { stop, thread }
    }

    /// Finishes the batch in hand.
    #[track_caller]
    pub fn stop(self) {
        drop(self.stop);
        assert!(self.thread.join().is_ok(), "the poller failed");
    }
}

struct Worker {
    client: Client,
    producer: FutureProducer,
    take: Statement,
    mark: Statement,
}

impl Worker {
    async fn new(
        Session { client }: Session,
        producer: FutureProducer,
    ) -> Result<Self, tokio_postgres::Error> {
        let take = format!(
            "SELECT id::text, event_type, aggregate_id::text, payload::text FROM outbox
             WHERE published_at IS NULL AND (deliver_at IS NULL OR deliver_at <= now())
             ORDER BY deliver_at, created_at LIMIT {BATCH} FOR UPDATE SKIP LOCKED"
        );
        let mark = "UPDATE outbox SET published_at = now() WHERE id = ANY ($1::text::uuid[])";
        Ok(Self { take: client.prepare(&take).await?, mark: client.prepare(mark).await?, client, producer })
    }

    async fn publish_batch(&mut self) -> Result<usize, Box<dyn Error>> {
        let transaction = self.client.transaction().await?;
        let rows = transaction.query(&self.take, &[]).await?;
        let (mut ids, mut deliveries) = (Vec::new(), Vec::new());
        for row in &rows {
            let id: &str = row.get(0);
            let headers = OwnedHeaders::new().insert(Header { key: "id", value: Some(id) });
            let mut record = FutureRecord::<str, str>::to(row.get(1)).key(row.get(2)).headers(headers);
            record.payload = row.get(3);
            deliveries.push(self.producer.send_result(record).map_err(|(error, _)| error)?);
            ids.push(id);
        }
        for delivery in try_join_all(deliveries).await? {
            delivery.map_err(|(error, _)| error)?;
        }
        if !ids.is_empty() {
            transaction.execute(&self.mark, &[&format!("{{{}}}", ids.join(","))]).await?;
        }
        transaction.commit().await?;
        Ok(rows.len())
    }
}

//! A choreographed payment saga. One binary runs any of its four services.

mod api;
mod events;
mod fraud;
mod ledger;
mod notification;
mod payment;

use std::io::{IsTerminal, stderr};
use std::net::SocketAddr;

use clap::{Parser, Subcommand};
use opentelemetry_sdk::trace::SdkTracerProvider;
use outboxd_client::{Event, HandlerError, Inbox};
use rdkafka::ClientConfig;
use tokio_postgres::{Client, NoTls, Transaction};

use crate::events::{APPROVED, OUTCOMES, RECEIVED};

#[derive(Parser)]
struct Args {
    /// This service's own database
    #[arg(long, env = "DATABASE_URL", hide_env_values = true)]
    database: String,
    #[arg(long, env = "KAFKA_BROKERS")]
    brokers: String,
    /// Differs between replicas and survives a restart, which then needs no rebalance
    #[arg(long, default_value = "1")]
    replica: String,
    #[command(subcommand)]
    service: Service,
}

#[derive(Subcommand)]
enum Service {
    Payment {
        #[arg(long, default_value = "127.0.0.1:8080")]
        listen: SocketAddr,
    },
    Fraud,
    Ledger,
    Notification,
}

/// Any failure ends the process, and its supervisor starts it again.
#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    tracing_subscriber::fmt().with_writer(stderr).with_ansi(stderr().is_terminal()).init();
    // Add an exporter here to see the spans.
    opentelemetry::global::set_tracer_provider(SdkTracerProvider::builder().build());

    match args.service {
        Service::Payment { listen } => {
            let api = api::serve(listen, args.connect().await?);
            tokio::try_join!(api, args.consume("payment", OUTCOMES, payment::conclude)).map(drop)
        }
        Service::Fraud => args.consume("fraud", &[RECEIVED], fraud::review).await,
        Service::Ledger => args.consume("ledger", &[APPROVED], ledger::transfer).await,
        Service::Notification => args.consume("notification", OUTCOMES, notification::notify).await,
    }
}

impl Args {
    async fn connect(&self) -> anyhow::Result<Client> {
        let (client, connection) = tokio_postgres::connect(&self.database, NoTls).await?;
        tokio::spawn(async {
            if let Err(error) = connection.await {
                tracing::error!(%error, "lost the database");
                std::process::exit(1);
            }
        });
        Ok(client)
    }

    async fn consume(
        &self,
        name: &str,
        topics: &[&str],
        handler: impl AsyncFn(&Transaction<'_>, &Event) -> Result<(), HandlerError>,
    ) -> anyhow::Result<()> {
        let mut kafka = ClientConfig::new();
        kafka.set("bootstrap.servers", &self.brokers).set("group.instance.id", &self.replica);
        kafka.set("allow.auto.create.topics", "true");
        let Err(error) =
            Inbox::new(self.connect().await?, name).await?.consume(&kafka, topics, handler).await;
        Err(error.into())
    }
}

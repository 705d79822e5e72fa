//! Real servers, faults and the delivery checker for end-to-end tests.
//!
//! Everything blocks, and panics on failure, so a test is a plain function:
//!
//! ```text
//! let f = Fixture::new();              // a database with the standard table, and a topic prefix
//! let mut relay = f.config().start();  // the real binary, once it is streaming
//! f.write(100);
//! relay.kill();
//! let _relay = f.config().start();
//! f.delivered();                       // nothing lost, invented or out of order
//! ```
//!
//! A failing test prints the logs of everything that it started. A test that breaks a server, reads
//! cluster-wide figures, locks a shared catalog or keeps a write transaction open for long (which holds
//! up the creation of every slot) starts its own, as `Fixture::with_own_postgres()` does.

mod certificates;
mod checker;
mod config;
mod connect;
mod database;
mod fixture;
mod kafka;
mod load;
mod net;
mod poller;
mod pooler;
mod postgres;
mod process;
mod proxy;
mod scratch;
mod wait;

pub use certificates::{Authority, Identity};
pub use checker::{Checker, Report};
pub use config::{Config, outboxd_binary};
pub use connect::{Connect, Connector, java_versions};
pub use database::{Database, Session};
pub use fixture::Fixture;
pub use kafka::{Isolation, Kafka, KafkaBuilder, Reader, Record};
pub use load::{Load, Writers};
pub use net::{free_port, http_get};
pub use poller::Poller;
pub use postgres::{Postgres, PostgresBuilder};
pub use process::{Output, Process, Signal, cpu_time, repository};
pub use proxy::Proxy;
pub use scratch::Scratch;
pub use wait::{PATIENCE, block_on, eventually, eventually_within, throughout};

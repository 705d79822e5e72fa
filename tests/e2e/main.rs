//! End-to-end tests, in one binary so that they link once. `outboxd_tests` says how to write one.

mod client;
mod connect;
mod debezium_cases;
mod debezium_live;
mod harness;
mod init;
mod narrowing;
mod shapes;
mod smoke;
mod window;
mod wire;
mod delivery;
mod exactly_once;
mod harness;
mod init;
mod outages;
mod refusals;
mod shapes;
mod standbys;
mod wire;

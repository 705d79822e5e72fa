//! End-to-end tests, in one binary so that they link once. `outboxd_tests` says how to write one.

mod chaos;
mod check;
mod client;
mod connect;
mod debezium_cases;
mod debezium_live;
mod delivery;
mod demo;
mod exactly_once;
mod failover;
mod guards;
mod harness;
mod init;
mod narrowing;
mod outages;
mod recover;
mod refusals;
mod replay;
mod shapes;
mod standbys;
mod status;
mod teardown;
mod wire;

//! End-to-end tests, in one binary so that they link once. `outboxd_tests` says how to write one.

mod client;
mod connect;
mod harness;
mod init;
mod shapes;
mod smoke;
mod window;
mod wire;

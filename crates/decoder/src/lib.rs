//! Postgres replication connection and pgoutput parser.

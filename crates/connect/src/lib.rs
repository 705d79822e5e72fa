//! libpq-style connection strings, TLS and login for outboxd.

//! Derives an outboxd configuration from a table or a Debezium connector.

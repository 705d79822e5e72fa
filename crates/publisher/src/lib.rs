//! Ordered, acknowledged sends to Kafka for outboxd.

//! Turns outbox rows into Kafka records.

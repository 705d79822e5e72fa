//! Enqueue outbox events and consume them once through an inbox.

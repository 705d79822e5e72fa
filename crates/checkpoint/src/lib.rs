//! Safe positions and their durable store for outboxd.

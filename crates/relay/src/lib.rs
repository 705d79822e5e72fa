//! The outboxd pipeline: streaming, backfill, parking, replay and recovery.

//! A payment saga on outboxd.

//! The outboxd.toml file.

use std::time::Duration;

/// What the engine needs of the configuration.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub exactly_once: bool,
    /// Whether to recover from a failover without waiting for a person.
    pub auto_recover: bool,
    pub may_park: bool,
    pub max_parked_events: u64,
    pub max_parked_bytes: u64,
    /// How long events wait for a missing topic before its own are parked.
    pub topic_grace: Duration,
}

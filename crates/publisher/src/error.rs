/// Why a publisher cannot go on.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// Mended only by changing the configuration or the cluster's permissions.
    #[error("{0}")]
    Config(String),
    #[error("Kafka is not reachable at {brokers}: {reason}")]
    Unreachable { brokers: String, reason: String },
    #[error("Kafka did not take a record for topic {topic}: {reason}")]
    Delivery { topic: String, reason: String },
    #[error("the Kafka transaction failed: {0}")]
    Transaction(String),
    #[error("Kafka cannot end the last transaction, probably because one of its partitions is unavailable")]
    TransactionStuck,
}

impl From<Error> for outboxd_base::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Config(message) => Self::Config(message),
            error => Self::Transient(error.to_string()),
        }
    }
}

//! What librdkafka calls back: delivery reports, errors, logs and token refresh.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use outboxd_base::{Runtime, Tokio};
use outboxd_connect::Secret;
use parking_lot::Mutex;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientContext, Message};
use secrecy::ExposeSecret;
use tokio::sync::Notify;

/// How long a token that does not state its expiry is used before it is read again.
const OPAQUE_TOKEN_MILLIS: i64 = 60_000;
/// Begins the reason for a missing token where asking again may help.
const NO_TOKEN_YET: &str = "no token yet";

/// The callbacks of every Kafka client that the relay makes.
#[derive(Default)]
pub struct Context {
    token: Option<Secret>,
    /// The slot and outcome of each record whose report has not been taken.
    pub(crate) reports: Mutex<Vec<(usize, Result<(), RDKafkaErrorCode>)>>,
    pub(crate) reported: Notify,
    /// For a transactional producer, where the open transaction's records have been written.
    pub(crate) written: Mutex<Option<Written>>,
    trouble: Mutex<Option<Trouble>>,
}

/// The topic, the partition, and the first and last offsets of each run of records.
pub(crate) type Written = Vec<(String, i32, (i64, i64))>;

/// The most telling connection error so far.
#[derive(Clone)]
pub(crate) struct Trouble {
    /// The login or certificate was refused, which waiting will not mend.
    pub(crate) refused: bool,
    pub(crate) reason: String,
}

impl Context {
    pub(crate) fn new(token: Option<Secret>) -> Self {
        Self { token, ..Self::default() }
    }

    pub(crate) fn trouble(&self) -> Option<Trouble> {
        self.trouble.lock().clone()
    }

    fn record_trouble(&self, refused: bool, reason: &str) {
        let mut trouble = self.trouble.lock();
        if refused || !trouble.as_ref().is_some_and(|known| known.refused) {
            *trouble = Some(Trouble { refused, reason: reason.to_owned() });
        }
    }
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        // What matters also arrives as an error or a report. The configuration dump holds secrets.
        if facility != "CONF" {
            tracing::debug!(target: "librdkafka", facility, text);
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        use RDKafkaErrorCode::{AllBrokersDown, Authentication, PartitionEOF, SSL};
        match error.rdkafka_error_code() {
            Some(AllBrokersDown | PartitionEOF) => {}
            Some(Authentication | SSL) => self.record_trouble(!is_interruption(reason), reason),
            // TLS 1.3 refuses a client certificate only after the handshake, so it counts as a failed read.
            _ => self.record_trouble(reason.contains(" alert ") && reason.contains("certificate"), reason),
        }
    }

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        let source =
            self.token.as_ref().ok_or("OAUTHBEARER needs kafka.token_file or kafka.token_command")?;
        let token = source
            .read()
            .map_err(|error| match error.is_transient() {
                true => format!("{NO_TOKEN_YET}: {error}"),
                false => error.to_string(),
            })?
            .expose_secret()
            .to_owned();
        let lifetime_ms =
            jwt_expiry(&token).unwrap_or_else(|| Tokio::unix_micros() / 1000 + OPAQUE_TOKEN_MILLIS);
        Ok(OAuthToken { token, principal_name: "outboxd".to_owned(), lifetime_ms })
    }
}

impl ConsumerContext for Context {}

impl ProducerContext for Context {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, slot: usize) {
        let outcome = match result {
            Ok(message) if message.offset() >= 0 => Ok(()),
            // librdkafka infers success from a later batch's, and then has no offset. The broker may
            // never have written the record.
            Ok(_) => Err(RDKafkaErrorCode::Inconsistent),
            Err((error, _)) => Err(error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Fail)),
        };
        if let (Some(written), Ok(message)) = (&mut *self.written.lock(), result) {
            let (topic, partition, offset) = (message.topic(), message.partition(), message.offset());
            match written.last_mut().filter(|run| run.1 == partition && run.0 == topic) {
                Some(run) => run.2.1 = offset,
                None => written.push((topic.to_owned(), partition, (offset, offset))),
            }
        }
        let mut reports = self.reports.lock();
        reports.push((slot, outcome));
        if reports.len() == 1 {
            self.reported.notify_one();
        }
    }
}

/// Whether a login failed without the broker having said no. librdkafka gives one code to both, so only
/// its wording tells a lost connection, or a token that could not be fetched, from a refusal.
fn is_interruption(reason: &str) -> bool {
    const SIGNS: [&str; 6] =
        ["Local: ", "Disconnected", "unexpected eof", "Connection reset", NO_TOKEN_YET, "no token available"];
    SIGNS.iter().any(|sign| reason.contains(sign))
}

fn jwt_expiry(token: &str) -> Option<i64> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let seconds = serde_json::from_slice::<serde_json::Value>(&claims).ok()?.get("exp")?.as_f64()?;
    Some((seconds * 1000.0) as i64)
}

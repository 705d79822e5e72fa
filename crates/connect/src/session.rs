//! The settings that every session runs under, and the proof that it does.

use crate::login::query;
use crate::{Failure, Socket, quote_literal};

/// A role's or database's own defaults must not change how values print, hide rows or warnings,
/// or cut long work short.
const PINNED: &[(&str, &str)] = &[
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("TimeZone", "UTC"),
    ("IntervalStyle", "postgres"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "3"),
    ("client_min_messages", "warning"),
    ("standard_conforming_strings", "on"),
    ("row_security", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("default_transaction_isolation", "read committed"),
    // Managed services turn this on when the disk fills, and only a relay that can store its position frees the log.
    ("default_transaction_read_only", "off"),
];

const SYNTAX_ERROR: &str = "42601";

/// What the caller wants of a session.
pub(crate) struct Request<'a> {
    pub application_name: &'a str,
    pub replication: bool,
    pub settings: &'a [(&'a str, &'a str)],
}

/// What a vetted session says about itself.
pub(crate) struct Vetted {
    pub pid: i32,
    pub version: u32,
}

impl Request<'_> {
    /// The `options` start-up parameter. Later switches win, so ours follow the user's.
    pub(crate) fn switches(&self, users: &str) -> String {
        PINNED.iter().chain(self.settings).fold(users.to_owned(), |switches, (name, value)| {
            format!("{switches} -c {name}={}", value.replace('\\', r"\\").replace(' ', r"\ "))
        })
    }

    /// Ensures that the session is on a primary, and that nothing between dropped a parameter.
    pub(crate) async fn vet(&self, socket: &mut Socket) -> Result<Vetted, Failure> {
        let names = ["server_version_num"].into_iter().chain(PINNED.iter().map(|(name, _)| *name));
        let settings: String =
            names.map(|name| format!(", pg_catalog.current_setting({})", quote_literal(name))).collect();
        let probe = format!("SELECT pg_catalog.pg_is_in_recovery(), pg_catalog.pg_backend_pid(){settings}");
        let row = query(socket, &probe).await?;
        let [in_recovery, pid, version, values @ ..] = row.as_slice() else { return Err(Failure::Protocol) };
        let (Ok(pid), Ok(version)) = (pid.parse(), version.parse()) else { return Err(Failure::Protocol) };
        if in_recovery != "f" {
            return Err(Failure::Standby);
        }
        for ((name, pinned), value) in PINNED.iter().zip(values) {
            let overridden = self.settings.iter().any(|(other, _)| other.eq_ignore_ascii_case(name));
            // DateStyle reads back as "ISO, MDY".
            if !overridden && value.split(',').next() != Some(pinned) {
                return Err(Failure::Pooler(format!("the setting {name} did not reach the server")));
            }
        }
        if version >= 170_000 {
            // Older servers would refuse it as a start-up parameter.
            query(socket, "SET transaction_timeout = 0").await?;
        }
        if self.replication {
            query(socket, "IDENTIFY_SYSTEM").await.map_err(|failure| match failure {
                Failure::Refused(error) if error.code == SYNTAX_ERROR => {
                    Failure::Pooler("the request for replication did not reach the server".into())
                }
                other => other,
            })?;
        }
        Ok(Vetted { pid, version })
    }
}

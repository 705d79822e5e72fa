//! The two syntaxes of a connection string, read into keywords.
//!
//! A mistyped string can put part of a password anywhere, so errors never quote a value.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;

use crate::Error;

/// Each keyword of libpq, and the variable that stands in for it.
const KEYWORDS: &[(&str, Option<&str>)] = &[
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("port", Some("PGPORT")),
    ("dbname", Some("PGDATABASE")),
    ("user", Some("PGUSER")),
    ("password", Some("PGPASSWORD")),
    ("passfile", Some("PGPASSFILE")),
    ("options", Some("PGOPTIONS")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("keepalives_count", None),
    ("tcp_user_timeout", None),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslpassword", None),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslsni", Some("PGSSLSNI")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("target_session_attrs", None),
    // Accepted without effect: the caller decides these, or they change nothing here.
    ("application_name", None),
    ("fallback_application_name", None),
    ("client_encoding", None),
    ("replication", None),
    ("load_balance_hosts", None),
    ("sslcompression", None),
];

/// Ignoring one of these would reach another server, or trust more, than psql does.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("service", "PGSERVICE"),
    ("requirepeer", "PGREQUIREPEER"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requiressl", "PGREQUIRESSL"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrldir", "PGSSLCRLDIR"),
];

const ENCODE_ADVICE: &str = "in a URL, percent-encode any of % / ? @ & in the user, password or database";

/// Holds the password in the clear, hence no `Debug`.
#[derive(Default)]
pub(crate) struct Keywords {
    values: HashMap<&'static str, String>,
    after_password: bool,
}

impl Keywords {
    pub(crate) fn parse(conninfo: &str, env: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let mut keywords = Self::default();
        let conninfo = conninfo.trim();
        let is_name = |c: char| c.is_alphanumeric() || "_-.".contains(c);
        match conninfo.split_once("://") {
            Some(("postgres" | "postgresql", rest)) => keywords.read_url(rest)?,
            Some((scheme, _)) if !scheme.contains('=') => {
                return Err(Error::conninfo("a URL must start with postgres:// or postgresql://"));
            }
            _ if conninfo.chars().all(is_name) => keywords.set_unless_empty("dbname", conninfo.into())?,
            _ => keywords.read_pairs(conninfo)?,
        }
        for &(keyword, variable) in KEYWORDS {
            if let Some(value) = variable.and_then(&env) {
                keywords.values.entry(keyword).or_insert(value);
            }
        }
        match UNSUPPORTED.iter().find(|(_, variable)| env(variable).is_some_and(|value| !value.is_empty())) {
            Some((_, variable)) => Err(Error::conninfo(format!("{variable} is not supported; unset it"))),
            None => Ok(keywords),
        }
    }

    /// An empty value means the default.
    pub(crate) fn get(&self, keyword: &str) -> Option<&str> {
        self.values.get(keyword).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn set(&mut self, keyword: &str, value: String) -> Result<(), Error> {
        let Some(&(keyword, _)) = KEYWORDS.iter().find(|(known, _)| *known == keyword) else {
            return Err(self.unknown(keyword));
        };
        if value.contains('\0') {
            return Err(Error::conninfo(format!("{keyword} contains a zero byte; remove it")));
        }
        self.after_password = keyword.ends_with("password");
        self.values.insert(keyword, value);
        Ok(())
    }

    fn set_unless_empty(&mut self, keyword: &str, value: String) -> Result<(), Error> {
        if value.is_empty() { Ok(()) } else { self.set(keyword, value) }
    }

    fn unknown(&self, keyword: &str) -> Error {
        let is_near = |known: &&str| keyword.len() < 64 && strsim::damerau_levenshtein(known, keyword) <= 2;
        let is_word = keyword.len() < 64 && keyword.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        Error::conninfo(if UNSUPPORTED.iter().any(|(known, _)| *known == keyword) {
            format!("{keyword} is not supported; remove it")
        } else if self.after_password || !is_word {
            "an unknown keyword, perhaps part of the password; quote or percent-encode the password".into()
        } else if let Some(near) = KEYWORDS.iter().map(|(known, _)| *known).find(is_near) {
            format!("unknown keyword `{keyword}`; did you mean `{near}`?")
        } else {
            format!("unknown keyword `{keyword}`; remove it")
        })
    }

    /// `host=db password='two words'`
    fn read_pairs(&mut self, mut rest: &str) -> Result<(), Error> {
        while !rest.is_empty() {
            let (keyword, after) = rest.split_once('=').ok_or_else(|| {
                Error::conninfo("expected postgres://... or keyword=value; quote a value that has spaces")
            })?;
            let (value, after) = read_value(after.trim_ascii_start())?;
            self.set(keyword.trim_ascii_end(), value)?;
            rest = after.trim_ascii_start();
        }
        Ok(())
    }

    /// `user:password@host:port,host:port/dbname?keyword=value`, every part optional.
    fn read_url(&mut self, url: &str) -> Result<(), Error> {
        let authority = url.split('/').next().unwrap_or(url);
        let (login, rest) = authority.rfind('@').map_or(("", url), |at| (&url[..at], &url[at + 1..]));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, dbname) = rest.split_once('/').unwrap_or((rest, ""));
        if user.contains('?') || dbname.contains('@') {
            return Err(Error::conninfo(format!("a misplaced @; {ENCODE_ADVICE}")));
        }
        let (hosts, ports): (Vec<_>, Vec<_>) =
            servers.split(',').map(split_port).collect::<Result<_, _>>()?;

        self.set_unless_empty("user", decode(user)?)?;
        self.set_unless_empty("password", decode(password)?)?;
        self.set_unless_empty("host", decode(&hosts.join(","))?)?;
        self.set_unless_empty("port", decode(&ports.join(","))?)?;
        self.set_unless_empty("dbname", decode(dbname)?)?;
        // An @ in the query may be the end of an unencoded password.
        self.after_password = query.contains('@');
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("ssl", "true")) => self.set("sslmode", "require".into())?,
                Some((keyword, value)) => self.set(&decode(keyword)?, decode(value)?)?,
                None => return Err(Error::conninfo(format!("a parameter has no value; {ENCODE_ADVICE}"))),
            }
        }
        Ok(())
    }
}

/// Returns the value at the start of `text`, and what follows it.
fn read_value(text: &str) -> Result<(String, &str), Error> {
    let (quoted, text) = text.strip_prefix('\'').map_or((false, text), |text| (true, text));
    let mut chars = text.chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted => break,
            Some(c) if c.is_ascii_whitespace() && !quoted => break,
            Some(c) => value.push(c),
            None if quoted => return Err(Error::conninfo("a quoted value lacks its closing quote")),
            None => break,
        }
    }
    Ok((value, chars.as_str()))
}

fn split_port(server: &str) -> Result<(&str, &str), Error> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Ok(server.split_once(':').unwrap_or((server, "")));
    };
    bracketed
        .split_once("]:")
        .or_else(|| Some((bracketed.strip_suffix(']')?, "")))
        .ok_or_else(|| Error::conninfo("write an IPv6 address as [::1] or [::1]:5432"))
}

fn decode(text: &str) -> Result<String, Error> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if text.split('%').skip(1).all(is_escape) => Ok(decoded.into_owned()),
        _ => Err(Error::conninfo(format!("a % is not followed by UTF-8 in hexadecimal; {ENCODE_ADVICE}"))),
    }
}

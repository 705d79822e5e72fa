//! What the keywords mean: libpq's defaults, and the checks that need no server.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use openssl::ssl::SslVersion;
use secrecy::SecretString;
use socket2::TcpKeepalive;

use crate::Error;
use crate::conninfo::Keywords;

/// Where Debian's and the upstream builds of Postgres put their sockets.
pub(crate) const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

#[derive(Clone, Debug)]
pub(crate) struct Host {
    /// A host name, an address, or the directory of a Unix socket.
    pub name: String,
    /// Dialled instead of looking up `name`.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub(crate) fn is_unix(&self) -> bool {
        self.address.is_none() && self.name.starts_with('/')
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, port) = (self.name.escape_debug(), self.port);
        if self.name.contains(':') { write!(f, "[{name}]:{port}") } else { write!(f, "{name}:{port}") }
    }
}

/// Ordered from the least demanding to the most.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

#[derive(Debug)]
pub(crate) struct TlsOptions {
    pub mode: SslMode,
    pub direct: bool,
    pub sni: bool,
    pub system_roots: bool,
    pub root_cert: Option<PathBuf>,
    pub crl: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub key_password: SecretString,
    pub min_version: Option<SslVersion>,
    pub max_version: Option<SslVersion>,
}

#[derive(Debug)]
pub(crate) struct Options {
    pub user: String,
    pub dbname: String,
    pub password: Option<SecretString>,
    pub passfile: Option<PathBuf>,
    /// The `options` keyword: command-line switches for the backend.
    pub switches: String,
    pub channel_binding: ChannelBinding,
    pub connect_timeout: Duration,
    pub keepalive: Option<TcpKeepalive>,
    pub tcp_user_timeout: Duration,
    pub tls: TlsOptions,
}

impl Options {
    pub(crate) fn new(keywords: &Keywords, home: Option<&Path>) -> Result<Self, Error> {
        use ChannelBinding::{Disable, Prefer, Require};

        choice(keywords, "gssencmode", &[("disable", ()), ("prefer", ())])?;
        choice(keywords, "target_session_attrs", &[("any", ()), ("primary", ()), ("read-write", ())])?;
        let user = match keywords.get("user") {
            Some(user) => user.to_owned(),
            None => whoami::username().map_err(|_| Error::conninfo("no user is named; add one"))?,
        };
        let bindings = [("disable", Disable), ("prefer", Prefer), ("require", Require)];
        // The system's own defaults take hours to notice a dead link.
        let positive = |keyword, default| {
            number(keywords, keyword).map(|value| value.filter(|&value| value > 0).unwrap_or(default))
        };
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(positive("keepalives_idle", 15)?.into()))
            .with_interval(Duration::from_secs(positive("keepalives_interval", 5)?.into()))
            .with_retries(positive("keepalives_count", 3)?);
        Ok(Self {
            dbname: keywords.get("dbname").unwrap_or(&user).to_owned(),
            user,
            password: keywords.get("password").map(SecretString::from),
            passfile: keywords.get("passfile").map(PathBuf::from).or_else(|| Some(home?.join(".pgpass"))),
            switches: keywords.get("options").unwrap_or_default().to_owned(),
            channel_binding: choice(keywords, "channel_binding", &bindings)?.unwrap_or(Prefer),
            connect_timeout: match number(keywords, "connect_timeout")?.unwrap_or(10) {
                0 => Duration::MAX,
                seconds => Duration::from_secs(seconds.into()),
            },
            keepalive: (number(keywords, "keepalives")? != Some(0)).then_some(keepalive),
            tcp_user_timeout: Duration::from_millis(
                number(keywords, "tcp_user_timeout")?.unwrap_or(30_000).into(),
            ),
            tls: TlsOptions::new(keywords, home)?,
        })
    }
}

impl TlsOptions {
    fn new(keywords: &Keywords, home: Option<&Path>) -> Result<Self, Error> {
        let modes = [
            ("disable", SslMode::Disable),
            ("allow", SslMode::Allow),
            ("prefer", SslMode::Prefer),
            ("require", SslMode::Require),
            ("verify-ca", SslMode::VerifyCa),
            ("verify-full", SslMode::VerifyFull),
        ];
        let versions = [
            ("TLSv1", SslVersion::TLS1),
            ("TLSv1.1", SslVersion::TLS1_1),
            ("TLSv1.2", SslVersion::TLS1_2),
            ("TLSv1.3", SslVersion::TLS1_3),
        ];
        let system_roots = keywords.get("sslrootcert") == Some("system");
        let default_mode = if system_roots { SslMode::VerifyFull } else { SslMode::Prefer };
        let mode = choice(keywords, "sslmode", &modes)?.unwrap_or(default_mode);
        if system_roots && mode != SslMode::VerifyFull {
            return Err(Error::conninfo("sslrootcert=system needs sslmode=verify-full"));
        }
        let direct = choice(keywords, "sslnegotiation", &[("postgres", false), ("direct", true)])?;
        if direct == Some(true) && mode < SslMode::Require {
            return Err(Error::conninfo("sslnegotiation=direct needs sslmode=require or stricter"));
        }
        // A file that is named must exist, where libpq would go on without checking the server.
        let file = |keyword, default: &str| match keywords.get(keyword) {
            Some(path) => Some(PathBuf::from(path)),
            None => Some(home?.join(".postgresql").join(default)).filter(|path| path.exists()),
        };
        Ok(Self {
            mode,
            direct: direct == Some(true),
            sni: number(keywords, "sslsni")? != Some(0),
            system_roots,
            root_cert: file("sslrootcert", "root.crt").filter(|_| !system_roots),
            crl: file("sslcrl", "root.crl"),
            cert: file("sslcert", "postgresql.crt"),
            key: file("sslkey", "postgresql.key"),
            key_password: keywords.get("sslpassword").unwrap_or_default().into(),
            min_version: choice(keywords, "ssl_min_protocol_version", &versions)?
                .or(Some(SslVersion::TLS1_2)),
            max_version: choice(keywords, "ssl_max_protocol_version", &versions)?,
        })
    }
}

pub(crate) fn hosts(keywords: &Keywords) -> Result<Vec<Host>, Error> {
    let list = |keyword| keywords.get(keyword).map_or(Vec::new(), |list| list.split(',').collect());
    let (names, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(addresses.len()).max(1);
    if ![0, count].contains(&names.len()) || ![0, count].contains(&addresses.len()) {
        return Err(Error::conninfo("give one hostaddr for each host"));
    }
    if ![0, 1, count].contains(&ports.len()) {
        return Err(Error::conninfo("give one port for all hosts, or one for each"));
    }
    // Such a host is a mistyped string, and displaying it could show the password.
    if names.iter().any(|name| !name.starts_with('/') && name.contains(['=', '@', ';'])) {
        return Err(Error::conninfo("host is not a host name; separate keywords with spaces"));
    }
    let [packaged, upstream] = SOCKET_DIRECTORIES;
    let local = if Path::new(packaged).is_dir() { packaged } else { upstream };
    (0..count)
        .map(|index| {
            let address = item(&addresses, index);
            let port = item(&ports, if ports.len() == 1 { 0 } else { index }).unwrap_or("5432");
            Ok(Host {
                name: item(&names, index).or(address).unwrap_or(local).to_owned(),
                address: address
                    .map(str::parse)
                    .transpose()
                    .map_err(|_| Error::conninfo("hostaddr must be an IP address; a name belongs in host"))?,
                port: (port.parse().ok().filter(|&port| port > 0))
                    .ok_or_else(|| Error::conninfo("port must be a number from 1 to 65535"))?,
            })
        })
        .collect()
}

fn item<'a>(list: &[&'a str], index: usize) -> Option<&'a str> {
    list.get(index).map(|item| item.trim()).filter(|item| !item.is_empty())
}

fn number(keywords: &Keywords, keyword: &str) -> Result<Option<u32>, Error> {
    let parsed = keywords.get(keyword).map(|value| value.trim().parse::<i32>()).transpose();
    let parsed = parsed.map_err(|_| Error::conninfo(format!("{keyword} must be a whole number")))?;
    Ok(parsed.map(|value| value.max(0).unsigned_abs()))
}

fn choice<T: Copy>(keywords: &Keywords, keyword: &str, choices: &[(&str, T)]) -> Result<Option<T>, Error> {
    let Some(value) = keywords.get(keyword) else { return Ok(None) };
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value)) {
        Some(&(_, chosen)) => Ok(Some(chosen)),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            Err(Error::conninfo(format!("{keyword} must be one of: {}", names.join(", "))))
        }
    }
}

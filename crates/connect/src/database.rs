//! Finding the primary among the hosts of a connection string.

use std::sync::Arc;
use std::{env, fmt, io};

use secrecy::SecretString;
use tokio::net::{UnixStream, lookup_host};
use tokio::task::spawn_blocking;

use crate::conninfo::Keywords;
use crate::options::{self, Host, Options, SslMode};
use crate::session::{Request, Vetted};
use crate::{Error, Failure, Secret, Socket, login, passfile, socket, tls};

/// The SQLSTATE of a login that `pg_hba.conf` turns away.
const NOT_AUTHORIZED: &str = "28000";

/// How to reach a database. It displays as `user@hosts/dbname`.
#[derive(Clone, Debug)]
pub struct Database {
    hosts: Vec<Host>,
    options: Arc<Options>,
    password: Option<Secret>,
}

impl Database {
    /// Reads a URL or a keyword string, taking what it leaves out from the `PG*` variables.
    pub fn parse(conninfo: &str) -> Result<Self, Error> {
        Self::parse_with(conninfo, |variable| env::var(variable).ok())
    }

    /// Like [`parse`](Self::parse), with `env` in place of the environment (`HOME` included).
    pub fn parse_with(conninfo: &str, env: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let keywords = Keywords::parse(conninfo, &env)?;
        let options = Options::new(&keywords, env("HOME").as_ref().map(AsRef::as_ref))?;
        Ok(Self { hosts: options::hosts(&keywords)?, options: Arc::new(options), password: None })
    }

    /// The password that the connection string or `PGPASSWORD` gives.
    pub fn password(&self) -> Option<&SecretString> {
        self.options.password.as_ref()
    }

    /// Takes the password from `source` at each connection, ahead of any other.
    #[must_use]
    pub fn with_password(self, source: Secret) -> Self {
        Self { password: Some(source), ..self }
    }

    /// Logs in, for replication if there are `settings` for that. Also gives this database pinned to the address reached.
    pub(crate) async fn find_primary(
        &self,
        application_name: &str,
        settings: Option<&[(&str, &str)]>,
    ) -> Result<(Socket, Vetted, Self), Error> {
        let request = &Request {
            application_name,
            replication: settings.is_some(),
            settings: settings.unwrap_or_default(),
        };
        let password = self.read_password().await?;
        let mut failures = Vec::new();
        for host in &self.hosts {
            let addresses = self.in_time(resolve(host)).await.unwrap_or_else(|failure| {
                failures.push((host.to_string(), failure));
                Vec::new()
            });
            for host in addresses {
                let attempt = Attempt { host: &host, options: &self.options, request, password: &password };
                // Boxed to keep the futures of all callers small.
                match self.in_time(Box::pin(attempt.run())).await {
                    Ok((socket, session)) => {
                        return Ok((socket, session, Self { hosts: vec![host], ..self.clone() }));
                    }
                    Err(failure) => failures.push((label(&host), failure)),
                }
            }
        }
        Err(Error::Connect(failures))
    }

    async fn read_password(&self) -> Result<Option<SecretString>, Error> {
        let Some(source) = self.password.clone() else { return Ok(self.options.password.clone()) };
        let read = spawn_blocking(move || source.read()).await;
        read.map_err(|error| Error::SecretCommand(error.into()))?.map(Some)
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let limit = self.options.connect_timeout;
        tokio::time::timeout(limit, work).await.map_err(|_| Failure::Timeout(limit))?
    }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        let Options { user, dbname, .. } = &*self.options;
        write!(f, "{}@{}/{}", user.escape_debug(), hosts.join(","), dbname.escape_debug())
    }
}

/// One entry for each address of `host`.
async fn resolve(host: &Host) -> Result<Vec<Host>, Failure> {
    if host.is_unix() || host.address.is_some() {
        return Ok(vec![host.clone()]);
    }
    let found = lookup_host((host.name.as_str(), host.port)).await?;
    let hosts: Vec<_> = found.map(|found| Host { address: Some(found.ip()), ..host.clone() }).collect();
    if hosts.is_empty() { Err(io::Error::other("its name has no address").into()) } else { Ok(hosts) }
}

fn label(host: &Host) -> String {
    match host.address {
        Some(address) if address.to_string() != host.name => format!("{host} ({address})"),
        _ => host.to_string(),
    }
}

/// A login at one address.
struct Attempt<'a> {
    host: &'a Host,
    options: &'a Options,
    request: &'a Request<'a>,
    password: &'a Option<SecretString>,
}

impl Attempt<'_> {
    async fn run(self) -> Result<(Socket, Vetted), Failure> {
        let mode = self.options.tls.mode;
        let (first, used_tls) = match self.open(mode >= SslMode::Prefer).await {
            Ok(socket) => {
                let used_tls = matches!(socket, Socket::Tls(_));
                (self.start(socket).await, used_tls)
            }
            Err(failure) => (Err(failure), mode >= SslMode::Prefer),
        };
        // `allow` and `prefer` try the other way when the server turns the first away.
        let has_other_way = match mode {
            SslMode::Allow => !self.host.is_unix(),
            SslMode::Prefer => used_tls,
            _ => false,
        };
        match first {
            Err(failure) if has_other_way && is_turned_away(&failure) => {
                let second = async { self.start(self.open(!used_tls).await?).await }.await;
                second.map_err(|second| if is_turned_away(&second) { failure } else { second })
            }
            first => first,
        }
    }

    async fn open(&self, with_tls: bool) -> Result<Socket, Failure> {
        let Host { name, address, port } = self.host;
        let Some(address) = address else {
            return Ok(Socket::Unix(UnixStream::connect(format!("{name}/.s.PGSQL.{port}")).await?));
        };
        let tcp = socket::dial(*address, *port, self.options).await?;
        if with_tls { tls::negotiate(tcp, name, &self.options.tls).await } else { Ok(Socket::Tcp(tcp)) }
    }

    async fn start(&self, mut socket: Socket) -> Result<(Socket, Vetted), Failure> {
        let switches = self.request.switches(&self.options.switches);
        let mut parameters = vec![
            ("user", self.options.user.as_str()),
            ("database", &self.options.dbname),
            ("application_name", self.request.application_name),
            ("options", &switches),
        ];
        parameters.extend(self.request.replication.then_some(("replication", "database")));
        let password = || self.password.clone().map_or_else(|| passfile::lookup(self.options, self.host), Ok);
        login::log_in(&mut socket, &parameters, self.options, password).await?;
        let session = self.request.vet(&mut socket).await?;
        Ok((socket, session))
    }
}

fn is_turned_away(failure: &Failure) -> bool {
    match failure {
        Failure::Refused(error) => error.code == NOT_AUTHORIZED,
        other => matches!(other, Failure::Tls(_)),
    }
}

//! Postgres servers: the shared one, and those that a test may break.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::net::LOOPBACK;
use crate::process::{run, server_script, while_held_still};
use crate::{Authority, Database, Process, Proxy, Scratch, Session, Signal, eventually, free_port};

/// A handle on a server. One that a test started is stopped with its last handle.
#[derive(Clone)]
pub struct Postgres {
    pub host: String,
    pub port: u16,
    own: Option<Arc<Server>>,
}

struct Server {
    process: Mutex<Option<Process>>,
    version: Option<u32>,
    namespace: Option<u32>,
    scratch: Scratch,
}

#[derive(Default)]
pub struct PostgresBuilder {
    version: Option<u32>,
    settings: String,
    primary: Option<String>,
    remote: Option<(u32, String)>,
}

impl PostgresBuilder {
    /// A major version other than the suite's. It is installed if need be.
    pub fn version(mut self, major: u32) -> Self {
        self.version = Some(major);
        self
    }

    /// Runs it in the network namespace of a process, where it has this address and trusts its neighbours.
    pub fn on_host(mut self, pid: u32, address: String) -> Self {
        self.remote = Some((pid, address));
        self.setting("listen_addresses", "*")
    }

    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings += &format!("{name} = '{}'\n", value.replace('\'', "''"));
        self
    }

    pub fn start(self) -> Postgres {
        let (namespace, host) = self.remote.unzip();
        let server = Server {
            process: Mutex::default(),
            version: self.version,
            namespace,
            scratch: Scratch::default(),
        };
        let port = free_port();
        run(server.script("postgres-init").arg(server.dir()).arg(port.to_string()).args(self.primary));
        let file = OpenOptions::new().append(true).open(server.dir().join("data/postgresql.conf"));
        file.unwrap().write_all(self.settings.as_bytes()).unwrap();
        if namespace.is_some() {
            fs::write(server.dir().join("data/pg_hba.conf"), "host all,replication all samenet trust\n")
                .unwrap();
        }
        let postgres = Postgres { host: host.unwrap_or(LOOPBACK.into()), port, own: Some(Arc::new(server)) };
        postgres.start_again();
        postgres
    }
}

impl Server {
    fn script(&self, subcommand: &str) -> Command {
        let mut command = server_script(subcommand);
        if let Some(pid) = self.namespace {
            let script = std::mem::replace(&mut command, Command::new("nsenter"));
            command.args(["--net", "--target", &pid.to_string()]).arg(script.get_program()).arg(subcommand);
        }
        if let Some(version) = self.version {
            command.env("OUTBOXD_PG_VERSION", version.to_string()).env_remove("OUTBOXD_PG_BIN");
        }
        command
    }

    fn dir(&self) -> PathBuf {
        self.scratch.path().join("pg")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SIGKILL would leak shared memory.
        if let Ok(Some(process)) = self.process.get_mut()
            && process.is_running()
        {
            process.signal(Signal::QUIT);
            process.wait();
        }
    }
}

impl Postgres {
    /// The server of `scripts/services`, which all tests use at once.
    pub fn shared() -> Self {
        let url = std::env::var("DATABASE_URL")
            .expect(r#"DATABASE_URL is not set: use scripts/test, or eval "$(scripts/services up)""#);
        let port = url.strip_prefix("postgres://postgres@127.0.0.1:").and_then(|rest| rest.split('/').next());
        let port = port.and_then(|port| port.parse().ok());
        Self {
            host: LOOPBACK.into(),
            port: port.expect("DATABASE_URL is not that of scripts/services"),
            own: None,
        }
    }

    /// A server of this test's own.
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> PostgresBuilder {
        PostgresBuilder::default()
    }

    #[track_caller]
    fn own(&self) -> &Server {
        self.own.as_ref().expect("other tests use the shared server: use Postgres::start()")
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.own.is_none()
    }

    /// `host:port`
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn database(&self, name: &str) -> Database {
        Database::new(&self.address(), name)
    }

    /// The `postgres` database.
    pub fn admin(&self) -> Database {
        self.database("postgres")
    }

    pub fn major_version(&self) -> u32 {
        self.admin().value::<u32>("SHOW server_version_num") / 10_000
    }

    pub fn socket_dir(&self) -> PathBuf {
        self.admin().value("SHOW unix_socket_directories")
    }

    pub fn proxy(&self) -> Proxy {
        Proxy::to(self.port)
    }

    /// A client program of this server's version, such as `psql`.
    pub fn program(&self, name: &str) -> Command {
        let mut script =
            self.own.as_ref().map_or(server_script("postgres-bin"), |own| own.script("postgres-bin"));
        Command::new(Path::new(run(&mut script).trim_end()).join(name))
    }

    pub fn pid(&self) -> u32 {
        self.own().process.lock().unwrap().as_ref().expect("Postgres is not running").pid()
    }

    /// The log since the last start.
    pub fn log(&self) -> String {
        self.own().process.lock().unwrap().as_ref().map(Process::log).unwrap_or_default()
    }

    /// Changes a setting for all sessions. Some also need a `restart`.
    pub fn set(&self, name: &str, value: &str) {
        self.own();
        self.admin().execute(&format!("ALTER SYSTEM SET {name} = '{}'", value.replace('\'', "''")));
        self.reload();
    }

    fn reload(&self) {
        let admin = self.admin();
        let before: String = admin.value("SELECT pg_conf_load_time()");
        admin.execute("SELECT pg_reload_conf()");
        admin.wait_until(&format!("pg_conf_load_time() > '{before}'"));
        // A new connection is taken only once every process has been told. The checkpointer, which
        // decides whether commits wait for a standby, reads the settings before it starts work.
        self.admin().execute("CHECKPOINT");
    }

    /// Replaces pg_hba.conf, except that `postgres` still needs no password.
    pub fn hba(&self, rules: &str) {
        let ours = "host all,replication postgres 127.0.0.1/32 trust";
        fs::write(self.own().dir().join("data/pg_hba.conf"), format!("{ours}\n{rules}\n")).unwrap();
        self.reload();
    }

    /// Offers TLS with a certificate for `host`, and trusts the authority's client certificates.
    pub fn enable_tls(&self, authority: &Authority, host: &str) {
        let (identity, data) = (authority.issue(host), self.own().dir().join("data"));
        for (from, name) in [
            (&identity.certificate, "server.crt"),
            (&identity.key, "server.key"),
            (&authority.root, "root.crt"),
        ] {
            fs::copy(from, data.join(name)).unwrap();
            chown(data.join(name), Some(data.metadata().unwrap().uid()), None).unwrap();
        }
        self.set("ssl_ca_file", "root.crt");
        self.set("ssl", "on");
    }

    /// A fast shutdown, as `pg_ctl stop -m fast` does it. Returns how long it took.
    #[track_caller]
    pub fn stop(&self) -> Duration {
        self.shut_down(Signal::INT)
    }

    /// An immediate shutdown: the next start goes through crash recovery.
    #[track_caller]
    pub fn crash(&self) {
        self.shut_down(Signal::QUIT);
    }

    #[track_caller]
    fn shut_down(&self, mode: Signal) -> Duration {
        let mut process = self.own().process.lock().unwrap().take().expect("Postgres is not running");
        let start = Instant::now();
        process.signal(mode);
        process.wait();
        start.elapsed()
    }

    /// Starts a stopped server on its old port.
    pub fn start_again(&self) {
        let server = self.own();
        let mut process =
            Process::spawn("postgres", server.script("postgres").arg(server.dir()), &server.scratch);
        process.wait_until("a connection", |_| Session::connect(&self.admin().url()).ok());
        *server.process.lock().unwrap() = Some(process);
    }

    #[track_caller]
    pub fn restart(&self) {
        self.stop();
        self.start_again();
    }

    /// A streaming standby from a base backup, once given its settings and started.
    pub fn standby(&self) -> PostgresBuilder {
        PostgresBuilder {
            version: self.own().version,
            primary: Some(self.admin().url()),
            ..Default::default()
        }
    }

    /// Waits until this standby has replayed all that `primary` has written so far.
    #[track_caller]
    pub fn catch_up_with(&self, primary: &Postgres) {
        self.admin().wait_until(&format!("pg_last_wal_replay_lsn() >= '{}'", primary.admin().lsn()));
    }

    #[track_caller]
    pub fn promote(&self) {
        assert!(self.admin().holds("pg_promote()"), "the standby was not promoted");
    }

    /// Copies the data folder as a snapshot of the disk would, with every process held still.
    pub fn copy_disk(&self) -> PathBuf {
        let server = self.own();
        let copy = server.scratch.path().join(server.scratch.numbered("disk"));
        while_held_still(self.pid(), || {
            run(Command::new("cp").arg("-a").arg(server.dir().join("data")).arg(&copy));
        });
        copy
    }

    /// Goes back to a `copy_disk`, through crash recovery.
    pub fn restore_disk(&self, copy: &Path) {
        self.crash();
        let data = self.own().dir().join("data");
        fs::remove_dir_all(&data).unwrap();
        fs::rename(copy, &data).unwrap();
        fs::remove_file(data.join("postmaster.pid")).unwrap();
        self.start_again();
    }

    /// Copies a database of another server to this one with `pg_dump`.
    pub fn restore(&self, source: &Database) {
        let dump = self.own().scratch.path().join("dump.sql");
        run(self.program("pg_dump").args(["--create", "--dbname", &source.url(), "--file"]).arg(&dump));
        let url = self.admin().url();
        run(self
            .program("psql")
            .args(["-X", "-v", "ON_ERROR_STOP=1", "--dbname", &url, "--file"])
            .arg(&dump));
    }

    /// Drops a database with its slots, and the roles whose names start with its name.
    pub fn drop_database(&self, name: &str) {
        let admin = self.admin();
        eventually("the test's database to be dropped", || {
            admin.execute(&format!(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
            ));
            admin.try_execute(&format!("DROP DATABASE IF EXISTS {name} WITH (FORCE)")).is_ok()
        });
        for role in
            admin.column(&format!("SELECT oid::regrole FROM pg_roles WHERE starts_with(rolname, '{name}')"))
        {
            admin.execute(&format!("DROP ROLE {role}"));
        }
    }
}

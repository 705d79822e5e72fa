//! A connection pooler in front of a test's database.

use std::process::Command;

use crate::{Fixture, Process, free_port};

impl Fixture {
    /// PgBouncer, set to drop these start-up parameters, and the URL that leads through it.
    pub fn pgbouncer(&self, ignored: &str) -> (Process, String) {
        let (port, name) = (free_port(), &self.name);
        let users = self.dir.write("users.txt", r#""postgres" """#);
        let settings = format!(
            "[databases]\n{name} = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = {}\n\
             ignore_startup_parameters = {ignored}\n",
            self.postgres.port,
            users.display()
        );
        let mut command = Command::new("pgbouncer");
        command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
        command.arg(self.dir.write("pgbouncer.ini", settings));
        command.args(rustix::process::geteuid().is_root().then_some("--user=nobody"));
        let mut pooler = Process::spawn("pgbouncer", &command, &self.dir);
        pooler.wait_for_log("process up");
        (pooler, format!("postgres://postgres@127.0.0.1:{port}/{name}"))
    }
}

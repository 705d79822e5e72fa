//! Child processes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;
use std::{io, thread};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use crate::scratch::read;
use crate::{PATIENCE, Scratch, eventually, eventually_within};

/// The root of this repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// `scripts/server`, which knows how to install and run each server.
pub(crate) fn server_script(subcommand: &str) -> Command {
    let mut command = Command::new(repository().join("scripts/server"));
    command.arg(subcommand);
    command
}

/// Runs a set-up step that must succeed, and returns its standard output.
#[track_caller]
pub(crate) fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(
        output.status.success(),
        "{command:?} failed:\n{stdout}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    stdout
}

/// A running program. It is killed on drop, and also if the test process itself is killed.
pub struct Process {
    name: String,
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
    peak_rss: u64,
    cpu_time: Duration,
    _scratch: Scratch,
}

impl Process {
    /// Starts `command` with its output going to files in `scratch`.
    pub fn spawn(name: &str, command: &Command, scratch: &Scratch) -> Self {
        let stem = scratch.path().join(scratch.numbered(name));
        let (stdout, stderr) = (stem.with_added_extension("out"), stem.with_added_extension("log"));
        let mut tied = Command::new("setpriv");
        tied.args(["--pdeathsig", "KILL", "--"]).arg(command.get_program()).args(command.get_args());
        // Relays run side by side, so the files that `init` writes must not all name one port.
        tied.env("OUTBOXD_LISTEN", "127.0.0.1:0");
        for (key, value) in command.get_envs() {
            match value {
                Some(value) => tied.env(key, value),
                None => tied.env_remove(key),
            };
        }
        tied.current_dir(command.get_current_dir().unwrap_or(scratch.path())).stdin(Stdio::null());
        tied.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        let child = spawn_from_lasting_thread(tied).unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            name: name.to_owned(),
            child,
            stdout,
            stderr,
            peak_rss: 0,
            cpu_time: Duration::ZERO,
            _scratch: scratch.clone(),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        read(&self.stderr)
    }

    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    /// How many lines of the log contain `text`.
    pub fn logged(&self, text: &str) -> usize {
        self.log().lines().filter(|line| line.contains(text)).count()
    }

    /// Waits for a line of the log that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) -> String {
        self.wait_for_nth_log(1, text)
    }

    /// Waits for the `n`th such line, counting from 1.
    #[track_caller]
    pub fn wait_for_nth_log(&mut self, n: usize, text: &str) -> String {
        let find = |log: String| log.lines().filter(|line| line.contains(text)).nth(n - 1).map(str::to_owned);
        self.wait_until(&format!("log line {n} with {text:?}"), |process| find(process.log()))
    }

    /// Like `eventually`, but fails at once if the process exits first.
    #[track_caller]
    pub fn wait_until<T>(&mut self, what: &str, mut probe: impl FnMut(&Self) -> Option<T>) -> T {
        let outcome = eventually(&format!("{}: {what}", self.name), || {
            let exited = self.exit_status();
            probe(self).map(Ok).or(exited.map(Err))
        });
        match outcome {
            Ok(value) => value,
            Err(status) => panic!("{} ended ({status}) before: {what}", self.name),
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.exit_status().is_none()
    }

    fn exit_status(&mut self) -> Option<ExitStatus> {
        // These figures go when the process is reaped.
        self.peak_rss();
        self.cpu_time();
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        if let Some(status) = self.exit_status() {
            panic!("{} had already ended ({status})", self.name);
        }
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// `kill -9`. The process must have been running.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.child.wait().unwrap();
    }

    /// SIGTERM, after which the process must exit with 0.
    #[track_caller]
    pub fn stop(&mut self) -> Output {
        self.signal(Signal::TERM);
        self.wait().success()
    }

    #[track_caller]
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
    }

    #[track_caller]
    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    /// Waits for the process to exit.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.wait_within(2 * PATIENCE)
    }

    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration) -> Output {
        let status = eventually_within(limit, &format!("{} to exit", self.name), || self.exit_status());
        Output { code: status.code(), stdout: self.stdout(), stderr: self.log(), peak_rss: self.peak_rss }
    }

    /// The most memory that was resident so far, in bytes. After an exit, the last figure seen.
    pub fn peak_rss(&mut self) -> u64 {
        let status = read(format!("/proc/{}/status", self.pid()).as_ref());
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        self.peak_rss = kib.map_or(self.peak_rss, |kib| kib.trim().parse::<u64>().unwrap() * 1024);
        self.peak_rss
    }

    pub fn cpu_time(&mut self) -> Duration {
        self.cpu_time = cpu_time(self.pid()).unwrap_or(self.cpu_time);
        self.cpu_time
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The parent-death signal comes when the spawning *thread* ends, so that thread must not.
fn spawn_from_lasting_thread(command: Command) -> io::Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            requests.iter().for_each(|(mut command, reply)| drop(reply.send(command.spawn())))
        });
        sender
    });
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply)).unwrap();
    child.recv().unwrap()
}

/// User and system time of a process and of the children it has reaped, or `None` once it is gone.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    let ticks: u64 = stat(pid)?[11..15].iter().map(|field| field.parse::<u64>().unwrap()).sum();
    Some(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()))
}

/// Runs `action` with a process and all its children stopped.
pub(crate) fn while_held_still(pid: u32, action: impl FnOnce()) {
    // A child may have ended meanwhile.
    let send = |pid: u32, signal| _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal);
    send(pid, Signal::STOP);
    eventually("the parent to stop", || stat(pid).unwrap()[0] == "T");
    let all =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let children: Vec<u32> =
        all.filter(|&other| stat(other).is_some_and(|it| it[1] == pid.to_string())).collect();
    for &child in &children {
        send(child, Signal::STOP);
        eventually("a child to stop", || stat(child).is_none_or(|it| it[0] == "T" || it[0] == "Z"));
    }
    action();
    children.into_iter().chain([pid]).for_each(|pid| send(pid, Signal::CONT));
}

/// The fields of `/proc/PID/stat` from the state on.
fn stat(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}

/// What a finished process left.
#[derive(Debug)]
pub struct Output {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// In bytes, as last seen while it ran.
    pub peak_rss: u64,
}

impl Output {
    #[track_caller]
    pub fn success(self) -> Self {
        self.exited(0)
    }

    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "wrong exit code\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that standard output or standard error contains `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let said = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(said, "no {text:?} in:\n{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(json) => json,
            Err(error) => panic!("standard output is not JSON ({error}):\n{}{}", self.stdout, self.stderr),
        }
    }
}

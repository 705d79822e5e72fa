//! Passwords and tokens that live outside the configuration, so that they can be rotated.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use secrecy::SecretString;

use crate::Error;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BYTES: u64 = 1 << 20;

/// Where a password or token comes from.
#[derive(Clone, derive_more::Debug)]
pub enum Secret {
    /// The contents of a file.
    File(PathBuf),
    /// What a command prints, run under `sh -c` for at most 30 seconds. The command line can hold a secret of its own.
    Command(#[debug(skip)] String),
}

impl Secret {
    /// Reads the secret afresh, without its trailing newline. Blocks.
    pub fn read(&self) -> Result<SecretString, Error> {
        let text = match self {
            Self::File(path) => File::open(path)
                .and_then(read_secret)
                .and_then(non_empty)
                .map_err(|cause| Error::SecretFile { path: path.clone(), cause })?,
            Self::Command(command) => {
                run(command, COMMAND_TIMEOUT).and_then(non_empty).map_err(Error::SecretCommand)?
            }
        };
        Ok(text.into())
    }
}

fn read_secret(source: impl Read) -> io::Result<String> {
    let text = io::read_to_string(source.take(MAX_BYTES + 1))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("the secret is longer than 1 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}

fn non_empty(text: String) -> io::Result<String> {
    if text.is_empty() { Err(io::Error::other("the secret is empty")) } else { Ok(text) }
}

fn run(command: &str, timeout: Duration) -> io::Result<String> {
    let (output, stdout) = io::pipe()?;
    // Its stderr is dropped because it may echo credentials. Its own process group lets a timeout
    // end the whole pipeline.
    let mut child = Command::new("sh")
        .args(["-c", command])
        .stdin(Stdio::null())
        .stdout(stdout)
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    let group = Pid::from_child(&child);
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let text = read_secret(output);
        let _ = sender.send(child.wait().and_then(|status| match text {
            Ok(_) if !status.success() => Err(io::Error::other(status.to_string())),
            text => text,
        }));
    })?;
    outcome.recv_timeout(timeout).unwrap_or_else(|_| {
        let _ = kill_process_group(group, Signal::KILL);
        Err(io::Error::other(format!("no answer within {timeout:?}")))
    })
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    #[test]
    fn a_file_is_read_afresh_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let secret = Secret::File(file.path().into());
        for (saved, read) in [("one", "one"), (" two \n", " two "), ("\u{feff}three\r\n", "three")] {
            std::fs::write(&file, saved).unwrap();
            assert_eq!(secret.read().unwrap().expose_secret(), read);
        }
        std::fs::write(&file, "\n").unwrap();
        assert!(secret.read().unwrap_err().to_string().contains("empty"));
    }

    #[test]
    fn a_failed_command_shows_neither_itself_nor_its_output() {
        let secret = Secret::Command("echo hunter2; echo hunter2 >&2; exit 7".into());
        let error = secret.read().unwrap_err();
        let shown = format!("{secret:?} {error} {error:?}");
        assert!(shown.contains("exit status: 7") && !shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn a_command_is_bounded_in_time_and_output() {
        let error = run("sleep 600 | cat", Duration::from_millis(50)).unwrap_err();
        assert!(error.to_string().contains("no answer"), "{error}");
        let error = run("yes", COMMAND_TIMEOUT).unwrap_err();
        assert!(error.to_string().contains("1 MiB"), "{error}");
    }
}

//! Folders for a test's files and logs.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// A temporary folder. If a test fails, the newest logs in it are printed, and with
/// `OUTBOXD_KEEP` set it stays.
#[derive(Clone)]
pub struct Scratch(Arc<Folder>);

struct Folder {
    dir: tempfile::TempDir,
    files: AtomicUsize,
}

impl Default for Scratch {
    fn default() -> Self {
        let dir = tempfile::Builder::new().prefix("outboxd-test-").tempdir().unwrap();
        // Under root, Postgres runs as another user.
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        Self(Arc::new(Folder { dir, files: AtomicUsize::new(0) }))
    }
}

impl Scratch {
    pub fn path(&self) -> &Path {
        self.0.dir.path()
    }

    /// Writes a file and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// A file name that no other call returns. Names sort by age.
    pub(crate) fn numbered(&self, name: &str) -> String {
        format!("{:04}-{name}", self.0.files.fetch_add(1, Ordering::Relaxed))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        if std::env::var_os("OUTBOXD_KEEP").is_some() {
            self.dir.disable_cleanup(true);
            eprintln!("kept {}", self.dir.path().display());
        }
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut logs: Vec<_> = entries.filter(|path| path.extension().is_some_and(|e| e == "log")).collect();
        logs.sort();
        for log in last(&logs, 6) {
            let text = read(log);
            eprintln!("---- {} ----", log.file_name().unwrap_or_default().display());
            for line in last(&text.lines().collect::<Vec<_>>(), 40) {
                eprintln!("{line:.600}");
            }
        }
    }
}

fn last<T>(items: &[T], count: usize) -> &[T] {
    &items[items.len().saturating_sub(count)..]
}

/// Empty if there is no such file.
pub(crate) fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

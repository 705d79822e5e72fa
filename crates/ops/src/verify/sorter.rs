//! Sorts any number of fixed-size entries in bounded memory, through one temporary file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use itertools::Itertools;
use outboxd_base::{Error, Result};

pub(super) type Entry = [u64; 6];

const ENTRY_BYTES: usize = size_of::<Entry>();
const RUN_ENTRIES: usize = (24 << 20) / ENTRY_BYTES;
const READ_BYTES: usize = 1024 * ENTRY_BYTES;

pub(super) struct Sorter {
    entries: Vec<Entry>,
    run_entries: usize,
    /// Has no name, so it goes with the process. Small jobs never make it.
    file: Option<File>,
    runs: Vec<Range<u64>>,
}

impl Default for Sorter {
    fn default() -> Self {
        Self { entries: Vec::new(), run_entries: RUN_ENTRIES, file: None, runs: Vec::new() }
    }
}

impl Sorter {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.runs.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, entry: impl Into<Entry>) -> Result<()> {
        self.entries.push(entry.into());
        if self.entries.len() < self.run_entries { Ok(()) } else { self.spill().map_err(no_room) }
    }

    /// Visits the entries in ascending order.
    pub(super) fn drain(mut self, mut visit: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        if self.file.is_some() {
            self.spill().map_err(no_room)?;
        }
        let Self { mut entries, file, runs, .. } = self;
        let Some(file) = file else {
            entries.sort_unstable();
            return entries.into_iter().try_for_each(visit);
        };
        drop(entries);
        // An error sorts first, so that it ends the merge at once.
        let runs = runs.into_iter().map(|run| read(&file, run));
        let mut merged = runs.kmerge_by(|a, b| a.as_ref().ok() < b.as_ref().ok());
        merged.try_for_each(|entry| visit(entry.map_err(no_room)?))
    }

    fn spill(&mut self) -> io::Result<()> {
        let file = self.file.take().map_or_else(tempfile::tempfile, Ok)?;
        let mut writer = BufWriter::with_capacity(READ_BYTES, &*self.file.insert(file));
        let start = self.runs.last().map_or(0, |run| run.end);
        self.runs.push(start..start + (self.entries.len() * ENTRY_BYTES) as u64);
        self.entries.sort_unstable();
        for entry in self.entries.drain(..) {
            writer.write_all(entry.map(u64::to_ne_bytes).as_flattened())?;
        }
        writer.flush()
    }
}

/// The entries in this part of the file.
fn read(file: &File, run: Range<u64>) -> impl Iterator<Item = io::Result<Entry>> {
    let block = move |at: u64| {
        let mut bytes = vec![0; READ_BYTES.min((run.end - at) as usize)];
        file.read_exact_at(&mut bytes, at)?;
        let (entries, _) = bytes.as_chunks().0.as_chunks();
        Ok(entries.iter().map(|words| words.map(u64::from_ne_bytes)).collect_vec())
    };
    run.step_by(READ_BYTES).map(block).flatten_ok()
}

fn no_room(error: io::Error) -> Error {
    Error::Failed(format!(
        "cannot use a temporary file in {}: {error}; set TMPDIR to a folder with 150 bytes free for each event",
        std::env::temp_dir().display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sorts_in_memory_and_across_runs() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in [0, 1, 1499, 1500, 3000, 7777] {
            let mut entries: Vec<Entry> =
                (0..count).map(|_| std::array::from_fn(|_| random.u64(..9))).collect();
            let (mut sorter, mut sorted) = (Sorter { run_entries: 1500, ..Sorter::default() }, Vec::new());
            entries.iter().for_each(|entry| sorter.push(*entry).unwrap());
            let visit = |entry| {
                sorted.push(entry);
                Ok(())
            };
            sorter.drain(visit).unwrap();
            entries.sort_unstable();
            assert_eq!(sorted, entries);
        }
    }
}

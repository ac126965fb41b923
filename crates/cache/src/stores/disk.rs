//! Entries as files in one folder, which several processes may use at once. They are spread over 256 subfolders by
//! their names, so that removing those with a long prefix lists only one.
//!
//! Readers take no lock: an entry appears by a rename. Writers lock the ledger, a file that holds the folder's size, so
//! that keeping the budget needs no scan until something has to go. A writer books its bytes before it writes them, so
//! a crash can only leave the ledger too high, and the next scan corrects it.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, thread};

use super::recent_uses::{self, later_use};
use super::{NameFilter, Store, has_prefix};
use crate::lock;

const FOLDER: &str = "kv";
const LEDGER: &str = "rekindle.ledger";
/// Only the holder of the lock writes here, so what a killed process left is simply overwritten.
const INCOMING: &str = "rekindle.incoming";
const EXTENSION: &str = "rkv";
/// The digits of a name that are its subfolder. Those before them are the same in all of a model's entries.
const SUBFOLDER: Range<usize> = 16..18;
const LARGEST_DEFAULT: u64 = 16 << 30;
/// A writer that is suspended while it holds the lock must not hang the others.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

pub struct DiskStore {
    folder: PathBuf,
    budget: u64,
    budget_was_set: bool,
    last_seen: AtomicU64,
    /// The use of the last entry for which nothing older was left to remove. The later pages of a text that exceeds the
    /// budget count as older still, and are turned away without a scan each.
    outbid: Mutex<Option<SystemTime>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub entries: usize,
    pub bytes: u64,
}

struct Entry {
    last_used: SystemTime,
    bytes: u64,
    path: PathBuf,
}

/// The space that a file takes, in whole blocks.
fn footprint(length: u64) -> u64 {
    length.next_multiple_of(4096)
}

/// A file that is not there is no failure.
fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

impl DiskStore {
    /// A store under `directory`, which is made at the first write. The default `budget` is a tenth of the space that
    /// the store has on its file system, and at most 16 GiB. If another process has set a larger one, it is that,
    /// so that a passing command does not empty a server's cache.
    pub fn new(directory: &Path, budget: Option<u64>) -> Self {
        let folder = directory.join(FOLDER);
        let ledger = File::open(folder.join(LEDGER)).map(Ledger);
        let [used, set] = [Line::Used, Line::Budget]
            .map(|line| ledger.as_ref().ok().and_then(|ledger| ledger.read(line)).unwrap_or(0));
        let budget_was_set = budget.is_some();
        let budget = budget.unwrap_or_else(|| {
            let absolute = std::path::absolute(&folder).unwrap_or_default();
            let free = absolute.ancestors().find_map(|path| fs4::available_space(path).ok()).unwrap_or(0);
            LARGEST_DEFAULT.min(free.saturating_add(used) / 10).max(set)
        });
        Self { folder, budget, budget_was_set, last_seen: used.into(), outbid: Mutex::default() }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// Counts what is there now.
    pub fn usage(&self) -> io::Result<DiskUsage> {
        let entries = self.scan(&[""].into(), &|_| true)?;
        Ok(DiskUsage { entries: entries.len(), bytes: entries.iter().map(|entry| entry.bytes).sum() })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(&name[SUBFOLDER]).join(name).with_extension(EXTENSION)
    }

    /// The entries whose names start with one of the `prefixes` and pass `filter`.
    fn scan(&self, prefixes: &BTreeSet<&str>, filter: NameFilter) -> io::Result<Vec<Entry>> {
        let subfolders: Option<BTreeSet<PathBuf>> =
            prefixes.iter().map(|prefix| Some(self.folder.join(prefix.get(SUBFOLDER)?))).collect();
        // The folder itself holds the entries of version 0.1.0, which count against the budget until they are evicted.
        let all = || (0..=u8::MAX).map(|number| self.folder.join(format!("{number:02x}"))).chain([self.folder.clone()]);
        let mut entries = Vec::new();
        for folder in subfolders.unwrap_or_else(|| all().collect()) {
            for file in if_present(fs::read_dir(folder))?.into_iter().flatten() {
                let (path, file) = file.map(|file| (file.path(), file))?;
                let name = path.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default();
                let is_wanted =
                    path.extension() == Some(EXTENSION.as_ref()) && has_prefix(name, prefixes) && filter(name);
                if is_wanted && let Some(file) = if_present(file.metadata())?.filter(|file| file.is_file()) {
                    entries.push(Entry { last_used: file.modified()?, bytes: footprint(file.len()), path });
                }
            }
        }
        Ok(entries)
    }

    fn lock_ledger(&self) -> io::Result<Ledger> {
        create_private_folder(&self.folder)?;
        let (file, start) = (private_file().open(self.folder.join(LEDGER))?, Instant::now());
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Ledger(file)),
                Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_TIMEOUT => {
                    thread::sleep(Duration::from_millis(1))
                }
                Err(TryLockError::WouldBlock) => return Err(io::Error::other("another process keeps it locked")),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    /// Scans, and if `needed` more bytes do not fit, removes entries last used before `than`, oldest first. It frees a
    /// tenth of the budget more, so that scans are rare. Returns the bytes that remain.
    fn make_room(&self, needed: u64, than: SystemTime) -> io::Result<u64> {
        self.write_uses();
        let mut entries = self.scan(&[""].into(), &|_| true)?;
        let mut used: u64 = entries.iter().map(|entry| entry.bytes).sum();
        if used + needed > self.budget {
            entries.sort_unstable_by_key(|entry| entry.last_used);
            // A clock that was set back must not make entries immortal.
            let future = SystemTime::now();
            for entry in entries.iter().filter(|entry| entry.last_used < than || entry.last_used > future) {
                if used + needed <= self.budget - self.budget / 10 {
                    break;
                }
                if_present(fs::remove_file(&entry.path))?;
                used -= entry.bytes;
            }
        }
        Ok(used)
    }

    /// A verdict from before the clock was set back does not count.
    fn is_outbid(&self, last_used: SystemTime) -> bool {
        lock(&self.outbid).is_some_and(|outbid| (last_used..=SystemTime::now()).contains(&outbid))
    }

    /// Books the removal of so many `bytes`. A ledger that cannot be right is counted anew.
    fn book_removal(&self, ledger: &Ledger, bytes: u64) -> io::Result<()> {
        match ledger.read(Line::Used).and_then(|used| used.checked_sub(bytes)) {
            Some(used) => self.book(ledger, used),
            None => self.book(ledger, self.usage()?.bytes),
        }
    }

    fn book(&self, ledger: &Ledger, used: u64) -> io::Result<()> {
        self.last_seen.store(used, Relaxed);
        if self.budget_was_set {
            ledger.write(Line::Budget, self.budget)?;
        }
        ledger.write(Line::Used, used)
    }
}

/// Holds numbers, each with its complement as a check.
struct Ledger(File);

/// Where a number stands in the ledger.
#[derive(Clone, Copy)]
enum Line {
    Used = 0,
    /// The one that a process last wrote under, if it was not the default.
    Budget = 16,
}

impl Ledger {
    fn write(&self, line: Line, number: u64) -> io::Result<()> {
        self.0.write_all_at(&[number.to_le_bytes(), (!number).to_le_bytes()].concat(), line as u64)
    }

    fn read(&self, line: Line) -> Option<u64> {
        let mut words = [[0; 8]; 2];
        self.0.read_exact_at(words.as_flattened_mut(), line as u64).ok()?;
        let [number, check] = words.map(u64::from_le_bytes);
        (number == !check).then_some(number)
    }
}

impl Store for DiskStore {
    fn get(&self, name: &str, into: &mut [u8]) -> io::Result<Option<usize>> {
        let Some(mut file) = if_present(File::open(self.path(name)))? else { return Ok(None) };
        let length = file.metadata()?.len() as usize;
        if length == into.len() {
            file.read_exact(into)?;
        }
        Ok(Some(length))
    }

    fn put(&self, name: &str, bytes: &[u8], last_used: SystemTime) -> io::Result<()> {
        let (path, needed) = (self.path(name), footprint(bytes.len() as u64));
        if needed > self.budget {
            return Err(io::Error::other(format!(
                "its {} bytes hold no page; free some space, or raise --cache-disk",
                self.budget
            )));
        }
        let ledger = self.lock_ledger()?;
        let used = match ledger.read(Line::Used) {
            Some(used) if used <= self.budget - needed => used,
            Some(_) if self.is_outbid(last_used) => return Ok(()),
            _ => self.make_room(needed, last_used)?,
        };
        if used + needed > self.budget {
            // Everything that is left is worth more than this entry.
            *lock(&self.outbid) = Some(last_used);
            return self.book(&ledger, used);
        }
        self.book(&ledger, used + needed)?;
        let old = if_present(fs::metadata(&path))?;
        let replaced = old.as_ref().map_or(0, |file| footprint(file.len()));
        let last_used = old.map_or(last_used, |file| later_use(&file, last_used));
        let incoming = self.folder.join(INCOMING);
        let written = private_file().truncate(true).open(&incoming).and_then(|mut file| {
            file.write_all(bytes)?;
            file.set_modified(last_used)?;
            create_private_folder(&self.folder.join(&name[SUBFOLDER]))?;
            fs::rename(&incoming, &path)
        });
        if written.is_err() {
            let _ = fs::remove_file(&incoming);
        }
        let freed = if written.is_ok() { replaced } else { needed };
        written.and(self.book(&ledger, (used + needed).saturating_sub(freed)))
    }

    fn remove_matching(&self, prefixes: &BTreeSet<&str>, filter: NameFilter) -> io::Result<usize> {
        if prefixes.is_empty() || !self.folder.exists() {
            return Ok(0);
        }
        let (ledger, entries) = (self.lock_ledger()?, self.scan(prefixes, filter)?);
        for path in entries.iter().map(|entry| &entry.path).chain([&self.folder.join(INCOMING)]) {
            if_present(fs::remove_file(path))?;
        }
        if prefixes.contains("") {
            self.book(&ledger, self.usage()?.bytes)?;
        } else {
            self.book_removal(&ledger, entries.iter().map(|entry| entry.bytes).sum())?;
        }
        Ok(entries.len())
    }

    fn touch(&self, name: &str, last_used: SystemTime) {
        recent_uses::record(self.path(name), last_used);
    }

    fn write_uses(&self) {
        recent_uses::write_under(&self.folder);
    }

    fn fill(&self) -> Option<(u64, u64)> {
        Some((self.last_seen.load(Relaxed), self.budget))
    }
}

impl fmt::Display for DiskStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.folder.display().fmt(f)
    }
}

//! One model's folder in the Hugging Face cache, with the layout and the locks of Python's `huggingface_hub`.
//!
//! `blobs/ETAG` holds a file's content, and `snapshots/COMMIT/NAME` links to it. `refs/main` names a commit, and
//! `.no_exist/COMMIT/NAME` records that the commit has no such file. Rekindle's own records are in `.rekindle`,
//! which Python's cache scan passes over.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::etag;

/// Cached files up to this size are hashed whenever they are used. That covers tokenizers and any error page.
const MAX_CHECKED_BYTES: u64 = 64 << 20;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// The list of a commit's files that `huggingface_hub` keeps.
#[derive(Deserialize)]
struct Tree {
    files: BTreeMap<String, IgnoredAny>,
}

impl Cache {
    pub fn new(model: &str) -> Self {
        let (root, name) = (super::environment::cache_folder(), format!("models--{}", model.replace('/', "--")));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn main_commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_plain_name(commit))
    }

    /// Leaves a commit that is already recorded, whose files another process may be relying on.
    pub fn record_main_commit(&self, commit: &str) -> io::Result<()> {
        match self.main_commit() {
            Some(_) => Ok(()),
            None => write_atomically(&self.folder.join("refs/main"), commit.as_bytes()),
        }
    }

    /// Where the file is, or will be.
    pub fn path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// The commit's cached files.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let root = self.path(commit, "");
        let (mut folders, mut files) = (vec![root.clone()], Vec::new());
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let path = entry.path();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(path);
                } else if path.is_file() {
                    files.extend(path.strip_prefix(&root).ok().and_then(Path::to_str).map(str::to_owned));
                }
            }
        }
        files
    }

    pub fn is_known_missing(&self, commit: &str, file: &str) -> bool {
        self.missing_marker(commit, file).is_file()
            || self.listing(commit).is_some_and(|files| !files.iter().any(|listed| listed == file))
    }

    pub fn record_missing(&self, commit: &str, file: &str) -> io::Result<()> {
        write_atomically(&self.missing_marker(commit, file), b"")?;
        self.record_main_commit(commit)
    }

    /// All the files that the commit has on the Hub, if Rekindle or `huggingface_hub` has listed them.
    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        let tree = || read_json::<Tree>(&self.folder.join("trees").join(format!("{commit}.json")));
        read_json(&self.own_listing(commit)).or_else(|| Some(tree()?.files.into_keys().collect()))
    }

    /// It is kept apart from `trees`, whose entries need each file's size and hashes.
    pub fn record_listing(&self, commit: &str, files: &[String]) -> io::Result<()> {
        write_atomically(&self.own_listing(commit), &serde_json::to_vec(files)?)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Where a blob lies until it is complete and checked.
    pub fn partial_blob(&self, etag: &str) -> PathBuf {
        self.blob(&format!("{etag}.incomplete"))
    }

    /// Locks a blob until the result is dropped. Calls `on_wait` if another download holds the lock, and waits.
    pub fn lock(&self, etag: &str, on_wait: impl Fn()) -> io::Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        loop {
            let file = open_for_writing(&path)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    on_wait();
                    file.lock()?;
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // Python may delete a lock file as it releases it, and a lock on a deleted file excludes nobody.
            let locked = file.metadata()?.ino();
            if fs::metadata(&path).is_ok_and(|current| current.ino() == locked) {
                return Ok(file);
            }
        }
    }

    /// Gives a blob its name in the commit's snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let path = self.path(commit, file);
        let depth = Path::new(file).components().count() + 1;
        let target = PathBuf::from(format!("{}blobs/{etag}", "../".repeat(depth)));
        if fs::read_link(&path).ok().as_ref() != Some(&target) {
            create_parent(&path)?;
            if path.symlink_metadata().is_ok() {
                fs::remove_file(&path)?;
            }
            symlink(target, &path)?;
        }
        self.record_main_commit(commit)
    }

    /// Whether a small file in a snapshot differs from the hash that its blob is named by, and from what the server
    /// was seen to send for it.
    pub fn is_suspect(&self, path: &Path) -> bool {
        let is_small = fs::metadata(path).is_ok_and(|metadata| metadata.len() <= MAX_CHECKED_BYTES);
        let blob = fs::read_link(path).ok();
        let etag = blob.as_deref().and_then(Path::file_name).and_then(|name| name.to_str());
        is_small
            && etag.is_some_and(|etag| matches!(etag::matches(path, etag), Ok(false)))
            && !self.served_marker(path).is_ok_and(|marker| marker.is_file())
    }

    /// Records that the server sends the content of this file in a snapshot, although its ETag is no known hash of it.
    pub fn record_served(&self, path: &Path) -> io::Result<()> {
        write_atomically(&self.served_marker(path)?, b"")
    }

    /// Moves a blob with the wrong content, which may be a user's edit, out of the way. Returns where it is now.
    pub fn set_aside(&self, blob: &Path, file: &str) -> io::Result<PathBuf> {
        let kept = self.folder.join(".rekindle/replaced").join(&etag::sha256(blob)?[..16]).join(file);
        create_parent(&kept)?;
        fs::rename(blob, &kept).map(|()| kept)
    }

    fn served_marker(&self, path: &Path) -> io::Result<PathBuf> {
        let name = path.strip_prefix(self.folder.join("snapshots")).expect("the path is inside a snapshot");
        Ok(self.folder.join(".rekindle/served").join(etag::sha256(path)?).join(name))
    }

    fn missing_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    fn own_listing(&self, commit: &str) -> PathBuf {
        self.folder.join(".rekindle").join(format!("{commit}.json"))
    }
}

/// Whether a commit or an ETag, which comes from a server, is safe as the name of a file.
pub fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first| first != '.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+=:".contains(c))
}

/// Keeps what the file holds.
pub fn open_for_writing(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options().write(true).create(true).truncate(false).open(path)
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().expect("the path is inside the cache");
    fs::create_dir_all(parent).map(|()| parent)
}

fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    // Users may share a cache, so the umask decides who can read the file.
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(create_parent(path)?)?;
    file.write_all(content)?;
    file.persist(path)?;
    Ok(())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

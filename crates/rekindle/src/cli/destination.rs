//! Where `-o` sends a command's result. A file that is there already is replaced only by a complete one.

use std::fs::{self, File, Metadata, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{io, iter};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

use super::input::is_dash;
use super::overwrite::{FileId, Inputs, stream_metadata};
use super::stdio;

/// The most symbolic links that Linux follows.
const MAX_LINKS: usize = 40;

pub enum Destination {
    Stdout,
    /// A file that the caller holds open, such as `/dev/fd/3` or standard error. It is added to, never replaced.
    Descriptor(PathBuf),
    Path(PathBuf),
}

impl Destination {
    /// Makes every check that needs no result, so that a wrong path costs neither an input nor a long run.
    pub fn checked(path: &Path, inputs: &Inputs) -> Result<Self> {
        if is_dash(path) {
            inputs.protect(&[])?;
            return Ok(Self::Stdout);
        }
        inputs.protect(&[path.to_owned()])?;
        let name = path.display();
        let links = link_chain(path).with_context(|| cannot_write(path))?;
        let folder = folder_of(links.last().expect("the chain starts with the path"));
        let writable = match fs::metadata(path) {
            Ok(existing) if is_behind(io::stdout(), &existing) => return Ok(Self::Stdout),
            Ok(existing)
                if is_behind(io::stderr(), &existing)
                    || (existing.is_file() && links.iter().any(|link| is_descriptor(link))) =>
            {
                open_descriptor(path).with_context(|| cannot_write(path))?;
                return Ok(Self::Descriptor(path.to_owned()));
            }
            Ok(existing) if existing.is_dir() => bail!("{name} is a folder, not an ordinary file; give -o a file name"),
            Ok(existing) if !existing.is_file() => Ok(()),
            Ok(_) => File::options().append(true).open(path).and_then(|_| Replacement::of(path)).map(drop),
            Err(_) if path.to_string_lossy().ends_with('/') => bail!("{name} names a folder; give -o a file name"),
            Err(_) if !folder.is_dir() => bail!("cannot write {name}: there is no folder {}", folder.display()),
            Err(_) => Replacement::of(path).map(drop),
        };
        writable.with_context(|| cannot_write(path))?;
        Ok(Self::Path(path.to_owned()))
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self, Self::Stdout)
    }

    /// Writes a result that is of use only as a whole.
    pub fn save(&self, bytes: &[u8]) -> Result<()> {
        let (path, saved) = match self {
            Self::Stdout => return stdio::print(bytes),
            Self::Descriptor(path) => {
                (path, open_descriptor(path).and_then(|mut file| stdio::write_whole(&mut file, bytes)))
            }
            Self::Path(path) if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) => {
                (path, fs::write(path, bytes))
            }
            Self::Path(path) => {
                let replaced = Replacement::of(path).and_then(|mut replacement| {
                    replacement.write(bytes)?;
                    replacement.commit()
                });
                (path, replaced)
            }
        };
        saved.with_context(|| cannot_write(path))
    }

    /// Starts a result whose rows are each of use, and are kept if the run ends early.
    pub fn open_rows(&self) -> Result<RowSink> {
        let (path, sink) = match self {
            Self::Stdout => return Ok(RowSink::Stdout),
            Self::Descriptor(path) => (path, open_descriptor(path).map(|file| RowSink::Direct(file, path.clone()))),
            Self::Path(path) if fs::metadata(path).is_ok_and(|existing| existing.is_file() && existing.len() > 0) => {
                (path, Replacement::of(path).map(RowSink::Replacing))
            }
            Self::Path(path) => (path, File::create(path).map(|file| RowSink::Direct(file, path.clone()))),
        };
        sink.with_context(|| cannot_write(path))
    }
}

pub enum RowSink {
    Stdout,
    /// A new or empty file, a descriptor, a pipe or a device, where there is nothing to lose.
    Direct(File, PathBuf),
    Replacing(Replacement),
}

impl RowSink {
    /// A file gets all of `row` or none of it.
    pub fn write(&mut self, row: &[u8]) -> Result<()> {
        match self {
            Self::Stdout => stdio::print(row),
            Self::Direct(file, path) => stdio::write_whole(file, row).with_context(|| cannot_write(path)),
            Self::Replacing(replacement) => {
                replacement.write(row).with_context(|| cannot_write(&replacement.target))?;
                replacement.partial.disable_cleanup(true);
                Ok(())
            }
        }
    }

    /// Says where the rows are if they do not reach their destination, once there are any.
    pub fn whereabouts(&self) -> Option<String> {
        let Self::Replacing(Replacement { partial, target }) = self else { return None };
        Some(format!("{} is unchanged, and the finished rows are in {}", target.display(), partial.path().display()))
    }

    pub fn finish(self) -> Result<()> {
        match self {
            Self::Stdout => Ok(()),
            // A network file system may report a full disk only now.
            Self::Direct(file, path) if file.metadata()?.is_file() => {
                file.sync_all().with_context(|| cannot_write(&path))
            }
            Self::Direct(..) => Ok(()),
            Self::Replacing(replacement) => {
                let failure = cannot_write(&replacement.target);
                replacement.commit().context(failure)
            }
        }
    }
}

/// A file named `TARGET.XXXXXX.partial`, which takes its target's place in one step. Until then, dropping removes it.
pub struct Replacement {
    partial: NamedTempFile,
    target: PathBuf,
}

impl Replacement {
    /// As with a write in place, a symbolic link is followed and the earlier file's permissions stay.
    fn of(path: &Path) -> io::Result<Self> {
        let target = link_chain(path)?.pop().expect("the chain starts with the path");
        let earlier = fs::metadata(&target).ok().map(|earlier| earlier.permissions());
        // Shortened so that the partial file's name is never too long where the target's is not.
        let prefix = format!("{:.50}.", target.file_name().unwrap_or_default().to_string_lossy());
        let partial = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(".partial")
            .permissions(earlier.clone().unwrap_or(Permissions::from_mode(0o666)))
            .tempfile_in(folder_of(&target))?;
        if let Some(permissions) = earlier {
            // This restores what the umask took. A file system without permissions may refuse it.
            let _ = partial.as_file().set_permissions(permissions);
        }
        Ok(Self { partial, target })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        stdio::write_whole(self.partial.as_file_mut(), bytes)
    }

    fn commit(self) -> io::Result<()> {
        self.partial.as_file().sync_all()?;
        self.partial.persist(&self.target)?;
        Ok(())
    }
}

/// Whether `file` is the file, the pipe or the socket that a standard stream goes to.
fn is_behind(stream: impl AsFd, file: &Metadata) -> bool {
    let is_same = stream_metadata(stream).is_some_and(|stream| FileId::of(&stream) == FileId::of(file));
    is_same && !file.file_type().is_char_device()
}

/// `path`, and each path that its symbolic links lead to in turn. Unlike with `canonicalize`, the last need not exist.
fn link_chain(path: &Path) -> io::Result<Vec<PathBuf>> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = Vec::from_iter(iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS + 2));
    if chain.len() > MAX_LINKS + 1 { Err(io::Error::from_raw_os_error(libc::ELOOP)) } else { Ok(chain) }
}

/// Whether the path is an entry of `/dev/fd`, which on Linux leads to `/proc/PID/fd`.
fn is_descriptor(path: &Path) -> bool {
    fs::canonicalize(folder_of(path))
        .is_ok_and(|folder| folder.ends_with("fd") && (folder.starts_with("/proc") || folder.starts_with("/dev")))
}

fn open_descriptor(path: &Path) -> io::Result<File> {
    // Opened anew, the file would have a second offset, and messages would be written over the result.
    if is_behind(io::stderr(), &fs::metadata(path)?) {
        stdio::as_file(io::stderr())
    } else {
        File::options().append(true).open(path)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

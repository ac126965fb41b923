//! Where `-o` sends a command's result. A file that is there already is replaced only by a complete one.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

use super::input::is_dash;
use super::overwrite::{FileId, Inputs, stream_metadata};
use super::stdio;

pub enum Destination {
    Stdout,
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
        let writable = match fs::metadata(path) {
            Ok(existing) if is_stdout(&existing) => return Ok(Self::Stdout),
            Ok(existing) if existing.is_dir() => bail!("{name} is a folder, not an ordinary file; give -o a file name"),
            Ok(existing) if !existing.is_file() => Ok(()),
            Ok(_) => File::options().append(true).open(path).and_then(|_| Replacement::of(path)).map(drop),
            Err(_) if path.to_string_lossy().ends_with('/') => bail!("{name} names a folder; give -o a file name"),
            Err(_) if !folder_of(path).is_dir() => {
                bail!("cannot write {name}: there is no folder {}", folder_of(path).display())
            }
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
        let Self::Path(path) = self else { return stdio::print(bytes) };
        let saved = if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            fs::write(path, bytes)
        } else {
            Replacement::of(path).and_then(|mut replacement| {
                replacement.write(bytes)?;
                replacement.commit()
            })
        };
        saved.with_context(|| cannot_write(path))
    }

    /// Starts a result whose rows are each of use, and are kept if the run ends early.
    pub fn open_rows(&self) -> Result<RowSink> {
        let Self::Path(path) = self else { return Ok(RowSink::Stdout) };
        let sink = if fs::metadata(path).is_ok_and(|existing| existing.is_file() && existing.len() > 0) {
            Replacement::of(path).map(RowSink::Replacing)
        } else {
            File::create(path).map(|file| RowSink::Direct(file, path.clone()))
        };
        sink.with_context(|| cannot_write(path))
    }
}

pub enum RowSink {
    Stdout,
    /// A new or empty file, a pipe or a device, where there is nothing to lose.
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
        let target = if path.is_symlink() { fs::canonicalize(path)? } else { path.to_owned() };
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

/// Whether a path such as `/dev/stdout` leads to the file or the pipe that standard output goes to.
fn is_stdout(file: &Metadata) -> bool {
    let is_same = stream_metadata(io::stdout()).is_some_and(|stdout| FileId::of(&stdout) == FileId::of(file));
    is_same && !file.file_type().is_char_device()
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

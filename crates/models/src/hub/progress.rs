//! How a download reports its progress.

/// Hears of each file as it is downloaded, and nothing of files that are cached.
pub trait DownloadProgress: Send + Sync {
    /// `done` of the file's `total` bytes have arrived.
    fn update(&self, file: &str, done: u64, total: u64);
}

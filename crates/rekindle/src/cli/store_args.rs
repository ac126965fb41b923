//! The options for the cache tiers that outlive a process.

use std::ffi::OsStr;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::builder::TypedValueParser;
use clap::error::ErrorKind;
use clap::{Arg, Command};
use rekindle_engine::{RemoteUrl, TierOptions};

use super::values;

#[derive(clap::Args)]
#[command(next_help_heading = "Cache")]
pub struct StoreArgs {
    /// Disk space for the KV cache; 0 turns it off [default: 16GiB, or a tenth of the free space if less]
    #[arg(long, env = "REKINDLE_CACHE_DISK", value_name = "SIZE", value_parser = values::size)]
    cache_disk: Option<ByteSize>,
    /// The disk cache's folder [default: rekindle in the user's cache folder]
    #[arg(long, env = "REKINDLE_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// A store that machines share: redis://HOST[:PORT][/DB], rediss://… or s3://BUCKET[/PREFIX]
    #[arg(long, env = "REKINDLE_CACHE_REMOTE", hide_env_values = true, value_name = "URL", value_parser = SecretUrl)]
    cache_remote: Option<RemoteUrl>,
}

impl StoreArgs {
    pub fn options(&self) -> TierOptions {
        let standard = TierOptions::standard();
        TierOptions {
            disk_bytes: self.cache_disk.map(|size| size.as_u64()),
            directory: self.cache_dir.clone().or(standard.directory),
            remote: self.cache_remote.clone(),
            ..standard
        }
    }
}

/// Refuses a URL without quoting it, as clap's own parsers would, since it may hold a password.
#[derive(Clone)]
struct SecretUrl;

impl TypedValueParser for SecretUrl {
    type Value = RemoteUrl;

    fn parse_ref(&self, command: &Command, _: Option<&Arg>, value: &OsStr) -> Result<RemoteUrl, clap::Error> {
        let refuse = |reason| command.clone().error(ErrorKind::ValueValidation, format!("--cache-remote: {reason}"));
        value.to_string_lossy().parse::<RemoteUrl>().map_err(refuse)
    }
}

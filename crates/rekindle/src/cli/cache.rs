//! `rekindle cache`

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Subcommand;
use rekindle_cache::{DiskStore, Store, TierOptions};
use serde_json::{Value, json};

use super::stdio;
use super::store_args::StoreArgs;

/// Look at or empty the KV cache on disk
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  rekindle cache info\n  rekindle cache clear")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Say where the cache is and how much it holds
    #[command(after_help = "Example:\n  rekindle cache info --json")]
    Info(StoreArgs),
    /// Remove the cached KV of every model, and the text of converted files. Other files are left alone
    #[command(after_help = "Example:\n  rekindle cache clear --remote --cache-remote redis://cache:6379")]
    Clear {
        /// Empty the remote store too, for every machine that shares it
        #[arg(long, requires = "cache_remote")]
        remote: bool,
        #[command(flatten)]
        stores: StoreArgs,
    },
}

pub fn run(args: Args) -> Result<()> {
    let (object, text) = match args.action {
        Action::Info(stores) => info(&stores.options())?,
        Action::Clear { remote, stores } => clear(&stores.options(), remote)?,
    };
    stdio::print(if args.json { object.to_string() } else { text } + "\n")
}

fn disk(options: &TierOptions) -> Result<DiskStore> {
    options.disk().context("this user has no cache folder; give --cache-dir")
}

fn info(options: &TierOptions) -> Result<(Value, String)> {
    let disk = disk(options)?;
    let usage = disk.usage().with_context(|| format!("cannot read {disk}"))?;
    let remote = options.remote.as_ref().map(ToString::to_string);
    let (used, budget) = (ByteSize(usage.bytes), ByteSize(disk.budget()));
    let text = format!(
        "folder  {disk}\nused    {used} of {budget}, in {} entries\nremote  {}",
        usage.entries,
        remote.as_deref().unwrap_or("none")
    );
    let object = json!({
        "directory": disk.to_string(),
        "entries": usage.entries,
        "bytes": usage.bytes,
        "budget_bytes": disk.budget(),
        "remote": remote,
    });
    Ok((object, text))
}

fn clear(options: &TierOptions, remote: bool) -> Result<(Value, String)> {
    let disk = disk(options)?;
    let failed = || format!("cannot clear {disk}");
    let bytes = disk.usage().with_context(failed)?.bytes;
    let entries = disk.clear("").with_context(failed)?;
    let mut text = format!("Removed {entries} entries, {}, from {disk}", ByteSize(bytes));
    let mut object = json!({ "directory": disk.to_string(), "entries": entries, "bytes": bytes });
    if remote && let Some(store) = options.remote()? {
        let entries = store.clear("").with_context(|| format!("cannot clear {store}"))?;
        text += &format!("\nRemoved {entries} entries from {store}");
        object["remote_entries"] = entries.into();
    }
    Ok((object, text))
}

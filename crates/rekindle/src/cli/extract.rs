//! `rekindle extract`

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::encoding::EncodingArgs;
use super::overwrite::Inputs;
use super::{documents, output, stdio};

/// Print the text that a model reads of files and folders
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rekindle extract lease.pdf")]
pub struct Args {
    /// A file or a folder, or - for standard input
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Print one JSON object a section, with its place and its text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    encoding: EncodingArgs,
}

pub fn run(args: Args) -> Result<()> {
    Inputs::default().and(&args.paths).protect(&[])?;
    let files = documents::read(&args.paths, args.encoding, None, usize::MAX)?.into_files()?.collection;
    if !args.json {
        return output::print_text(files.whole_text().trim_end().to_owned() + "\n");
    }
    files.section_ids().try_for_each(|section| stdio::print(format!("{}\n", json!(files.cite(section)))))
}

//! `rekindle inspect`

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use rekindle_engine::KvFormat;
use rekindle_handoff::{Description, KvHeader, SourceKind};
use serde_json::Value;

use super::overwrite::Inputs;
use super::{input, stdio};
use crate::ContextFile;

/// Say what a context file holds, and check that it is whole
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rekindle inspect report.ctx")]
pub struct Args {
    /// A context file, or - for standard input
    file: PathBuf,
    /// Describe the file in JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    Inputs::default().and([&args.file]).protect(&[])?;
    print(&input::read_context(&args.file)?, args.json)
}

pub fn print(file: &ContextFile, json: bool) -> Result<()> {
    let description = file.0.describe();
    if json {
        return stdio::print(serde_json::to_string(&description)? + "\n");
    }
    let mut lines = lines(&description)?;
    if let Some(files) = file.0.files()? {
        let how = if description.source == SourceKind::Sections { "searched for each question" } else { "read whole" };
        let (count, size) = (files.files().len(), ByteSize(files.text_bytes() as u64));
        lines.push(("Files", format!("{count}, with {size} of text, {how}")));
    }
    lines.iter().try_for_each(|(name, value)| stdio::print(format!("{name:<10}{value}\n")))
}

fn lines(description: &Description) -> Result<Vec<(&'static str, String)>> {
    let Description { version, bytes, recipe, lossless, has_text, kv, .. } = description;
    let Value::Object(fields) = serde_json::to_value(recipe)? else { unreachable!("a recipe is an object") };
    let option = |(name, value): (String, Value)| match (name.replace('_', "-"), value) {
        (name, _) if name == "quantizer" => None,
        (name, Value::Bool(_)) => Some(format!("--{name}")),
        (name, Value::String(word)) if name != "question" => Some(format!("--{name} {word}")),
        (name, Value::String(text)) => Some(format!("--{name} {text:?}")),
        (name, number) => Some(format!("--{name} {number}")),
    };
    let mut lines = vec![
        ("File", format!("{}, format version {version}, checksum right", ByteSize(*bytes as u64))),
        ("Recipe", fields.into_iter().filter_map(option).collect::<Vec<_>>().join(" ")),
        ("Answers", if *lossless { "as from the whole text" } else { "may differ from the whole text's" }.to_owned()),
        ("Text", if *has_text { "included, so any model can use the file" } else { "left out" }.to_owned()),
    ];
    lines.extend(kv.iter().flat_map(|kv| kv_lines(kv, *bytes)));
    Ok(lines)
}

fn kv_lines(kv: &KvHeader, file_bytes: usize) -> Vec<(&'static str, String)> {
    let (tokens, kept, ratio) = (kv.tokens(), 100.0 * kv.kept_share(), kv.whole_bytes() as f64 / file_bytes as f64);
    let whole = ByteSize(kv.whole_bytes() as u64);
    let mut lines = vec![
        ("Model", format!("{}, weights {:.16}", kv.model.escape_debug(), kv.fingerprint.escape_debug().to_string())),
        ("KV", format!("{tokens} tokens, {kept:.0}% kept; the whole cache is {whole}, {ratio:.1} times this file")),
    ];
    if kv.cache_format != KvFormat::Full {
        lines.push(("Rounding", format!("packed with --kv {}, without which its KV does not serve", kv.cache_format)));
    }
    if let Some(state) = &kv.state {
        let size = ByteSize(kv.state_bytes() as u64);
        lines.push((
            "State",
            format!("{size} for {} recurrent layers, which --keep and --bits leave whole", state.layers),
        ));
    }
    lines
}

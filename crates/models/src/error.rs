//! What finding, loading and prompting a model can fail with. Each message is complete in one line.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is no folder {0:?}, nor such a GGUF file; give one, or a Hugging Face name of the form owner/name or owner/name:Q4_K_M"
    )]
    NoFolder(String),
    #[error(
        "{0} is neither a folder here nor a model on Hugging Face; check the spelling, or set HF_TOKEN if it is private"
    )]
    UnknownModel(String),
    #[error("access to {0} is restricted; ask for it on its Hugging Face page, then set HF_TOKEN to your token")]
    Gated(String),
    #[error("{file} of {model} is not in the Hugging Face cache; unset HF_HUB_OFFLINE to download it")]
    Offline { model: String, file: String },
    #[error("{} does not match its hash; unset HF_HUB_OFFLINE to download it again", .0.display())]
    CorruptOffline(PathBuf),
    #[error("could not download {file} of {model}: {cause}; check the network and free disk space, then try again")]
    Download { model: String, file: String, cause: String },
    #[error(
        "{model} has no {file}; use a complete checkpoint in Hugging Face's safetensors format, or name a GGUF file by its path or as in owner/name:Q4_K_M"
    )]
    MissingFile { model: String, file: String },
    #[error("{model} has no single GGUF file for {tag:?}: {way_out}")]
    NoGguf { model: String, tag: String, way_out: String },
    #[error("could not read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    /// A file of the checkpoint cannot be what its name says.
    #[error("{} is damaged: {problem}; correct it, or delete the model and download it again", path.display())]
    Damaged { path: PathBuf, problem: String },
    #[error("{} changed while it was being read; wait until it is complete, then try again", .0.display())]
    Changed(PathBuf),
    /// The files are each sound, but do not belong together.
    #[error("{model} does not match its config.json: {problem}; take all its files from one revision of one model")]
    Mismatched { model: String, problem: String },
    #[error("the drafter {drafter} does not fit {target}: {problem}; use a drafter that was trained for this model")]
    Misfit { drafter: String, target: String, problem: String },
    #[error("{0} has no multi-token head among its tensors; use --draft suffix, or a Qwen3.5 checkpoint that has one")]
    NoMtpHead(String),
    #[error("{what} is not supported; use {instead}")]
    Unsupported { what: String, instead: &'static str },
    #[error("could not tokenize the text: {0}")]
    Tokenize(String),
    /// The template itself cannot be used, whatever the request.
    #[error("the model's chat template cannot be used: {0}; correct it, or use another model")]
    Template(String),
    /// The template called `raise_exception`. The request is at fault.
    #[error("the model's chat template refused the conversation: {0}")]
    TemplateRefused(String),
    /// The template failed on this conversation, as a rule because a field is missing or has another type.
    #[error("the model's chat template could not render the conversation: {0}; check the fields of messages and tools")]
    TemplateFailed(String),
    #[error(transparent)]
    Backend(#[from] rekindle_kernels::Error),
}

impl Error {
    pub(crate) fn read(path: &Path, cause: io::Error) -> Self {
        Self::Read { path: path.to_owned(), cause }
    }

    pub(crate) fn damaged(path: &Path, problem: impl Display) -> Self {
        Self::Damaged { path: path.to_owned(), problem: problem.to_string() }
    }
}

//! llama.cpp's GGUF files, which hold a model's settings, tokenizer, chat template and weights together.

mod file;
mod find;
mod header;
mod locate;
mod mixture;
mod pre_tokenizer;
mod vocabulary;

pub(crate) use file::Gguf;
pub(crate) use find::find;
pub use find::local_path;
pub(crate) use vocabulary::Vocabulary;

//! Files as real programs save them, folders, sections and their search.

mod folders;
mod formats;
mod search;
mod sections;

use rekindle_documents::{Citation, Collection, Extracted, Extractor, TextFile, Unreadable};

const HANDBOOK: &str = include_str!("../../../../examples/handbook.md");

/// scripts/make_document_fixtures.py wrote these.
fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../tests/fixtures/documents/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn extract(name: &str, bytes: &[u8]) -> Result<Extracted, Unreadable> {
    Extractor::default().extract(name, bytes)
}

fn collection(files: &[(&str, &str)]) -> Collection {
    Collection::new(files.iter().map(|(name, text)| TextFile::new(name, text)).collect())
}

fn citations(files: &Collection) -> Vec<Citation> {
    files.section_ids().map(|section| files.cite(section)).collect()
}

/// Without marks and line breaks, which differ between formats.
fn words(text: &str) -> Vec<&str> {
    text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty()).collect()
}

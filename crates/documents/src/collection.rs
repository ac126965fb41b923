//! The files that questions are asked about.

use std::sync::OnceLock;

use crate::search::Index;
use crate::sections::{Section, sections};
use crate::{Citation, SectionId, TextFile, printable};

/// Several files are read whole up to this size, about 7,000 tokens. Beyond it, the first answer would wait minutes for
/// a CPU, and an edit to one file would have all later files read again.
const MAX_JOINED_BYTES: usize = 32 << 10;
/// A section is also found by its titles, its file's name and its table's header. Beyond this, those may be only twice
/// as long as the section, so that the index grows with the text, and not with names times sections.
const MIN_LABEL_BYTES: usize = 64;

/// Whether the model reads all of the files, or only the sections that a search finds for each question.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reading {
    /// One file is read whole if it fits the model's context, and so are several of up to 32 KiB together.
    #[default]
    Auto,
    /// Files that do not fit are refused.
    Whole,
    /// The files are searched, however short they are.
    Sections,
}

/// Its sections and their index are made when they are first needed.
pub struct Collection {
    files: Vec<TextFile>,
    /// Each with the index of its file.
    sections: OnceLock<Vec<(usize, Section)>>,
    index: OnceLock<Index>,
}

impl PartialEq for Collection {
    fn eq(&self, other: &Self) -> bool {
        self.files == other.files
    }
}

impl Collection {
    pub fn new(files: Vec<TextFile>) -> Self {
        Self { files, sections: OnceLock::new(), index: OnceLock::new() }
    }

    pub fn files(&self) -> &[TextFile] {
        &self.files
    }

    pub fn text_bytes(&self) -> usize {
        self.files.iter().map(|file| file.text().len() + file.name.len()).sum()
    }

    /// About the memory that it takes with its index, which this builds.
    pub fn bytes(&self) -> usize {
        self.text_bytes() + size_of_val(self.sections()) + self.index().bytes()
    }

    /// Whether it is searched even for a model that could read it whole.
    pub fn is_always_searched(&self, reading: Reading) -> bool {
        match reading {
            Reading::Auto => self.files.len() > 1 && self.text_bytes() > MAX_JOINED_BYTES,
            Reading::Whole => false,
            Reading::Sections => true,
        }
    }

    /// What a model reads of it whole. For one file, that is just its text.
    pub fn whole_text(&self) -> String {
        let with_name = |file: &TextFile| format!("--- File: {} ---\n\n{}", printable(&file.name), file.text().trim());
        match &self.files[..] {
            [only] => only.text().to_owned(),
            files => Vec::from_iter(files.iter().map(with_name)).join("\n\n"),
        }
    }

    pub fn section_ids(&self) -> impl ExactSizeIterator<Item = SectionId> + use<> {
        (0..self.sections().len()).map(SectionId)
    }

    /// At most `count` sections from all over the chosen files. Of many files, each is a file's first.
    pub(crate) fn sample(&self, count: usize, is_chosen: impl Fn(&TextFile) -> bool) -> Vec<SectionId> {
        let is_chosen = Vec::from_iter(self.files.iter().map(is_chosen));
        let sections = self.sections();
        let starts_file = |&SectionId(id): &SectionId| id == 0 || sections[id - 1].0 != sections[id].0;
        let chosen = self.section_ids().filter(|&SectionId(id)| is_chosen[sections[id].0]);
        let (firsts, others): (Vec<_>, Vec<_>) = chosen.partition(starts_file);
        let spread = |ids: Vec<SectionId>, most: usize| {
            let count = most.min(ids.len());
            (0..count).map(move |at| ids[at * ids.len() / count])
        };
        let left = count.saturating_sub(firsts.len());
        let mut sample = Vec::from_iter(spread(firsts, count).chain(spread(others, left)));
        sample.sort_unstable();
        sample
    }

    /// What a model reads of a section. Its origin comes last, so that its text keeps its KV if the file is renamed.
    pub fn passage(&self, id: SectionId) -> String {
        let (header, body) = self.header_and_body(id);
        format!("{header}{body}\n\n(From {})", self.origin(id))
    }

    /// A section's file and the titles above it, as in `lease.pdf > Terms > Notice`.
    pub fn origin(&self, id: SectionId) -> String {
        let (file, _) = self.section(id);
        printable(&Vec::from_iter([file.name.as_str()].into_iter().chain(self.titles(id))).join(" > "))
    }

    pub fn cite(&self, id: SectionId) -> Citation {
        let ((file, section), (header, body)) = (self.section(id), self.header_and_body(id));
        let lines = || [section.first_line, section.first_line + body.matches('\n').count()];
        Citation {
            path: file.path.clone(),
            page: section.page,
            lines: section.page.is_none().then(lines),
            heading: self.titles(id).next_back().map(str::to_owned),
            text: format!("{header}{body}"),
        }
    }

    /// The header is that of the table which the section starts in, and else empty.
    pub(crate) fn header_and_body(&self, id: SectionId) -> (&str, &str) {
        let (file, Section { range, table_header, .. }) = self.section(id);
        (&file.text()[table_header.clone().unwrap_or_default()], &file.text()[range.clone()])
    }

    pub(crate) fn index(&self) -> &Index {
        let texts = |id| {
            let (name, (header, body)) = (&self.section(id).0.name, self.header_and_body(id));
            let mut bytes_left = MIN_LABEL_BYTES + 2 * body.len();
            let labels = self.titles(id).rev().chain([name.as_str(), header]).map(move |label| {
                let end = &label[label.ceil_char_boundary(label.len().saturating_sub(bytes_left))..];
                bytes_left -= end.len();
                end
            });
            [body].into_iter().chain(labels)
        };
        self.index.get_or_init(|| Index::new(self.sections().len(), texts))
    }

    fn titles(&self, id: SectionId) -> impl DoubleEndedIterator<Item = &str> {
        let (file, section) = self.section(id);
        let is_mark = |character: char| character.is_whitespace() || character == '*';
        section.titles.iter().map(move |title| file.text()[title.clone()].trim_matches(is_mark))
    }

    fn section(&self, SectionId(id): SectionId) -> (&TextFile, &Section) {
        let (file, section) = &self.sections()[id];
        (&self.files[*file], section)
    }

    fn sections(&self) -> &[(usize, Section)] {
        let of_file = |(index, file)| sections(file).into_iter().map(move |section| (index, section));
        self.sections.get_or_init(|| self.files.iter().enumerate().flat_map(of_file).collect())
    }
}

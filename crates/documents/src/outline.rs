//! The headings and tables of a Markdown text, found in one pass over its lines.

use std::ops::Range;

use crate::TextFile;
use crate::extract::is_prose;
use crate::file::extension;

const MAX_LEVEL: usize = 6;
/// A longer line is a paragraph, whatever marks it.
const MAX_TITLE_BYTES: usize = 200;
/// A header is repeated in each section of its table.
const MAX_HEADER_BYTES: usize = 500;

#[derive(Default)]
pub(crate) struct Outline {
    pub headings: Vec<Heading>,
    pub tables: Vec<Table>,
}

pub(crate) struct Heading {
    /// With its marks.
    pub lines: Range<usize>,
    pub title: Range<usize>,
    pub level: usize,
}

pub(crate) struct Table {
    pub header: Range<usize>,
    pub end: usize,
}

impl Outline {
    pub fn of(file: &TextFile) -> Self {
        let text = file.text();
        let mut outline = Self::default();
        if matches!(&*extension(&file.name), "csv" | "tsv") {
            let header_end = text.find('\n').map_or(0, |end| end + 1);
            outline.add_table(0..header_end, text.len());
        } else if is_prose(&file.name) {
            outline.scan(text);
        }
        outline
    }

    /// The header of the table whose rows `offset` is among.
    pub fn table_header_above(&self, offset: usize) -> Option<Range<usize>> {
        let table = self.tables.get(self.tables.partition_point(|table| table.end <= offset))?;
        (table.header.end <= offset).then(|| table.header.clone())
    }

    fn scan(&mut self, text: &str) {
        let (mut start, mut fence) = (0, None);
        // The lines of the paragraph so far: how many, and where the last one starts.
        let (mut paragraph_lines, mut previous_start) = (0, 0);
        for line in text.split_inclusive('\n') {
            let (end, content) = (start + line.len(), line.trim());
            let consists_of = |marks: &[char]| content.len() >= 3 && content.trim_matches(marks).is_empty();
            let hashes = line.len() - line.trim_start_matches('#').len();
            let mut is_paragraph = false;
            if let Some(mark) = ["```", "~~~"].into_iter().find(|mark| content.starts_with(mark)) {
                fence = if fence == Some(mark) { None } else { fence.or(Some(mark)) };
            } else if fence.is_some() {
            } else if (1..=MAX_LEVEL).contains(&hashes) && line[hashes..].starts_with(' ') {
                self.add_heading(start..end, start + hashes..end, hashes);
            } else if paragraph_lines == 0 && is_bold_title(line.trim_end()) {
                self.add_heading(start..end, start + 2..start + content.len() - 2, MAX_LEVEL + 1);
            } else if paragraph_lines == 1 && (consists_of(&['=']) || consists_of(&['-'])) {
                let level = if content.starts_with('=') { 1 } else { 2 };
                self.add_heading(previous_start..end, previous_start..start, level);
            } else if paragraph_lines > 0
                && content.starts_with('|')
                && consists_of(&['|', '-', ':', ' '])
                && content.contains('-')
            {
                self.add_table(previous_start..end, end);
            } else if let Some(table) =
                self.tables.last_mut().filter(|table| table.end == start && content.starts_with('|'))
            {
                table.end = end;
            } else {
                is_paragraph = !content.is_empty();
            }
            paragraph_lines = if is_paragraph { paragraph_lines + 1 } else { 0 };
            (previous_start, start) = (start, end);
        }
    }

    fn add_heading(&mut self, lines: Range<usize>, title: Range<usize>, level: usize) {
        if title.len() <= MAX_TITLE_BYTES {
            self.headings.push(Heading { lines, title, level });
        }
    }

    fn add_table(&mut self, header: Range<usize>, end: usize) {
        if header.len() <= MAX_HEADER_BYTES {
            self.tables.push(Table { header, end });
        }
    }
}

/// People often make a heading by hand, as a bold line that is no sentence.
fn is_bold_title(line: &str) -> bool {
    let title = line.strip_prefix("**").and_then(|rest| rest.strip_suffix("**"));
    title.is_some_and(|title| !title.contains('*') && title.ends_with(|last| !matches!(last, '.' | '!' | ',')))
}

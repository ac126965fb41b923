//! Cuts a file into sections: at its headings and pages, and between paragraphs where that leaves too much.

use std::ops::Range;

use crate::TextFile;
use crate::outline::{Heading, Outline};
use crate::splitting::{is_wrapped, sentence_starts, split};

/// About 350 tokens of English, which two CPU cores read in 2 s with the default model.
const MAX_SECTION_BYTES: usize = 1500;
/// The most of a page's last sentence that the next page repeats.
const MAX_OVERLAP_BYTES: usize = 400;
/// A section this short says little without what follows, and a file of them would have a huge index.
const MIN_SECTION_BYTES: usize = 40;

#[derive(Debug, Clone)]
pub(crate) struct Section {
    pub range: Range<usize>,
    pub page: Option<usize>,
    /// From 1. It is of no use for a section with a page.
    pub first_line: usize,
    /// The titles that it stands under, from the top level down.
    pub titles: Box<[Range<usize>]>,
    /// Of the table that it starts in.
    pub table_header: Option<Range<usize>>,
}

pub(crate) fn sections(file: &TextFile) -> Vec<Section> {
    let (text, outline) = (file.text(), Outline::of(file));
    let (mut sections, mut headings, mut trail) =
        (Vec::new(), outline.headings.iter().peekable(), Vec::<&Heading>::new());
    let (mut first_line, mut counted_to) = (1, 0);
    for block in blocks(file, &outline) {
        let mut pieces = Vec::new();
        split(text, block, MAX_SECTION_BYTES, &mut pieces);
        for piece in pieces {
            while let Some(heading) = headings.next_if(|heading| heading.lines.start < piece.end) {
                trail.retain(|above| above.level < heading.level);
                trail.push(heading);
            }
            let Some(mut range) = without_blank_lines(text, piece) else { continue };
            first_line += text[counted_to..range.start].matches('\n').count();
            counted_to = range.start;
            let page = file.page_at(range.start);
            if let Ok(index @ 1..) = file.page_starts().binary_search(&range.start) {
                range.start = start_of_sentence(text, file.page_starts()[index - 1], range.start);
            }
            let titles = trail.iter().map(|heading| heading.title.clone()).collect();
            let table_header = outline.table_header_above(range.start);
            sections.push(Section { range, page, first_line, titles, table_header });
        }
    }
    sections
}

/// The ranges between the starts of pages and of headings. A heading with nothing under it stays with the next.
fn blocks(file: &TextFile, outline: &Outline) -> Vec<Range<usize>> {
    let (text, mut cuts) = (file.text(), file.page_starts().to_vec());
    let (mut last_cut, mut body_start) = (0, 0);
    for Heading { lines, .. } in &outline.headings {
        let has_body = !text[body_start..lines.start].trim().is_empty();
        if has_body && lines.start - last_cut >= MIN_SECTION_BYTES {
            cuts.push(lines.start);
            last_cut = lines.start;
        }
        body_start = lines.end;
    }
    cuts.extend([0, text.len()]);
    cuts.sort_unstable();
    cuts.dedup();
    cuts.array_windows().map(|&[start, end]| start..end).collect()
}

/// The first line keeps its indentation. `None` if all is blank.
fn without_blank_lines(text: &str, range: Range<usize>) -> Option<Range<usize>> {
    let content = text[range.clone()].trim_end();
    let first = content.find(|character: char| !character.is_whitespace())?;
    Some(range.start + content[..first].rfind('\n').map_or(0, |end| end + 1)..range.start + content.len())
}

/// Goes back from a page's start to that of the sentence which runs over from the page before, if one does.
fn start_of_sentence(text: &str, previous_start: usize, page_start: usize) -> usize {
    if !is_wrapped(text, page_start) {
        return page_start;
    }
    let earliest = text.ceil_char_boundary(page_start.saturating_sub(MAX_OVERLAP_BYTES)).max(previous_start);
    earliest + sentence_starts(&text[earliest..page_start]).last().unwrap_or_default()
}

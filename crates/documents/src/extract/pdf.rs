//! A PDF's text, page by page.

use std::sync::LazyLock;

use pdf_inspector::{OCR_REASON_SUSPECTED_GARBLED_TEXT, PdfError};
use regex::Regex;

use super::convert::{Converted, damaged};
use crate::Unreadable;

/// Larger than any page, in points.
const WHOLE_PAGE: [f32; 4] = [-1e5, -1e5, 1e5, 1e5];
/// An image with fewer letters on it is a scan with a scanner's stamp or a page number.
const STAMP_LETTERS: usize = 40;
const MAX_LISTED_PAGES: usize = 12;

pub(super) fn to_pages(bytes: &[u8]) -> Result<Converted, Unreadable> {
    let analyzed = pdf_inspector::extract_pages_markdown_mem(bytes, None).map_err(cause)?.pages;
    if analyzed.is_empty() {
        return Err(damaged("it has no pages"));
    }
    let mut pages = Vec::from_iter(analyzed.iter().map(|page| with_short_headings(&page.markdown)));

    // The library gives no Markdown for a page that an image covers, although a letterhead or a scan that went through
    // OCR has all of its text. That text can be had without its layout.
    let withheld = analyzed.iter().filter(|page| page.needs_ocr).map(|page| (page.page, vec![WHOLE_PAGE]));
    let withheld = Vec::from_iter(withheld);
    let (mut scanned, mut garbled) = (Vec::new(), Vec::new());
    if !withheld.is_empty() {
        for mut page in pdf_inspector::extract_text_in_regions_mem(bytes, &withheld).map_err(cause)? {
            let (index, region) = (page.page as usize, page.regions.remove(0));
            let reasons = [&analyzed[index].ocr_reason, &region.ocr_reason].map(Option::as_deref);
            if reasons.contains(&Some(OCR_REASON_SUSPECTED_GARBLED_TEXT)) {
                garbled.push(index + 1);
                continue;
            }
            let text = without_placeholders(&region.text);
            let letters = text.chars().filter(|letter| letter.is_alphanumeric()).count();
            let is_image = reasons[0].is_some() || text != region.text;
            if is_image && letters < STAMP_LETTERS {
                scanned.push(index + 1);
            }
            pages[index] = text;
        }
    }

    let is_read = |(number, text): (usize, &String)| !text.trim().is_empty() && scanned.binary_search(&number).is_err();
    if !(1..).zip(&pages).any(is_read) {
        return Err(match (scanned.is_empty(), garbled.is_empty()) {
            (false, _) => Unreadable::Scanned,
            (true, false) => Unreadable::Garbled,
            (true, true) => Unreadable::Empty,
        });
    }
    let gaps = [(scanned, "scanned images"), (garbled, "fonts without letter codes")];
    let gaps = gaps.iter().filter(|(numbers, _)| !numbers.is_empty());
    let gaps = Vec::from_iter(gaps.map(|(numbers, what)| format!("{what} on {}", page_list(numbers))));
    let warning = (!gaps.is_empty()).then(|| format!("has {}, whose text is not read", gaps.join(", and ")));
    Ok(Converted::Pages { pages, warning })
}

/// The library takes no line of up to three letters, such as "Fee", for a heading, and runs it into the text in bold.
/// It gets the level of the page's last heading.
fn with_short_headings(markdown: &str) -> String {
    static RUN_IN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?:\A|\n\n|([.!?]) )\*\*(\p{Lu}\p{L}{1,2})\*\* (\p{Lu})").expect("the pattern is valid")
    });
    let heading = markdown.lines().rfind(|line| line.starts_with('#'));
    let level = heading.map_or(2, |heading| heading.len() - heading.trim_start_matches('#').len());
    RUN_IN.replace_all(markdown, format!("$1\n\n{} $2\n\n$3", "#".repeat(level.min(6)))).into_owned()
}

/// The library writes `[Image: NAME]` where an image is.
fn without_placeholders(text: &str) -> String {
    static PLACEHOLDER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\[Image: [^\]]*\]").expect("the pattern is valid"));
    PLACEHOLDER.replace_all(text, "").into_owned()
}

fn page_list(numbers: &[usize]) -> String {
    let listed = Vec::from_iter(numbers.iter().take(MAX_LISTED_PAGES).map(usize::to_string)).join(", ");
    match numbers.len() {
        1 => format!("page {listed}"),
        ..=MAX_LISTED_PAGES => format!("pages {listed}"),
        count => format!("pages {listed} and {} more", count - MAX_LISTED_PAGES),
    }
}

fn cause(error: PdfError) -> Unreadable {
    match error {
        PdfError::Encrypted => Unreadable::Encrypted,
        other => damaged(other),
    }
}

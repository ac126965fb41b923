use std::io::{self, Read};
use std::sync::Arc;

use rekindle_cache::DiskStore;
use rekindle_documents::{Collection, Extractor, Unreadable};

use crate::{HANDBOOK, citations, extract, fixture, words};

fn text_of(name: &str) -> String {
    extract(name, &fixture(name)).unwrap().file.text().to_owned()
}

#[test]
fn every_format_has_the_words_of_the_text_that_was_saved() {
    let formats = ["pdf", "docx", "odt", "rtf", "html"].map(|extension| format!("handbook.{extension}"));
    for name in formats.iter().map(String::as_str).chain(["handbook-chromium.pdf", "read-only.pdf"]) {
        assert_eq!(words(&text_of(name)), words(HANDBOOK), "{name}");
    }
    // A book starts with a title of its own, and the slides have none.
    let from_first_heading = words(&HANDBOOK[HANDBOOK.find("## ").unwrap()..]);
    for name in ["handbook.epub", "handbook.pptx"] {
        assert!(words(&text_of(name)).ends_with(&from_first_heading), "{name}: {}", text_of(name));
    }
}

#[test]
fn the_content_tells_the_format_whatever_the_name() {
    for (fixture_name, name) in [("handbook.pdf", "download"), ("handbook.docx", "a.txt"), ("handbook.rtf", "a.doc")] {
        assert_eq!(extract(name, &fixture(fixture_name)).unwrap().file.text(), text_of(fixture_name));
    }
    assert_eq!(extract("PAGE.HTM", &fixture("handbook.html")).unwrap().file.text(), text_of("handbook.html"));
    let template = "<html><script>let retries = 3</script></html>";
    assert_eq!(extract("page.vue", template.as_bytes()).unwrap().file.text(), template);
}

#[test]
fn a_pdfs_sections_know_their_pages_and_a_word_files_their_headings() {
    for (name, page) in
        [("handbook.pdf", Some(2)), ("handbook-chromium.pdf", Some(2)), ("handbook.docx", None), ("handbook.rtf", None)]
    {
        let sections = citations(&Collection::new(vec![extract(name, &fixture(name)).unwrap().file]));
        let pay = sections.iter().find(|section| section.text.contains("25th")).unwrap();
        assert_eq!((pay.page, pay.heading.as_deref()), (page, Some("Pay")), "{name}");
        assert_eq!(pay.lines.is_none(), page.is_some());
    }
}

#[test]
fn columns_tables_ligatures_and_other_scripts_are_read() {
    let text = text_of("offices.pdf");
    let flat = words(&text).join(" ");
    let place = |phrase: &str| flat.find(phrase).unwrap_or_else(|| panic!("{phrase} is not in {text}"));
    let in_order = ["first office has five floors and an efficient workflow", "Ms Griffin", "second office", "at noon"];
    assert!(in_order.map(place).is_sorted(), "{text}");
    for phrase in ["Kraków 112 2021", "Московский офис открыт", "γραφείο της Αθήνας", "東京の事務所", "המשרד בחיפה"]
    {
        place(phrase);
    }
    assert!(text_of("offices.xlsx").contains("| Oslo | 112 | 2021-11-15"), "{}", text_of("offices.xlsx"));
}

#[test]
fn a_page_is_read_in_the_encoding_that_it_declares() {
    let page = b"<html><head><meta content='text/html; charset=windows-1252'></head><p>Caf\xE9 &amp; \x80 5</p>";
    assert_eq!(extract("word.htm", page).unwrap().file.text(), "Café & € 5");
}

#[test]
fn signs_that_markdown_would_escape_stay_as_they_are() {
    let text = r"AT&T pays $5 to a_b for 3*4 [x] in C:\dir";
    let page = format!(r"<html><p>{text}</p><pre>a\*b</pre>");
    assert_eq!(extract("a.html", page.as_bytes()).unwrap().file.text(), format!("{text}\n\n```\na\\*b\n```"));
    let rich_text = format!(r"{{\rtf1 {}}}", text.replace('\\', r"\\"));
    assert_eq!(extract("a.rtf", rich_text.as_bytes()).unwrap().file.text().trim(), text);
}

#[test]
fn text_over_an_image_is_read_and_a_bare_image_is_named() {
    for name in ["searchable-scan.pdf", "letterhead.pdf"] {
        let extracted = extract(name, &fixture(name)).unwrap();
        assert!(extracted.file.text().starts_with("The locker on floor 1 opens with the code 1471."), "{extracted:?}");
        assert_eq!(extracted.warning, None);
    }
    let partly = extract("partly.pdf", &fixture("partly-scanned.pdf")).unwrap();
    assert_eq!(partly.warning.unwrap(), "has scanned images on page 2, whose text is not read");
    let pages = citations(&Collection::new(vec![partly.file])).into_iter().map(|section| section.page.unwrap());
    assert_eq!(Vec::from_iter(pages), [1, 4]);
}

#[test]
fn a_file_without_text_has_its_cause() {
    let cause = |name: &str, bytes: &[u8]| extract(name, bytes).unwrap_err();
    assert_eq!(cause("a.pdf", &fixture("scanned.pdf")), Unreadable::Scanned);
    assert_eq!(cause("a.pdf", &fixture("encrypted.pdf")), Unreadable::Encrypted);
    assert_eq!(cause("a.docx", &fixture("encrypted.docx")), Unreadable::Encrypted);
    assert_eq!(cause("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"), Unreadable::Binary);
    assert_eq!(cause("a.txt", b"One\nCaf\xE9"), Unreadable::Encoding { encoding: "UTF-8".to_owned(), line: 2 });
    for (name, bytes) in [("a.pdf", &b""[..]), ("a.txt", b" \n"), ("a.html", b"<script>draw()</script>")] {
        assert_eq!(cause(name, bytes), Unreadable::Empty);
    }
    for name in ["handbook.pdf", "handbook.docx", "handbook.odt", "handbook.epub", "offices.xlsx"] {
        assert!(matches!(cause(name, &fixture(name)[..300]), Unreadable::Damaged(_)), "{name}");
        assert!(matches!(cause(name, b"<html>404 Not Found</html>"), Unreadable::Damaged(_)), "{name}");
    }
}

#[test]
fn an_endless_file_is_refused_at_its_limit() {
    let endless = |start: &'static [u8]| Extractor::default().extract("a", start.chain(io::repeat(b'a'))).unwrap_err();
    assert_eq!(endless(b"%PDF-"), Unreadable::TooLarge);
    assert_eq!(endless(b""), Unreadable::TooMuchText);
}

#[test]
fn a_file_is_converted_once_and_a_damaged_entry_is_a_miss() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Some(Arc::new(DiskStore::new(folder.path(), Some(1 << 30))));
    let converting = Extractor { cache, ..Extractor::default() };
    let unable = Extractor { worker: Some(folder.path().join("no-such-program")), ..converting.clone() };
    let pdf = fixture("handbook.pdf");
    assert!(matches!(unable.extract("a.pdf", &pdf[..]), Err(Unreadable::Io(_))));
    let file = converting.extract("a.pdf", &pdf[..]).unwrap().file;
    assert_eq!(unable.extract("a.pdf", &pdf[..]).unwrap().file, file);

    let entries = ignore::Walk::new(folder.path()).flatten().map(ignore::DirEntry::into_path);
    let entry = entries.into_iter().find(|path| path.extension() == Some("rkv".as_ref())).unwrap();
    std::fs::write(&entry, String::from_utf8_lossy(&std::fs::read(&entry).unwrap()).replace("27", "28")).unwrap();
    assert_eq!(converting.extract("a.pdf", &pdf[..]).unwrap().file, file);
}

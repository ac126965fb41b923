use std::collections::HashSet;

use rekindle_documents::{Collection, TextFile};

use crate::{HANDBOOK, citations, collection};

fn sentence(random: &mut fastrand::Rng) -> String {
    let words =
        (0..random.usize(4..30)).map(|_| String::from_iter((0..random.usize(2..9)).map(|_| random.lowercase())));
    format!("The {}.", Vec::from_iter(words).join(" "))
}

fn passages(text: &str) -> HashSet<String> {
    let files = collection(&[("a.txt", text)]);
    files.section_ids().map(|section| files.passage(section)).collect()
}

#[test]
fn a_text_is_cut_at_its_headings() {
    let files = collection(&[("handbook.md", HANDBOOK)]);
    let sections = citations(&files);
    let headings = HANDBOOK.lines().filter_map(|line| Some(line.strip_prefix('#')?.trim_matches(['#', ' '])));
    assert!(sections.iter().map(|section| section.heading.as_deref().unwrap()).eq(headings));
    assert_eq!(sections[2].to_string(), "handbook.md, lines 10-13 (Leave)");
    assert_eq!(files.origin(files.section_ids().nth(2).unwrap()), "handbook.md > Employee handbook > Leave");
}

#[test]
fn a_comment_in_code_is_no_heading() {
    let code = "import time, and much else besides that\n\n# Try three times\nretries = 3\n";
    for (name, text) in [("a.py", code.to_owned()), ("a.md", format!("```\n{code}```\n"))] {
        let sections = citations(&collection(&[(name, &text)]));
        assert_eq!((sections.len(), &sections[0].heading), (1, &None), "{name}");
    }
}

#[test]
fn sections_are_short_and_have_all_of_any_text_at_its_lines() {
    let pieces = ["\n", "\n\n", " ", "\n# Title\n", "\n===\n", "\n```\n", "é", "東京。", "word", ". A", "👩‍👩‍👧", "\u{A0}"];
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let some = Vec::from_iter(pieces.into_iter().filter(|_| random.bool()).chain(["x"]));
        let text = String::from_iter((0..random.usize(1..4000)).map(|_| *random.choice(&some).unwrap()));
        let (sections, lines) = (citations(&collection(&[("a.md", &text)])), Vec::from_iter(text.split('\n')));
        let joined = String::from_iter(sections.iter().flat_map(|section| section.text.split_whitespace()));
        assert_eq!(joined, String::from_iter(text.split_whitespace()), "{seed}");
        for section in sections {
            let [first, last] = section.lines.unwrap();
            assert!(section.text.len() <= 1500 && lines[first - 1..last].join("\n").contains(&section.text), "{seed}");
        }
    }
}

#[test]
fn an_edit_changes_only_the_sections_next_to_it() {
    let mut changed = Vec::new();
    for (seed, separator) in (0..100).zip([" ", "\n", "\n\n"].into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut sentences = Vec::from_iter((0..1000).map(|_| sentence(&mut random)));
        let before = passages(&sentences.join(separator));
        sentences.insert(random.usize(..1000), sentence(&mut random));
        assert!(before.len() > 80);
        changed.push(passages(&sentences.join(separator)).difference(&before).count());
    }
    changed.sort_unstable();
    assert!(changed[0] == 1 && changed[89] <= 3 && changed[99] <= 12, "{changed:?}");
}

#[test]
fn every_section_of_a_table_has_its_header() {
    let rows = |mark: &str| String::from_iter((0..500).map(|row| format!("{mark}Office {row}{mark}{row}{mark}\n")));
    let tables = [("a.csv", ",City,Desks,\n", rows(",")), ("a.xlsx", "|City|Desks|\n|---|---|\n", rows("|"))];
    for (name, header, rows) in tables {
        let sections = citations(&collection(&[(name, &format!("{header}{rows}"))]));
        let bodies = sections.iter().map(|section| section.text.strip_prefix(header).unwrap());
        assert!(sections.len() > 5 && bodies.flat_map(str::lines).eq(rows.lines()), "{name}");
    }
}

#[test]
fn a_sentence_that_runs_over_a_page_is_whole_on_the_next() {
    let pages = ["Rent is due monthly. The notice period is", "three months. Pets are allowed.", "", "Signed."];
    let sections = citations(&Collection::new(vec![TextFile::with_pages("lease.pdf", &pages.map(String::from))]));
    assert_eq!(sections[1].text, "The notice period is\n\nthree months. Pets are allowed.");
    assert!(sections.iter().map(|section| section.page.unwrap()).eq([1, 2, 4]));
}

#[test]
fn a_name_cannot_break_a_line_or_steer_a_terminal() {
    let files = collection(&[("a\n\u{1b}[2J.txt", "One."), ("b.txt", "Two.")]);
    assert_eq!(citations(&files)[0].to_string(), "a\u{FFFD}\u{FFFD}[2J.txt, line 1");
    assert!(files.whole_text().starts_with("--- File: a\u{FFFD}\u{FFFD}[2J.txt ---\n\nOne."));
}

use rekindle_documents::{Collection, Query, TextFile, bm25};

use crate::{HANDBOOK, collection};

fn found(files: &Collection, question: &str, earlier: &[&str]) -> Vec<String> {
    let query = Query::new(question, &Vec::from_iter(earlier.iter().map(|&text| text.to_owned())));
    let place = |section| files.origin(section).rsplit(" > ").next().unwrap().to_owned();
    files.search(&query, 3).into_iter().map(|hit| place(hit.section)).collect()
}

#[test]
fn a_score_is_okapi_bm25() {
    // ln(1 + 8.5 / 2.5) * 3 * 2.2 / (3 + 1.2 * (0.25 + 0.75 * 2))
    assert!((bm25::score(bm25::idf(10, 2), 3.0, 20.0, 10.0) - 1.917_37).abs() < 1e-4);
}

#[test]
fn a_word_is_found_whatever_its_case_accents_and_ending() {
    let files = collection(&[
        ("handbook.md", HANDBOOK),
        ("a", "The café in Kraków has a \u{FB01}replace."),
        ("b", "Московский офис открыт с девяти часов."),
        ("c", "東京の事務所は駅の近くにあります。"),
        ("Reykjavik", "Call IT."),
    ]);
    let cases = [
        ("WHEN IS MY SALARY REVIEWED?", "Pay"),
        ("krakow", "a"),
        ("Are there fireplaces?", "a"),
        ("Что в московском?", "b"),
        ("事務所はどこですか", "c"),
        ("What about Reykjavík?", "Reykjavik"),
        ("Who is IT?", "Reykjavik"),
    ];
    for (question, place) in cases {
        assert_eq!(found(&files, question, &[])[0], place, "{question}");
    }
    assert!(found(&files, "What is the capital of Peru?", &[]).is_empty());
}

#[test]
fn a_follow_up_stays_with_its_topic_and_a_new_question_leaves_it() {
    let files = collection(&[("handbook.md", HANDBOOK)]);
    let earlier = ["How much leave do I get?\nYou get 27 days of paid leave."];
    for question in ["What number did you just say?", "Who approves it?", "Why?", "Thanks!"] {
        assert_eq!(found(&files, question, &earlier)[0], "Leave", "{question}");
    }
    assert_eq!(found(&files, "When are salaries paid?", &earlier)[0], "Pay");
    assert!(found(&files, "What is the capital of Peru?", &earlier).is_empty());
}

#[test]
fn only_a_question_that_points_back_is_a_follow_up() {
    let is_follow_up = |question| Query::new(question, &["When is rent due?\nMonthly.".to_owned()]).is_follow_up();
    assert!(["When does it end?", "What did you say?", "And the deposit?"].into_iter().all(is_follow_up));
    let new =
        ["Is it allowed to keep pets?", "What does the lease say about parking?", "Does this document name pets?"];
    assert!(!new.into_iter().any(is_follow_up));
}

#[test]
fn a_question_after_a_long_paste_is_searched_for() {
    let question = format!("{}\nWhen are salaries reviewed?", "Dear Sam, lovely weather. ".repeat(1000));
    assert_eq!(found(&collection(&[("handbook.md", HANDBOOK)]), &question, &[]), ["Pay"]);
}

#[test]
fn a_summary_is_of_all_files_or_of_those_that_it_names() {
    let files = collection(&[("handbook.md", HANDBOOK), ("flat/lease.pdf", "The rent is 900.")]);
    let summarized = |question| {
        let sample = files.overview(&Query::new(question, &["When is rent due?\nMonthly.".to_owned()]), 2)?;
        Some(Vec::from_iter(sample.into_iter().map(|section| files.cite(section).path)).join(" "))
    };
    for question in ["Summarize these documents.", "What are the files about?", "Summarize this contract"] {
        assert_eq!(summarized(question).unwrap(), "handbook.md flat/lease.pdf", "{question}");
    }
    assert_eq!(summarized("Give me a summary of lease.pdf").unwrap(), "flat/lease.pdf");
    assert_eq!(summarized("Summarize the handbook.").unwrap(), "handbook.md handbook.md");
    assert_eq!([summarized("Summarize that."), summarized("Summarize the rules on sickness.")], [None, None]);
}

#[test]
fn a_pasted_text_does_not_drown_its_question() {
    let files = collection(&[("handbook.md", HANDBOOK)]);
    let pasted = &HANDBOOK[HANDBOOK.find("Hand in receipts").unwrap()..];
    let query = Query::new(&format!("{pasted}\nWhen are salaries paid and reviewed, and how long is probation?"), &[]);
    assert_eq!(files.cite(files.search(&query, 1)[0].section).heading.unwrap(), "Pay");
}

#[test]
fn a_section_scores_the_same_wherever_it_stands_among_thousands() {
    let pages = Vec::from_iter((0..5000).map(|page| format!("Parcel {} is late.", 10_000 + page)));
    let files = Collection::new(vec![TextFile::with_pages("log.pdf", &pages)]);
    let best = |page: usize| files.search(&Query::new(&format!("Is parcel {} late?", 10_000 + page), &[]), 1)[0];
    for page in [0, 2047, 2048, 4999] {
        assert_eq!(files.cite(best(page).section).page, Some(page + 1));
        assert_eq!((best(page).score, best(page).coverage), (best(1).score, 1.0));
    }
}

#[test]
fn a_long_name_does_not_multiply_the_index() {
    let name = Vec::from_iter((1000..1800).map(|number| number.to_string())).join(" ");
    let files = Collection::new(vec![TextFile::with_pages(&name, &vec!["x".to_owned(); 10_000])]);
    assert!(files.bytes() < 10_000 * 400, "{}", files.bytes());
}

#[test]
fn a_copy_of_a_text_takes_no_place_among_the_hits() {
    let files = collection(&[("a", "The rent is **900**."), ("b", "The rent is 900"), ("c", "The rent was 850.")]);
    assert_eq!(found(&files, "rent", &[]), ["a", "c"]);
}

#[test]
fn an_answer_from_the_whole_text_cites_the_sections_with_its_words() {
    let files = collection(&[("handbook.md", HANDBOOK)]);
    let cited = |question, answer| {
        let mut headings =
            Vec::from_iter(files.attribute(question, answer).into_iter().map(|it| files.cite(it).heading));
        headings.sort();
        Vec::from_iter(headings.into_iter().flatten())
    };
    assert_eq!(cited("How much holiday?", "You get 27 days each year."), ["Leave"]);
    assert_eq!(cited("Name two limits.", "Hotels: 140 euros a night. Probation: six months."), ["Expenses", "Pay"]);
    assert!(cited("What is the capital of Peru?", "Lima.").is_empty());
}

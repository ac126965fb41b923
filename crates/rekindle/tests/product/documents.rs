//! Commands and the library on users' files and folders. The random model judges no section, so their words decide.

use std::fs;
use std::io::Seek;

use rekindle::{ContextFile, Device, ErrorKind, Files, Generation, Message, Model, Reading};
use serde_json::{Value, json};

use crate::support::{Desk, Outcome, document, fixture, said};

const REPLY: [&str; 4] = ["--json", "--logprobs", "--max-tokens", "6"];
const NOTHING_FOUND: &str = "I found nothing about that in the documents.";
const LEASE: &str = "# Lease\n\n## Rent\n\nThe rent for the flat is 900 euros a month, due on the first.\n\n\
    ## Pets\n\nThe tenant may keep one cat, and no dog of any size.\n";

/// The folder `papers` is too long to be read whole.
fn desk() -> Desk {
    let desk = Desk::new();
    fs::create_dir(desk.path("papers")).unwrap();
    desk.save("papers/lease.md", LEASE);
    desk.save("papers/log.txt", document(1000));
    for name in ["handbook.pdf", "scanned.pdf"] {
        fs::copy(fixture(&format!("documents/{name}")), desk.path(&format!("papers/{name}"))).unwrap();
    }
    desk
}

fn replies(desk: &Desk, arguments: &[&str], input: &str) -> Vec<Value> {
    Outcome::of(&mut desk.command(&[arguments, &REPLY, &["--cache-always-load"]].concat()), input).objects()
}

fn reply(desk: &Desk, arguments: &[&str]) -> Value {
    replies(desk, arguments, "").remove(0)
}

fn tokens_read(reply: &Value) -> u64 {
    reply["prompt_tokens"].as_u64().unwrap() - reply["cached_tokens"].as_u64().unwrap()
}

#[test]
fn an_answer_from_a_folder_names_its_file_and_its_page_or_lines() {
    let desk = desk();
    let answers = replies(&desk, &["ask", "papers", "When are salaries reviewed?", "May I keep a cat?"], "");
    let pay = &answers[0]["sources"][0];
    assert_eq!((&pay["path"], &pay["page"]), (&json!("papers/handbook.pdf"), &json!(2)));
    assert!(pay["text"].as_str().unwrap().contains("reviewed every April"));
    let pets = "## Pets\n\nThe tenant may keep one cat, and no dog of any size.";
    assert_eq!(
        answers[1]["sources"][0],
        json!({"path": "papers/lease.md", "lines": [7, 9], "heading": "Pets", "text": pets})
    );

    let plain = desk.run(&["ask", "papers", "May I keep a cat?", "--max-tokens", "1"]);
    assert!(plain.stdout.ends_with("\n\nSource: papers/lease.md, lines 7-9 (Pets)\n"), "{}", plain.stdout);
    assert!(plain.stderr.starts_with("skipped: papers/scanned.pdf is scanned"), "{}", plain.stderr);
}

#[test]
fn a_question_that_no_section_fits_is_not_answered() {
    let answer = desk().run(&["ask", "papers", "Who conquered Peru?", "--json"]).objects().remove(0);
    assert_eq!((&answer["text"], &answer["sources"]), (&json!(NOTHING_FOUND), &json!([])));
}

#[test]
fn a_section_is_read_once_whatever_the_question_the_process_and_edits_elsewhere() {
    let desk = Desk::new();
    let text =
        |rent: u32| format!("# Rent\n\nThe rent is {rent}, as agreed by both of them.\n\n# Café\n\n{}", document(30));
    let ask =
        |question, more: &[&str]| reply(&desk, &[&["ask", "a.md", question, "--read", "sections"], more].concat());
    desk.save("a.md", text(900));
    let first = ask("When does the café open?", &[]);
    desk.save("a.md", text(950));
    let second = ask("Which line has the café?", &[]);
    assert!(tokens_read(&first) > 600 && tokens_read(&second) < 100, "{first} {second}");
    assert_eq!(said(&second), said(&ask("Which line has the café?", &["--cache-dir", "empty"])));
    assert!(ask("What is the rent?", &[])["sources"][0]["text"].as_str().unwrap().contains("950"));
}

#[test]
fn a_converted_file_that_fits_is_read_whole_as_its_text_is() {
    let desk = Desk::new();
    for name in ["handbook.docx", "handbook.pdf", "handbook.html"] {
        let path = fixture(&format!("documents/{name}"));
        desk.save("document.txt", desk.run(&["extract", &path]).stdout);
        assert_eq!(said(&reply(&desk, &["ask", &path, "Why?"])), said(&reply(&desk, &["ask", "document.txt", "Why?"])));
    }
}

#[test]
fn a_file_beyond_the_context_is_searched_unless_it_must_be_read_whole() {
    let desk = desk();
    let answer = reply(&desk, &["ask", "papers/log.txt", "What does line 777 say?"]);
    let [first, last] = [0, 1].map(|end| answer["sources"][0]["lines"][end].as_u64().unwrap());
    assert!((first..=last).contains(&778), "{answer}");
    desk.run(&["ask", "papers/log.txt", "Why?", "--read", "whole"]).assert_refused(1, &["4096"]);
}

#[test]
fn a_second_path_is_a_source_and_no_question() {
    let desk = Desk::new();
    desk.save("a.txt", "The client talks to the server.");
    desk.save("b.py", "RETRIES = 3");
    desk.save(
        "both.txt",
        "--- File: a.txt ---\n\nThe client talks to the server.\n\n--- File: b.py ---\n\nRETRIES = 3",
    );
    let expected = reply(&desk, &["ask", "both.txt", "How many retries?"]);
    for paths in [&["a.txt", "b.py"][..], &["a.txt", "--source", "b.py"]] {
        let answers = replies(&desk, &[&["ask"], paths, &["How many retries?"]].concat(), "");
        assert_eq!((answers.len(), said(&answers[0])), (1, said(&expected)));
    }
    desk.run(&["ask", "a.txt", "c.py", "How many retries?"]).assert_refused(2, &["c.py", "--source"]);
}

#[test]
fn chat_reads_the_text_that_is_piped_in() {
    let desk = Desk::new();
    desk.save("lease.md", LEASE);
    let piped = replies(&desk, &["chat", "Who is the tenant?"], LEASE).remove(0);
    assert_eq!(said(&piped), said(&reply(&desk, &["ask", "lease.md", "Who is the tenant?"])));

    let alone = reply(&desk, &["chat", "Why?"]);
    assert_eq!(said(&replies(&desk, &["chat", "Why?"], "\n")[0]), said(&alone));
    // As in a shell's `while read` loop.
    let mut half_read = fs::File::open(desk.path("lease.md")).unwrap();
    half_read.seek_relative(8).unwrap();
    let output = desk.command(&[&["chat", "Why?"][..], &REPLY].concat()).stdin(half_read).output().unwrap();
    assert_eq!(said(&serde_json::from_slice(&output.stdout).unwrap()), said(&alone));
}

#[test]
fn a_saved_conversation_goes_on_as_if_it_had_not_stopped() {
    let desk = desk();
    let turns = ["How much is the rent?\n", "When is it due?\n", "May I keep a cat?\n"];
    for documents in [&[][..], &["-d", "papers/lease.md"], &["-d", "papers"]] {
        let unbroken = replies(&desk, &[&["chat"], documents].concat(), &turns.concat());
        let _ = fs::remove_file(desk.path("talk.ctx"));
        replies(&desk, &[&["chat", "--save", "talk.ctx"], documents].concat(), turns[0]);
        for (turn, expected) in turns.iter().zip(&unbroken).skip(1) {
            let resumed = replies(&desk, &["chat", "-d", "talk.ctx", "--save", "talk.ctx"], turn).remove(0);
            assert_eq!(said(&resumed), said(expected), "{documents:?}");
        }
    }
    for other in ["papers/lease.md", "talk.ctx"] {
        desk.run(&["chat", "Hello", "--save", other]).assert_refused(2, &["would be lost"]);
    }
    desk.run(&["pack", "papers/lease.md", "-o", "bare.ctx", "--no-text", "--json"]).objects();
    desk.run(&["chat", "Why?", "-d", "bare.ctx", "--save", "new.ctx"]).assert_refused(1, &["cannot be saved"]);
}

#[test]
fn a_conversation_that_outgrows_the_context_goes_on_by_searching_and_is_saved() {
    let desk = Desk::new();
    desk.save("log.txt", document(120));
    let long_turn = format!("{} What does line 77 say?\n", document(60).replace('\n', " "));
    for system in [&[][..], &["--system", "Be brief."]] {
        let _ = fs::remove_file(desk.path("talk.ctx"));
        let whole = replies(&desk, &[&["chat", "-d", "log.txt", "--save", "talk.ctx"], system].concat(), "Why?\n");
        assert!(whole[0]["prompt_tokens"].as_u64().unwrap() > 2500);
        for turn in [&*long_turn, "What does line 78 say?\n"] {
            let searched = replies(&desk, &["chat", "-d", "talk.ctx", "--save", "talk.ctx"], turn);
            assert!(searched[0]["sources"][0]["lines"].is_array(), "{system:?}");
        }
        assert!(desk.run(&["inspect", "talk.ctx"]).stdout.contains("searched for each question"));
    }
}

#[test]
fn a_packed_folder_answers_without_its_files_and_tells_nothing_of_their_place() {
    let desk = desk();
    let (question, folder) = ("When are salaries reviewed?", desk.path("papers").display().to_string());
    let expected = reply(&desk, &["ask", &folder, question]);
    desk.run(&["pack", &folder, "-o", "papers.ctx", "--json", "--model", "not/needed"]).objects();
    fs::remove_dir_all(folder).unwrap();
    let answer = reply(&desk, &["ask", "papers.ctx", question]);
    assert_eq!(said(&answer), said(&expected));
    assert_eq!((&answer["sources"][0]["path"], &answer["sources"][0]["page"]), (&json!("handbook.pdf"), &json!(2)));
    assert!(desk.run(&["inspect", "papers.ctx"]).stdout.contains("Files     3, with "));
}

#[test]
fn decide_takes_each_file_of_a_folder_as_a_state() {
    let desk = desk();
    fs::remove_file(desk.path("papers/log.txt")).unwrap();
    desk.save("questions.json", r#"{"pets": {"type": "noul", "instructions": "Are pets allowed?"}}"#);
    let rows = desk.run(&["decide", "questions.json", "papers"]).objects();
    assert!(rows.iter().map(|row| &row["path"]).eq(["papers/handbook.pdf", "papers/lease.md"]));
    for row in rows {
        let alone = desk.run(&["decide", "questions.json", row["path"].as_str().unwrap()]).objects();
        assert!(row["answers"].is_object() && row["answers"] == alone[0]["answers"]);
    }
    desk.run(&["decide", "questions.json", "papers", "-o", "papers/lease.md"]).assert_refused(2, &["would be lost"]);
}

#[test]
fn a_file_that_is_named_and_has_no_text_is_refused_with_its_cause() {
    let desk = Desk::new();
    for (name, cause) in [("scanned.pdf", "OCR"), ("encrypted.pdf", "password"), ("encrypted.docx", "password")] {
        desk.run(&["ask", &fixture(&format!("documents/{name}")), "Why?"]).assert_refused(1, &[name, cause]);
    }
    fs::create_dir(desk.path("nothing")).unwrap();
    desk.run(&["ask", "nothing", "Why?"]).assert_refused(1, &["nothing has no file with text"]);
}

#[test]
fn the_library_talks_about_files_and_saves_the_conversation() {
    let desk = desk();
    let model = Model::loader(&fixture("qwen3")).device(Device::Cpu).threads(1).cache_disk(0).load().unwrap();
    let files = Files::read([desk.path("papers")]).unwrap();
    assert!(files.skipped().map(|(path, _)| path.to_owned()).eq([desk.path("papers/scanned.pdf")]));
    let (document, generation) = (model.open(&files).unwrap(), Generation::default().max_tokens(6));
    let turns =
        [Message::user("How much is the rent?"), Message::assistant("900 euros."), Message::user("Is that so?")];
    let answer = document.chat(&turns, &generation).unwrap().wait().unwrap();
    assert!(answer.is_from_sections && answer.sources[0].heading.as_deref() == Some("Rent"));

    let file = ContextFile::read(document.save(&turns[..2]).unwrap().as_bytes()).unwrap();
    let resumed = model.unpack(&file).unwrap().ask("Is that so?", &generation).unwrap().wait().unwrap();
    assert_eq!((resumed.text, resumed.prompt_tokens), (answer.text, answer.prompt_tokens));
    assert!(model.open(&files.reading(Reading::Whole)).is_err());

    let stopped = generation.interrupt(std::sync::Arc::new(true.into()));
    assert_eq!(document.ask("Is a cat allowed?", &stopped).unwrap_err().kind(), ErrorKind::Interrupted);
}

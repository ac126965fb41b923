//! `decide`, `calibrate` and `bench batching`, with tables as people save them and with bad input.

use std::fs;
use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::support::{Desk, Outcome, fixture};

const QUESTIONS: &str = r#"{
    "team": {"type": "choice", "criteria": {"sales": null, "=tech": "bugs"}},
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "mood": {"type": "score", "criteria": ["calm", "angry"]}
}"#;
const CLEAN: &str = "id,text\n1,\"Hello, café\"\n2,\"Two\nlines; \"\"quoted\"\"\"\n3,Plain\n";

fn desk() -> Desk {
    let desk = Desk::new();
    desk.save("questions.json", QUESTIONS);
    desk
}

fn decide(desk: &Desk, file: &str, content: impl AsRef<[u8]>, more: &[&str]) -> Outcome {
    desk.save(file, content);
    desk.run(&[&["decide", "questions.json", file, "-m", &fixture("decision")], more].concat())
}

fn answers(outcome: &Outcome) -> Vec<Value> {
    outcome.objects().into_iter().map(|mut row| row["answers"].take()).collect()
}

#[test]
fn tables_as_people_save_them_give_the_clean_files_result() {
    let desk = desk();
    let semicolons = "id;text\n1;Hello, café\n2;\"Two\nlines; \"\"quoted\"\"\"\n3;Plain";
    let windows = format!("\u{FEFF}{}", CLEAN.replace('\n', "\r\n"));
    let texts = [
        semicolons.to_owned(),
        format!("sep=;\n{semicolons}"),
        "id\ttext\n1\tHello, café\n2\t\"Two\nlines; \"\"quoted\"\"\"\n3\tPlain\n".to_owned(),
        windows.clone(),
        CLEAN.replace('\n', "\r"),
        format!("Tickets of March\n\n{CLEAN}\n\n"),
        format!("Tickets of March,\n,\n{}", CLEAN.replace("3,Plain", ",\n\n3,Plain")),
        "id, text ,\n1,\"Hello, café\",\n2,\"Two\nlines; \"\"quoted\"\"\",\n3, Plain ,\n".to_owned(),
    ];
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved: Vec<Vec<u8>> = texts.into_iter().map(String::into_bytes).chain([utf16]).collect();
    for options in [&["--column", "TEXT"][..], &[]] {
        let expected = decide(&desk, "clean.csv", CLEAN, options).objects();
        assert_eq!(expected[1]["text"], "Two\nlines; \"quoted\"");
        for table in &saved {
            assert_eq!(
                decide(&desk, "saved.CSV", table, options).objects(),
                expected,
                "{}",
                String::from_utf8_lossy(table)
            );
        }
    }
}

#[test]
fn every_kind_of_file_gives_the_same_answers() {
    let desk = desk();
    let expected = answers(&decide(&desk, "a.csv", "id,text\n1,One\n2,Two\n", &["--column=text"]));
    assert!(expected.len() == 2 && expected[0] != expected[1]);
    for (file, content, options) in [
        ("a.txt", "One\r\n\r\nTwo", &[][..]),
        ("a.json", r#"["One", "Two"]"#, &[]),
        ("a.jsonl", "{\"n\": 1, \"Text\": \"One\"}\n\n{\"Text\": \"Two\"}\n", &["--column=text"]),
        ("labelled.csv", "text,Team\nOne,sales\nTwo,sales\n", &[]),
        ("indexed.csv", ",text\n0,One\n1,Two\n", &["--column=text"]),
        ("a.dat", "text\nOne\nTwo\n", &["--input=csv"]),
    ] {
        assert_eq!(answers(&decide(&desk, file, content, options)), expected, "{file}");
    }
    assert_eq!(answers(&decide(&desk, "a.txt", "One\nTwo\n", &["--input=document"])).len(), 1);
    desk.save("questions.json", format!(r#"{{"state": "unused", "questions": {QUESTIONS}}}"#));
    assert_eq!(answers(&decide(&desk, "a.txt", "One\nTwo", &[])), expected);
}

#[test]
fn a_row_of_data_is_never_taken_for_the_header() {
    let (desk, prose) = (desk(), "text\nHallo, mein Geld\nHi, kaputt\nDanke, gut\n");
    for (table, rows) in [("id,text,\n1,a,\n2,b,note\n3,c,\n", 3), (",text\n0,a\n1,text\n2,b\n", 3), (prose, 3)] {
        decide(&desk, "a.csv", table, &[]).assert_refused(1, &["which row is the header", "--column"]);
        assert_eq!(decide(&desk, "a.csv", table, &["--column=text"]).objects().len(), rows, "{table}");
    }
    let stray = decide(&desk, "a.csv", "id,text\n1,\"Help\n2,my 27\" screen\n3,ok\n", &["--column=text"]);
    assert!(stray.status == 1 && stray.stdout.lines().count() == 1 && stray.stderr.contains("line 2: a quotation"));
}

#[test]
fn a_row_is_answered_while_the_input_is_still_open() {
    let desk = desk();
    let mut child = desk.command(&["decide", "questions.json", "-", "--input=txt"]).spawn().unwrap();
    let (mut input, mut output) = (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    for state in ["First", "Second"] {
        writeln!(input, "{state}").unwrap();
        assert_eq!(serde_json::from_str::<Value>(&output.next().unwrap().unwrap()).unwrap()["state"], state);
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn csv_keeps_the_columns_and_holds_no_formula() {
    let desk = desk();
    let table = "@id,text\n-1.5,=1+1\n+2,\" -x\"\n";
    let rows = decide(&desk, "a.csv", table, &["--column=text"]).objects();
    decide(&desk, "a.csv", table, &["--column=text", "-o", "out.csv"]).objects();
    let written = fs::read_to_string(desk.path("out.csv")).unwrap();
    let cells: Vec<Vec<&str>> = written.lines().map(|line| line.split(',').collect()).collect();
    let header =
        "'@id text team.choice team.confidence team.p.sales team.p.=tech urgent.noul mood.score mood.confidence";
    assert_eq!(cells[0].join(" "), format!("{header} mood.p.0 mood.p.1"));
    assert_eq!([&cells[1][..2], &cells[2][..2]], [["-1.5", "'=1+1"], ["+2", "'-x"]]);
    assert!(cells.concat().iter().all(|cell| !cell.starts_with('=')));
    assert_eq!(json!(cells[2][4].parse::<f64>().unwrap()), rows[1]["answers"]["team"]["probabilities"]["sales"]);
}

#[test]
fn a_bad_row_is_reported_with_its_line_and_the_others_are_kept() {
    let desk = desk();
    let start = format!("id,text\r\n1,\"a\r\nb\"\r\n\r\n2,x,y\r\n3,\r\n4,{}\r\n5,c\r\n6,", "word ".repeat(2000));
    let table = [start.as_bytes(), b"caf\xE9\r\n7,\"open\r\n8,d\r\n"].concat();
    let Outcome { status, stdout, stderr } = decide(&desk, "a.csv", table, &["--column=text"]);
    let kept: Vec<Value> =
        stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["id"].take()).collect();
    assert_eq!((status, json!(kept)), (1, json!(["1", "5"])), "{stderr}");
    let reasons = ["5: it has 3 cells", "6: state is empty", "7: questions.", "9: it is not UTF-8", "10: a quotation"];
    assert!(reasons.iter().all(|reason| stderr.contains(&format!("a.csv, line {reason}"))), "{stderr}");

    let Outcome { status, stdout, stderr } = decide(&desk, "a.jsonl", "\"a\"\n{oops\n\"b\"\n", &[]);
    assert!(status == 1 && stdout.lines().count() == 2 && stderr.contains("line 2: it is not JSON"), "{stderr}");
    decide(&desk, "a.jsonl", "[\n  {\"text\": \"a\"},\n", &[]).assert_refused(1, &["line 1: ", "--input json"]);
}

#[test]
fn what_cannot_work_is_refused_and_loses_nothing() {
    let desk = desk();
    decide(&desk, "a.csv", CLEAN, &["--column=body"]).assert_refused(1, &["no column is named \"body\"", "text"]);
    decide(&desk, "a.csv", "a,a\n1,2\n", &[]).assert_refused(1, &["two columns are named"]);
    decide(&desk, "a.csv", "", &[]).assert_refused(1, &["a.csv", "empty"]);
    desk.save("kept.json", r#"{"temperatures": {}}"#);
    decide(&desk, "a.csv", "id,text\n", &["-o", "kept.json"]).assert_refused(1, &["no rows"]);
    decide(&desk, "a.csv", CLEAN, &["--calibration=kept.json", "-o", "kept.json"])
        .assert_refused(2, &["would be lost"]);
    decide(&desk, "a.csv", "PK\x03\x04\0\0", &[]).assert_refused(1, &["binary"]);
    decide(&desk, "a.xlsx", CLEAN, &[]).assert_refused(2, &["--input"]);
    decide(&desk, "a.csv", CLEAN, &["-o", "./a.csv"]).assert_refused(2, &["would be lost"]);
    assert_eq!(fs::read_to_string(desk.path("a.csv")).unwrap(), CLEAN);
    decide(&desk, "a.csv", CLEAN, &["--calibration=questions.json"]).assert_refused(1, &["rekindle calibrate"]);
    desk.save("questions.json", QUESTIONS.replace("noul", "bool"));
    decide(&desk, "a.csv", CLEAN, &[]).assert_refused(1, &["questions.json", "questions.urgent.type"]);
}

#[test]
fn calibrate_reports_on_rows_that_it_did_not_fit_and_decide_loads_its_file() {
    let (desk, model) = (desk(), fixture("decision"));
    let table = |rows: std::ops::Range<usize>| {
        let row = |n: usize| format!("Ticket {n},{},{},\n", ["Sales", "=tech"][n % 2], ["yes", "FALSE", "0"][n % 3]);
        format!("text,team,urgent,mood\n{}", rows.map(row).collect::<String>())
    };
    let calibrate =
        |more: &[&str]| desk.run(&[&["calibrate", "questions.json", "fit.csv", "-m", &model], more].concat());
    desk.save("fit.csv", table(0..20));
    desk.save("test.csv", table(20..32));
    let report = calibrate(&["--json", "--test=test.csv"]).objects().remove(0);
    assert_eq!(report["temperatures"], calibrate(&["--json"]).objects()[0]["temperatures"]);
    assert_eq!(report["temperatures"].as_object().unwrap().keys().collect::<Vec<_>>(), ["choice:2", "noul:2"]);

    let rows = answers(&decide(&desk, "test.csv", table(20..32), &["--calibration=calibration.json"]));
    let right = |(n, row): (usize, &Value)| row["team"]["probabilities"][["sales", "=tech"][n % 2]].as_f64().unwrap();
    let loss = rows.iter().enumerate().map(right).map(|p| -p.ln() / 12.0).sum::<f64>();
    let team = &report["questions"]["team"];
    assert!(team["after"]["rows"] == 12 && (team["after"]["log_loss"].as_f64().unwrap() - loss).abs() < 1e-9, "{team}");
    assert!(calibrate(&[]).stdout.contains("calibration error"));

    desk.save("fit.csv", table(0..20).replace("7,=tech", "7,legal"));
    calibrate(&[]).assert_refused(1, &["fit.csv", "line 9", "\"legal\""]);
    desk.save("fit.csv", table(0..3));
    calibrate(&[]).assert_refused(1, &["3 labelled rows"]);
}

#[test]
fn a_calibration_from_before_the_present_yes_no_prompt_asks_to_be_fitted_again() {
    let desk = desk();
    desk.save("a.csv", format!("text,urgent\n{}", "Help,yes\nHello,no\n".repeat(5)));
    assert_eq!(desk.run(&["calibrate", "questions.json", "a.csv"]).status, 0);
    let warns = |model: &str, file: &str| {
        let outcome = desk.run(&["decide", "questions.json", "a.csv", "-m", &fixture(model), "--calibration", file]);
        assert_eq!(outcome.objects().len(), 10);
        outcome.stderr.contains("run `rekindle calibrate` again")
    };
    let released = fixture("calibration/v1/calibration.json");
    assert!(warns("qwen3", &released) && !warns("qwen3", "calibration.json"));
    assert!(!warns("decision", &released), "an encoder is asked as it always was");
}

#[test]
fn a_label_on_a_scale_of_numbers_is_the_level_that_reads_so() {
    let (desk, model) = (Desk::new(), fixture("decision"));
    desk.save("questions.json", r#"{"stars": {"type": "score", "criteria": ["1", "2", "3"]}}"#);
    let table = |label: &str| format!("text,stars\n{}", format!("Good,{label}\n").repeat(10));
    let calibrate = |label: &str| {
        desk.save("fit.csv", table(label));
        desk.run(&["calibrate", "questions.json", "fit.csv", "-m", &model, "--json"])
    };
    let answer = answers(&decide(&desk, "a.txt", "Good", &[])).remove(0);
    let expected = -answer["stars"]["probabilities"]["1"].as_f64().unwrap().ln();
    for label in ["2", "2.0"] {
        let loss = calibrate(label).objects()[0]["questions"]["stars"]["before"]["log_loss"].as_f64().unwrap();
        assert!((loss - expected).abs() < 1e-9, "{label}: {loss}, not {expected}");
    }
    calibrate("0").assert_refused(1, &["line 2", r#"["1", "2", "3"]"#]);
}

#[test]
fn bench_batching_reports_its_points_clocks_and_checks() {
    let desk = Desk::new();
    let bench = |more: &[&str]| {
        let common = ["bench", "batching", "--json", "--blocks=4", "--checked=3", "--out=."];
        let outcome = desk.run(&[&common, more].concat());
        serde_json::from_str::<Value>(&outcome.stdout).expect(&outcome.stderr)
    };
    let report = bench(&["-m", &fixture("decision"), "--weights=bf16"]);
    let points = report["performance"]["points"].as_object().unwrap();
    assert_eq!(points.len(), 8);
    assert_eq!(points["choice-l1024-q1"]["input_tokens"], 1024);
    for clock in ["predict_wall_ms", "synchronized_forward_wall_ms", "device_forward_ms"] {
        assert!(points["multicontext-choice-32"]["clocks"][clock]["p50"]["ratio_percentile95"].is_array(), "{clock}");
    }
    let (numerics, rounded) = (&report["performance"]["numerics"], &report["against_f32"]);
    assert!(numerics["changed_rows"] == 0 && numerics["by_type"]["score"]["rows"] == 3, "{numerics}");
    assert!(rounded["changed_rows"] == 9 && rounded["max_logit_error"].as_f64() > Some(0.0), "{rounded}");
    assert!(fs::read_to_string(desk.path("batching.html")).unwrap().contains("<svg"));

    let report = bench(&[]);
    assert_eq!(report["performance"]["numerics"]["by_type"]["noul"]["rows"], 8 * 16 + 3);
    desk.run(&["bench", "batching", "--points=choice-l9000-q1"]).assert_refused(1, &["does not fit"]);
}

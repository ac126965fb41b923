//! What every command does with its files and standard streams: it loses no input, hides no failed write, and changes
//! no cell.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use serde_json::Value;

use crate::support::{Desk, Outcome, copy_of, document, said};

const DECIDE: &str = "rekindle decide q.json t.csv";
const CALIBRATE: &str = "rekindle calibrate q.json t.csv";
const PACK: &str = "rekindle pack d.md --method text";
const PERPLEXITY: &str = "rekindle bench perplexity --chunk-tokens 16 --chunks 1";
/// Lets a file grow to 1,024 bytes. The write that crosses that size is cut short, as on a full disk.
const NEARLY_FULL: &str = "ulimit -f 1;";

fn desk() -> Desk {
    let desk = Desk::new();
    desk.save("q.json", r#"{"urgent": {"type": "noul", "instructions": "Is it urgent?"}}"#);
    let row = |n: usize| format!("Ticket {n} has a text of some length,{}\n", ["yes", "no"][n % 2]);
    desk.save("t.csv", format!("text,urgent\n{}", (0..24).map(row).collect::<String>()));
    desk.save("d.md", document(40));
    desk.save("c.json", r#"{"temperatures": {}}"#);
    desk
}

/// Runs a line of Bash in which `rekindle` is the program.
fn shell(desk: &Desk, line: &str) -> Outcome {
    let program = desk.command(&[]);
    let mut bash = Command::new("/bin/bash");
    bash.args(["-c", &format!(r#"rekindle() {{ "$0" "$@"; }}; {line}"#)]).arg(program.get_program());
    bash.env_clear().envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = bash.env("REKINDLE_CACHE_DISK", "0").current_dir(desk.path("")).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Outcome { status: output.status.code().unwrap(), stdout, stderr }
}

#[track_caller]
fn succeed(desk: &Desk, line: &str) -> String {
    let Outcome { status, stdout, stderr } = shell(desk, line);
    assert_eq!(status, 0, "{line}: {stderr}");
    stdout
}

fn read(desk: &Desk, name: &str) -> Vec<u8> {
    fs::read(desk.path(name)).unwrap()
}

fn names_in(desk: &Desk, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(desk.path(folder)).unwrap().map(Result::unwrap);
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn cells(table: &[u8]) -> Vec<Vec<String>> {
    let records = csv::ReaderBuilder::new().has_headers(false).from_reader(table).into_records();
    records.map(|record| record.unwrap().iter().map(String::from).collect()).collect()
}

#[test]
fn an_output_that_is_an_input_under_any_name_is_refused() {
    let (desk, model) = (desk(), copy_of("qwen3"));
    symlink(model.path(), desk.path("model")).unwrap();
    succeed(&desk, &format!("{PACK} -o a.ctx"));
    fs::create_dir(desk.path("out")).unwrap();
    for link in ["hard.csv", "test.csv", "out/perplexity.html", "out/handoff.csv", "out/handoff-trials.jsonl"] {
        fs::copy(desk.path("t.csv"), desk.path(link)).unwrap();
    }
    fs::remove_file(desk.path("hard.csv")).unwrap();
    fs::hard_link(desk.path("t.csv"), desk.path("hard.csv")).unwrap();
    symlink("t.csv", desk.path("soft.csv")).unwrap();

    for (line, input) in [
        ("rekindle decide q.json - --input csv -o t.csv < t.csv", "t.csv"),
        (&format!("{DECIDE} -o hard.csv"), "t.csv"),
        (&format!("{DECIDE} -o soft.csv"), "t.csv"),
        (&format!("{DECIDE} >> t.csv"), "t.csv"),
        (&format!("{DECIDE} -o - >> q.json"), "q.json"),
        (&format!("{DECIDE} --calibration c.json >> c.json"), "c.json"),
        (&format!("{DECIDE} -m model -o model/config.json"), "model/config.json"),
        ("rekindle decide - t.csv -o q.json < q.json", "q.json"),
        (&format!("{CALIBRATE} -o hard.csv"), "t.csv"),
        (&format!("{CALIBRATE} --test test.csv >> test.csv"), "test.csv"),
        ("rekindle pack - --method text -o d.md < d.md", "d.md"),
        (&format!("{PACK} -o - >> d.md"), "d.md"),
        (&format!("{PACK} -o b.ctx >> d.md"), "d.md"),
        ("rekindle pack d.md -m model -o model/model.safetensors", "model/model.safetensors"),
        ("rekindle inspect a.ctx >> a.ctx", "a.ctx"),
        ("rekindle ask d.md Why --max-tokens 1 >> d.md", "d.md"),
        (&format!("{PERPLEXITY} d.md >> d.md"), "d.md"),
        (&format!("{PERPLEXITY} out/perplexity.html -o out"), "out/perplexity.html"),
        ("rekindle bench handoff --squad out/handoff.csv -o out", "out/handoff.csv"),
        ("rekindle bench handoff --squad out/handoff-trials.jsonl -o out", "out/handoff-trials.jsonl"),
        // Each reply would be read as a further question, without end but for the limit.
        ("ulimit -f 4; rekindle ask d.md --max-tokens 4 < t.csv >> t.csv", "t.csv"),
        ("ulimit -f 4; rekindle chat --max-tokens 4 < t.csv >> t.csv", "t.csv"),
    ] {
        let before = read(&desk, input);
        let Outcome { status, stderr, .. } = shell(&desk, line);
        assert!(status == 2 && stderr.contains("is an input"), "{line}: {stderr}");
        assert!(read(&desk, input) == before, "{line}");
    }
    shell(&desk, "rekindle decide - - --input csv < q.json").assert_refused(2, &["only once"]);
    // Neither a device nor an earlier result in the model's folder is an input to protect.
    succeed(&desk, "rekindle chat < /dev/null > /dev/null");
    succeed(&desk, &format!("{DECIDE} -m model -o model/out.csv && {DECIDE} -m model -o model/out.csv"));
}

#[test]
fn a_full_standard_output_is_an_error_in_every_command() {
    let desk = desk();
    desk.save("short.md", "One line.");
    succeed(&desk, &format!("{PACK} -o a.ctx"));
    for line in [
        "rekindle pack - -o - --method text < short.md",
        "rekindle --help",
        "rekindle --version",
        "rekindle bench handoff --list",
        "rekindle completions bash",
        "rekindle cache info",
        "rekindle inspect a.ctx",
        "rekindle ask short.md Why --max-tokens 2",
        "rekindle chat Hi --max-tokens 2 --json",
        DECIDE,
        CALIBRATE,
        &format!("{PERPLEXITY} d.md"),
    ] {
        let Outcome { status, stderr, .. } = shell(&desk, &format!("{line} > /dev/full"));
        assert!(status == 1 && stderr.contains("cannot write to standard output: No space"), "{line}: {stderr}");
    }
}

#[test]
fn a_full_standard_error_changes_no_result_and_no_status() {
    let desk = desk();
    desk.save("bad.jsonl", "{oops\n\"Fine\"\n");
    desk.save("titled.csv", "Tickets of March\n\nid,text\n1,Fine\n");
    for (line, status, result) in [
        ("rekindle ask d.md Why --max-tokens 1", 0, "\n"),
        ("rekindle ask absent.md Why", 1, ""),
        ("rekindle ask", 2, ""),
        ("rekindle decide q.json bad.jsonl", 1, "\"Fine\""),
        ("rekindle decide q.json titled.csv", 0, "\"Fine\""),
        (&format!("{PERPLEXITY} d.md --json"), 0, "chunk_losses"),
    ] {
        let outcome = shell(&desk, &format!("{line} 2> /dev/full"));
        assert!(outcome.status == status && outcome.stdout.contains(result), "{line}: {}", outcome.status);
    }
}

#[test]
fn a_reader_that_leaves_ends_the_command_quietly() {
    let desk = desk();
    for arguments in [&["bench", "handoff", "--list"][..], &["decide", "q.json", "t.csv"], &["--help"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = desk.command(arguments).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{arguments:?}: {output:?}");
    }
}

#[test]
fn a_dash_is_standard_output_in_every_command() {
    let desk = desk();
    let before = names_in(&desk, "");
    assert_eq!(succeed(&desk, &format!("{DECIDE} -o -")), succeed(&desk, DECIDE));
    let report: Value = serde_json::from_str(&succeed(&desk, &format!("{PERPLEXITY} d.md -o -"))).unwrap();
    assert_eq!(report["context"], 16);
    let printed = shell(&desk, &format!("{CALIBRATE} -o -"));
    assert!(printed.status == 0 && printed.stderr.contains("log loss"), "{}", printed.stderr);
    shell(&desk, &format!("{CALIBRATE} -o - --json")).assert_refused(2, &["both need standard output"]);
    shell(&desk, "rekindle bench handoff -o - --resume").assert_refused(2, &["--resume"]);
    assert_eq!(names_in(&desk, ""), before);

    succeed(&desk, CALIBRATE);
    assert_eq!(printed.stdout.as_bytes(), read(&desk, "calibration.json"));
    desk.save("log", "Earlier\n");
    succeed(&desk, &format!("{DECIDE} -o /dev/stdout >> log"));
    assert_eq!(read(&desk, "log"), format!("Earlier\n{}", succeed(&desk, DECIDE)).as_bytes());
}

#[test]
fn a_full_disk_leaves_whole_rows() {
    let desk = desk();
    for format in ["csv", "jsonl"] {
        let whole = succeed(&desk, &format!("{DECIDE} --format {format}"));
        let fitting = &whole[..=whole[..1024].rfind('\n').unwrap()];
        for (index, redirection) in ["-o", ">", ">>"].into_iter().enumerate() {
            let name = format!("{index}.{format}");
            shell(&desk, &format!("{NEARLY_FULL} {DECIDE} --format {format} {redirection} {name}"))
                .assert_refused(1, &["cannot write"]);
            assert_eq!(String::from_utf8(read(&desk, &name)).unwrap(), fitting, "{redirection}");
        }
    }
}

#[test]
fn a_failed_write_keeps_the_earlier_file() {
    let desk = desk();
    fs::create_dir(desk.path("out")).unwrap();
    let earlier = ["a.ctx", "calibration.json", "perplexity.html", "perplexity.json", "rows.csv"];
    earlier.iter().for_each(|name| desk.save(&format!("out/{name}"), "Earlier"));
    for line in [
        format!("{NEARLY_FULL} {PACK} -o out/a.ctx"),
        format!("ulimit -f 0; {CALIBRATE} -o out/calibration.json"),
        format!("ulimit -f 0; {DECIDE} -o out/rows.csv"),
        format!("{NEARLY_FULL} {PERPLEXITY} d.md -o out"),
    ] {
        let Outcome { status, stderr, .. } = shell(&desk, &line);
        assert!(status == 1 && stderr.contains("cannot write"), "{line}: {stderr}");
        assert_eq!(names_in(&desk, "out"), earlier, "{line}");
    }
    shell(&desk, &format!("{DECIDE} --column urgent --input jsonl -o out/rows.csv")).assert_refused(1, &["left out"]);

    let cut = shell(&desk, &format!("{NEARLY_FULL} {DECIDE} -o out/rows.csv"));
    let partial = names_in(&desk, "out").pop().unwrap();
    cut.assert_refused(1, &["out/rows.csv is unchanged", &partial]);
    let (rows, whole) = (read(&desk, &format!("out/{partial}")), succeed(&desk, &format!("{DECIDE} --format csv")));
    assert!(rows.ends_with(b"\n") && whole.as_bytes().starts_with(&rows));
    assert!(earlier.iter().all(|name| read(&desk, &format!("out/{name}")) == b"Earlier"));
}

#[test]
fn a_replaced_file_keeps_its_link_and_its_permissions() {
    let desk = desk();
    fs::create_dir(desk.path("out")).unwrap();
    symlink("out/private", desk.path("link")).unwrap();
    for line in [PACK, DECIDE, CALIBRATE] {
        desk.save("out/private", "Earlier");
        fs::set_permissions(desk.path("out/private"), Permissions::from_mode(0o600)).unwrap();
        succeed(&desk, &format!("{line} -o link && {line} -o - > expected"));
        assert!(desk.path("link").is_symlink() && read(&desk, "out/private") == read(&desk, "expected"), "{line}");
        assert_eq!(fs::metadata(desk.path("out/private")).unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(names_in(&desk, "out"), ["private"]);
    }
}

#[test]
fn a_link_may_lead_to_a_file_that_does_not_exist_yet() {
    let desk = desk();
    fs::create_dir(desk.path("out")).unwrap();
    for (link, target) in [("link", "out/next"), ("out/next", "new"), ("astray", "absent/new"), ("loop", "loop")] {
        symlink(target, desk.path(link)).unwrap();
    }
    for line in [PACK, DECIDE, CALIBRATE] {
        succeed(&desk, &format!("{line} -o link && {line} -o - > expected"));
        assert!(desk.path("link").is_symlink() && read(&desk, "out/new") == read(&desk, "expected"), "{line}");
        fs::remove_file(desk.path("out/new")).unwrap();
    }
    shell(&desk, &format!("{PACK} -o astray")).assert_refused(1, &["there is no folder absent"]);
    shell(&desk, &format!("{PACK} -o loop")).assert_refused(1, &["cannot write loop"]);
}

#[test]
fn a_descriptor_is_added_to() {
    let desk = desk();
    for line in [PACK, DECIDE, CALIBRATE] {
        succeed(&desk, &format!("{line} -o - > expected"));
        let expected = [b"Earlier\n".to_vec(), read(&desk, "expected")].concat();
        for output in ["/dev/fd/3 3>> log", "/dev/stderr 2>> log"] {
            desk.save("log", "Earlier\n");
            succeed(&desk, &format!("{line} -o {output}"));
            assert!(read(&desk, "log").starts_with(&expected), "{line} -o {output}");
        }
    }
    desk.save("bad.jsonl", "\"Fine\"\n{oops\n");
    shell(&desk, "rekindle decide q.json bad.jsonl -o /dev/stderr 2> log");
    let log = String::from_utf8(read(&desk, "log")).unwrap();
    assert!(log.starts_with('{') && log.contains("\"Fine\"") && log.contains("left out"), "{log}");
}

#[test]
fn an_output_that_lacks_refused_rows_replaces_nothing() {
    let desk = desk();
    let table = "id,text\n1,Fine\n2,\n3,Good\n";
    desk.save("t.csv", table);
    shell(&desk, &format!("{DECIDE} --column text -o new.csv")).assert_refused(1, &["1 of the 3 rows"]);
    assert_eq!(cells(&read(&desk, "new.csv")).len(), 3);

    desk.save("old.csv", table);
    for (line, target) in [(DECIDE, "old.csv"), ("/bin/cat t.csv | rekindle decide q.json - --input csv", "t.csv")] {
        let outcome = shell(&desk, &format!("{line} --column text -o {target}"));
        let partial = names_in(&desk, "").into_iter().rfind(|name| name.starts_with(target)).unwrap();
        outcome.assert_refused(1, &["1 of the 3 rows", &format!("{target} is unchanged"), &partial]);
        assert_eq!((read(&desk, target), read(&desk, &partial)), (table.into(), read(&desk, "new.csv")));
    }
}

#[test]
fn a_table_that_a_pipe_still_reads_is_replaced_only_at_its_end() {
    let desk = desk();
    // More than the pipe and the reader's buffers hold.
    let row = |n: usize| format!("Ticket {n},{}\n", "x".repeat(8000));
    desk.save("t.csv", format!("text,padding\n{}", (0..400).map(row).collect::<String>()));
    succeed(&desk, "/bin/cat t.csv | rekindle decide q.json - --input csv --column text -o t.csv");
    assert_eq!(cells(&read(&desk, "t.csv")).len(), 401);
}

#[test]
fn a_cell_is_unchanged_but_for_a_leading_apostrophe() {
    let desk = desk();
    let plain = ["Steps:\n- open app\n+ tap", "a;=b", "a\t@b", "\"=quoted\"", "-1.5", "-1e5", "+1,000", "-"];
    let formulas = ["=1+1", "- open app\n- tap", "@name", "+A1", "-inf", " =1", "\t=1;=2"];
    let line = |text: &&str| format!("{}\n", Value::from(*text));
    desk.save("t.jsonl", plain.iter().chain(&formulas).map(line).collect::<String>());
    let table = succeed(&desk, "rekindle decide q.json t.jsonl --format csv");
    let written = cells(table.as_bytes()).into_iter().skip(1).map(|mut row| row.remove(0));
    let expected = plain.map(String::from).into_iter().chain(formulas.map(|formula| format!("'{formula}")));
    assert_eq!(Vec::from_iter(written), Vec::from_iter(expected));
    assert!(table.contains("\n\"a;=b\","), "an import that also splits at semicolons needs the quotes: {table}");

    desk.save("t.csv", "column 2,,text\nkept,lost,Hello\n");
    shell(&desk, &format!("{DECIDE} --column text")).assert_refused(1, &["two columns are named \"column 2\""]);
}

#[test]
fn json_numbers_keep_their_spelling() {
    let desk = desk();
    let row = r#"{"id": 123456789012345678901234, "version": 1.10, "more": [1e3, "a \" b\\", 2], "text": "Hi"}"#;
    desk.save("t.jsonl", row);
    desk.save("t.json", format!("[\n{}\n]", row.replace(", ", ",\n  ")));
    for file in ["t.jsonl", "t.json"] {
        let line = succeed(&desk, &format!("rekindle decide q.json {file} --column text"));
        let kept = r#"{"id":123456789012345678901234,"version":1.10,"more":[1e3,"a \" b\\",2],"text":"Hi","answers":{"#;
        assert!(line.starts_with(kept), "{line}");
        let table = succeed(&desk, &format!("rekindle decide q.json {file} --column text --format csv"));
        assert_eq!(cells(table.as_bytes())[1][..3], ["123456789012345678901234", "1.10", r#"[1e3,"a \" b\\",2]"#]);
    }
}

#[test]
fn a_table_may_have_very_many_columns() {
    const COLUMNS: usize = 200_000;
    let desk = desk();
    let header: String = (1..COLUMNS).map(|column| format!(",c{column}")).collect();
    desk.save("t.csv", format!("text{header}\n{}", format!("Hello{}\n", ",1".repeat(COLUMNS - 1)).repeat(3)));
    // Comparing each column with every other would take 10¹¹ steps. The limit only ends such a run.
    let table = succeed(&desk, &format!("ulimit -t 60; {DECIDE} --column text --format csv"));
    assert_eq!(Vec::from_iter(cells(table.as_bytes()).iter().map(Vec::len)), [COLUMNS + 1; 4]);
}

#[test]
fn encoding_reads_a_legacy_file_as_its_utf8_twin_is_read() {
    let (unicode, legacy) = (desk(), desk());
    let rows = |ending: &str| format!("It’s the café’s 5 €{ending}\n").repeat(10);
    for (name, text) in [
        ("t.csv", format!("résumé,urgent\n{}", rows(",yes"))),
        ("t.txt", rows("")),
        ("t.json", "[\"café\"]".to_owned()),
        ("d.md", rows("")),
    ] {
        unicode.save(name, &text);
        let byte = |character: char| match character {
            '’' => 0x92,
            '€' => 0x80,
            latin1 => u8::try_from(latin1).unwrap(),
        };
        legacy.save(name, Vec::from_iter(text.chars().map(byte)));
    }
    // The questions stay UTF-8, whatever the data is.
    for desk in [&unicode, &legacy] {
        desk.save("q.json", r#"{"urgent": {"type": "noul", "instructions": "Is the café’s bill urgent?"}}"#);
    }
    let same = |line: &str, result: &dyn Fn(&str) -> String| {
        let refused = shell(&legacy, line);
        assert!(refused.status == 1 && refused.stderr.contains("--encoding windows-1252"), "{}", refused.stderr);
        let decoded = succeed(&legacy, &format!("{line} --encoding windows-1252"));
        assert_eq!(result(&decoded), result(&succeed(&unicode, line)), "{line}");
    };
    for line in [
        &format!("{DECIDE} --column résumé"),
        DECIDE,
        "rekindle decide q.json t.txt",
        "rekindle decide q.json t.json",
        &format!("{CALIBRATE} --json"),
        &format!("{PACK} -o -"),
        &format!("{PERPLEXITY} d.md"),
    ] {
        same(line, &str::to_owned);
    }
    let first_reply =
        |lines: &str| format!("{:?}", said(&serde_json::from_str(lines.lines().next().unwrap()).unwrap()));
    same("rekindle ask d.md Why --json --logprobs --max-tokens 2", &first_reply);
    same("rekindle chat --json --logprobs --max-tokens 2 < t.json", &first_reply);

    legacy.save("marked.txt", format!("\u{FEFF}{}", rows("")));
    let expected = succeed(&unicode, "rekindle decide q.json t.txt");
    assert_eq!(succeed(&legacy, "rekindle decide q.json marked.txt --encoding windows-1252"), expected);
    shell(&legacy, "rekindle decide q.json t.txt --encoding euc-kr").assert_refused(1, &["line 1: it is not EUC-KR"]);
    shell(&legacy, &format!("{DECIDE} --encoding ansi")).assert_refused(2, &["--encoding", "windows-1252"]);
}

//! `rekindle bench` on a tiny checkpoint, against peers whose answers are known. No time is asserted.

use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");

/// A folder that holds a run's caches, peers and reports.
struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn command(&self, model: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rekindle"));
        command.current_dir(&self.0).env("REKINDLE_CACHE_DIR", "cache");
        command.env("REKINDLE_MODEL", format!("{FIXTURES}/{model}"));
        command.env("REKINDLE_DEVICE", "cpu").env("REKINDLE_THREADS", "1");
        command
    }

    fn run(&self, name: &str, arguments: &str) -> Output {
        self.command("llama").args(["bench", name, "--out", "out"]).args(arguments.split_whitespace()).output().unwrap()
    }

    /// The JSON report, once the page beside it is seen to have a plot and a table.
    fn report(&self, name: &str, arguments: &str) -> Value {
        let output = self.run(name, arguments);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let read = |extension| fs::read_to_string(self.0.path().join(format!("out/{name}.{extension}"))).unwrap();
        assert!(read("html").contains("<svg") && read("html").contains("<td>"));
        serde_json::from_str(&read("json")).unwrap()
    }

    fn assert_refused(&self, name: &str, arguments: &str, status: i32, cause: &str) {
        let output = self.run(name, arguments);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && message.contains(cause), "{arguments}: {message}");
    }
}

fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a Value> {
    rows.as_array().unwrap().iter().map(|row| &row[field]).collect()
}

#[test]
fn speed_times_every_kind_of_work() {
    let report = Bench::new().report("speed", "--lengths 70 --depth 100 --streams 5 --tokens 3 --blocks 2");
    let points = &report["points"];
    assert_eq!(column(points, "name"), ["prefill 70", "decode", "decode at depth 100", "5 streams at depth 64"]);
    for (point, tokens) in points.as_array().unwrap().iter().zip([70.0, 3.0, 3.0, 15.0]) {
        let number = |field: &str| point["rekindle"][field].as_f64().unwrap();
        assert!((number("tokens_per_second") * number("p50_ms") / 1e3 - tokens).abs() < 1e-6, "{point}");
        assert_eq!(point["order_strata"], json!({ "AB": 1, "BA": 1 }));
    }
    // The second block of each single stream, and both blocks of the five.
    assert_eq!(report["replies_checked"], 3 + 10);
}

#[test]
fn speed_follows_the_protocol_of_a_peer_command() {
    let bench = Bench::new();
    let script = r#"while read -r line; do
            echo "$line" >> requests
            case $line in
                *describe*) echo "{\"name\": \"mock\", \"description\": \"$1\"}";;
                *continue*) echo '{"tokens": null}';;
                *prefill*) echo '{"seconds": 0.5}';;
                *) echo '{"seconds": null}';;
            esac
        done"#;
    fs::write(bench.0.path().join("peer"), script).unwrap();
    let report =
        bench.report("speed", "--only prefill,decode --lengths 8 --tokens 2 --blocks 4 --peer-command sh peer --flag");
    assert_eq!(report["peer"], json!({ "name": "mock", "description": "--flag", "agreed_tokens": null }));
    let (prefill, decode) = (&report["points"][0], &report["points"][1]);
    assert_eq!(prefill["peer"]["tokens_per_second"], 16.0);
    let ours = prefill["rekindle"]["p50_ms"].as_f64().unwrap();
    assert!((prefill["ratio"].as_f64().unwrap() * ours - 500.0).abs() < 1e-6);
    assert!(prefill["ratio_percentile95"].is_array() && decode["ratio"].is_null());

    let requests = fs::read_to_string(bench.0.path().join("requests")).unwrap();
    let mut expected = vec![r#"{"work":"prefill","tokens":8}"#; 5];
    expected.push(r#"{"work":"decode","streams":1,"depth":0,"tokens":2}"#);
    assert_eq!(requests.lines().skip(2).collect::<Vec<_>>(), expected);
}

#[test]
fn speed_refuses_what_cannot_be_measured() {
    let bench = Bench::new();
    bench.assert_refused("speed", "--lengths 4096", 1, "the context holds 4096");
    bench.assert_refused("speed", "--blocks 0", 2, "--blocks");
    bench.assert_refused("speed", "--llama-bench x", 2, "--gguf");
    bench.assert_refused("speed", "--llama-bench x --gguf none.gguf", 1, "no GGUF file");
    bench.assert_refused("speed", "--peer-command ./none", 1, "cannot run ./none");
    bench.assert_refused("speed", "--peer-command echo hello", 1, "echo");
}

#[test]
fn exact_brings_every_condition_about() {
    let report = Bench::new().report("exact", "--prompts 4 --tokens 6");
    assert_eq!(report["exact"], true);
    let conditions = &report["conditions"];
    let names = ["alone, cold", "batched", "cached", "batched and cached", "chunks of 7", "chunks of 50"];
    assert_eq!(column(conditions, "name"), [&names[..], &["2 threads", "3 threads", "preempted"]].concat());
    assert_eq!(column(conditions, "identical"), [8; 9]);
    assert!(conditions[8]["preemptions"].as_u64() > Some(0));
}

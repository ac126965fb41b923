//! `rekindle bench` on a tiny checkpoint, against peers whose answers are known. No time is asserted.

mod speed;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::thread;

use serde_json::{Value, json};

use crate::support::{Desk, fixture};

/// A folder that holds a run's caches, peers and reports.
struct Bench(Desk);

impl Bench {
    fn new() -> Self {
        Self(Desk::new())
    }

    fn command(&self, model: &str) -> Command {
        let mut command = self.0.command(&[]);
        command.env("REKINDLE_MODEL", fixture(model));
        command
    }

    fn run(&self, name: &str, arguments: &str) -> Output {
        self.command("llama").args(["bench", name, "--out", "out"]).args(arguments.split_whitespace()).output().unwrap()
    }

    /// The JSON report, once the page beside it is seen to have a plot and a table.
    fn report(&self, name: &str, arguments: &str) -> Value {
        let output = self.run(name, arguments);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let read = |extension| fs::read_to_string(self.0.path(&format!("out/{name}.{extension}"))).unwrap();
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
fn batching_follows_the_protocol_of_a_peer_command() {
    let bench = Bench::new();
    let script = r#"read -r line; echo '{"name": "mock", "description": "1.0"}'
        while read -r line; do echo "{\"seconds\": $1, \"logits\": [[0, 0]]}"; done"#;
    fs::write(bench.0.path("peer"), script).unwrap();
    let arguments =
        format!("-m {} --points noul-l256-q1 --blocks 2 --checked 0 --peer-command sh peer", fixture("decision"));
    let report = bench.report("batching", &format!("{arguments} 0.5"));
    assert_eq!(report["performance"]["points"]["noul-l256-q1"]["peer"]["p50_ms"], 500.0);
    bench.assert_refused("batching", &format!("{arguments} 0"), 1, "sh reported a time of 0 seconds");
}

#[test]
fn exact_brings_every_condition_about() {
    let report = Bench::new().report("exact", &format!("--prompts 4 --tokens 6 {}", with_drafter()));
    assert_eq!(report["exact"], true);
    let conditions = &report["conditions"];
    let names = ["alone, cold", "batched", "cached", "batched and cached", "chunks of 7", "chunks of 50"];
    let drafts = ["suffix drafts", "suffix drafts, batched", "model drafts", "model drafts, batched"];
    let others =
        ["2 threads", "3 threads", "preempted", "8 steps a call", "from the host tier", "from disk, restarted"];
    let shared = ["shared prefixes, alone", "shared prefixes, batched", "shared prefixes, with prefills and drafts"];
    let rounds = ["model drafts, 8 rounds a call"];
    assert_eq!(column(conditions, "name"), [&names[..], &others, &shared, &drafts, &rounds].concat());
    assert_eq!(column(conditions, "identical"), [8; 20]);
    assert_eq!(report["shared_tokens"], 1700);
    assert!(conditions[8]["preemptions"].as_u64() > Some(0));
}

fn with_drafter() -> String {
    format!("-m {} --draft {}", fixture("qwen3"), fixture("drafters/z-lab"))
}

#[test]
fn exact_steps_and_speed_draft_with_a_multi_token_head() {
    let (bench, model) = (Bench::new(), format!("-m {}", fixture("families/qwen3_5")));
    let exact = bench.report("exact", &format!("--prompts 2 --tokens 140 {model}"));
    assert_eq!(exact["exact"], true);
    assert_eq!(column(&exact["conditions"], "name").pop().unwrap(), "model drafts, 8 rounds a call");
    let steps = bench.report("steps", &format!("--depth 60 --rounds 3 --calls 2 {model} --draft mtp"));
    assert_eq!(steps["drafter"]["K"], 4);
    let speed = bench.report("speed", &format!("--only drafting --blocks 2 {model} --draft mtp"));
    assert_eq!(column(&speed["drafting"], "streams"), [1, 1, 8]);
}

#[test]
fn selector_checks_and_times_sixteen_rows() {
    let report = Bench::new().report("selector", "--vocabulary 2500 --rank 16 --calls 2");
    assert_eq!(column(&report["rows"], "sampled_rows"), [1, 1, 1, 1, 2, 1, 2, 1, 3, 2, 3, 2, 4, 2, 4, 2]);
    assert_eq!(report["rows"][15]["exact_position_checks"], 40);
    assert_eq!(Vec::from_iter(report["edges"].as_object().unwrap().values()), [true; 5]);
}

#[test]
fn steps_sweeps_plain_decoding_and_a_drafters_rounds() {
    let report = Bench::new().report("steps", &format!("--depth 60 --rounds 3 --calls 2 {}", with_drafter()));
    for (sweep, tokens) in [(&report, 1), (&report["drafter"], 8)] {
        assert_eq!([&sweep["B"], &sweep["K"], &sweep["rounds"]], [1, tokens, 3]);
        let mut medians =
            Vec::from_iter(column(&sweep["per_round"]["4"], "p50").iter().map(|time| time.as_f64().unwrap()));
        medians.sort_by(f64::total_cmp);
        assert_eq!(sweep["summary"]["p504"], medians[1]);
    }
}

/// `rekindle serve` on a free port of loopback.
struct Served {
    child: Child,
    url: String,
}

impl Bench {
    fn serve(&self, model: &str, arguments: &str) -> Served {
        let mut command = self.command(model);
        command.args(["serve", "--host", "127.0.0.1", "--port", "0"]).args(arguments.split_whitespace());
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let url = log.find_map(|line| Some(line.split_once("listening on ")?.1.to_owned())).unwrap();
        Served { child, url }
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// The modes of a `tiers.json`, the headline first.
fn modes(report: &Value) -> Vec<&Value> {
    [report].into_iter().chain(report["other_modes"].as_array().unwrap()).collect()
}

#[test]
fn tiers_each_serve_the_bits_of_the_cold_run() {
    let bench = Bench::new();
    let report = bench.report("tiers", "--lengths 128,300");
    let modes = modes(&report);
    let names: Vec<_> = modes.iter().map(|mode| &mode["mode"]).collect();
    assert_eq!(names, ["host", "cold", "cold_no_tiers", "device", "disk"]);
    for (mode, tier) in modes.iter().zip(["host", "cold", "cold", "device", "disk"]) {
        for length in [128, 300] {
            let (summary, raw) = (&mode["by_length"][length.to_string()], &mode["raw"][length.to_string()]);
            assert_eq!(summary["tier_observed"], tier);
            assert_eq!([&summary["verified_frac"], &summary["identical_frac"]], [1.0, 1.0]);
            // Two layers of two heads of 64, keys and values, in bf16.
            assert_eq!(summary["kv_bytes"], length * 1024);
            let hits = |served: bool| [if served { f64::from(length - 1) } else { 0.0 }; 4];
            let with_restart = summary["after_restart_p50"].as_f64();
            assert_eq!(with_restart > summary["ttft_p50"].as_f64(), tier == "disk", "only it serves after a restart");
            assert_eq!(column(raw, "d_gpu_hits"), hits(tier == "device"));
            assert_eq!(column(raw, "d_ext_hits"), hits(tier == "host" || tier == "disk"));
        }
    }
    assert_eq!(report["exact"], true);
    assert_eq!(report["writes"]["tiers"], json!(["host", "disk"]));
    assert!(report["writes"]["by_length"]["300"]["ratio_percentile95"].is_array());
    assert_eq!(fs::read_dir(bench.0.path("cache")).unwrap().count(), 0, "the run leaves nothing behind");
}

#[test]
fn tiers_too_small_for_the_prompt_are_not_verified() {
    let arguments = "--tiers host,disk --cache-host 256KiB --cache-disk 1KiB --lengths 600 --prompts 2 --no-write-cost";
    let report = Bench::new().report("tiers", arguments);
    let [host, _, disk] = modes(&report)[..] else { panic!("{report}") };
    for (mode, observed) in [(host, "mixed"), (disk, "cold")] {
        let summary = &mode["by_length"]["600"];
        assert_eq!((&summary["tier_observed"], &summary["verified_frac"]), (&json!(observed), &json!(0.0)));
    }
    assert!(report["writes"].is_null());
}

#[test]
fn tiers_of_a_running_server_are_told_by_its_counters() {
    let bench = Bench::new();
    let server = bench.serve("qwen3", "--cache-host 64MiB --cache-disk 0");
    let arguments = format!("--url {} --lengths 200 --prompts 2", server.url);
    let verified = |report: Value| json!([report["mode"], report["by_length"]["200"]["verified_frac"]]);
    assert_eq!(verified(bench.report("tiers", &format!("{arguments} --tiers device"))), json!(["device", 1.0]));
    assert_eq!(verified(bench.report("tiers", &format!("{arguments} --tiers disk"))), json!(["disk", 0.0]));
    bench.assert_refused("tiers", &format!("{arguments} --tiers host,disk"), 2, "nearest lower tier");
    bench.assert_refused("tiers", &format!("{arguments} --lengths 5000"), 1, "exceed the context");
}

/// The route and the JSON body of a request.
fn read_request(connection: &TcpStream) -> (String, Value) {
    let mut reader = BufReader::new(connection);
    let head: Vec<_> = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    (head[0].split(' ').nth(1).unwrap().to_owned(), body)
}

/// A server with vLLM's two hit counters and no others, whose lower tier changes the last bit of a log-probability.
fn inexact_server(owner: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (mut queries, mut device_hits, mut external_hits) = (0, 0, 0);
    let (mut on_device, mut below) = (Value::Null, Value::Null);
    let mut answer = move |(route, body): (String, Value)| match route.as_str() {
        "/v1/models" => json!({ "data": [{ "id": "mock", "owned_by": owner }] }).to_string(),
        "/tokenize" => json!({ "tokens": [5, 6, 7] }).to_string(),
        "/metrics" => format!(
            "vllm:prefix_cache_queries_total {queries}\nvllm:prefix_cache_hits_total {device_hits}\n\
             vllm:external_prefix_cache_hits_total {external_hits}\n"
        ),
        "/reset_prefix_cache" => {
            on_device = Value::Null;
            String::new()
        }
        _ => {
            let (length, mut logprob) = (body["prompt"].as_array().unwrap().len(), -0.5_f64);
            queries += length;
            if body == on_device {
                device_hits += length;
            } else if body == below {
                external_hits += length;
                logprob = logprob.next_up();
            }
            (on_device, below) = (body.clone(), body);
            let logprobs = json!({ "tokens": ["a"], "token_logprobs": [logprob], "top_logprobs": [{}] });
            format!("data: {}\n\ndata: [DONE]\n\n", json!({ "choices": [{ "logprobs": logprobs }] }))
        }
    };
    thread::spawn(move || {
        for mut connection in listener.incoming().take(200).map(Result::unwrap) {
            let body = answer(read_request(&connection));
            write!(connection, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}").unwrap();
        }
    });
    url
}

#[test]
fn tiers_that_change_a_bit_are_reported_and_fail_only_rekindle() {
    let bench = Bench::new();
    let arguments = |owner| format!("--url {} --lengths 64 --prompts 2 --tokens 1", inexact_server(owner));
    let report = bench.report("tiers", &arguments("vllm"));
    let [host, _, device] = modes(&report)[..] else { panic!("{report}") };
    let findings = |mode: &Value| {
        json!(["tier_observed", "verified_frac", "identical_frac"].map(|field| &mode["by_length"]["64"][field]))
    };
    assert_eq!([findings(host), findings(device)], [json!(["external", 1.0, 0.0]), json!(["device", 1.0, 1.0])]);
    assert_eq!(report["exact"], false);
    bench.assert_refused("tiers", &arguments("rekindle"), 1, "not exact: at 64 tokens");
}

#[test]
fn tiers_that_cannot_be_measured_are_refused() {
    let bench = Bench::new();
    bench.assert_refused("tiers", "--tiers remote", 2, "set --cache-remote");
    bench.assert_refused("tiers", "--lengths 4096", 1, "exceed the context of 4096");
    bench.assert_refused("tiers", "--lengths 128 --cache-disk 1000PB", 1, "the disk tier needs");
    bench.assert_refused("tiers", "--url localhost:8000", 2, "give a scheme");
}

const SMALL_HANDOFF: &str = "--documents 2 --document-tokens 200 --questions 2 --answer-tokens 3";

#[test]
fn handoff_runs_every_condition_and_resumes() {
    let bench = Bench::new();
    let read = |name: &str| fs::read_to_string(bench.0.path("out").join(name)).unwrap();
    let first = bench.report("handoff", &format!("{SMALL_HANDOFF} --conditions A1,b2"));
    fs::write(bench.0.path("out/handoff-trials.jsonl"), read("handoff-trials.jsonl") + "{\"key\": \"cut").unwrap();
    let report = bench.report("handoff", &format!("{SMALL_HANDOFF} --resume"));
    let rows = report["rows"].as_array().unwrap();
    let named = |name: &str| rows.iter().find(|row| row["condition"] == name).unwrap();
    assert_eq!(named("A1")["ttft_ms_p50"], first["rows"][0]["ttft_ms_p50"]);
    assert_eq!(read("handoff-trials.jsonl").lines().count(), 2 * rows.len() + 1);

    let mut methods = column(&report["rows"], "method");
    methods.dedup();
    assert_eq!(methods, "A0 A1 A2 A3 A4 A5 A6 A7 A8 B0 B1 B2 B3 B4 B5 B6 B9 B10".split(' ').collect::<Vec<_>>());
    assert_eq!(["A7|codec=zstd", "B0", "B1"].map(|name| &named(name)["differing_answers"]), [0; 3]);
    let kv_bytes = |name| named(name)["cache_bytes_median"].as_f64().unwrap();
    assert!((0.28..0.31).contains(&(kv_bytes("B2|bits=4") / kv_bytes("B1"))));
    let aware = named("B5|keep_frac=0.25|aware");
    assert_eq!(
        (&aware["n"], &aware["access"], &aware["amortized_ms_p50"]),
        (&json!(4), &json!("aware"), &aware["cold_ms_p50"])
    );

    let csv = read("handoff.csv");
    let columns = "family,pair,condition,method,access,n,n_docs,quality,q_lo,q_hi,success_rate,payload_bytes_median,\
        cache_bytes_median,cold_ms_p50,warm_ms_p50,amortized_ms_p50,ttft_ms_p50,peak_decode_mem_median,fetched_bytes_mean";
    assert_eq!((csv.lines().next(), csv.lines().count()), (Some(columns), rows.len() + 1));
}

#[test]
fn handoff_takes_squad_files_and_another_receiver() {
    let bench = Bench::new();
    let asked = |text| json!({"question": "What?", "answers": [{"text": text}]});
    let paragraph =
        json!({"context": "A fox ran. ".repeat(12), "qas": [asked("fox"), {"question": "Who?", "answers": []}]});
    let squad = json!({"data": [{"paragraphs": vec![&paragraph; 9]}, {"paragraphs": vec![&paragraph; 9]}]});
    fs::write(bench.0.path("=x.json"), format!("\u{FEFF}{squad}")).unwrap();
    let setting = format!("{SMALL_HANDOFF} --no-planted --squad =x.json --receiver {}", fixture("qwen3"));
    let report = bench.report("handoff", &format!("{setting} --conditions A1,A3"));
    assert_eq!((&report["families"][0]["questions"], report["rows"].as_array().unwrap().len()), (&json!(4), 4));
    assert!(fs::read_to_string(bench.0.path("out/handoff.csv")).unwrap().contains("\n'=x,llama-bf16->qwen3-"));

    bench.assert_refused("handoff", &format!("{setting} --conditions B1"), 2, "only the sender's weights");
    bench.assert_refused("handoff", "--conditions B7", 2, "no condition");
    bench.assert_refused("handoff", "--squad =x.json --documents 50", 1, "makes only");
    bench.0.save("table.csv", "question,answer\n");
    bench.assert_refused("handoff", "--squad table.csv", 1, "not in SQuAD's format");
}

#[test]
fn documents_are_asked_about_in_three_ways_and_in_new_processes() {
    let bench = Bench::new();
    let article = |animal: &str| {
        let asked =
            |number| json!({"question": format!("{number}: Where is the {animal}?"), "answers": [{"text": "home"}]});
        let context = format!("The {animal} ran home. ").repeat(20);
        json!({"paragraphs": [{"context": context, "qas": Vec::from_iter((0..4).map(asked))}]})
    };
    bench.0.save("squad.json", json!({"data": [article("fox"), article("owl")]}).to_string());
    let report = bench.report("documents", "squad.json --questions 2 --timed 2 --answer-tokens 4");
    assert_eq!(column(&report["ways"], "way"), ["right_file", "pasted", "sections"]);
    assert_eq!(column(&report["ways"], "right_file"), [1.0; 3]);
    assert_eq!(report["first_token"].as_array().unwrap().len(), 3);
    bench.assert_refused("documents", "squad.json --questions 3", 1, "too few questions");
}

#[test]
fn a_signal_ends_a_run_with_its_server_and_its_folders() {
    let (soak, tiers) = ("soak --seconds 60 --clients 4", "tiers --tiers disk --lengths 2000 --prompts 200");
    for (arguments, under_way, signal, status) in
        [(soak, "clients on", "-TERM", 143), (soak, "clients on", "-INT", 130), (tiers, "block 1", "-TERM", 143)]
    {
        let bench = Bench::new();
        let scratch = bench.0.path("cache");
        fs::create_dir(&scratch).unwrap();
        let mut command = bench.command("qwen3");
        command.arg("bench").args(arguments.split(' ')).env("TMPDIR", &scratch);
        // The run and its server are then the only members of a process group.
        let mut run = command.process_group(0).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(log.any(|line| line.contains(under_way)), "{arguments}");
        assert_eq!(fs::read_dir(&scratch).unwrap().count(), 1);

        let id = run.id();
        let kill = |words: String| Command::new("sh").args(["-c", &format!("kill {words}")]).output().unwrap().status;
        assert!(kill(format!("-0 -{id}")).success() && kill(format!("{signal} {id}")).success());
        let (ended, rest) = (run.wait().unwrap(), Vec::from_iter(log).join("\n"));
        assert!(!kill(format!("-KILL -{id}")).success(), "{arguments} left a process");
        assert_eq!((ended.code(), fs::read_dir(&scratch).unwrap().count()), (Some(status), 0), "{rest}");
        assert!(rest.ends_with("there is no final report") && !rest.contains("fault"), "{rest}");
    }
}

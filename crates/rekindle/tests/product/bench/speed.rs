//! `rekindle bench speed`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;

use serde_json::{Value, json};

use super::{Bench, column, read_request};
use crate::support::fixture;

const SMALL_SIZES: &str = "--lengths 70 --depths 100 --deep-streams 2 --streams 3 --prefix 200 --tokens 12 --blocks 2";
const SERVED_ROWS: [&str; 10] = [
    "first token, met lengths to 70",
    "first token, new lengths to 70",
    "served at depth 100",
    "2 served at depth 100",
    "3 served, greedy",
    "3 served, temperature 1",
    "3 served, top-p",
    "3 streams over HTTP",
    "3 served, no prefix",
    "3 served on a shared 200",
];

impl Bench {
    /// Puts one of the stand-ins for llama.cpp's programs into the folder, under this `name`.
    fn link_peer(&self, program: &str, name: &str) {
        symlink(format!("{}/tests/peers/{program}", env!("CARGO_MANIFEST_DIR")), self.0.path(name)).unwrap();
    }

    fn saved(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.0.path(name)).unwrap()).unwrap()
    }
}

#[test]
fn times_every_kind_of_bare_work() {
    let report =
        Bench::new().report("speed", "--only bare --lengths 70 --depths 100 --streams 5 --tokens 3 --blocks 2");
    let points = &report["points"];
    assert_eq!(column(points, "name"), ["prefill 70", "decode", "decode at depth 100", "5 streams at depth 64"]);
    for (point, tokens) in points.as_array().unwrap().iter().zip([70.0, 3.0, 3.0, 15.0]) {
        let number = |field: &str| point["rekindle"][field].as_f64().unwrap();
        assert!((number("tokens_per_second") * number("p50_ms") / 1e3 - tokens).abs() < 1e-6, "{point}");
        assert_eq!(point["order_strata"], json!({ "AB": 1, "BA": 1 }));
    }
    // The second block of each single stream, and both blocks of the five.
    assert_eq!(report["replies_checked"], 3 + 10);
    assert_eq!(column(&report["drafting"], "name"), ["copy", "open-ended", "8 open-ended"]);
    assert_eq!([&report["drafting"][2]["tokens"], &report["drafting"][2]["off"]["steps"]], [8 * 96, 96]);
}

#[test]
fn follows_the_protocol_of_a_peer_command() {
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
    fs::write(bench.0.path("peer"), script).unwrap();
    let report =
        bench.report("speed", "--only prefill,decode --lengths 8 --tokens 2 --blocks 4 --peer-command sh peer --flag");
    assert_eq!(report["peers"], json!([{ "name": "mock", "description": "--flag", "agreed_tokens": null }]));
    let (prefill, decode) = (&report["points"][0], &report["points"][1]);
    let peer = &prefill["peers"][0];
    assert_eq!(peer["tokens_per_second"], 16.0);
    let ours = prefill["rekindle"]["samples_ms"].as_array().unwrap().iter().map(|ms| ms.as_f64().unwrap());
    assert!((peer["ratio"].as_f64().unwrap() * ours.product::<f64>().powf(0.25) - 500.0).abs() < 1e-6);
    assert!(peer["ratio_percentile95"].is_array() && decode["peers"] == json!([]));

    let requests = fs::read_to_string(bench.0.path("requests")).unwrap();
    let mut expected = vec![r#"{"work":"prefill","tokens":8}"#; 5];
    expected.push(r#"{"work":"decode","streams":1,"depth":0,"tokens":2}"#);
    assert_eq!(requests.lines().skip(2).collect::<Vec<_>>(), expected);
}

#[test]
fn a_peer_whose_output_fails_the_check_is_not_timed() {
    let bench = Bench::new();
    let script = r#"while read -r line; do
            case $line in
                *describe*) echo '{"name": "mock", "description": ""}';;
                *continue*) echo '{"tokens": "none"}';;
                *) echo '{"seconds": 0.5}';;
            esac
        done"#;
    fs::write(bench.0.path("peer"), script).unwrap();
    bench.assert_refused("speed", "--only prefill --lengths 8 --blocks 2 --peer-command sh peer", 1, "mock");
    let report = bench.saved("out/speed.json");
    assert_eq!([&report["peers"], &report["points"][0]["peers"]], [&json!([]); 2]);
}

#[test]
fn pairs_both_kinds_of_llama_bench_and_gives_them_huge_pages() {
    let bench = Bench::new();
    bench.link_peer("llama-bench", "peer");
    bench.link_peer("ik-llama-bench", "ik");
    let link = |target: String, name| symlink(target, bench.0.path(name)).unwrap();
    link(fixture("llama/model.safetensors"), "same");
    link(fixture("llama/config.json"), "other");
    let arguments = "--only prefill,depth --lengths 40 --depths 50 --tokens 2 --blocks 2 --llama-bench ./peer --gguf";

    let report = bench.report("speed", &format!("{arguments} same --ik-llama-bench ./ik"));
    for point in report["points"].as_array().unwrap() {
        assert_eq!(column(&point["peers"], "name"), ["llama.cpp", "ik_llama.cpp"]);
        assert_eq!(column(&point["peers"], "samples_ms"), [&json!([0.001, 0.001]), &json!([0.002, 0.002])]);
    }
    let sizes = |log| {
        let calls = fs::read_to_string(bench.0.path(log)).unwrap();
        let arguments = calls.lines().map(|call| call.strip_prefix("glibc.malloc.hugetlb=1 ").unwrap());
        Vec::from_iter(arguments.map(|call| call.split_once(" -r ").unwrap().0.to_owned()))
    };
    let [prefill, depth] =
        ["-p 40 -n 0", "-p 0 -n 0 -gp 50,2"].map(|test| format!("-m same -rtr 1 -t 1 -fa 1 --mmap 0 -ngl 0 {test}"));
    assert_eq!(sizes("ik-calls"), [prefill.clone(), prefill, depth.clone(), depth]);
    assert_eq!(
        sizes("calls"),
        [
            "-m same -t 1 -fa 1 --load-mode none -ngl 0 -dev none -p 32,40,40 -n 0,0,0 -d 0",
            "-m same -t 1 -fa 1 --load-mode none -ngl 0 -dev none -p 0,0,0 -n 1,2,2 -d 50"
        ]
    );
    let mapped = bench
        .command("llama")
        .args(format!("bench speed {arguments} same").split(' '))
        .arg("--llama-bench-args=-lm mmap")
        .output()
        .unwrap();
    assert!(
        mapped.status.success() && sizes("calls")[2].starts_with("-m same -lm mmap -t 1 -fa 1 -ngl"),
        "the user's own load mode stays"
    );
    bench.assert_refused("speed", &format!("{arguments} other"), 1, "give both engines the same weights");
}

#[test]
fn refuses_what_cannot_be_measured() {
    let bench = Bench::new();
    bench.assert_refused("speed", "--lengths 4096", 1, "the context holds 4096");
    bench.assert_refused("speed", "--only prefix --prefix 4090", 1, "the context holds 4096");
    bench.assert_refused("speed", "--llama-server x", 2, "--gguf");
    bench.assert_refused("speed", "--blocks 0", 2, "--blocks");
    bench.assert_refused("speed", "--llama-bench x", 2, "--gguf");
    bench.assert_refused("speed", "--llama-bench x --gguf none.gguf", 1, "no GGUF file");
    bench.assert_refused("speed", "--peer-command ./none", 1, "cannot run ./none");
    bench.assert_refused("speed", "--peer-command echo hello", 1, "echo");
}

#[test]
fn compares_streams_with_a_server() {
    let bench = Bench::new();
    let peer = bench.serve("llama", "--api-key secret");
    let arguments = format!("--url {}/v1 --streams 4 --stream-prompt 20 --tokens 4 --blocks 2", peer.url);
    bench.assert_refused("speed", &arguments, 1, "401");
    let report = bench.report("speed", &format!("{arguments} --api-key secret"));
    assert_eq!(column(&report["points"], "name"), ["4 streams over HTTP"]);
    assert_eq!(report["points"][0]["peers"][0]["samples_ms"].as_array().unwrap().len(), 2);
    assert_eq!((&report["peers"][0]["name"], &report["replies_checked"]), (&json!("rekindle"), &json!(2)));
}

#[test]
fn times_every_kind_of_served_work_with_the_default_tiers() {
    let bench = Bench::new();
    let report = bench.report("speed", &format!("--only served {SMALL_SIZES}"));
    let points = report["points"].as_array().unwrap();
    assert_eq!(column(&report["points"], "name"), [&["decode at depth 100"][..], &SERVED_ROWS].concat());
    let number = |point: &Value, field: &str| point["rekindle"][field].as_f64().unwrap();
    for (point, tokens) in points.iter().zip([12, 37, 37, 12, 24, 36, 36, 36, 36, 36, 36]) {
        let counted = number(point, "tokens_per_second") * number(point, "p50_ms") / 1e3;
        assert!((counted - f64::from(tokens)).abs() < 1e-6, "{point}");
    }

    let samples = |row: usize| points[row]["rekindle"]["samples_ms"].as_array().unwrap().iter().flat_map(Value::as_f64);
    for (row, baseline) in [(2, 1), (6, 5), (7, 5), (10, 9)] {
        let against = &points[row]["against"];
        assert_eq!((&against["name"], &against["paired"]), (&points[baseline]["name"], &json!(true)));
        let expected = (samples(baseline).product::<f64>() / samples(row).product::<f64>()).sqrt();
        assert!((against["ratio"].as_f64().unwrap() / expected - 1.0).abs() < 1e-9, "{against}");
    }
    let ratio = number(&points[0], "p50_ms") / number(&points[3], "p50_ms");
    let against = json!({ "name": "decode at depth 100", "paired": false, "ratio": ratio, "ratio_percentile95": null });
    assert_eq!(points[3]["against"], against);

    // The bare stream's second block, and one request of each served run.
    assert_eq!(report["replies_checked"], 1 + 2 * SERVED_ROWS.len());
    assert_eq!((&report["server"]["tiers"], &report["finished"]), (&json!(["device", "disk"]), &json!(true)));
    assert_eq!(fs::read_dir(bench.0.path("out")).unwrap().count(), 3, "the partial report is gone");
    assert!(!bench.0.path("cache/kv").exists(), "the user's own cache has no test prompts");
}

#[test]
fn served_work_resumes_windows_and_recurrent_layers_from_the_cache() {
    for model in ["families/gemma4-experts", "families/qwen3_5"] {
        let sizes = "--deep-streams 2 --streams 3 --depths 300 --prefix 300 --tokens 12 --blocks 2";
        let report = Bench::new().report("speed", &format!("--only deep-streams,prefix {sizes} -m {}", fixture(model)));
        assert_eq!(report["replies_checked"], 3 * 2, "{model}");
    }
}

#[test]
fn the_server_gets_the_options_of_the_model_and_its_cache() {
    let arguments = "--only sampling --streams 2 --tokens 40 --blocks 2 --draft off --cache-disk 0 --cache-host 8MiB";
    let report = Bench::new().report("speed", arguments);
    assert_eq!(report["server"]["tiers"], json!(["device", "host"]));
    assert_eq!(column(&report["points"], "drafted_share"), [0.0; 3]);
}

/// Answers as llama-server does, and passes on each request's route and body. Like it, a slot reuses the start that its
/// last prompt shares with the next one. Returns its address.
fn mock_llama_server(requests: Sender<(String, Value)>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let mut slots = vec![Vec::new(); 4];
    let mut answer = move |route: &str, body: &Value| {
        if route == "/v1/models" {
            return json!({ "data": [{ "id": "mock" }] }).to_string();
        }
        if let Some(slot) = route.strip_prefix("/slots/").and_then(|rest| rest.strip_suffix("?action=restore")) {
            slots[slot.parse::<usize>().unwrap()] = slots[0].clone();
        }
        let text = json!({ "choices": [{ "text": "" }] });
        let Some(slot) = body["id_slot"].as_u64() else { return text.to_string() };
        let (slot, prompt) = (&mut slots[slot as usize], body["prompt"].as_array().unwrap());
        let cached = slot.iter().zip(prompt).take_while(|(old, new)| old == new).count();
        slot.clone_from(prompt);
        let usage = json!({
            "prompt_tokens": prompt.len(),
            "completion_tokens": body["max_tokens"],
            "prompt_tokens_details": { "cached_tokens": cached },
        });
        let end = json!({ "choices": [{ "text": "" }], "usage": usage });
        format!("data: {text}\n\ndata: {end}\n\n").repeat(body["n"].as_u64().unwrap_or(1) as usize)
    };
    thread::spawn(move || {
        for mut connection in listener.incoming().take(500).map(Result::unwrap) {
            let (route, body) = read_request(&connection);
            let reply = answer(&route, &body);
            requests.send((route, body)).unwrap();
            write!(connection, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{reply}").unwrap();
        }
    });
    url
}

#[test]
fn llama_server_gets_equal_memory_and_the_slots_for_each_kind_of_work() {
    let (bench, (sender, requests)) = (Bench::new(), mpsc::channel());
    bench.link_peer("llama-server", "peer");
    bench.0.save("address", mock_llama_server(sender));
    bench.0.save("same", "");
    let report = bench.report("speed", &format!("--only served {SMALL_SIZES} --llama-server ./peer --gguf same"));

    let layouts = ["-np 2 -c 512 --no-kv-unified", "-np 3 -c 768 --no-kv-unified", "-np 3 -c 1024 --kv-unified"];
    let settings = "glibc.malloc.hugetlb=1 -m same -t 1 -fa on --load-mode none -ngl 0 -dev none --cache-ram 0";
    let calls = fs::read_to_string(bench.0.path("calls")).unwrap();
    let calls = Vec::from_iter(calls.lines().map(|call| call.split_once(" --slot-save-path").unwrap().0));
    assert_eq!(calls, layouts.map(|layout| format!("{settings} {layout}")));
    assert_eq!(column(&report["peers"], "name"), ["llama-server"]);
    for point in &report["points"].as_array().unwrap()[1..] {
        let runs = point["peers"][0]["samples_ms"].as_array().map(Vec::len);
        assert_eq!(runs, (point["name"] != "3 served, no prefix").then_some(2), "{point}");
    }
    let caveats = column(&report["points"], "caveats").into_iter().flat_map(|caveats| caveats.as_array().unwrap());
    let as_replies = "llama-server gave as many replies to one prompt, since only those share its KV";
    assert_eq!(Vec::from_iter(caveats), [as_replies], "and it never had to read a document again");

    let requests = Vec::from_iter(requests.try_iter());
    let slot_routes = requests.iter().map(|request| &request.0).filter(|route| route.starts_with("/slots"));
    assert_eq!(Vec::from_iter(slot_routes), ["/slots/0?action=save", "/slots/1?action=restore"]);
    let on_prefix = requests.iter().map(|request| &request.1).filter(|body| body["prompt"].get(207).is_some());
    let on_prefix = on_prefix.map(|body| json!([body["id_slot"], body["n"], body["temperature"], body["top_p"]]));
    assert_eq!(Vec::from_iter(on_prefix), vec![json!([0, 3, 0.8, 0.95]); 2]);
}

#[test]
fn q8_kv_reaches_the_server_and_the_peer() {
    let (bench, (sender, _requests)) = (Bench::new(), mpsc::channel());
    bench.link_peer("llama-server", "peer");
    bench.0.save("address", mock_llama_server(sender));
    bench.0.save("same", "");
    // The cache holds these streams in 8 bits, and not in 16.
    let sizes = "--depths 1000 --deep-streams 4 --tokens 12 --blocks 2 --cache-device 3MiB --cache-disk 0";
    bench.assert_refused("speed", &format!("--only deep-streams {sizes}"), 1, "raise --cache-device");
    let report =
        bench.report("speed", &format!("--only deep-streams {sizes} --kv q8 --llama-server ./peer --gguf same"));
    assert!(report["hardware"].as_str().unwrap().ends_with(", q8 KV"));
    assert!(fs::read_to_string(bench.0.path("calls")).unwrap().contains("-ctk q8_0 -ctv q8_0"));
}

#[test]
fn a_peer_or_a_work_that_fails_costs_no_other_results() {
    let bench = Bench::new();
    bench.link_peer("llama-server", "peer");
    bench.0.save("same", "");
    // The stand-in has no address to announce, and the cache cannot hold eight streams at this depth.
    let sizes = "--depths 1000 --deep-streams 8 --streams 2 --tokens 12 --blocks 2 --cache-device 3MiB --cache-disk 0";
    let arguments = format!("--only deep-streams,clients {sizes} --llama-server ./peer --gguf same");
    bench.assert_refused("speed", &arguments, 1, "error: llama-server: the server did not start");

    let report = bench.saved("out/speed.json");
    assert_eq!(column(&report["points"], "name"), ["2 streams over HTTP"]);
    let failure = report["failures"][1].as_str().unwrap();
    assert!(failure.starts_with("8 served at depth 1000") && failure.contains("raise --cache-device"), "{failure}");
}

#[test]
fn a_run_that_is_cut_off_keeps_what_it_has_measured() {
    let bench = Bench::new();
    let arguments = "bench speed --only clients --streams 1,200 --tokens 200 --stream-prompt 8 --blocks 2 --out out";
    let mut command = bench.command("llama");
    // With so many tokens, the second workload is still far from its end when the signal comes.
    let mut run = command.args(arguments.split(' ')).stdout(Stdio::null()).spawn().unwrap();
    let mut log = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line == "200 streams over HTTP: warming up"));
    assert!(Command::new("sh").args(["-c", &format!("kill {}", run.id())]).status().unwrap().success());
    assert_eq!(run.wait().unwrap().code(), Some(143));

    let report = bench.saved("out/speed-partial.json");
    assert_eq!(
        (column(&report["points"], "name"), &report["finished"]),
        (vec![&json!("1 stream over HTTP")], &json!(false))
    );
    assert!(!bench.0.path("out/speed.json").exists());
    assert_eq!(fs::read_dir(bench.0.path("cache")).unwrap().count(), 0);
}

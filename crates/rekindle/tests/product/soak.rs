//! A short `bench soak`, which must pass, and one that is made to fail.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;

use crate::support::{Desk, Outcome, fixture};

#[test]
fn a_soak_overloads_its_server_kills_it_and_finds_no_fault() {
    assert_soak_passes("qwen3");
}

#[test]
fn nor_does_it_with_recurrent_layers() {
    assert_soak_passes("families/qwen3_5");
}

fn assert_soak_passes(model: &str) {
    let desk = Desk::new();
    let outcome = desk.run(&["bench", "soak", "--seconds=40", "--out=.", "--json", "-m", &fixture(model)]);
    let report: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
    // Beside other tests, a server may not be warm after so few seconds. Only a long soak can judge its memory.
    let faults = report["faults"].as_object().unwrap();
    assert!(faults.keys().all(|kind| kind == "memory"), "{}", outcome.stderr);
    assert_eq!(outcome.status, i32::from(!faults.is_empty()));
    assert!(fs::read_to_string(desk.path("soak.html")).unwrap().contains("<svg"));

    let happened = |count: &Value| count.as_u64() > Some(0);
    let kinds = [
        "chats",
        "decisions",
        "chats on a context",
        "disconnects",
        "malformed requests",
        "wide chats",
        "unread streams",
        "contexts that waited for memory",
    ];
    let checks = ["contexts found after the kill", "resets with every page free", "prompts that fill the cache"];
    assert!(kinds.iter().chain(&checks).all(|&kind| happened(&report["done"][kind])), "{}", report["done"]);
    assert!(happened(&report["interrupted"]) && happened(&report["probe_steps"]));
    for life in report["lives"].as_array().unwrap() {
        assert!(happened(&life["most_waiting"]), "{life}");
        assert!(["device", "host", "disk"].iter().all(|&tier| happened(&life["cached_tokens"][tier])), "{life}");
    }
}

#[test]
fn a_soak_fails_if_contexts_get_lost() {
    let desk = Desk::new();
    let mut command = desk.command(&["bench", "soak", "--seconds=5", "--clients=8", "--json"]);
    command.env("TMPDIR", desk.path(""));
    let soak = thread::spawn(move || Outcome::of(&mut command, ""));
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    while !soak.is_finished() {
        // The idle server, which comes first, has no disk tier.
        let under_load = entries(desk.path("")).filter(|folder| folder.join("cache/kv").exists());
        let files = under_load.flat_map(|folder| entries(folder.join("contexts")));
        files.filter(|file| file.extension() == Some("ctx".as_ref())).for_each(|file| drop(fs::remove_file(file)));
        thread::sleep(Duration::from_millis(50));
    }
    let Outcome { status, stdout, stderr } = soak.join().unwrap();
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(status, 1, "{stderr}");
    assert!(report["faults"]["contexts"]["count"].as_u64() > Some(0), "{stderr}");
}

//! `ask` on a context file with no `-m`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;
use std::thread;

use crate::support::{Desk, Outcome, document, edit_tensor, fixture, said};

/// A desk with `some/model` in its Hugging Face cache, as a checkpoint and as a GGUF file, and its folder there.
fn desk() -> (Desk, PathBuf) {
    let desk = Desk::new();
    desk.save("document.txt", document(10));
    let snapshot = desk.cache_model("some/model", "qwen3");
    fs::copy(fixture("gguf/qwen3-Q4_K_M.gguf"), snapshot.join("model-Q4_K_M.gguf")).unwrap();
    (desk, snapshot)
}

fn pack(desk: &Desk, choice: &[&str]) {
    desk.run(&[&["pack", "document.txt", "-o", "a.ctx", "--json"], choice].concat()).objects();
}

fn asking(desk: &Desk, more: &[&str]) -> Command {
    let common = ["ask", "a.ctx", "Why?", "--json", "--logprobs", "--max-tokens=8", "--cache-disk=0"];
    let mut command = desk.command(&[&common, more].concat());
    command.env_remove("REKINDLE_MODEL");
    command
}

fn ask(desk: &Desk, more: &[&str]) -> Outcome {
    Outcome::of(&mut asking(desk, more), "")
}

#[test]
fn a_file_is_answered_by_its_own_model_in_its_own_format() {
    let ((desk, _), folder) = (desk(), fixture("llama"));
    for choice in [
        &["-m", "some/model"][..],
        &["-m", "some/model", "--weights=q8"],
        &["-m", "some/model", "--weights=f32"],
        &["-m", "some/model:Q4_K_M"],
        &["-m", "some/model:Q4_K_M", "--weights=bf16"],
        &["-m", &folder, "--weights=q4"],
    ] {
        pack(&desk, choice);
        let [found, chosen] = [&[], choice].map(|more| ask(&desk, more).objects().remove(0));
        assert_eq!(said(&found), said(&chosen), "{choice:?}");
        assert!(found["cached_tokens"].as_u64() > Some(100), "{choice:?}: {found}");
    }
    for other in [&["--weights=f32"], &["--model=some/model"]] {
        let outcome = ask(&desk, other);
        assert!(outcome.objects()[0]["cached_tokens"] == 0 && outcome.stderr.contains("its text is read instead"));
    }
}

#[test]
fn other_weights_under_the_files_name_are_not_used() {
    let (desk, snapshot) = desk();
    for name in ["some/model", snapshot.to_str().unwrap()] {
        pack(&desk, &["-m", name]);
        edit_tensor(&snapshot, "model.norm.weight", |bytes| bytes[0] ^= 1);
        // The default model is next, and this desk has neither that nor a network.
        ask(&desk, &[]).assert_refused(1, &[rekindle::DEFAULT_MODEL]);
    }
}

#[test]
fn nothing_is_downloaded_because_a_file_names_it() {
    let (desk, snapshot) = desk();
    pack(&desk, &["-m", "some/model"]);
    let (hub, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    thread::spawn(move || {
        for mut connection in hub.incoming().take(50).map(Result::unwrap) {
            let lines = BufReader::new(&connection).lines().map(Result::unwrap);
            sender.send(lines.take_while(|line| !line.is_empty()).collect::<String>()).unwrap();
            write!(connection, "HTTP/1.1 404 Not Found\r\nconnection: close\r\n\r\n").unwrap();
        }
    });
    let online = || Outcome::of(asking(&desk, &[]).env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &endpoint), "");
    assert_eq!((online().objects().len(), requests.try_iter().count()), (1, 0));

    fs::remove_file(snapshot.join("tokenizer.json")).unwrap();
    online().assert_refused(1, &[rekindle::DEFAULT_MODEL]);
    let requests = Vec::from_iter(requests.try_iter());
    assert!(!requests.is_empty() && requests.iter().all(|head| head.contains(rekindle::DEFAULT_MODEL)), "{requests:?}");
}

#[test]
fn the_default_model_is_in_8_bits_on_a_cpu_unless_a_file_or_an_option_says_otherwise() {
    let (desk, _) = desk();
    desk.cache_model(rekindle::DEFAULT_MODEL, "families/smollm3");
    let from_text = |more: &[&str]| Outcome::of(desk.asking(more).env_remove("REKINDLE_MODEL"), "").objects().remove(0);
    let [default, q8, bf16] = [&[][..], &["--weights=q8"], &["--weights=bf16"]].map(from_text);
    assert_eq!(said(&default), said(&q8));
    assert_ne!(said(&default), said(&bf16));

    pack(&desk, &["-m", rekindle::DEFAULT_MODEL, "--weights=bf16"]);
    let from_file = ask(&desk, &[]).objects().remove(0);
    assert!(said(&from_file) == said(&bf16) && from_file["cached_tokens"].as_u64() > Some(100), "{from_file}");
}

#[test]
fn kv_serves_only_under_the_chat_template_that_it_was_made_with() {
    let (desk, snapshot) = desk();
    desk.save("plain.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:");
    let own = format!("--chat-template={}", snapshot.display());
    let choices =
        [&["-m", "some/model"][..], &["-m", "some/model", &own], &["-m", "some/model", "--chat-template=plain.jinja"]];
    let from_text = choices.map(|choice| desk.ask(choice));
    assert_ne!(said(&from_text[0]), said(&from_text[2]));
    for (sender, choice) in choices.iter().enumerate() {
        pack(&desk, choice);
        for (receiver, choice) in choices.iter().enumerate() {
            let answer = ask(&desk, &choice[2..]).objects().remove(0);
            assert_eq!(said(&answer), said(&from_text[receiver]), "{sender} to {receiver}");
            assert_eq!(answer["cached_tokens"] != 0, (sender == 2) == (receiver == 2), "{sender} to {receiver}");
        }
    }
}
